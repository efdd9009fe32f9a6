"""Pre-activations, and the three ways in which an activation can select from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.ops.backend import StaticBackend, get_backend
from hooked_sae.ops.cpu import selection
from hooked_sae.ops.dense import PackedLinear
from hooked_sae.ops.indices import Entries
from hooked_sae.ops.latents import DenseLatents, Latents, SparseLatents
from hooked_sae.ops.pattern import Encode, SparsityPattern

MAX_SPARSE_DENSITY = {"cpu": 0.05, "cuda": 0.02}
"""By device type. Other accelerators lack some sparse operations, and use the dense path."""


def is_sparse_faster(l0: float, d_sae: int, device: torch.device) -> bool:
    """Return whether the sparse path is faster at a mean of `l0` active latents per token.

    The rule is fixed: a choice by timing would make two identical runs differ in rounding.
    """
    return l0 < MAX_SPARSE_DENSITY.get(device.type, 0) * d_sae


class Scores(ABC):
    """The pre-activations z of a batch. Only positive scores are ever selected."""

    selected_count: Int[Tensor, ""] | None = None
    """After `above` with a fixed capacity: the number of entries that it needed."""

    @abstractmethod
    def top(self, k: int) -> Latents:
        """Select each token's `k` largest scores."""

    @abstractmethod
    def above(self, threshold: Tensor | None = None) -> Latents:
        """Select the scores above `threshold`: a scalar, one per latent, or by default zero."""

    @abstractmethod
    def batch_top(self, k: int, guess: Float[Tensor, ""]) -> Latents:
        """Select the batch's `k` * tokens largest scores. A `guess` under the cutoff is faster."""


@dataclass(frozen=True)
class EncoderMode:
    """How the scores are computed and stored."""

    compute_dtype: torch.dtype = torch.float32
    is_sparse: bool = True
    k_limit: Int[Tensor, ""] | None = None
    """On a static backend, caps the `k` of `top` and `batch_top` without changing their shapes."""
    capacity: int | None = None
    """On a static backend, the entry count of `above`; the caller must check `selected_count`.
    With None, `above` synchronizes to count the entries, or is dense if it needs no gradient."""

    def build_scores(
        self, x: Float[Tensor, "tokens d_in"], W: Float[Tensor, "latents d_in"], b: Tensor
    ) -> Scores:
        """Return the scores `x @ W.T + b`."""
        if not self.is_sparse:
            z = F.linear(*(tensor.to(self.compute_dtype) for tensor in (x, W, b)))
            return DenseScores(z.to(W.dtype), self.compute_dtype, self.k_limit)
        return (_StaticScores if get_backend(x.device).IS_STATIC else _CPUScores)(x, W, b, self)

    def to_dense(self) -> Self:
        return replace(self, is_sparse=False)


@dataclass
class DenseScores(Scores):
    z: Float[Tensor, "tokens latents"]
    compute_dtype: torch.dtype
    k_limit: Int[Tensor, ""] | None = None

    def top(self, k: int) -> Latents:
        return self._select_largest(self.z, k, 1)

    def above(self, threshold: Tensor | None = None) -> Latents:
        z = self.z if threshold is None else self.z * (self.z > threshold)
        return DenseLatents(z.relu(), self.compute_dtype)

    def batch_top(self, k: int, guess: Tensor) -> Latents:
        return self._select_largest(self.z.flatten(), k, len(self.z))

    def _select_largest(self, z: Tensor, k: int, token_count: int) -> Latents:
        values, indices = z.topk(k * token_count, sorted=self.k_limit is not None)
        if self.k_limit is not None:
            ranks = torch.arange(k * token_count, device=z.device)
            values = values * (ranks < self.k_limit * token_count)
        selected = torch.zeros_like(z).scatter_(-1, indices, values.relu())
        return DenseLatents(selected.view_as(self.z), self.compute_dtype)


