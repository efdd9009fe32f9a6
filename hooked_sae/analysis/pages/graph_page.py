"""Renders a graph as a self-contained HTML page, for a file or a notebook, or as an SVG figure."""

import html
import json
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from hooked_sae.analysis.circuits.influence import filter_edges
from hooked_sae.analysis.circuits.layers import Layer
from hooked_sae.analysis.features.weights import DecoderProjector
from hooked_sae.analysis.pages import card, dashboard
from hooked_sae.analysis.tokens import Vocabulary
from hooked_sae.io import atomic_io
from hooked_sae.models.bridge import Model, get_boundary_token_ids

if TYPE_CHECKING:
    from hooked_sae.analysis.circuits.graph import Graph

_MAX_NODES = 300  # Latent and error nodes per page, by influence. More would be unreadable.
_MAX_TITLE_PROMPT_LENGTH = 60
_LAYOUT_SCRIPTS = ("graph_view.js", "graph_svg.js")
_PAGE_SCRIPTS = (*_LAYOUT_SCRIPTS, "graph_panel.js", "graph.js")
# These identify saved files, so they must stay the same in every version.
FILE_PREFIXES = {
    ".html": card.read_asset("graph.html").split('<meta name="viewport"')[0],
    ".svg": '<?xml version="1.0" encoding="utf-8"?>\n<!-- hooked_sae graph -->\n',
}


def check_file_path(path: Path) -> None:
    prefix = FILE_PREFIXES[path.suffix.lower()].encode()

    def has_prefix() -> bool:
        with path.open("rb") as file:
            return file.read(len(prefix)) == prefix

    atomic_io.check_overwrite([path], "a graph", ours=has_prefix)


def write_graph_file(graph: "Graph", path: Path, view: str) -> None:
    """Write a page or an SVG figure of `view`, according to the suffix of `path`."""
    if not isinstance(view, str):
        raise TypeError(f"view must be the page's URL or its fragment, got {view!r}.")
    data = _serialize_graph(graph, view)
    if path.suffix.lower() == ".svg":
        text = _render_svg(data)
    else:
        if view:
            _render_svg(data)  # Raises if `view` is invalid.
        text = _render_page(data)
    with atomic_io.replace_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")


def render_graph_iframe(graph: "Graph") -> str:
    """Wrap the page in a sandboxed iframe, where its script runs without access to the notebook."""
    style = "width: 100%; height: 900px; border: 1px solid rgb(128 128 128 / .28)"
    return (
        f'<iframe title="Attribution graph" sandbox="allow-scripts allow-downloads" '
        f'style="{style}" srcdoc="{html.escape(_render_page(_serialize_graph(graph)))}"></iframe>'
    )


def _render_page(data: dict[str, Any]) -> str:
    script = "".join(map(card.read_asset, _PAGE_SCRIPTS))
    fields = {name: card.escape_html(data[name]) for name in ("title", "prompt", "summary")}
    fields |= dashboard.build_asset_fields(card.read_asset("graph.css"), script)
    template = Template(card.read_asset("graph.html"))
    return template.substitute(fields, data=dashboard.pack_json("data", data))


def _render_svg(data: dict[str, Any]) -> str:
    """Run the page's layout scripts in QuickJS, so that the file equals the page's export."""
    import quickjs

    context = quickjs.Context()
    context.eval("".join(map(card.read_asset, _LAYOUT_SCRIPTS)))
    result = json.loads(context.get("exportSvg")(json.dumps(data | {"latents": {}})))
    if invalid_parameters := result["invalid_parameters"]:
        raise ValueError(
            f"view has parameters that are invalid for this graph: {invalid_parameters}. Copy the "
            f"view from this graph's page, which has the {_MAX_NODES} most influential nodes."
        )
    return result["svg"]


