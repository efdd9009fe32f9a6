"""Influence and pruning, computed on the CPU from a graph's node and edge tables."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor


class EdgeBlock(NamedTuple):
    """The edges into some nodes of one layer. Nodes are ordered by layer, so sources come first."""

    targets: Int[Tensor, " n"]
    weights: Float[Tensor, "n sources"]


def compute_influence(nodes: pd.DataFrame, blocks: Iterable[EdgeBlock]) -> Float[Tensor, " nodes"]:
    """Return w (1 + A + A² + ...) for logit probabilities w and absolute edge weights A.

    w and each row of A are normalized to sum to 1. The graph is acyclic, so one pass from the
    last layer to the first sums the series.
    """
    w = torch.tensor(nodes["probability"].to_numpy(np.float32)).clamp(min=1e-30).nan_to_num()
    influence = w / w.sum()
    for targets, weights in sorted(blocks, key=lambda block: -block.weights.shape[1]):
        A = weights.abs()
        influence[: A.shape[1]] += (influence[targets] / A.sum(1).clamp(min=1e-30)) @ A
    return influence


def compute_cumulative_fractions(scores: np.ndarray) -> np.ndarray:
    """For each score, return the sum of it and all larger scores, as a fraction of the total."""
    order, fractions = np.argsort(-scores, kind="stable"), np.empty(len(scores))
    fractions[order] = scores[order].cumsum(dtype=np.float64) / (scores.sum(dtype=np.float64) or 1)
    return fractions


def to_edge_table(blocks: Iterable[EdgeBlock]) -> pd.DataFrame:
    """Return one row per nonzero weight."""
    chunks: dict[str, list[Tensor]] = {"source": [], "target": [], "weight": []}
    for targets, weights in blocks:
        rows, sources = weights.nonzero(as_tuple=True)
        chunks["source"].append(sources.int())
        chunks["target"].append(targets.int()[rows])
        chunks["weight"].append(weights[rows, sources])
    columns = {name: torch.cat(chunks.pop(name)).numpy() for name in list(chunks)}
    return pd.DataFrame(columns, copy=False)


def to_edge_blocks(nodes: pd.DataFrame, edges: pd.DataFrame) -> Iterator[EdgeBlock]:
    """Yield one block per layer, in order. Blocks index nodes by their row number in `nodes`."""
    sources, targets = (_get_node_rows(nodes, edges[end]) for end in ("source", "target"))
    node_layers, edge_weights = nodes["layer"].to_numpy(), edges["weight"].to_numpy()
    edge_layers = node_layers[targets]
    for layer in np.unique(node_layers)[1:]:
        start, end = np.searchsorted(node_layers, [layer, layer + 1])
        in_layer, weights = edge_layers == layer, np.zeros((end - start, start), np.float32)
        weights[targets[in_layer] - start, sources[in_layer]] = edge_weights[in_layer]
        yield EdgeBlock(torch.arange(start, end), torch.from_numpy(weights))


def _get_node_rows(nodes: pd.DataFrame, ids: pd.Series) -> np.ndarray:
    row_by_id = np.zeros(nodes.index.max() + 1, np.int32)
    row_by_id[nodes.index] = np.arange(len(nodes))
    return row_by_id[ids.to_numpy()]


def filter_edges(nodes: pd.DataFrame, edges: pd.DataFrame) -> pd.DataFrame:
    """Return the edges whose source and target are both in `nodes`."""
    masks = [np.isin(edges[end], nodes.index, kind="table") for end in ("source", "target")]
    return edges[masks[0] & masks[1]]


def compute_edge_influence(nodes: pd.DataFrame, edges: pd.DataFrame) -> np.ndarray:
    """Return the influence through each edge, in the subgraph of `nodes` and `edges`."""
    influence = compute_influence(nodes, to_edge_blocks(nodes, edges)).numpy()
    targets, magnitudes = _get_node_rows(nodes, edges["target"]), edges["weight"].abs().to_numpy()
    return magnitudes / np.bincount(targets, magnitudes)[targets] * influence[targets]


def compute_node_totals(nodes: pd.DataFrame, edges: pd.DataFrame) -> pd.DataFrame:
    """Return each node's sums over its edges, and its fraction of the non-logit influence."""
    sources, targets = (_get_node_rows(nodes, edges[end]) for end in ("source", "target"))
    weights, is_error = edges["weight"].to_numpy(), (nodes["kind"] == "error").to_numpy()[sources]
    influence = nodes["influence"].where(nodes["kind"] != "logit", 0)
    sum_by_node = partial(np.bincount, minlength=len(nodes))
    columns = {
        "input_count": sum_by_node(targets),
        "input_sum": sum_by_node(targets, weights),
        "input_magnitude": sum_by_node(targets, np.abs(weights)),
        "error_magnitude": sum_by_node(targets[is_error], np.abs(weights[is_error])),
        "output_count": sum_by_node(sources),
        "output_sum": sum_by_node(sources, weights),
        "influence_fraction": influence / (influence.sum() or 1),
    }
    return pd.DataFrame(columns, index=nodes.index)


def prune_graph(
    nodes: pd.DataFrame, edges: pd.DataFrame, node_fraction: float, edge_fraction: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_required = nodes["kind"].isin(["token", "logit"])
    scores = nodes["influence"].to_numpy()
    nodes = nodes[is_required | _select_top(scores, nodes["cumulative"].to_numpy(), node_fraction)]
    edges = filter_edges(nodes, edges)
    scores = compute_edge_influence(nodes, edges)
    edges = edges[_select_top(scores, compute_cumulative_fractions(scores), edge_fraction)]
    while True:
        has_input, has_output = (nodes.index.isin(edges[end]) for end in ("target", "source"))
        is_connected = has_output & (has_input | (nodes["kind"] == "error"))
        if (keep_mask := is_required[nodes.index] | is_connected).all():
            return nodes, edges.reset_index(drop=True)
        nodes = nodes[keep_mask]
        edges = filter_edges(nodes, edges)


def _select_top(scores: np.ndarray, cumulative: np.ndarray, fraction: float) -> np.ndarray:
    """Mask the smallest set of top scores that sums to `fraction` of the total, including ties."""
    if fraction == 1:
        return np.ones(len(scores), bool)
    return scores >= scores[cumulative >= fraction].max(initial=0)