@dataclass
class _SparseScores(Scores):
    """Computes scores in blocks of tokens without autograd; only selected ones get a gradient."""

    x: Float[Tensor, "tokens d_in"]
    W: Float[Tensor, "latents d_in"]
    b: Float[Tensor, " latents"]
    mode: EncoderMode

    def above(self, threshold: Tensor | None = None) -> Latents:
        return self._attach_gradient(self._select_above(threshold))

    @abstractmethod
    def _select_positive(self, bias: Tensor) -> Entries: ...

    def _select_above(self, threshold: Tensor | None) -> Entries:
        if threshold is None:
            return self._select_positive(self.b.detach())
        # Subtracted before the matmul's rounding to bfloat16, which is finest near zero.
        threshold = threshold.detach().relu().expand_as(self.b)
        rows, columns, excess = self._select_positive(self.b.detach() - threshold)
        return Entries(rows, columns, excess.addcmul(threshold.gather(0, columns), excess.sign()))

    @property
    def _block_size(self) -> int:
        return max(256, get_backend(self.x.device).SCORES_PER_BLOCK // len(self.W) // 64 * 64)

    @torch.no_grad()
    def _select_by_block(self, select: Callable[[Tensor], Entries], bias: Tensor) -> Entries:
        linear, size = PackedLinear(self.W, bias, self.mode.compute_dtype), self._block_size
        blocks = [select(linear(x)) for x in self.x.split(size)]
        rows, columns, values = blocks[0]
        if len(blocks) > 1:
            rows = torch.cat([block.rows + index * size for index, block in enumerate(blocks)])
            columns = torch.cat([block.columns for block in blocks])
            values = torch.cat([block.values for block in blocks])
        return Entries(rows, columns, values.to(self.W.dtype))

    def _attach_gradient(self, entries: Entries) -> Latents:
        pattern = SparsityPattern(entries, (len(self.x), len(self.W)))
        return SparseLatents(Encode.apply(entries.values, pattern, self.x, self.W, self.b), pattern)


class _CPUScores(_SparseScores):
    def top(self, k: int) -> Latents:
        entries = self._select_by_block(lambda z: selection.select_top_k(z, k), self.b)
        return self._attach_gradient(entries)

    def batch_top(self, k: int, guess: Tensor) -> Latents:
        count = k * len(self.x)
        entries = self._select_above(guess)
        while len(entries.values) < count and guess > 0:
            guess = (guess - 0.5 * guess.clamp(min=0.2)).relu()
            entries = self._select_above(guess)
        values = entries.values
        is_selected = torch.zeros_like(values, dtype=torch.bool)
        is_selected[values.topk(min(count, len(values)), sorted=False).indices] = True
        indices = is_selected.nonzero()[:, 0]
        return self._attach_gradient(Entries(*(t.index_select(0, indices) for t in entries)))

    def _select_positive(self, bias: Tensor) -> Entries:
        return self._select_by_block(selection.select_positive, bias)


class _StaticScores(_SparseScores):
    @property
    def _backend(self) -> StaticBackend:
        return cast(StaticBackend, get_backend(self.x.device))

    def top(self, k: int) -> Latents:
        select, limit = self._backend.select_top_k, self.mode.k_limit
        return self._attach_gradient(self._select_by_block(lambda z: select(z, k, limit), self.b))

    def batch_top(self, k: int, guess: Tensor) -> Latents:
        capacity, limit = k * len(self.x), self.mode.k_limit
        count = self.x.new_full((), capacity, dtype=torch.long)
        if limit is not None:
            count = count.minimum(limit * len(self.x))

        def select(z: Tensor) -> Entries:
            return self._backend.select_batch_top_k(z, min(capacity, z.numel()), count, guess)

        return self._attach_gradient(self._merge(self._select_by_block(select, self.b), select))

    def above(self, threshold: Tensor | None = None) -> Latents:
        if self.mode.capacity is None and not torch.is_grad_enabled():
            return self.mode.to_dense().build_scores(self.x, self.W, self.b).above(threshold)
        return super().above(threshold)

    def _select_positive(self, bias: Tensor) -> Entries:
        counts = []

        def select(z: Tensor) -> Entries:
            capacity = self.mode.capacity or max(1, int((z > 0).sum()))
            entries, count = self._backend.select_positive(z, capacity)
            counts.append(count)
            return entries

        entries = self._select_by_block(select, bias)
        if self.mode.capacity is not None:
            self.selected_count = torch.stack(counts).sum()
        return self._merge(entries, select)

    def _merge(self, candidates: Entries, select: Callable[[Tensor], Entries]) -> Entries:
        """Select again among all the blocks' `candidates`, which also moves the padding last."""
        if len(self.x) <= self._block_size:
            return candidates
        _, indices, values = select(candidates.values[None])
        rows, columns = (t.index_select(0, indices) for t in (candidates.rows, candidates.columns))
        is_padding = values == 0
        return Entries(
            rows.masked_fill(is_padding, len(self.x)), columns.masked_fill(is_padding, 0), values
        )
