"""The dashboard: an index of all latents and their compressed cards, in one HTML file."""

import base64
import gzip
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import batched, takewhile
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

from hooked_sae.analysis.pages import card, overview
from hooked_sae.io import atomic_io
from hooked_sae.io.progress import create_progress_bar

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features
    from hooked_sae.analysis.features.feature import Effects, Feature
    from hooked_sae.evaluation.report import Report

_CARDS_PER_BLOCK = 128
"""The page decompresses a block only when one of its cards is opened."""
_FILE_SIGNATURE = card.read_asset("dashboard.html").split("$script_hash")[0].encode()
"""The prefix that identifies a dashboard written by any version. It must not change."""


def check_dashboard_path(path: Path) -> None:
    """Raise unless `path` is writable and is either absent or a dashboard."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Name a file, such as {path / 'sae.html'}.")

    def has_signature() -> bool:
        with path.open("rb") as file:
            return file.read(len(_FILE_SIGNATURE)) == _FILE_SIGNATURE

    atomic_io.check_overwrite(
        [path], "a dashboard", ours=lambda: path.is_file() and has_signature()
    )


def write_dashboard(
    features: "Features",
    path: Path,
    progress: bool,
    only_in: Mapping[int, int] | None,
    report: "Report | None",
) -> Path:
    """Write the page. `only_in` maps each exclusive latent of a crosscoder to its source."""
    script = card.read_asset("search.js") + card.read_asset("dashboard.js")
    model_name = Path(features.model.cfg.model_name).name  # A local model's name is its full path.
    header, footer = card.read_asset("dashboard.html").split("$data")
    subtitle = f"{len(features):,} latents · {features.sae.activation} · {features.tokens:,} tokens"
    fields = {
        "title": card.escape_html(f"{model_name} · {features.sae.site}"),
        "subtitle": card.escape_html(subtitle),
        "bins": overview.render_bin_options(),
        "sources": "hidden" if only_in is None else "",
    } | build_asset_fields(card.read_asset("dashboard.css"), script)
    index, highlighted, latents_by_example = [], [], defaultdict(list)
    get_summary = cache(lambda latent: card.render_summary(features[latent]))
    with (
        atomic_io.replace_file(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="\n") as file,
        create_progress_bar(len(features), "card", progress) as bar,
    ):
        file.write(Template(header).substitute(fields))
        for block, latents in enumerate(batched(range(len(features)), _CARDS_PER_BLOCK)):
            cards = []
            for latent, effects in zip(
                latents, features.compute_decoder_effects(list(latents)), strict=True
            ):
                feature, source = features[latent], (only_in or {}).get(latent, "both")
                cards.append(card.render_card(feature, effects, get_summary, links=True))
                index.append([*_build_index_row(feature, effects), str(source)])
                highlighted.append(_collect_highlighted_words(feature))
                for key in {(e.row, e.position, e.text) for e in feature.examples}:
                    latents_by_example[key].append(latent)
            file.write(pack_json(f"cards-{block}", cards))
            bar.update(len(latents))
        file.write(pack_json("index", {"block": _CARDS_PER_BLOCK, "latents": index}))
        # In corpus order, consecutive example texts mostly overlap, so they compress well.
        keys = sorted(latents_by_example)
        texts = [card.replace_controls(text).lower() for _, _, text in keys]
        owners = [latents_by_example[key] for key in keys]
        file.write(
            pack_json("words", {"highlighted": highlighted, "texts": texts, "owners": owners})
        )
        file.write(pack_json("overview", overview.render_overview(features, report)))
        file.write(Template(footer).substitute(fields))
    return path


def _build_index_row(feature: "Feature", effects: "Effects") -> list[Any]:
    """Build a row of the latent list. Numbers are formatted here so that they match the card."""
    example_spans = (example.get_spans() for example in feature.top)
    token_counts = Counter(spans[target][0] for spans, target in example_spans)
    return [
        *(float(f"{value:.6g}") for value in (feature.density, feature.max)),
        card.format_percent(feature.density),
        card.format_number(feature.max),
        overview.get_density_bin(feature.density),
        card.replace_controls(feature.user_label),
        card.replace_controls(feature.model_label.name if feature.model_label else ""),
        # Duplicates remain, because search ranks by the fraction of these tokens that match.
        _join_tokens(token for token, count in token_counts.most_common() for _ in range(count)),
        _join_tokens(token for token, _ in effects.promoted),
    ]


def _collect_highlighted_words(feature: "Feature") -> str:
    """Return each fully or partly highlighted word of the examples, one per line."""
    words: dict[str, None] = {}
    for example in feature.examples:
        text, end = example.text, 0
        for piece, value in example.get_spans()[0]:
            start, end = end, end + len(piece)
            if value:
                before = "".join(takewhile(str.isalnum, reversed(text[: start + 1])))[:0:-1]
                after = "".join(takewhile(str.isalnum, text[end - 1 :]))[1:]
                words.update(dict.fromkeys((before + piece + after).split() or [piece]))
    return _join_tokens(words)


def _join_tokens(tokens: Iterable[str]) -> str:
    return "\n".join(card.replace_controls(card.replace_blank(token)) for token in tokens)


def build_asset_fields(style: str, script: str) -> dict[str, str]:
    """Return template fields: `style` and `script` after the shared assets, and the CSP hash."""
    script = card.read_asset("base.js") + script
    return {
        "style": card.read_asset("card.css") + card.read_asset("base.css") + style,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def pack_json(name: str, content: Any) -> str:
    """Embed gzipped JSON. Base64 cannot be parsed as markup, and a comment parses fastest."""
    data = gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 6, mtime=0)
    return f'<data hidden id="{name}"><!--{base64.b64encode(data).decode()}--></data>\n'
