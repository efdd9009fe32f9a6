"""Tracks dead latents: those that have been inactive for `dead_after` tokens."""

from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

MIN_USEFUL_DENSITY = 0.1
"""Relative to the mean latent's density."""


class DeadTracker:
    def __init__(self, dead_after: int, state: Mapping[str, Tensor]) -> None:
        self.dead_after = dead_after
        self.tokens_since_active: Int[Tensor, " d_sae"] = state["tokens_since_active"]
        self.ever_dead: Bool[Tensor, " d_sae"] = state["ever_dead"]
        self.density: Float[Tensor, " d_sae"] = state["density"]
        self.dead_indices: Int[Tensor, " dead"] = state["dead_indices"]
        """The latents that were dead at the last refresh. Revivals use only their rows."""
        self._is_listed = torch.zeros_like(self.ever_dead).index_fill_(0, self.dead_indices, True)
        self._padded_indices = self._sort_dead_first()

    @staticmethod
    def build_initial_state(density: Float[Tensor, " d_sae"]) -> dict[str, Tensor]:
        zeros = torch.zeros_like(density, dtype=torch.long)
        return {
            "tokens_since_active": zeros,
            "ever_dead": zeros.bool(),
            "density": density,
            "dead_indices": zeros.new_zeros(0),
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "tokens_since_active": self.tokens_since_active,
            "ever_dead": self.ever_dead,
            "density": self.density,
            "dead_indices": self.dead_indices,
        }

    @property
    def dead(self) -> Bool[Tensor, " d_sae"]:
        return self.tokens_since_active >= self.dead_after

    def record_batch(
        self, density: Float[Tensor, " d_sae"], token_count: int, is_enabled: Bool[Tensor, ""]
    ) -> None:
        """`density` is the fraction of a batch's tokens on which each latent was active."""
        silent_for = (self.tokens_since_active + token_count).mul_(density == 0)
        torch.where(is_enabled, silent_for, self.tokens_since_active, out=self.tokens_since_active)
        self.ever_dead |= self.dead
        self.density.lerp_(density, is_enabled * min(1.0, token_count / self.dead_after))

    def refresh_dead_indices(self) -> None:
        """This synchronizes with the device."""
        self.dead_indices = self._is_listed.copy_(self.dead).nonzero()[:, 0]
        self._padded_indices.copy_(self._sort_dead_first())

    def _sort_dead_first(self) -> Int[Tensor, " d_sae"]:
        return (~self._is_listed).byte().argsort(stable=True)

    def get_revival_inputs(
        self, capacity: int
    ) -> tuple[Int[Tensor, " capacity"], Bool[Tensor, " d_sae"]]:
        """Return `dead_indices` padded with other latents, and a mask of those still dead."""
        mask = self._is_listed & self.dead if capacity else self._is_listed
        return self._padded_indices[:capacity], mask

    def compute_metrics(self) -> dict[str, float]:
        revived = self.ever_dead & ~self.dead
        useful = self.density >= MIN_USEFUL_DENSITY * self.density.mean()
        masks = torch.stack([self.dead, self.ever_dead, revived, revived & useful])
        dead, *counts = masks.sum(1).tolist()
        names = ("died", "revived", "revived_useful")
        return {"dead_fraction": dead / len(revived), **dict(zip(names, counts, strict=True))}
