"""Variable-length token sequences, and padded batches of them with their masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

_MIN_FILL = 0.9
"""The minimum fraction of a batch that is not padding."""


def copy_to_device_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device`, without synchronizing on CUDA."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class MaskIndices:
    """The indices of a mask's True entries, computed on the host to avoid synchronization."""

    def __init__(self, mask: Bool[Tensor, "batch pos"]) -> None:
        self.mask, self._host_indices = mask, mask.flatten().nonzero()[:, 0]
        self._device_indices: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self._host_indices)

    def get_indices(self, device: torch.device) -> Int[Tensor, " indices"]:
        if device not in self._device_indices:
            self._device_indices[device] = copy_to_device_async(self._host_indices, device)
        return self._device_indices[device]

    def gather_values(self, x: Tensor) -> Tensor:
        """Gather [indices, ...] from [batch, pos, ...]."""
        return x.flatten(0, 1).index_select(0, self.get_indices(x.device))

    def scatter_values(self, x: Tensor, values: Tensor) -> Tensor:
        """Return a copy of `x`, [batch, pos, width], with `values` at the indices."""
        values = values.to(x).expand(len(self), -1)
        return x.flatten(0, 1).index_copy(0, self.get_indices(x.device), values).view_as(x)


@dataclass(frozen=True)
class TokenBatch:
    """On the host, and padded on the right, where a causal model needs no attention mask."""

    ids: Int[Tensor, "batch pos"]
    attention_mask: Bool[Tensor, "batch pos"]
    counted: MaskIndices
    """The unmasked tokens: those used for training, evaluation and analysis."""
    index: np.ndarray
    """Each sequence's index in the source `RaggedSequences`."""

    @property
    def token_count(self) -> int:
        return int(self.attention_mask.sum())

    @cached_property
    def scored(self) -> MaskIndices:
        """The unmasked tokens that have a next token to predict."""
        has_next = torch.nn.functional.pad(self.attention_mask[:, 1:], (0, 1))
        return MaskIndices(self.counted.mask & has_next)


@dataclass(frozen=True)
class RaggedSequences:
    """Sequences concatenated without padding."""

    ids: Int[np.ndarray, " tokens"]
    counted: Bool[np.ndarray, " tokens"]
    lengths: Int[np.ndarray, " rows"]
    document: Int[np.ndarray, " rows"]
    """Each sequence's document index; -1 for a packed sequence."""
    offset: Int[np.ndarray, " rows"]
    """An unmasked token's position in its document minus its position in its sequence."""
    origin: Int[np.ndarray, " tokens"]
    """The index of each token's source text, also in a packed sequence."""

    @classmethod
    def concat_chunks(cls, chunks: Sequence[Self]) -> Self:
        if not chunks:
            empty = np.zeros(0, np.int64)
            return cls(empty, empty.astype(bool), empty, empty, empty, empty)
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in names))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> Int[np.ndarray, " rows"]:
        return self.lengths.cumsum() - self.lengths

    def __getitem__(self, rows: Any) -> Self:
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (lengths.cumsum() - lengths)
        tokens = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        metadata = (lengths, self.document[rows], self.offset[rows], self.origin[tokens])
        return type(self)(self.ids[tokens], self.counted[tokens], *metadata)

    @cached_property
    def segment_starts(self) -> Int[np.ndarray, " segments"]:
        """The offset of each segment: a run of tokens with one sequence and one `origin`."""
        return np.union1d(self.starts, np.flatnonzero(np.diff(self.origin)) + 1)

    def find_segments(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the index of the segment that contains each token."""
        return self.segment_starts.searchsorted(self.starts[rows] + positions, "right") - 1

    def list_segments(self, rows: np.ndarray) -> np.ndarray:
        """Return the index in `self` of each segment of `self[rows]`."""
        segments = self.segment_starts.searchsorted(np.arange(len(self.ids)), "right") - 1
        subset = replace(self, origin=segments)[rows]
        return subset.origin[subset.segment_starts]

    def take_prefix(self, tokens: int) -> Self:
        """Return the shortest prefix of sequences that has at least `tokens` tokens."""
        return self[: int(np.searchsorted(self.starts, tokens))]

    def build_batch(self, pad: int, index: np.ndarray | None = None) -> TokenBatch:
        """Return the sequences at `index` (by default all), padded with token id `pad`."""
        rows, index = (self, np.arange(len(self))) if index is None else (self[index], index)
        attention_mask = np.arange(rows.lengths.max()) < rows.lengths[:, None]
        ids, counted = np.full(attention_mask.shape, pad, np.int64), np.zeros_like(attention_mask)
        ids[attention_mask], counted[attention_mask] = rows.ids, rows.counted
        indices = MaskIndices(torch.from_numpy(counted))
        return TokenBatch(torch.from_numpy(ids), torch.from_numpy(attention_mask), indices, index)

    def iter_batches(self, tokens: int, pad: int) -> Iterator[TokenBatch]:
        """Yield each sequence once, grouped by length, in batches of up to `tokens` tokens."""
        order = np.lexsort((self.document, -self.lengths))
        while len(order):
            count = count_fitting_sequences(self.lengths[order[:tokens]], tokens)
            yield self.build_batch(pad, order[:count])
            order = order[count:]


def count_fitting_sequences(lengths: np.ndarray, tokens: int, min_fill: float = _MIN_FILL) -> int:
    """Return how many leading sequences, at least 1, fit in `tokens` with `min_fill` unpadded."""
    padded = np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)
    fits = (padded <= tokens) & (lengths.cumsum() >= min_fill * padded)
    return int(np.flatnonzero(fits).max(initial=0)) + 1