def _serialize_graph(graph: "Graph", view: str = "") -> dict[str, Any]:
    """Return the input of `loadGraph` in graph_view.js: the top nodes, with all their edges."""
    nodes, context, vocabulary = graph.nodes, graph.context, Vocabulary(graph.context.model)
    is_required = nodes["kind"].isin(["token", "logit"])
    top_ids = nodes["influence"][~is_required].nlargest(_MAX_NODES).index
    nodes = nodes[is_required | nodes.index.isin(top_ids)].join(graph.get_node_totals())
    latent_details: dict[str, dict[str, Any]] = {}
    for layer, column in nodes[nodes["kind"] == "latent"].groupby("layer")["latent"]:
        latents = column.unique().tolist()
        details = _describe_latents(context.model, context.layers[layer], latents)
        latent_details |= dict(zip([f"{layer}/{i}" for i in latents], details, strict=True))
    records = {
        node_id: _serialize_node(graph, node_id, row, vocabulary, latent_details)
        for node_id, row in nodes.to_dict("index").items()
    }
    for target, edges in filter_edges(nodes, graph.edges).groupby("target"):
        records[target]["sources"] = edges["source"].tolist()
        records[target]["weights"] = [float(f"{weight:.5g}") for weight in edges["weight"]]
    token_ids = context.tokens[0].tolist()
    has_bos = token_ids[0] == get_boundary_token_ids(context.model)[0]
    prompt = card.replace_controls("".join(vocabulary.decode_pieces(token_ids[has_bos:])))
    ellipsis = "…" * (len(prompt) > _MAX_TITLE_PROMPT_LENGTH)
    model_name = card.replace_controls(context.model_name)
    return {
        "title": f"“{ellipsis}{prompt[-_MAX_TITLE_PROMPT_LENGTH:]}” · {model_name}",
        "prompt": prompt,
        "summary": "Attribution graph: " + graph.format_summary().replace(", ", " · "),
        "tokens": [_format_token(vocabulary.get_label(token_id)) for token_id in token_ids],
        "layer_count": context.model.cfg.n_layers,
        "nodes": list(records.values()),
        "latents": latent_details,
        # The rest of a URL can contain a local path, which must not be saved.
        "initial_view": view.split("#", 1)[-1],
        "svg_prefix": FILE_PREFIXES[".svg"],
    }


def _format_token(token: str) -> str:
    return card.replace_controls(card.replace_blank(token))


def _serialize_node(
    graph: "Graph",
    node_id: int,
    row: dict[str, Any],
    vocabulary: Vocabulary,
    latent_details: dict[str, dict[str, Any]],
) -> dict[str, Any]:
    record = {column: value for column, value in row.items() if not pd.isna(value)}
    caption = _format_token(vocabulary.get_label(row["token_id"]))
    if row["kind"] == "latent":
        caption = latent_details[f"{row['layer']}/{row['latent']}"]["caption"] or str(row["latent"])
    elif row["kind"] == "error":
        caption = "error"
    elif row["kind"] == "logit":
        record["subtitle"] = f"p={card.format_percent(row['probability'])}"
        if (contrast_id := graph.context.logits.contrast_id) is not None:
            record["subtitle"] = f"p(“{caption}”)={card.format_percent(row['probability'])}"
            caption += f"” vs “{_format_token(vocabulary.get_label(contrast_id))}"
        caption = f"“{caption}”"
    return record | {"id": str(node_id), "caption": caption, "sources": [], "weights": []}


@torch.no_grad()
def _describe_latents(model: Model, layer: Layer, latents: list[int]) -> list[dict[str, Any]]:
    """Return each latent's caption, with its card or, without `Features`, its promoted tokens."""
    details: list[dict[str, Any]] = []
    if features := layer.features:
        for latent, effects in zip(latents, features.compute_decoder_effects(latents), strict=True):
            feature = features[latent]
            label = card.replace_controls(feature.label)
            caption = label or _format_caption(feature.fires_on, [t for t, _ in effects.promoted])
            card_html = card.render_card(feature, replace(effects, neighbours=[]), get_summary=str)
            details.append({"caption": caption, "card": card_html})
        return details
    assert layer.transcoder
    weights, vocabulary = (
        DecoderProjector(model, layer.transcoder, layer.output_site),
        Vocabulary(model),
    )
    for top_logits in weights.rank_logits(torch.tensor(latents))[0]:
        promoted = [vocabulary.get_label(token_id) for token_id, _ in top_logits]
        formatted = [_format_token(token) for token in promoted]
        details.append({"caption": _format_caption([], promoted), "promotes": formatted})
    return details


def _format_caption(top_tokens: list[str], promoted: list[str]) -> str:
    words = [_format_token(token).strip() for token in top_tokens[:1]]
    return " ".join(words + [f"→ {_format_token(token).strip()}" for token in promoted[:1]])
