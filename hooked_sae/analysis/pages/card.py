"""Render a feature as static HTML, for notebooks and the dashboard. All text is escaped here."""

import html
from collections.abc import Callable
from functools import lru_cache
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np

from hooked_sae.io.sanitize import escape_unprintable

if TYPE_CHECKING:
    from hooked_sae.analysis.features.feature import Effects, Example, Feature, SourceEffects

_JOINERS = "\u200c\u200d"  # Emoji and several scripts need these, though they are not printable.
_REPLACEMENT_CHARACTER = "\ufffd"


def read_asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


GUIDE = read_asset("guide.html")


def replace_controls(text: str) -> str:
    """Replace line breaks and control characters, so that they cannot reorder adjacent text."""
    if text.isprintable():
        return text
    return "".join(
        "↵" if c == "\n" else c if c in _JOINERS else escape_unprintable(c) for c in text
    )


@lru_cache(2**16)
def escape_html(text: str) -> str:
    return html.escape(replace_controls(text))


def replace_blank(token: str) -> str:
    """Replace a token that consists only of spaces, which would be invisible."""
    return token if token.strip(" ") else "␣" * len(token)


def format_percent(fraction: float) -> str:
    return np.format_float_positional(100 * fraction, 2, fractional=False, trim="-") + "%"


def format_number(value: float) -> str:
    return f"{value:#.3g}".rstrip(".") if 0 < value < 999 else f"{value:.0f}"


def render_summary(feature: "Feature") -> str:
    """Render the user's label and the top tokens of `feature`, for a list of neighbours."""
    tokens = "".join(_render_token(token, "token") for token in feature.fires_on[:4])
    label = f"<bdi>{escape_html(feature.user_label)}</bdi>" if feature.user_label else ""
    return label + (tokens or "<i>never fired</i>")


def render_card(
    feature: "Feature", effects: "Effects", get_summary: Callable[[int], str], links: bool = False
) -> str:
    """Render a card. `get_summary` renders a neighbour's summary, and `links` links to its card."""
    title = f"<b>Latent {feature.index}</b><bdi>{escape_html(feature.user_label)}</bdi>"
    subtitle = (
        f"{escape_html(feature.features.sae.site)} · fires on {format_percent(feature.density)} of "
        f"{feature.features.tokens:,} tokens · max {format_number(feature.max)}"
    )
    template = '<a href="#{0}">{0}</a>' if links else "<span>{0}</span>"
    neighbours = [
        (f'{template.format(latent)}<span class="hs-summary">{get_summary(latent)}</span>', cosine)
        for latent, cosine in effects.neighbours
    ]
    logit_panels = [_render_source(source) for source in effects.sources] or [
        _render_ranking("Promotes", _render_logits(effects.promoted, "up")),
        _render_ranking("Suppresses", _render_logits(effects.suppressed, "down")),
    ]
    panels = _render_histogram(feature) + "".join(logit_panels)
    panels += _render_ranking("Nearest latents", neighbours, ".2f")
    top = [_render_example(example, feature.max, "") for example in feature.top]
    sampled = [_render_example(e, feature.max, f"{q:.0%}") for q, e in feature.quantiles]
    examples = render_section("Top activations", top) or "<p>This latent never fired.</p>"
    examples += render_section("Random firings, by quantile", sampled)
    return (
        '<div class="hs-card tex2jax_ignore mathjax_ignore">'
        f'<div class="hs-title">{title}<span>{subtitle}</span></div>{_render_model_label(feature)}'
        f'<div class="hs-panels">{panels}</div>{examples}{GUIDE}</div>'
    )


def _render_logits(logits: list[tuple[str, float]], css_suffix: str) -> list[tuple[str, float]]:
    return [(_render_token(token, css_suffix), value) for token, value in logits]


def _render_source(source: "SourceEffects") -> str:
    rows = _render_logits(source.promoted[:5], "up") + _render_logits(source.suppressed[:3], "down")
    heading = f"{escape_html(source.site)}<br>norm {format_number(source.norm)}"
    return _render_ranking(heading, rows) or render_section(heading, ["<i>No direct logits</i>"])


def _render_model_label(feature: "Feature") -> str:
    if (label := feature.model_label) is None:
        return ""
    scores = {"detection": label.detection, "fuzzing": label.fuzzing}
    text = ", ".join(f"{task} {score:.2f}" for task, score in scores.items() if score is not None)
    note = f"{text}, on {label.texts} texts" if text else "not scored"
    name = f"<bdi>{escape_html(label.name)}</bdi>"
    return f'<div class="hs-model-label">{name} <i>model-labelled · {note}</i></div>'


def render_section(heading: str, children: list[str]) -> str:
    body = "".join(children)
    return f'<div><div class="hs-heading">{heading}</div>{body}</div>' if children else ""


def _render_token(token: str, css_suffix: str) -> str:
    return f'<bdi class="hs-{css_suffix}">{escape_html(replace_blank(token))}</bdi>'


def _render_ranking(heading: str, rows: list[tuple[str, float]], spec: str = "+.1f") -> str:
    lines = [f'<div class="hs-rank">{name}<i>{value:{spec}}</i></div>' for name, value in rows]
    return render_section(heading, lines)


def _render_histogram(feature: "Feature") -> str:
    counts, edges = feature.histogram
    if not len(counts):
        return ""
    # On a linear scale, the rare large activations would be invisible.
    heights = np.ceil(40 * np.log1p(counts) / np.log1p(counts.max())).astype(int).tolist()
    outline = "".join(f"V{40 - height}h1" for height in heights)
    svg = (
        f'<svg viewBox="0 0 {len(counts)} 40" preserveAspectRatio="none" role="img" '
        f'aria-label="Histogram of activations"><path d="M0 40{outline}V40z"/></svg>'
    )
    axis = "".join(f"<i>{edges[-1] * fraction:.3g}</i>" for fraction in (0, 0.5, 1))
    heading = f"{feature.firings:,} firing{'s' * (feature.firings > 1)}, log counts"
    return render_section(heading, [svg, f'<div class="hs-rank">{axis}</div>'])


def _render_example(example: "Example", maximum: float, note: str) -> str:
    """Render a line that is aligned at its target token and expands without JavaScript."""
    spans, target = example.get_spans()
    # The token window can start or end inside a character.
    start, end = 0, len(spans)
    while start < target and not spans[start][0].strip(_REPLACEMENT_CHARACTER):
        start += 1
    while end - 1 > target and not spans[end - 1][0].strip(_REPLACEMENT_CHARACTER):
        end -= 1
    texts = [text for text, _ in spans]
    texts[start] = texts[start].lstrip(_REPLACEMENT_CHARACTER) or texts[start]
    texts[end - 1] = texts[end - 1].rstrip(_REPLACEMENT_CHARACTER) or texts[end - 1]
    fragments = [
        _render_highlight(text, value, maximum) if value else escape_html(text)
        for text, (_, value) in zip(texts, spans, strict=True)
    ]
    before, after = "".join(fragments[start:target]), "".join(fragments[target + 1 : end])
    return (
        f'<details><summary class="hs-line"><i>{note}</i><i>{format_number(example.activation)}</i>'
        f'<span dir="auto"><span><span>{before}</span></span><b>{fragments[target]}</b>'
        f"<span>{after}</span></span></summary></details>"
    )


def _render_highlight(text: str, value: float, maximum: float) -> str:
    attributes = f'style="--a:{value / maximum:.2f}" title="{value:.3g}"'
    return f"<mark {attributes}>{escape_html(replace_blank(text))}</mark>"
