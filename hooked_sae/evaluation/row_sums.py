"""Per-segment sums of a metric, and their standard errors and bootstrap intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri, stdtrit

_RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class RowSums:
    """Each segment's metric sum and token count. Both are zero for an unmeasured segment."""

    sums: Float[np.ndarray, " rows"]
    counts: Float[np.ndarray, " rows"]

    @property
    def token_count(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> np.float64:
        return self.sums.sum() / self.counts.sum()

    @property
    def standard_error(self) -> np.float64:
        """The standard error of `mean`, assuming that the measured segments are random."""
        return np.linalg.norm(self.sums - self.mean * self.counts) / self.counts.sum()


class Bootstrap:
    """Resamples clusters of documents, because the segments of one cluster are correlated."""

    def __init__(self, clusters: Int[np.ndarray, " rows"], token_counts: np.ndarray) -> None:
        self._is_measured = token_counts > 0
        self._cluster_index = np.unique(clusters[self._is_measured], return_inverse=True)[1]
        sizes = np.bincount(self._cluster_index, token_counts[self._is_measured])
        self.cluster_count = len(sizes)
        # Kish's effective sample size: a few long documents can hold most of the tokens.
        self._effective_count = max(2, sizes.sum() ** 2 / (sizes @ sizes))

    def draw_means(self, metrics: Sequence[RowSums]) -> Float[np.ndarray, "metrics draws"]:
        """Return each metric's observed mean, followed by its mean in each resample."""
        columns = [column for metric in metrics for column in (metric.sums, metric.counts)]
        table = np.stack(
            [np.bincount(self._cluster_index, c[self._is_measured]) for c in columns], 1
        )
        rng, n = np.random.default_rng(0), self.cluster_count
        multiplicities = (
            np.bincount(rng.integers(n, size=n), minlength=n) for _ in range(_RESAMPLE_COUNT)
        )
        totals = np.stack([table.sum(0), *(counts @ table for counts in multiplicities)])
        with np.errstate(invalid="ignore"):  # A resample can miss all of a baseline's sequences.
            return (totals[:, 0::2] / totals[:, 1::2]).T

    def compute_interval(self, draws: Float[np.ndarray, " draws"]) -> tuple[float, float]:
        """Return the 95% interval. Student's t widens it, as few clusters understate variance."""
        n, value, resampled = self._effective_count, draws[0], draws[1:][~np.isnan(draws[1:])]
        if len(resampled) == 0:
            return math.nan, math.nan
        widening = stdtrit(n - 1, 0.975) / ndtri(0.975) * math.sqrt(n / (n - 1))
        low, high = value + widening * (np.quantile(resampled, [0.025, 0.975]) - value)
        return float(low), float(high)
