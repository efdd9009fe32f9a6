"""The effect on one node of scaling others: predicted from the edges, and measured in the model."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.analysis.circuits.frozen import get_input_site
from hooked_sae.analysis.circuits.influence import to_edge_blocks
from hooked_sae.analysis.circuits.layers import Layer
from hooked_sae.analysis.circuits.logits import LogitTargets
from hooked_sae.models.bridge import Model, isolate_hooks
from hooked_sae.models.extractor import Tokens
from hooked_sae.models.hooks import attach_hook
from hooked_sae.models.linearization import freeze_patterns_and_norms, tie_per_layer_embeddings
from hooked_sae.models.sites import Activations, capture_sites, edit_site, get_hook_points
from hooked_sae.models.splice import check_no_intervention

NodeGroups = Sequence[Sequence[int]]
"""For each intervention, the ids of the nodes that it scales together."""

_TOKENS_PER_BATCH = 512


@dataclass(frozen=True, eq=False)
class TraceContext:
    """The state that maps a graph's nodes to the model."""

    model: Model
    tokens: Tokens
    layers: dict[int, Layer]
    logits: LogitTargets
    residuals: dict[int, Float[Tensor, "pos d_model"]]
    """The output of each layer's token or error nodes."""
    slopes: Float[Tensor, " ids"]
    """The derivative of each latent with respect to its pre-activation; 0 for other nodes."""

    @property
    def model_name(self) -> str:
        return Path(self.model.cfg.model_name).name  # A local model's name is its full path.


def predict_effects(
    slopes: Tensor, nodes: pd.DataFrame, edges: pd.DataFrame, groups: NodeGroups, scale: float
) -> pd.DataFrame:
    """Return the change in each node's input, [groups, nodes]. Latents are clamped at zero."""
    is_scaled = torch.zeros(len(groups), len(nodes), dtype=torch.bool)
    for row, group in zip(is_scaled, groups, strict=True):
        row[nodes.index.get_indexer(group)] = True
    activations = torch.tensor(nodes["activation"].to_numpy())
    relative_slopes = (slopes[nodes.index.tolist()] / activations).nan_to_num()
    input_changes = torch.zeros(is_scaled.shape)
    changes = is_scaled * (scale - 1.0)  # As a fraction of each node's output.
    for targets, weights in to_edge_blocks(nodes, edges):
        input_changes[:, targets] = changes[:, : weights.shape[1]] @ weights.T
        propagated = (input_changes[:, targets] * relative_slopes[targets]).clamp(min=-1)
        changes[:, targets] = changes[:, targets].where(is_scaled[:, targets], propagated)
    return pd.DataFrame(input_changes.numpy(), columns=nodes.index)


@torch.no_grad()
def measure_effects(
    context: TraceContext,
    nodes: pd.DataFrame,
    groups: NodeGroups,
    scale: float,
    on: int,
    frozen: bool,
) -> Float[Tensor, " groups"]:
    """Run the real MLPs. With `frozen`, attention patterns and norm scales keep clean values."""
    model, changes = context.model, []
    check_no_intervention(model)
    batch_size = max(1, _TOKENS_PER_BATCH // context.tokens.shape[1])
    for start in range(0, len(groups), batch_size):
        # Row 0 of every batch is a clean run, so that it has the same rounding as the others.
        batch = [[], *groups[start : start + batch_size]]
        freeze = partial(_broadcast_first_row, len(batch))
        with (
            isolate_hooks(model),
            freeze_patterns_and_norms(model, freeze) if frozen else nullcontext(),
        ):
            values = _run_interventions(context, nodes, batch, scale, on)
        changes.append(values[1:] - values[0])
    return torch.cat(changes)


def _broadcast_first_row(row_count: int, tensor: Tensor) -> Tensor:
    """Also handles norms that flatten the batch and position axes into one."""
    return torch.cat([tensor[: len(tensor) // row_count]] * row_count)


def _run_interventions(
    context: TraceContext, nodes: pd.DataFrame, groups: NodeGroups, scale: float, on: int
) -> Float[Tensor, " groups"]:
    """Scale one group per batch row, and return the input of node `on`, up to a constant."""
    model, points = context.model, get_hook_points(context.model)
    scaled = nodes.loc[[node for group in groups for node in group]]
    scaled = scaled.assign(row=[row for row, group in enumerate(groups) for _ in group])
    inputs: dict[int, Tensor] = {}

    def store_input(index: int, x: Tensor) -> None:
        inputs[index] = x.clone()

    def scale_nodes(index: int, y: Activations) -> Activations:
        sae, y = context.layers[index].transcoder, y.clone()
        for node in scaled[scaled["layer"] == index].itertuples():
            if sae and node.kind == "latent":
                # Encode again, since an earlier node of the group may have changed this latent.
                f = sae.encode(inputs[index][node.row, node.position].to(sae.W_enc.device))
                change = (scale * node.activation - f[node.latent]) * sae.W_dec[node.latent]
            else:
                change = (scale - 1) * context.residuals[index][node.position]
            y[node.row, node.position] += change.to(y)
        return y

    target = nodes.loc[on]
    site = get_input_site(context.layers, target["layer"])
    with ExitStack() as stack:
        for index in set(scaled["layer"]):
            layer = context.layers[index]
            stack.enter_context(edit_site(points, layer.output_site, partial(scale_nodes, index)))
            if input_site := layer.input_site:
                stack.enter_context(
                    attach_hook(points(input_site.name), partial(store_input, index))
                )
        stack.enter_context(tie_per_layer_embeddings(model, context.residuals[-1]))
        tokens = context.tokens.expand(len(groups), -1)
        x = capture_sites(points, lambda: model(tokens, use_cache=False), [site])[site]
    if target["kind"] == "logit":
        direction = context.logits.directions[context.logits.token_ids.index(target["token_id"])]
    else:
        direction = context.layers[target["layer"]].encoder_rows[target["latent"]]
    return x[:, target["position"]].float().cpu() @ direction.float().cpu()
