"""Methods that revive dead latents. Each works with every activation."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import Option

Inputs = Float[Tensor, "tokens d_in"]
Residual = Float[Tensor, "tokens d_out"]


@dataclass
class DeadLatentWeights:
    """The dead latents' rows, and b_dec: the parameters that a revival's loss can train."""

    W_enc: Float[Tensor, "dead d_in"]
    b_enc: Float[Tensor, " dead"]
    W_dec: Float[Tensor, "dead d_out"]
    b_dec: Float[Tensor, " d_out"]
    compute_dtype: torch.dtype

    @classmethod
    def from_sae(
        cls, sae: SAE, index: Int[Tensor, " dead"], compute_dtype: torch.dtype
    ) -> "DeadLatentWeights":
        rows = (p.index_select(0, index) for p in (sae.W_enc.T, sae.b_enc, sae.W_dec))
        W_enc, b_enc, W_dec = rows
        return cls(W_enc, b_enc, W_dec, sae.b_dec, compute_dtype)

    def scores(self, x: Inputs) -> Float[Tensor, "tokens dead"]:
        return F.linear(*(t.to(self.compute_dtype) for t in (x, self.W_enc, self.b_enc)))

    def decode(self, f: Float[Tensor, "tokens dead"]) -> Residual:
        """Decode without b_dec, which has already been subtracted from the residual."""
        dtype = torch.promote_types(self.W_dec.dtype, torch.float32)
        return (f @ self.W_dec.to(f.dtype)).to(dtype)


@dataclass(frozen=True)
class Revival(Option):
    """The base class of revivals: a loss on the dead latents, a reinitialization, or both."""

    def error(
        self, dead: DeadLatentWeights, x: Inputs, residual: Residual
    ) -> Float[Tensor, ""] | None:
        """Compute the loss, as a mean over tokens in the reconstruction loss's units.

        Args:
            dead: The dead latents' weights, with `scores(x)` and `decode(f)`.
            x: The encoder's input.
            residual: The target minus the reconstruction, detached.

        Returns:
            A scalar, or None for no loss.
        """
        return None

    def scale(self, error: Tensor, reconstruction: Tensor, dead_fraction: Tensor) -> Tensor:
        """Return the constant that multiplies `error` in the loss.

        Args:
            error: The value of `error` over the full batch.
            reconstruction: The batch's mean squared error.
            dead_fraction: The fraction of latents that are dead.
        """
        return torch.ones_like(error)

    def resets_at(self, step: int, steps: int) -> bool:
        """Return whether `reset` follows `step`, which counts from 1 to `steps`."""
        return False

    def reset(
        self, sae: SAE, dead: Int[Tensor, " dead"], x: Inputs, r: Residual, rng: torch.Generator
    ) -> None:
        """Reinitialize dead latents in place. Their optimizer state is reset afterwards.

        Args:
            sae: The SAE, in training units.
            dead: The indices of the dead latents.
            x: The last batch's input.
            r: The last batch's residual.
            rng: A seeded CPU generator.
        """


class _InnerProducts(torch.autograd.Function):
    """Each token's u . u and u . r, in a third of the passes over `u` that autograd would take."""

    @staticmethod
    def forward(ctx: Any, u: Residual, r: Residual) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(u, r)
        return u.norm(dim=-1).square(), (u * r).sum(-1)

    @staticmethod
    def backward(ctx: Any, grad_uu: Tensor, grad_ur: Tensor) -> tuple[Tensor, None]:
        u, r = ctx.saved_tensors
        return (u * (2 * grad_uu[:, None])).addcmul_(r, grad_ur[:, None]), None


@dataclass(frozen=True)
class GhostGrads(Revival):
    """Dead latents, through exp, learn to explain the residual.

    The published form pushes their scores down whenever the ghost is over 60 degrees from the
    residual, which is nearly always. So by default the gradient also passes through the ghost's
    norm, which removes that push, and `lift` pushes them up instead: see docs/method.md.

    Args:
        weight: The ghost term's value relative to the reconstruction loss.
        lift: The strength of the gradient that raises dead latents' scores.
        by_dead_fraction: Whether `weight` is multiplied by the fraction of dead latents.
        detach_norm: Whether the gradient through the ghost's norm is stopped.

    Raises:
        ValueError: If `weight` is not positive, or `lift` is negative.
    """

    weight: float = 3
    lift: float = 0.1
    by_dead_fraction: bool = True
    detach_norm: bool = False

    def __post_init__(self) -> None:
        self._check_numbers("weight")
        self._check_numbers("lift", zero=True)

    @classmethod
    def published(cls, **changes: Any) -> Self:
        """Return the form that Anthropic described in January 2024, with `changes` to fields."""
        return replace(cls(weight=1, lift=0, by_dead_fraction=False, detach_norm=True), **changes)

    def error(self, dead: DeadLatentWeights, x: Inputs, residual: Residual) -> Tensor:
        z = dead.scores(x)
        # The shift cancels in the ghost, and keeps exp in range without an epsilon.
        f = (z - z.detach().amax(-1, keepdim=True)).exp()
        uu, ur = _InnerProducts.apply(dead.decode(f), residual)
        r, squared = residual.norm(dim=-1), uu.detach() if self.detach_norm else uu
        gain = r / 2 * torch.where(squared > 0, squared, 1).rsqrt()
        errors = gain * (gain * uu - 2 * ur) + r.square()  # |gain * u - residual| squared
        if self.lift:
            log_total = f.sum(-1).to(errors).log()
            errors = errors - self.lift * errors.detach() * (log_total - log_total.detach())
        return errors.mean()

    def scale(self, error: Tensor, reconstruction: Tensor, dead_fraction: Tensor) -> Tensor:
        weight = self.weight * (dead_fraction if self.by_dead_fraction else 1)
        return weight * torch.where(error > 0, reconstruction / error, 0)


