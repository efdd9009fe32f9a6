"""`Graph`: the result of `trace`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from hooked_sae.analysis.circuits import circuit_tracer
from hooked_sae.analysis.circuits.effects import TraceContext, measure_effects, predict_effects
from hooked_sae.analysis.circuits.influence import compute_node_totals, prune_graph
from hooked_sae.analysis.pages import graph_page
from hooked_sae.sae.options import check_number


@dataclass(frozen=True, repr=False, eq=False)
class Graph:
    """An attribution graph, as returned by `trace`. A notebook shows it as an interactive page.

    Args:
        nodes: One row per node, indexed by id. Pruning changes neither its values nor the scores.
        edges: The `source` id, `target` id and `weight` of each edge.
        replacement: The fraction of the influence that starts at tokens rather than errors.
        completeness: The influence-weighted fraction of the nodes' inputs that is not from errors.
        folded: The number of active latents beyond `max_latents`, merged into the error nodes.
        context: The model, prompt and transcoders that were traced.
        node_threshold: The smallest `nodes` passed to `prune`, or `None` if unpruned.
        unpruned_totals: The result of `get_node_totals` before pruning, or `None` if unpruned.
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    replacement: float
    completeness: float
    folded: int
    context: TraceContext
    node_threshold: float | None = None
    unpruned_totals: pd.DataFrame | None = None

    def prune(self, nodes: float = 0.8, edges: float = 0.98) -> Self:
        """Keep the most influential nodes and edges, and all tokens and logits.

        Args:
            nodes: The fraction of the influence that the retained nodes account for.
            edges: The fraction of the remaining influence that the retained edges account for.

        Returns:
            A graph with the same ids, without the latents that are left with no input or output.

        Raises:
            ValueError: If `nodes` or `edges` is not in (0, 1].
        """
        for name, fraction in [("nodes", nodes), ("edges", edges)]:
            if check_number(name, fraction) > 1:
                raise ValueError(f"{name} is a fraction of influence, up to 1, got {fraction!r}.")
        node_table, edge_table = prune_graph(self.nodes, self.edges, nodes, edges)
        return replace(
            self,
            nodes=node_table,
            edges=edge_table,
            node_threshold=min(nodes, self.node_threshold or 1),
            unpruned_totals=self.get_node_totals(),
        )

    def get_node_totals(self) -> pd.DataFrame:
        """Return each node's edge counts and weight sums in the unpruned graph, indexed by id."""
        if self.unpruned_totals is None:
            return compute_node_totals(self.nodes, self.edges)
        return self.unpruned_totals

    def check(
        self,
        nodes: int | Iterable[int | Iterable[int]] | None = None,
        scale: float = 0.0,
        *,
        on: int | None = None,
    ) -> pd.DataFrame:
        """Scale nodes in the real model, and compare the effect with the graph's prediction.

        Args:
            nodes: Ids to scale in turn, or in an inner list together. Default: the top 10 latents.
            scale: The factor on each node's output. 0 ablates it.
            on: The id of the logit, or latent pre-activation, to read. Default: the first logit.

        Returns:
            For each entry of `nodes`, the change in `on`: `predicted` from the edges, `real` in
            the model, and `frozen` in the model with constant attention patterns and norm scales.

        Raises:
            ValueError: If `nodes` is empty, an id is invalid, or `scale` is not finite.
        """
        if not isinstance(scale, Real) or not math.isfinite(scale):
            raise ValueError(f"scale must be a finite number, such as 0 to ablate, got {scale!r}.")
        if nodes is None:
            nodes = self._select_nodes("latent")["influence"].nlargest(10).index
        entries = list(nodes) if isinstance(nodes, Iterable) else [nodes]
        groups = [list(dict.fromkeys(e)) if isinstance(e, Iterable) else [e] for e in entries]
        if not groups or not all(groups):
            raise ValueError("There are no nodes to scale. Pass ids from graph.nodes.")
        on = int(self._select_nodes("logit").index[0]) if on is None else on
        self._check_ids([node for group in groups for node in group], "token", "latent", "error")
        self._check_ids([on], "latent", "logit")
        names = [", ".join(map(_describe_node, self.nodes.loc[g].itertuples())) for g in groups]
        predicted = predict_effects(self.context.slopes, self.nodes, self.edges, groups, scale)
        frozen, real = (
            measure_effects(self.context, self.nodes, groups, scale, on, is_frozen).numpy()
            for is_frozen in (True, False)
        )
        has_groups = any(len(group) > 1 for group in groups)
        ids = [tuple(group) if has_groups else group[0] for group in groups]
        return pd.DataFrame(
            {"name": names, "predicted": predicted[on].to_numpy(), "frozen": frozen, "real": real},
            index=pd.Index(ids, name="id", tupleize_cols=False),
        )

    def _select_nodes(self, *kinds: str) -> pd.DataFrame:
        return self.nodes[self.nodes["kind"].isin(kinds)]

    def _check_ids(self, ids: list[int], *kinds: str) -> None:
        valid_ids = self._select_nodes(*kinds).index
        if invalid_ids := [node_id for node_id in ids if node_id not in valid_ids]:
            raise ValueError(
                f"{invalid_ids[0]!r} is not the id of a {' or '.join(kinds)} in graph.nodes.index."
            )

    def save(self, path: str | PathLike[str], *, view: str = "") -> Path:
        """Write the graph to a file.

        Args:
            path: `*.html` for an offline page, `*.svg` for a figure, or `*.json` for
                circuit-tracer's pruned graph.
            view: The page's URL, or its fragment, which specifies the visible, pinned, named and
                grouped nodes. A figure shows this view, and a page opens with it.

        Returns:
            The file's path.

        Raises:
            ValueError: If `path` has another suffix, or `view` is invalid for this graph or file.
            FileExistsError: If `path` exists and is not a graph that hooked_sae wrote.
        """
        path = Path(path).expanduser()
        check_graph_path(path)
        if path.suffix.lower() != ".json":
            graph_page.write_graph_file(self, path, view)
        elif view:
            raise ValueError(f"view applies only to .html and .svg files, got {path.name!r}.")
        else:
            circuit_tracer.write_graph_json(self if self.node_threshold else self.prune(), path)
        return path

    def format_summary(self) -> str:
        folded = f" (and {self.folded:,} folded into errors)" if self.folded else ""
        return (
            f"{len(self._select_nodes('latent')):,} latents{folded}, {len(self.edges):,} edges, "
            f"replacement {self.replacement:.2f}, completeness {self.completeness:.2f}"
        )

    def __repr__(self) -> str:
        top = self._select_nodes("logit").iloc[0]
        return f"Graph(to {top['token']} at p={top['probability']:.2g}: {self.format_summary()})"

    def _repr_html_(self) -> str:
        return graph_page.render_graph_iframe(self)


def _describe_node(node: Any) -> str:
    if node.kind == "logit":
        return f"logit {node.token}"
    suffix = " error" if node.kind == "error" else f"/{node.latent}"
    label = "token" if node.kind == "token" else f"L{node.layer}{suffix}"
    return f"{label} at {node.position} {node.token}"


def check_graph_path(path: Path) -> None:
    """Raise unless a graph may be saved at `path`. It replaces only a graph from hooked_sae."""
    if path.suffix.lower() in graph_page.FILE_PREFIXES:
        graph_page.check_file_path(path)
    elif path.suffix.lower() == ".json":
        circuit_tracer.check_json_path(path)
    else:
        raise ValueError(f"A graph's path must end in .html, .svg or .json, got {path.name!r}.")
