"""The loss of one batch, as in docs/method.md. All values are in training units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.ops import Latents, Scores
from hooked_sae.sae.activations import LossInputs
from hooked_sae.sae.module import SAE

Divergence = Callable[[Float[Tensor, "tokens d_out"]], Float[Tensor, ""]]
"""The model's KL from its clean predictions, given this batch's reconstructions."""

_MAX_RELATIVE_NORM = 4


@dataclass
class ForwardOutput:
    terms: dict[str, Float[Tensor, ""]]
    """Their sum is the loss, apart from the revival's term."""
    f: Latents
    residual: Float[Tensor, "tokens d_out"]
    """Detached, with outlier tokens scaled down."""
    mse: Float[Tensor, ""]
    kl: Float[Tensor, ""] | None

    @property
    def loss(self) -> Float[Tensor, ""]:
        return torch.stack(list(self.terms.values())).sum()


def compute_sae_loss(
    sae: SAE,
    scores: Scores,
    x: Float[Tensor, "tokens d_in"],
    y: Float[Tensor, "tokens d_out"],
    token_scale: Float[Tensor, " tokens"],
    penalty_weight: Float[Tensor, ""],
    prefixes: Sequence[int] = (),
    divergence: Divergence | None = None,
) -> ForwardOutput:
    """`scores` are `x @ W_enc + b_enc`. In a plain SAE, the target `y` is the same activation."""
    z = sae.activation.select(scores, sae, training=True)
    f = sae.activation.fire(z, sae)
    offset = sae.compute_offset(x)
    outputs = _decode_prefixes(sae, f, offset, prefixes)
    errors, residuals = zip(*(_MeanSquaredError.apply(o, y, token_scale) for o in outputs))  # noqa: B905

    weights = token_scale.square()
    batch = LossInputs(sae, y, offset, z.scale_gradient(weights), f.scale_gradient(weights))
    terms = {"reconstruction": torch.stack(errors).mean()}
    terms |= sae.activation.losses(batch, penalty_weight)
    kl = None
    if divergence is not None:
        kl = divergence(outputs[-1])
        terms["downstream"] = kl * (errors[-1] / kl.clamp(min=1e-8)).detach()
    return ForwardOutput(terms, f, residuals[-1], errors[-1], kl)


def compute_outlier_scale(
    x: Float[Tensor, "tokens d_in"], y: Float[Tensor, "tokens d_out"]
) -> Float[Tensor, " tokens"]:
    """Return the factor that limits each token to four times the mean norm.

    A few tokens have hundreds of times the mean norm, and one of them would dominate Adam's
    moments for 1,000 steps.
    """
    norms = torch.maximum(*(t.norm(dim=1) / t.shape[1] ** 0.5 for t in (x, y)))
    return (_MAX_RELATIVE_NORM / norms).clamp(max=1)


def _decode_prefixes(sae: SAE, f: Latents, offset: Tensor, prefixes: Sequence[int]) -> list[Tensor]:
    """Decode each Matryoshka prefix of the latents, and finally all of them."""
    ends = sorted({*prefixes, sae.d_sae})
    if len(ends) == 1:
        return [f.decode(sae.W_dec) + offset]
    return list(f.decode_prefixes(sae.W_dec, ends) + offset)


class _MeanSquaredError(torch.autograd.Function):
    """Also returns the residual. Autograd's backward would make five passes over it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, y: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        residual = (y - output).mul_(scale[:, None])
        ctx.save_for_backward(residual, scale)
        ctx.mark_non_differentiable(residual)
        ctx.set_materialize_grads(False)
        return residual.norm(dim=1).square().mean(), residual

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, None, None]:
        residual, scale = ctx.saved_tensors
        return residual * (-2 * grad / len(scale) * scale)[:, None], None, None
