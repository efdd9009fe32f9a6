"""Training units, and the exact conversion of an SAE between them and raw activations.

The target is centred and scaled by one number, so the loss is still the plain squared error. The
encoder's input also has its principal directions scaled down: any encoder is still expressible, but
Adam no longer spends the run on a few directions. A crosscoder's sources are first scaled to equal
norms, so that the largest does not dominate the loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.ops import PackedLinear
from hooked_sae.sae.module import SAE
from hooked_sae.training.decoder_constraints import compute_summed_norms

_DIRECTION_COUNT = 128
_WHITENING_POWER = 0.4
"""The power of the variance by which a direction is divided; 0.5 would whiten it fully."""


@dataclass
class Normalizer:
    x_mean: Float[Tensor, " d_in"]
    x_scale: Float[Tensor, ""]
    directions: Float[Tensor, "rank d_in"]
    gains: Float[Tensor, " rank"]
    y_mean: Float[Tensor, " d_out"]
    y_scale: Float[Tensor, ""]
    balance: Float[Tensor, " d_in"] | None = None
    """A crosscoder's scale for each source, by column. All the above apply after it."""

    @classmethod
    def from_sample(
        cls, x: Float[Tensor, "n d_in"], y: Float[Tensor, "n d_out"], widths: Sequence[int] = ()
    ) -> "Normalizer":
        """Fit the map that gives `x`, `y` and each source mean zero and a mean norm of sqrt(d)."""
        if len(widths) > 1:
            scales = torch.stack(
                [_compute_scale(source) for source in (x - x.mean(0)).split(list(widths), 1)]
            )
            scales = scales / scales.log().mean().exp()
            balance = torch.cat([s.expand(width) for s, width in zip(scales, widths, strict=True)])
            return replace(cls.from_sample(x * balance, y * balance), balance=balance)
        x_mean, y_mean = x.mean(0), y.mean(0)
        variances, directions = _compute_principal_directions(x - x_mean)
        variances = variances + 0.01 * variances.mean() + 1e-30
        unit_scale = x.new_ones(())
        normalizer = cls(
            x_mean,
            unit_scale,
            directions,
            (variances.min() / variances) ** _WHITENING_POWER,
            y_mean,
            unit_scale,
        )
        return replace(
            normalizer,
            x_scale=_compute_scale(normalizer.normalize_input(x)),
            y_scale=_compute_scale(y - y_mean),
        )

    def state_dict(self) -> dict[str, Tensor]:
        state = {f.name: getattr(self, f.name) for f in fields(self)}
        return {name: tensor.clone() for name, tensor in state.items() if tensor is not None}

    def normalize_input(self, x: Float[Tensor, "n d_in"]) -> Float[Tensor, "n d_in"]:
        return self._apply_whitening(self._subtract_mean(x, self.x_mean), 1)

    def normalize_target(self, y: Float[Tensor, "n d_out"]) -> Float[Tensor, "n d_out"]:
        return self._subtract_mean(y, self.y_mean).mul_(self.y_scale)

    def to_raw_output(self, y: Float[Tensor, "n d_out"]) -> Float[Tensor, "n d_out"]:
        """Invert the target's normalization, except for a crosscoder's `balance`."""
        return y / self.y_scale + self.y_mean

    def _subtract_mean(self, x: Tensor, mean: Tensor) -> Tensor:
        return x - mean if self.balance is None else (x * self.balance).sub_(mean)

    def _apply_whitening(self, rows: Tensor, power: int) -> Tensor:
        """Multiply by the input's symmetric whitening matrix, raised to `power` (1 or -1)."""
        project, unproject = self._projections
        coordinates = project(rows).mul_(self.gains**power - 1)
        return unproject(coordinates).add_(rows).mul_(self.x_scale**power)

    @cached_property
    def _projections(self) -> list[PackedLinear]:
        return [PackedLinear(W, None, W.dtype) for W in (self.directions, self.directions.T)]

    @torch.no_grad()
    def to_raw(self, sae: SAE, **changes: object) -> SAE:
        tensors = sae.tensors()
        W = self._apply_whitening(sae.W_enc.T, 1) / self.y_scale
        b_dec = self.to_raw_output(sae.b_dec)
        if sae.W_skip is not None:
            tensors["W_skip"] = self._apply_whitening(sae.W_skip.T, 1).T / self.y_scale
            b_dec = b_dec - self.x_mean @ tensors["W_skip"]
        subtract = sae.target_hook is None
        b_enc = sae.b_enc / self.y_scale + W @ ((b_dec if subtract else 0) - self.x_mean)
        tensors |= {
            name: tensors[name] / self.y_scale for name in sae.activation.scales_with_latents
        }
        tensors |= {"W_enc": W.T, "b_enc": b_enc, "b_dec": b_dec}
        if self.balance is not None:
            tensors |= _rescale_sources(tensors, 1 / self.balance)
        return sae.replace(**tensors, subtract_b_dec=subtract, **changes)

    @torch.no_grad()
    def from_raw(self, raw: SAE, **changes: object) -> SAE:
        """Convert to training units. Decoder norms move into the latents if that is exact."""
        raw = raw.replace().to(self.x_mean)
        if self.balance is not None:
            balanced = raw.replace(**_rescale_sources(raw.tensors(), self.balance))
            return replace(self, balance=None).from_raw(balanced, **changes)
        tensors = raw.tensors()
        norms = compute_summed_norms(raw.W_dec, raw.widths)[:, 0].clamp(min=1e-12)
        if not raw.activation.penalised:  # It may rank the latents, so all get the same scale.
            norms = norms.median().expand_as(norms)
        factor = norms * self.y_scale
        offset = raw.compute_offset(self.x_mean)
        if raw.W_skip is not None:
            tensors["W_skip"] = self._apply_whitening(raw.W_skip.T, -1).T * self.y_scale
        tensors |= {name: tensors[name] * factor for name in raw.activation.scales_with_latents}
        tensors |= {
            "W_enc": self._apply_whitening(raw.W_enc.T, -1).T * factor,
            "b_enc": raw.pre_activations(self.x_mean) * factor,
            "W_dec": raw.W_dec / norms[:, None],
            "b_dec": self.normalize_target(offset),
        }
        return raw.replace(**tensors | changes, subtract_b_dec=False)


def _rescale_sources(tensors: dict[str, Tensor], scale: Tensor) -> dict[str, Tensor]:
    """Return the weights that give the same latents when each column is multiplied by `scale`."""
    W_enc, W_dec, b_dec = (tensors[name] for name in ("W_enc", "W_dec", "b_dec"))
    return {"W_enc": W_enc / scale[:, None], "W_dec": W_dec * scale, "b_dec": b_dec * scale}


def _compute_scale(centred: Tensor) -> Tensor:
    norm = centred.norm(dim=1).mean()
    if not norm > 0:
        raise ValueError("Every activation is the same, so there is nothing to learn.")
    return math.sqrt(centred.shape[1]) / norm


def _compute_principal_directions(
    x: Float[Tensor, "n d"],
) -> tuple[Float[Tensor, " rank"], Float[Tensor, "rank d"]]:
    """Use subspace iteration, whose cost is linear in d, because MLP layers can be very wide."""
    d = x.shape[1]
    basis = torch.randn(d, min(d, _DIRECTION_COUNT), generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        basis = torch.linalg.qr((x.T @ (x @ basis.to(x))).cpu().double()).Q
    coordinates = (x @ basis.to(x)).cpu().double()
    variances, rotation = torch.linalg.eigh(coordinates.T @ coordinates / len(x))
    return variances.clamp(min=0).to(x), (basis @ rotation).T.contiguous().to(x)
