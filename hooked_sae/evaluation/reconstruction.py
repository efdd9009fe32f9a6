"""Sparsity and reconstruction, pooled over batches in float64."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.evaluation.readback import ReadbackQueue
from hooked_sae.sae.module import SAE

OUTLIER_NORM_RATIO = 5
"""An outlier token's norm is over this many times the median norm of the first batch."""
DENSE_THRESHOLD = 0.1


class _Moments:
    """Weighted sums for the squared error and for the variance about the global mean."""

    def __init__(self, origin: Tensor) -> None:
        self.origin = origin  # Subtracted before summing, to avoid catastrophic cancellation.
        self._sums = torch.zeros(3, dtype=torch.float64)
        self.token_count, self.squared_error, self.squared_norms = self._sums  # Views.
        self.total = self._sums.new_zeros(len(origin))

    def add_tokens(
        self, queue: ReadbackQueue, shifted: Tensor, terms: Tensor, weights: Tensor
    ) -> None:
        """`terms` is [3, tokens]: ones, squared errors, and the squared norms of `shifted`."""
        queue.enqueue(terms * weights, lambda host: self._sums.add_(host.double().sum(1)))
        queue.enqueue((weights[None] @ shifted)[0], self.total.add_)

    @property
    def variance(self) -> Tensor:
        return self.squared_norms - self.total.square().sum() / self.token_count

    @property
    def mean(self) -> Tensor:
        return self.origin + (self.total / self.token_count).to(self.origin)


class ReconstructionStatistics:
    def __init__(self, sae: SAE, queue: ReadbackQueue | None = None) -> None:
        self.sae, self._queue = sae, queue or ReadbackQueue()
        self.counts = torch.zeros(sae.d_sae, dtype=torch.long, device=sae.W_enc.device)
        self._norms = torch.zeros(2, dtype=torch.float64)
        self._outlier_norm: Tensor | None = None

    @torch.no_grad()
    def add_batch(
        self, x: Float[Tensor, "tokens d_in"], y: Float[Tensor, "tokens d_out"]
    ) -> Int[Tensor, " tokens"]:
        """Return how many latents are active on each token, without synchronizing."""
        size = get_chunk_token_count(self.sae)
        return torch.cat(list(map(self._add_chunk, x.split(size), y.split(size))))

    def _add_chunk(self, x: Tensor, y: Tensor) -> Tensor:
        x = x.to(self.sae.W_enc.device)
        f = self.sae.compute_latents(x)
        y_hat = self.sae.compute_output(f.decode(self.sae.W_dec), x)
        dtype = torch.promote_types(y_hat.dtype, torch.float32)
        y, y_hat = y.to(y_hat.device, dtype), y_hat.to(dtype)
        norms = y.norm(dim=1)
        if self._outlier_norm is None:
            self._outlier_norm = OUTLIER_NORM_RATIO * norms.median()
            self.all, self.inliers = _Moments(y.mean(0)), _Moments(y.mean(0))
        shifted, ones, queue = y - self.all.origin, torch.ones_like(norms), self._queue
        terms = torch.stack([ones, (y - y_hat).square().sum(1), shifted.square().sum(1)])
        self.all.add_tokens(queue, shifted, terms, ones)
        self.inliers.add_tokens(queue, shifted, terms, (norms <= self._outlier_norm).to(dtype))
        queue.enqueue(torch.stack([y_hat.norm(dim=1).sum(), norms.sum()]), self._norms.add_)
        self.counts += f.count_by_latent()
        return f.count_by_token()

    def compute_metrics(self) -> dict[str, Any]:
        self._queue.flush()
        tokens = int(self.all.token_count)
        return {
            "tokens": tokens,
            "l0": int(self.counts.sum()) / tokens,
            "mse": float(self.all.squared_error / tokens),
            "fvu": float(self.all.squared_error / self.all.variance),
            "fvu_without_outliers": float(self.inliers.squared_error / self.inliers.variance),
            "outlier_variance": float(1 - self.inliers.variance / self.all.variance),
            "norm_ratio": float(self._norms[0] / self._norms[1]),
            **_summarize_density(self.counts.cpu() / tokens),
        }


def combine_metrics(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Combine several SAEs' metrics. Ratios are averaged, or the largest site would dominate."""
    combined = {
        "tokens": results[0]["tokens"],
        **_summarize_density(torch.cat([p["density"] for p in results])),
    }
    combined |= {name: sum(result[name] for result in results) for name in ("l0", "mse")}
    ratio_names = results[0].keys() - combined.keys()
    return combined | {
        name: sum(result[name] for result in results) / len(results) for name in ratio_names
    }


def _summarize_density(density: Float[Tensor, " d_sae"]) -> dict[str, Any]:
    return {
        "dead_fraction": float((density == 0).double().mean()),
        "dense_fraction": float((density > DENSE_THRESHOLD).double().mean()),
        "density": density,
    }


def get_chunk_token_count(sae: SAE) -> int:
    """Return a token count whose pre-activations fit in memory for any `sae.d_sae`."""
    return max(128, (2**26 if sae.W_enc.is_cpu else 2**28) // sae.d_sae)


@torch.no_grad()
def compute_reconstruction(
    sae: SAE, x: Float[Tensor, "tokens d_in"]
) -> Float[Tensor, "tokens d_out"]:
    chunks = x.to(sae.W_enc.device).split(get_chunk_token_count(sae))
    return torch.cat(
        [
            sae.compute_output(sae.compute_latents(chunk).decode(sae.W_dec), chunk)
            for chunk in chunks
        ]
    )
