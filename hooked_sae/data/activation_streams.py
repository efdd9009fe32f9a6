"""Streams of activations, extracted from a model or read from the user's tensors."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from hooked_sae.data.token_loader import LoaderState, TokenLoader
from hooked_sae.data.windows import DataShard
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.sites import ActivationBatch, Site
from hooked_sae.models.token_batches import TokenBatch, copy_to_device_async

_HEAD_SIZE = 2**17  # Activations read up front. The held-out split is drawn from these.


class ActivationSource(Protocol):
    widths: dict[Any, int]
    dtype: torch.dtype

    def read_chunk(self, state: LoaderState, /) -> tuple[ActivationBatch, LoaderState]:
        """Return the activations at `state`, and the next state."""


def extract_unmasked_activations(
    extractor: ActivationExtractor, batch: TokenBatch, sites: Sequence[Site] | None = None
) -> ActivationBatch:
    """Extract the activations of the unmasked tokens of `batch`."""
    activations = extractor.read_activations(
        copy_to_device_async(batch.ids, extractor.device), sites
    )
    return {site: batch.counted.gather_values(x) for site, x in activations.items()}


class ActivationStream:
    def __init__(self, extractor: ActivationExtractor, loader: TokenLoader) -> None:
        self.extractor, self.loader, self.dtype = extractor, loader, extractor.dtype
        self.widths: dict[Any, int] = {site: site.width for site in extractor.sites}

    def read_chunk(self, state: LoaderState) -> tuple[ActivationBatch, LoaderState]:
        batch, state = self.loader.read_batch(
            state, self.extractor.get_batch_size(self.loader.context)
        )
        return extract_unmasked_activations(self.extractor, batch), state


class TensorStream:
    """A tensor, or an iterable of tensors or of dicts of them, each shaped [..., width].

    A tenth of the first activations are held out.
    """

    dtype = torch.float32

    def __init__(self, data: Any, names: Sequence[str], shard: DataShard) -> None:
        if isinstance(data, str) or not hasattr(data, "__iter__"):
            raise TypeError("With model=None, data must be a tensor or an iterable of tensors.")
        self.names, self.data_shard = list(dict.fromkeys(names)), shard
        self._widths: dict[str, int] = {}
        is_in_memory = isinstance(data, Tensor | Mapping)
        self.data = _ShuffledChunks(self._to_batch(data)) if is_in_memory else data
        self._items, self._next_index = iter(self.data), 0
        items: list[ActivationBatch] = []
        size = 0
        while size < _HEAD_SIZE and (item := self._read_item(self._next_index)) is not None:
            items.append({name: x.clone() for name, x in item.items()})
            size += len(item[self.names[0]])
        if size < 2:
            raise ValueError(f"The data has {size} activations; training needs more.")
        self._has_tail, self._head_item_count = size >= _HEAD_SIZE, len(items)
        held_out_count = max(1, size // 10)
        held_out, training = _draw_permutation(size).tensor_split([held_out_count])
        head = {name: torch.cat([item[name] for item in items]) for name in self.names}
        self.sites = {name: Site(name, width=width) for name, width in self._widths.items()}
        self.widths: dict[Any, int] = {site: site.width for site in self.sites.values()}
        self.held_out = {self.sites[name]: x[held_out] for name, x in head.items()}
        self._head = {name: x[training] for name, x in head.items()}
        digest = xxhash.xxh3_64_hexdigest(head[self.names[0]][held_out].cpu().numpy().data)
        self.description = {"source": f"<{type(data).__name__}>", "digest": digest}

    def read_chunk(self, state: LoaderState) -> tuple[ActivationBatch, LoaderState]:
        item = self._read_item(state.offset) if state.offset and self._has_tail else None
        if item is not None:
            state = LoaderState(state.epoch, state.offset + 1)
        else:
            epoch = state.epoch + 1 if state.offset else state.epoch
            item, state = self._head, LoaderState(epoch, self._head_item_count)
        return {
            self.sites[name]: self.data_shard.select_items(x) for name, x in item.items()
        }, state

    def _read_item(self, index: int) -> ActivationBatch | None:
        if index < self._next_index:
            if isinstance(self.data, Iterator):
                raise ValueError(
                    "The activations are exhausted and can be read only once. Pass a list or "
                    "another reusable iterable as data, or train on fewer tokens."
                )
            self._items, self._next_index = iter(self.data), 0
        # If the iterator raises, the out-of-range index makes the next call restart it.
        skip_count, self._next_index = index - self._next_index, 2**62
        item = next(islice(self._items, skip_count, None), None)
        self._next_index = index + 1
        return None if item is None else self._to_batch(item)

    def _to_batch(self, item: Any) -> ActivationBatch:
        tensors = item if isinstance(item, Mapping) else {self.names[0]: item}
        batch = {}
        for name in self.names:
            x = tensors.get(name)
            if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim == 0:
                raise TypeError(
                    f"With model=None, each item must be a float tensor or a dict of them by hook "
                    f"name, but for {name!r} there is {x!r:.60}."
                )
            if x.shape[-1] != (width := self._widths.setdefault(name, x.shape[-1])):
                raise ValueError(f"{name!r} changed width from {width} to {x.shape[-1]}.")
            batch[name] = x.detach().reshape(-1, width).to(self.dtype)
        if len({len(x) for x in batch.values()}) > 1:
            raise ValueError(f"The tensors for {self.names} must have the same number of rows.")
        return batch


def _draw_permutation(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


class _ShuffledChunks:
    """In-memory tensors, whose rows may be sorted, as chunks in a fixed random order."""

    def __init__(self, batch: ActivationBatch) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[ActivationBatch]:
        for indices in _draw_permutation(len(next(iter(self.batch.values())))).split(8192):
            yield {name: x[indices] for name, x in self.batch.items()}
