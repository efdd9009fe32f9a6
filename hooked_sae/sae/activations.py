"""Activations: the selection of scores, their transformation into latents, and the penalty."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.ops import Latents, Scores
from hooked_sae.sae.options import Option

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE

DEFAULT_L0 = 32


@dataclass
class LossInputs:
    """One batch's forward pass, in training units: the selected scores `z` and the latents `f`."""

    sae: "SAE"
    target: Float[Tensor, "tokens d_out"]
    offset: Float[Tensor, "... d_out"]
    """The part of the output that the latents do not write: b_dec, and a transcoder's skip."""
    z: Latents
    f: Latents


@dataclass(frozen=True)
class Activation(Option):
    """The base class of activations. It is a ReLU without a penalty; see docs/extending.md."""

    scales_with_latents: ClassVar[tuple[str, ...]] = ()
    """The tensors of `extras` that are measured in the same units as the latents."""
    penalised: ClassVar[bool] = False
    """Whether sparsity comes from a weighted penalty rather than from the selection."""
    whole_batch: ClassVar[bool] = False
    """Whether a token's selection in training depends on the other tokens."""
    affords_dense: ClassVar[bool] = False
    """Whether some latents start on principal directions. An L1 penalty would suppress them."""

    @property
    def target_l0(self) -> float | None:
        """The target mean count of active latents: by default the field `l0` or `k`."""
        return getattr(self, "l0", None) or getattr(self, "k", None)

    @property
    def fixed_weight(self) -> float | None:
        """The sparsity coefficient, if it is not controlled: by default the field `l1`."""
        return getattr(self, "l1", None)

    def extras(self, d_sae: int) -> dict[str, Tensor]:
        """Return the initial `sae.extras` for `d_sae` latents. Adam trains those with gradients."""
        return {}

    def select(self, scores: Scores, sae: "SAE", training: bool) -> Latents:
        """Return the entries selected from `scores`. `training` is False outside of a step."""
        return scores.above()

    def fire(self, z: Latents, sae: "SAE") -> Latents:
        """Return the latents, given the selected scores `z`."""
        return z

    def losses(self, batch: LossInputs, weight: Tensor) -> dict[str, Tensor]:
        """Return named terms to add to the reconstruction loss.

        Args:
            batch: The forward pass. Decoder rows have unit norm in it.
            weight: The current sparsity coefficient.
        """
        return {}

    def raise_bar(self, sae: "SAE", amount: Tensor) -> None:
        """Increase the threshold of `sae` in place by `amount`: a scalar or [d_sae] scores."""
        sae.b_enc.sub_(amount)

    def after_step(self, sae: "SAE", weakest: Float[Tensor, ""]) -> None:
        """Update `sae` after a step. With `whole_batch`, `weakest` is the smallest active value."""


@dataclass(frozen=True)
class ReLU(Activation):
    """ReLU with an L1 penalty.

    Args:
        l0: The target mean count of active latents, to which the penalty is adjusted.
        l1: A fixed coefficient of the penalty, in training units.

    Raises:
        ValueError: If both are specified, or either is out of range.
    """

    l0: float | None = None
    l1: float | None = None
    penalised = True

    def __post_init__(self) -> None:
        if self.l0 is not None and self.l1 is not None:
            raise ValueError("Give ReLU either l0, to control the penalty, or l1, to fix it.")
        self._check_numbers("l0")
        self._check_numbers("l1", zero=True)

    def losses(self, batch: LossInputs, weight: Tensor) -> dict[str, Tensor]:
        return {"sparsity": weight * batch.f.mean_sum()}


@dataclass(frozen=True)
class TopK(Activation):
    """Selects each token's largest scores, where they are positive.

    Args:
        k: The number of scores per token.

    Raises:
        ValueError: If `k` is not a positive integer.
    """

    k: int
    affords_dense = True

    def __post_init__(self) -> None:
        self._check_numbers("k", whole=True)

    def select(self, scores: Scores, sae: "SAE", training: bool) -> Latents:
        return scores.top(self.k)