@dataclass(frozen=True)
class AuxK(Revival):
    """An auxiliary loss in which each token's largest dead latents reconstruct the residual.

    Args:
        k: The number of dead latents per token; by default d_in / 2.
        weight: The loss's coefficient.

    Raises:
        ValueError: If `k` or `weight` is not positive.
    """

    k: int | None = None
    weight: float = 1 / 32

    def __post_init__(self) -> None:
        self._check_numbers("k", whole=True)
        self._check_numbers("weight")

    def error(self, dead: DeadLatentWeights, x: Inputs, residual: Residual) -> Tensor:
        z = dead.scores(x)
        k = self.k or max(1, x.shape[1] // 2)
        # With no positive score, as is usual for dead ReLU latents, ReLU passes no gradient.
        f = torch.where(z.detach().amax(1, keepdim=True) > 0, z.relu(), F.softplus(z))
        if k < z.shape[1]:
            f = f * torch.zeros_like(z).scatter_(1, z.detach().topk(k, sorted=False).indices, 1)
        return F.mse_loss(dead.decode(f), residual, reduction="sum") / len(x)

    def scale(self, error: Tensor, reconstruction: Tensor, dead_fraction: Tensor) -> Tensor:
        return torch.full_like(error, self.weight)


@dataclass(frozen=True)
class Resample(Revival):
    """Reinitializes dead latents from badly reconstructed tokens.

    Args:
        times: The number of resamplings, evenly spaced over the first 70% of the run.

    Raises:
        ValueError: If `times` is not a positive integer.
    """

    times: int = 4

    def __post_init__(self) -> None:
        self._check_numbers("times", whole=True)

    def resets_at(self, step: int, steps: int) -> bool:
        interval = max(1, steps * 7 // (10 * self.times))
        return step % interval == 0 and step <= min(self.times * interval, steps - 1)

    def reset(self, sae: SAE, dead: Tensor, x: Inputs, r: Residual, rng: torch.Generator) -> None:
        weights = r.square().sum(1).cpu().double().square() + 1e-300
        token_indices = weights.multinomial(len(dead), len(dead) > len(weights), generator=rng).to(
            x.device
        )
        norms = sae.W_enc.norm(dim=0)
        live_norm = (norms.sum() - norms[dead].sum()) / max(1, sae.d_sae - len(dead))
        sae.W_enc.T[dead] = 0.2 * live_norm * F.normalize(x[token_indices])
        sae.W_dec[dead] = F.normalize(r[token_indices])
        sae.b_enc[dead] = 0
        if not sae.activation.penalised:
            return
        for name, extra in sae.extras.items():
            if extra.shape == (sae.d_sae,):
                extra[dead] = 0 if name in sae.activation.scales_with_latents else extra.median()
        # Without a threshold, each would be active on half of all tokens, and the run diverges.
        z = sae.pre_activations(x[:1024])
        f = sae.apply_activation(z)
        mean_count = (f.count_nonzero() - f[:, dead].count_nonzero()) / sae.d_sae
        thresholds = z[:, dead].topk(min(int(mean_count) + 2, len(z)), dim=0).values[-1].relu()
        sae.activation.raise_bar(sae, torch.zeros_like(sae.b_enc).index_copy_(0, dead, thresholds))


def ghost_loss(
    sae: SAE,
    x: Float[Tensor, "... d_in"],
    dead: Bool[Tensor, " d_sae"],
    *,
    target: Float[Tensor, "... d_out"] | None = None,
    form: GhostGrads = GhostGrads.published(),  # noqa: B008 (frozen)
) -> Float[Tensor, ""]:
    """Compute the ghost term for a custom loss whose reconstruction part sums over dimensions.

    Args:
        sae: An SAE on raw activations.
        x: Its input.
        dead: A boolean mask of the dead latents.
        target: The activations that a transcoder predicts.
        form: By default the published form; `GhostGrads()` is the one that `train` uses.

    Returns:
        A scalar whose gradient reaches only the dead latents' weights.

    Raises:
        ValueError: If `dead` is not a [d_sae] mask, a transcoder has no `target`, or the SAE has
            `normalize`.
    """
    if not isinstance(dead, Tensor) or dead.dtype != torch.bool or dead.shape != (sae.d_sae,):
        raise ValueError(f"dead must be a boolean tensor of shape [d_sae={sae.d_sae}].")
    if target is None and sae.target_hook is not None:
        raise ValueError("For a transcoder, pass the activations that it predicts as target=.")
    if sae.normalize:
        raise ValueError("ghost_loss needs an SAE on raw activations, not one with normalize.")
    dtype = torch.promote_types(sae.W_enc.dtype, torch.float32)
    index = dead.to(sae.b_enc.device).nonzero()[:, 0]
    if len(index) == 0:
        return sae.b_enc[index].sum().to(dtype)
    with torch.no_grad():
        centred = sae.prepare_input(x).reshape(-1, sae.d_in)
        residual = ((x if target is None else target).to(dtype) - sae(x)).reshape(-1, sae.d_out)
    error = form.error(DeadLatentWeights.from_sae(sae, index, dtype), centred, residual)
    fraction = residual.new_tensor(len(index) / sae.d_sae)
    return error * form.scale(error.detach(), residual.square().sum(1).mean(), fraction)
