"""The layers of a graph: the transcoder that replaces each MLP, and its nodes on a prompt."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from hooked_sae.analysis.features.collection import Features
from hooked_sae.models.bridge import Model, check_model
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.sites import Activations, Site, find_site
from hooked_sae.sae.module import SAE

Transcoders = SAE | Features | Sequence[SAE | Features]
"""A `Features` supplies its transcoder, with cards and labels."""
PositionMask = Bool[Tensor, " pos"]

_MLP_OUTPUT_PATTERN = re.compile(
    r"blocks\.\d+\.(hook_mlp_out|mlp(\.out)?\.hook_out|ln2_post\.hook_\w+)"
)


class Layer(NamedTuple):
    """The token embedding or an MLP, whose output at `output_site` is decomposed into nodes."""

    output_site: Site
    input_site: Site | None = None
    transcoder: SAE | None = None
    features: Features | None = None

    @property
    def encoder_rows(self) -> Float[Tensor, "d_sae d_in"]:
        assert self.transcoder
        return self.transcoder.W_enc.T


def find_layers(model: Model, transcoders: Transcoders, transfer: bool) -> dict[int, Layer]:
    """Return the embedding as layer -1, and then every block, with or without a transcoder."""
    check_model(model)
    entries = list(transcoders) if isinstance(transcoders, list | tuple) else [transcoders]
    if not entries:
        raise ValueError("transcoders is empty. Pass at least one.")
    layers = {-1: Layer(find_site(model, "embed.hook_out"))}
    for entry in entries:
        layer = _resolve_layer(model, entry, transfer)  # type: ignore[arg-type]
        if layers.setdefault(index := layer.output_site.layer, layer) is not layer:
            raise ValueError(f"Layer {index} has two transcoders. Pass at most one per layer.")
    return {
        index: layers.get(index) or Layer(find_site(model, f"blocks.{index}.hook_mlp_out"))
        for index in range(-1, model.cfg.n_layers)
    }


def _resolve_layer(model: Model, entry: SAE | Features, transfer: bool) -> Layer:
    sae, features = (entry.sae, entry) if isinstance(entry, Features) else (entry, None)
    mapping = resolve_sites(model, sae, transfer)
    input_site, output_site = mapping.reads[0], mapping.writes[-1]
    if (
        sae.is_crosscoder
        or input_site == output_site
        or input_site.layer != output_site.layer
        or input_site.head is not None
        or not _MLP_OUTPUT_PATTERN.fullmatch(output_site.name)
    ):
        raise ValueError(
            f"A graph needs transcoders that each replace one MLP, got one at {sae.site}. "
            'Train them with hook="blocks.*.mlp.hook_in", target_hook="blocks.*.hook_mlp_out".'
        )
    return Layer(output_site, input_site, sae, features)


class LayerNodes:
    """One layer's nodes, stored as [position, slot]: the token or error in slot 0, then latents.

    The nodes are the occupied slots in row-major order. `columns` has their values, on the CPU.
    """

    def __init__(
        self,
        layer: Layer,
        cache: Mapping[Site, Activations],
        latent_mask: PositionMask,
        residual_mask: PositionMask,
    ) -> None:
        # The component of the output that no latent, bias or skip connection accounts for.
        self._residual: Float[Tensor, "pos d_model"] = cache[layer.output_site][0].float()
        self._W_dec = self._residual[:0]
        z = f = slopes = self._residual[:, :0]
        if (sae := layer.transcoder) and layer.input_site:
            x, self._W_dec = cache[layer.input_site][0].to(sae.W_enc.device), sae.W_dec.detach()
            z = sae.pre_activations(x)
            f, slopes = (
                sae.apply_activation(z) * latent_mask.to(x.device)[:, None],
                _compute_slopes(sae, z),
            )
            self._residual = self._residual.to(x.device) - sae.decode(f, x).float()
        if not (self._residual.isfinite().all() and z.isfinite().all()):
            raise FloatingPointError(
                f"The activations at {layer.output_site.name} contain NaN or infinity. Check the "
                "transcoder's weights, and use a float32 or bfloat16 model."
            )
        self._latents = f.abs().topk(int(f.count_nonzero(1).max())).indices
        self._values = f.gather(1, self._latents).float()
        is_occupied = torch.cat([residual_mask[:, None], self._values.cpu() != 0], 1)
        self.positions, self._slots = is_occupied.nonzero(as_tuple=True)
        self.columns = {
            "position": self.positions,
            "latent": self._to_column(self._latents, -1),
            "activation": self._to_column(self._values, torch.nan),
            "pre_activation": self._to_column(z.gather(1, self._latents).float(), torch.nan),
            "slope": self._to_column(slopes.gather(1, self._latents).float(), 0),
        }

    def _to_column(self, table: Tensor, residual_value: float) -> Tensor:
        return F.pad(table.cpu(), (1, 0), value=residual_value)[self.positions, self._slots]

    def compute_edges(self, gradient: Float[Tensor, "n pos d_model"]) -> Float[Tensor, "n nodes"]:
        """Dot each target's `gradient` with the output of each node in the prefix it covers."""
        gradient, prefix = gradient.to(self._residual), slice(gradient.shape[1])
        rows = self._W_dec[self._latents[prefix]].float()
        latents = einsum(gradient, rows, "n pos d, pos k d -> n pos k") * self._values[prefix]
        residual = einsum(gradient, self._residual[prefix], "n pos d, pos d -> n pos")
        in_prefix = self.positions < prefix.stop
        table = torch.cat([residual[..., None], latents], 2).cpu()
        return table[:, self.positions[in_prefix], self._slots[in_prefix]]

    def fold_latents(self, is_folded: Bool[Tensor, " nodes"]) -> Float[Tensor, "pos d_model"]:
        """Return the residual plus the output of the latents in `is_folded`."""
        residual, device = self._residual.clone(), self._residual.device
        for nodes in is_folded.nonzero()[:, 0].split(4096):
            rows = self._W_dec[self.columns["latent"][nodes].to(device)].float()
            outputs = self.columns["activation"][nodes, None].to(device) * rows
            residual.index_add_(0, self.positions[nodes].to(device), outputs)
        return residual


@torch.enable_grad()
def _compute_slopes(sae: SAE, z: Tensor) -> Tensor:
    """Differentiate the latents with respect to `z`: 1 where active, unless `sae` is gated."""
    z = z.detach().requires_grad_()
    return torch.autograd.grad(sae.apply_activation(z).sum(), z)[0]
