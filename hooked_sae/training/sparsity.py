"""Controls the sparsity coefficient so that L0 meets its target."""

from dataclasses import dataclass

from jaxtyping import Bool, Float
from torch import Tensor

from hooked_sae.sae.module import SAE

_COEFFICIENT_GAIN, _THRESHOLD_GAIN = 0.05, 0.02
"""The change per step in the log of the coefficient, and in the threshold."""


@dataclass
class SparsityController:
    coefficient: Float[Tensor, ""]
    l0: Float[Tensor, ""]
    """Of the last batch."""
    latent_scale: float
    """The magnitude of a typical active latent."""
    steps: int

    def state_dict(self) -> dict[str, Tensor]:
        return {"sparsity_coefficient": self.coefficient, "l0": self.l0}

    def update_coefficient(
        self,
        sae: SAE,
        l0: Float[Tensor, ""],
        target_l0: Float[Tensor, ""],
        dead: Bool[Tensor, " d_sae"],
        is_enabled: Bool[Tensor, ""],
    ) -> None:
        """The threshold corrects L0 immediately, and the coefficient removes a persistent error."""
        self.l0.copy_(l0)
        activation = sae.activation
        if not (activation.penalised and activation.target_l0):
            return
        gain = min((2000 / self.steps) ** 0.4, 3)  # Higher in a short run.
        log_ratio = (l0 / target_l0).log().clamp(-1, 1) * is_enabled
        self.coefficient.mul_((_COEFFICIENT_GAIN * gain * log_ratio).exp()).clamp_(1e-6, 1e6)
        activation.raise_bar(sae, _THRESHOLD_GAIN * gain * self.latent_scale * log_ratio * ~dead)
