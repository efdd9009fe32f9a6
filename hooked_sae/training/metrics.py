"""Sums the steps' metrics on the device until the history reads them."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor


class MetricAccumulator:
    def __init__(self, sums: dict[str, Tensor]) -> None:
        self._sums = sums

    def state_dict(self) -> dict[str, Tensor]:
        return self._sums

    def add_step(
        self,
        metrics: dict[str, Float[Tensor, ""]],
        is_enabled: Bool[Tensor, ""],
        is_non_finite: Bool[Tensor, ""],
    ) -> None:
        metrics = metrics | {"steps": is_enabled.float()}
        if "revival" in metrics:
            metrics["revival_mse"] = metrics["mse"]
        values = torch.where(is_enabled, torch.stack(list(metrics.values())), 0)
        increments = dict(zip(metrics, values, strict=True)) | {"skipped": is_non_finite.float()}
        for name in increments:
            if name not in self._sums:
                self._sums[name] = values.new_zeros(())
        torch._foreach_add_([self._sums[name] for name in increments], list(increments.values()))

    def pop_skipped_count(self) -> int:
        """Return and reset the number of steps that were not finite."""
        skipped = int(self._sums["skipped"])
        self._sums["skipped"].zero_()
        return skipped

    def pop_means(self) -> dict[str, float]:
        """Return the means since the last call."""
        totals = {name: total for name, total in sorted(self._sums.items()) if name != "skipped"}
        sums = dict(zip(totals, torch.stack(list(totals.values())).tolist(), strict=True))
        torch._foreach_zero_(list(totals.values()))
        steps, variance = max(sums.pop("steps"), 1), sums.pop("variance")
        means = {"fvu": sums["mse"] / variance if variance else math.nan}
        revival, mse = sums.pop("revival", 0), sums.pop("revival_mse", 0)
        if mse:
            means["revival_ratio"] = revival / mse
        return means | {name: total / steps for name, total in sums.items()}