@dataclass(frozen=True)
class BatchTopK(Activation):
    """Selects the batch's largest scores in training, and by a learned threshold afterwards.

    Args:
        k: The mean number of scores per token.

    Raises:
        ValueError: If `k` is not a positive integer.
    """

    k: int
    scales_with_latents = ("threshold",)
    whole_batch = True
    affords_dense = True

    def __post_init__(self) -> None:
        self._check_numbers("k", whole=True)

    def extras(self, d_sae: int) -> dict[str, Tensor]:
        return {"threshold": torch.zeros(d_sae)}

    def select(self, scores: Scores, sae: "SAE", training: bool) -> Latents:
        threshold = sae.extras["threshold"].detach()
        if training:
            return scores.batch_top(self.k, guess=0.9 * threshold.min())
        return scores.above(threshold)

    def raise_bar(self, sae: "SAE", amount: Tensor) -> None:
        sae.extras["threshold"].add_(amount.mean())

    def after_step(self, sae: "SAE", weakest: Tensor) -> None:
        sae.extras["threshold"].lerp_(weakest, 0.1)


@dataclass(frozen=True)
class JumpReLU(Activation):
    """A learned threshold per latent, with an L0 penalty.

    Args:
        l0: The target mean count of active latents.
        bandwidth: The width of the straight-through kernel, as a fraction of the mean threshold.

    Raises:
        ValueError: If either is not positive.
    """

    l0: float | None = None
    bandwidth: float = 0.4
    scales_with_latents = ("threshold",)
    penalised = True
    affords_dense = True

    def __post_init__(self) -> None:
        self._check_numbers("l0", "bandwidth")

    def extras(self, d_sae: int) -> dict[str, Tensor]:
        return {"threshold": torch.zeros(d_sae)}

    def select(self, scores: Scores, sae: "SAE", training: bool) -> Latents:
        # The threshold's gradient also comes from the entries just under it.
        return scores.above(
            sae.extras["threshold"] - (self._get_kernel_width(sae) / 2 if training else 0)
        )

    def fire(self, z: Latents, sae: "SAE") -> Latents:
        threshold = z.per_latent(sae.extras["threshold"])
        f = z.values * (z.values > threshold)
        if threshold.requires_grad and torch.is_grad_enabled():
            f = f + threshold.detach() * self._estimate_step(
                z, threshold, self._get_kernel_width(sae)
            )
        return z.with_values(f)

    def losses(self, batch: LossInputs, weight: Tensor) -> dict[str, Tensor]:
        z = batch.z
        threshold = z.per_latent(batch.sae.extras["threshold"])
        step = (batch.f.values > 0) + self._estimate_step(
            z, threshold, self._get_kernel_width(batch.sae)
        )
        return {"sparsity": weight * z.with_values(step).mean_sum()}

    def _get_kernel_width(self, sae: "SAE") -> Tensor:
        return self.bandwidth * sae.extras["threshold"].detach().mean().clamp(min=1e-3)

    def _estimate_step(self, z: Latents, threshold: Tensor, width: Tensor) -> Tensor:
        """Return zeros that carry the step function's estimated gradient to `threshold`."""
        is_near = ((z.values - threshold).abs() < width / 2) & (z.values > 0)
        return (threshold.detach() - threshold) * is_near / width

    def raise_bar(self, sae: "SAE", amount: Tensor) -> None:
        sae.extras["threshold"].add_(amount)

    def after_step(self, sae: "SAE", weakest: Tensor) -> None:
        sae.extras["threshold"].clamp_(min=0)


@dataclass(frozen=True)
class Gated(Activation):
    """A gate and a magnitude that share one encoder.

    Args:
        l0: The target mean count of active latents.

    Raises:
        ValueError: If `l0` is not positive.
    """

    l0: float | None = None
    scales_with_latents = ("b_mag",)
    penalised = True
    affords_dense = True

    def __post_init__(self) -> None:
        self._check_numbers("l0")

    def extras(self, d_sae: int) -> dict[str, Tensor]:
        return {"r_mag": torch.zeros(d_sae), "b_mag": torch.zeros(d_sae)}

    def fire(self, z: Latents, sae: "SAE") -> Latents:
        gain, bias = z.per_latent(sae.extras["r_mag"].exp()), z.per_latent(sae.extras["b_mag"])
        return z.with_values((gain * z.values + bias).relu() * (z.values > 0))

    def losses(self, batch: LossInputs, weight: Tensor) -> dict[str, Tensor]:
        gate_output = batch.z.decode(batch.sae.W_dec.detach()) + batch.offset.detach()
        return {
            "sparsity": weight * batch.z.mean_sum(),
            "gate": (gate_output - batch.target).square().sum(-1).mean(),
        }
