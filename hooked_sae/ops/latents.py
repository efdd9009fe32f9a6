"""A batch of latent values behind one interface, whether stored dense or sparse."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.ops.backend import StaticBackend, get_backend
from hooked_sae.ops.indices import Entries
from hooked_sae.ops.pattern import Decode, GatherByLatent, SparsityPattern


@dataclass
class Latents(ABC):
    """The selected entries of a [tokens, latents] matrix.

    Treat `values` elementwise. It is either a flat list of the selected entries, possibly padded
    with zeros, or the whole matrix with zeros elsewhere. A function of it must map zero to zero.
    """

    values: Tensor

    def with_values(self, values: Tensor) -> Self:
        """Return the same selection with other values."""
        return replace(self, values=values)

    def scale_gradient(self, weights: Float[Tensor, " tokens"]) -> Self:
        """Return the same values, with each token's gradient multiplied by its weight."""
        return self.with_values(_ScaleGradient.apply(self.values, weights, self))

    def mean_sum(self) -> Float[Tensor, ""]:
        """Return the mean over tokens of the sum over latents."""
        return self.values.sum() / self.token_count

    @property
    @abstractmethod
    def token_count(self) -> int: ...

    @abstractmethod
    def per_latent(self, vector: Float[Tensor, " latents"]) -> Tensor:
        """Broadcast one number per latent to the layout of `values`."""

    @abstractmethod
    def per_token(self, vector: Float[Tensor, " tokens"]) -> Tensor:
        """Broadcast one number per token to the layout of `values`."""

    @abstractmethod
    def count_by_latent(self) -> Int[Tensor, " latents"]:
        """Count the tokens on which each latent is active."""

    @abstractmethod
    def count_by_token(self) -> Int[Tensor, " tokens"]:
        """Count the latents that are active on each token."""

    @abstractmethod
    def to_entries(self) -> Entries:
        """Return the positive entries, sorted by latent and then by token. This synchronizes."""

    @abstractmethod
    def to_padded_entries(self, capacity: int) -> tuple[Entries, Int[Tensor, ""]]:
        """On a static backend, return entries by token and the true count of positive ones.

        The caller must discard values that are not positive. Those past `capacity` may be missing.
        """

    @abstractmethod
    def to_dense(self) -> Float[Tensor, "tokens latents"]: ...

    @abstractmethod
    def decode(self, W: Float[Tensor, "latents d"]) -> Float[Tensor, "tokens d"]: ...

    @abstractmethod
    def decode_prefixes(
        self, W: Float[Tensor, "latents d"], ends: Sequence[int]
    ) -> Float[Tensor, "prefixes tokens d"]:
        """Decode the first `end` latents, for each of `ends`. The last one is the latent count."""


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weights: Tensor, layout: Latents) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(weights)
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.layout.per_token(*ctx.saved_tensors), None, None


@dataclass
class DenseLatents(Latents):
    compute_dtype: torch.dtype

    @property
    def token_count(self) -> int:
        return len(self.values)

    def per_latent(self, vector: Tensor) -> Tensor:
        return vector

    def per_token(self, vector: Tensor) -> Tensor:
        return vector[:, None]

    def count_by_latent(self) -> Tensor:
        return self.values.count_nonzero(0)

    def count_by_token(self) -> Tensor:
        return self.values.count_nonzero(1)

    def to_entries(self) -> Entries:
        rows, columns = (self.values > 0).nonzero(as_tuple=True)
        entries = Entries(rows, columns, self.values[rows, columns])
        pattern = SparsityPattern(entries, (self.token_count, self.values.shape[1]))
        return SparseLatents(entries.values, pattern).to_entries()

    def to_padded_entries(self, capacity: int) -> tuple[Entries, Tensor]:
        backend = cast(StaticBackend, get_backend(self.values.device))
        return backend.select_positive(self.values.contiguous(), capacity)

    def to_dense(self) -> Tensor:
        return self.values

    def decode(self, W: Tensor) -> Tensor:
        return (self.values.to(self.compute_dtype) @ W.to(self.compute_dtype)).to(W.dtype)

    def decode_prefixes(self, W: Tensor, ends: Sequence[int]) -> Tensor:
        spans = pairwise([0, *ends])
        parts = [self.with_values(self.values[:, a:b]).decode(W[a:b]) for a, b in spans]
        return torch.stack(parts).cumsum(0)


@dataclass
class SparseLatents(Latents):
    pattern: SparsityPattern

    @property
    def token_count(self) -> int:
        return self.pattern.shape[0]

    def per_latent(self, vector: Tensor) -> Tensor:
        return GatherByLatent.apply(vector, self.pattern)

    def per_token(self, vector: Tensor) -> Tensor:
        return vector.gather(0, self.pattern.tokens)

    def count_by_latent(self) -> Tensor:
        return self.pattern.sum_by_latent((self.values != 0).float()).long()

    def count_by_token(self) -> Tensor:
        return self.pattern.sum_by_token((self.values != 0).float()).long()

    def to_entries(self) -> Entries:
        (latents, tokens, _), order = self.pattern.by_latent
        entries = Entries(tokens, latents, self.values.index_select(0, order))
        is_active = entries.values > 0
        return entries if is_active.all() else Entries(*(tensor[is_active] for tensor in entries))

    def to_padded_entries(self, capacity: int) -> tuple[Entries, Tensor]:
        entries = Entries(self.pattern.rows, self.pattern.columns, self.values)
        return entries, (self.values > 0).sum()

    def to_dense(self) -> Tensor:
        indices = (self.pattern.tokens, self.pattern.columns)
        zeros = self.values.new_zeros(self.pattern.shape)
        return zeros.index_put_(indices, self.values, accumulate=True)  # Padding repeats an index.

    def decode(self, W: Tensor) -> Tensor:
        return Decode.apply(self.values, self.pattern, W)

    def decode_prefixes(self, W: Tensor, ends: Sequence[int]) -> Tensor:
        # Each group of latents decodes to a separate row, so that every entry is read once.
        rows, columns, row_count = self.pattern.rows, self.pattern.columns, self.token_count
        groups = sum((columns >= end).long() for end in ends)
        shape = (len(ends) * row_count, len(W))
        rows = (groups * row_count + rows).masked_fill(rows == row_count, shape[0])
        rows, order = rows.sort(stable=True)
        entries = Entries(rows, columns.gather(0, order), self.pattern.scores.gather(0, order))
        parts = Decode.apply(self.values.gather(0, order), SparsityPattern(entries, shape), W)
        return parts.unflatten(0, (len(ends), row_count)).cumsum(0)
