"""Reading a corpus one window at a time, from a serializable cursor."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hooked_sae.data import documents
from hooked_sae.data.documents import Document, split_document, to_bytes
from hooked_sae.data.shards import BLOCK_BYTES, Shard
from hooked_sae.data.text import Text, open_shards
from hooked_sae.models.special_tokens import TokenIds

WINDOW_CHARS = 2**25  # Approximate characters that are loaded and shuffled together: 8M tokens.
_MAX_SCAN_BYTES = 2**33  # The most that is decompressed and skipped to sample one window.
_MAX_DOCUMENT_CHARS = 2**18  # Longer text, such as a book, counts as several documents.
_MAX_OPEN_SHARDS = 16
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

Passages = list[tuple[int, Document]]  # Each with its document's index in the window.
Cursor = tuple[int, ...]
START_CURSOR: Cursor = (0,)


@dataclass(frozen=True)
class DataShard:
    """The subset of the data that one process reads."""

    rank: int = 0
    world_size: int = 1

    def select_items(self, items: Any) -> Any:
        return items[self.rank :: self.world_size]


UNSHARDED = DataShard()


@dataclass
class Window:
    documents: list[Document]  # In corpus order.
    next_cursor: Cursor | None  # None for the last window of an epoch.

    @cached_property
    def hashes(self) -> np.ndarray:
        return np.fromiter(map(xxhash.xxh3_64_intdigest, map(to_bytes, self.documents)), np.uint64)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.fromiter(map(documents.count_characters, self.documents), np.int64)

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.sort(self.hashes).tobytes())


def draw_even_permutation(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a low-discrepancy permutation: every slice of it covers `range(size)` evenly."""
    return ((np.arange(size) * _GOLDEN_RATIO + rng.random()) % 1).argsort().argsort()


class Corpus:
    """`first_window` is read with seed 0, so nothing derived from it depends on `seed`."""

    def __init__(
        self,
        text: Text,
        tokenizer: Any,
        special: TokenIds,
        seed: int,
        out: Path | None = None,
        select_shards: Callable[[list[Shard]], list[Shard]] = list,
    ) -> None:
        self.text, self.special_tokens, self.seed = text, special, 0
        shards, self.file_bytes = open_shards(text, tokenizer, out)
        self.shards = select_shards(shards)
        self._sampler = _StratifiedSampler(self) if self._can_sample() else _RoundRobinSampler(self)
        self.first_window = self._sampler.read_first_window()
        self.seed, self.is_single_window = seed, self.first_window.next_cursor is None
        is_one_stream = isinstance(self._sampler, _RoundRobinSampler) and len(self.shards) == 1
        self._starts_with_first_window = seed == 0 or is_one_stream

    def _can_sample(self) -> bool:
        if any(shard.size is None for shard in self.shards):
            return False
        total_bytes, scan_bytes = sum(shard.size or 0 for shard in self.shards), 0.0
        for shard in (shard for shard in self.shards if shard.is_sequential):
            # A shard of known length is opened only for windows that have a block in it.
            blocks = shard.block_count
            probability = 1 if blocks is None else min(1, blocks * WINDOW_CHARS / total_bytes)
            scan_bytes += probability * (shard.size or 0)
        if scan_bytes > _MAX_SCAN_BYTES and len(self.shards) < _MAX_OPEN_SHARDS:
            warnings.warn(
                f"{self.text.name} is too large to sample while it is compressed, so it is read "
                "in order. If it is sorted, decompress it or split it into many files.",
                stacklevel=2,
            )
        return scan_bytes <= _MAX_SCAN_BYTES

    def can_partition(self, data_shard: DataShard) -> bool:
        """Return whether each process can read a disjoint subset, rather than everything."""
        return not self.is_single_window and self._sampler.max_ranks >= data_shard.world_size > 1

    def read_window(self, epoch: int, cursor: Cursor, data_shard: DataShard) -> Window:
        if self.can_partition(data_shard):
            return self._sampler.read_window(epoch, cursor, data_shard)
        is_first = (epoch, cursor) == (0, START_CURSOR) and self._starts_with_first_window
        if self.is_single_window or is_first:
            return self.first_window
        return self._sampler.read_window(epoch, cursor, UNSHARDED)

    def read_documents(self, shard: Shard, indices: Iterable[int]) -> Iterator[list[Document]]:
        """Yield the blocks at `indices`, without blank rows and with long documents split."""
        text = self.text
        for block in shard.parse_blocks(
            indices, text.column, bool(text.roles), self.special_tokens
        ):
            nonblank = (document for document in block if document is not None)
            yield [piece for d in nonblank for piece in split_document(d, _MAX_DOCUMENT_CHARS)]


def _estimate_memory(block: list[Document]) -> int:
    """Include Python's object overhead, which dominates for a short document."""
    return sum(map(documents.count_characters, block)) + 100 * len(block)


class _StratifiedSampler:
    """Divides the corpus into equal strata, and assigns each window one block of every stratum.

    The cursor is the window's index.
    """

    def __init__(self, corpus: Corpus) -> None:
        *self._offsets, total_bytes = accumulate((s.size or 0 for s in corpus.shards), initial=0)
        self.corpus, self._block_count = corpus, max(1, total_bytes // BLOCK_BYTES)
        self._window_count = max(1, min(math.ceil(total_bytes / WINDOW_CHARS), self._block_count))

    @property
    def max_ranks(self) -> int:
        return self._block_count // self._window_count // 2

    def read_first_window(self) -> Window:
        """Shard sizes are estimates. If they prove far too small, increase the window count."""
        contents: list[Document] = []
        memory = 0
        for block in self._read_blocks(0, 0, UNSHARDED):
            contents += block
            is_first, memory = memory == 0, memory + _estimate_memory(block)
            if memory > 4 * max(WINDOW_CHARS, BLOCK_BYTES) and not is_first:
                self._window_count *= 4
                contents.clear()
                return self.read_first_window()
        return Window(contents, (1,) if self._window_count > 1 else None)

    def read_window(self, epoch: int, cursor: Cursor, data_shard: DataShard) -> Window:
        (window,) = cursor
        contents = list(chain.from_iterable(self._read_blocks(epoch, window, data_shard)))
        return Window(contents, (window + 1,) if window + 1 < self._window_count else None)

    def _read_blocks(
        self, epoch: int, window: int, data_shard: DataShard
    ) -> Iterator[list[Document]]:
        def iterate_indices(shard: Shard, first_block: int) -> Iterator[int]:
            stride = self._window_count
            for stratum in count(first_block // stride):
                # Consecutive windows take consecutive blocks, from a phase that varies by stratum.
                phase = xxhash.xxh3_64_intdigest(f"{self.corpus.seed} {epoch} {stratum}".encode())
                index = stratum * stride + (phase + window) % stride - first_block
                if shard.block_count is not None and index >= shard.block_count:
                    return
                if index >= 0 and stratum % data_shard.world_size == data_shard.rank:
                    yield index

        for shard, offset in zip(self.corpus.shards, self._offsets, strict=True):
            indices = iterate_indices(shard, offset // BLOCK_BYTES)
            if (first := next(indices, None)) is not None:
                yield from self.corpus.read_documents(shard, chain([first], indices))


class _RoundRobinSampler:
    """For data without random access: interleaves several shards, each read from its start.

    The cursor is the count of shards opened, then each open shard's index and next block.
    """

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.max_ranks = corpus, len(corpus.shards)
        self._readers: dict[tuple[int, int], Iterator[list[Document]]] = {}

    def read_first_window(self) -> Window:
        return self.read_window(0, START_CURSOR, UNSHARDED)

    def read_window(self, epoch: int, cursor: Cursor, data_shard: DataShard) -> Window:
        rng = np.random.default_rng([self.corpus.seed, epoch])
        order = data_shard.select_items(draw_even_permutation(len(self.corpus.shards), rng))
        opened_count, queue = cursor[0], list(zip(cursor[1::2], cursor[2::2], strict=True))
        contents: dict[int, list[Document]] = {}
        memory = 0
        while memory < WINDOW_CHARS and (queue or opened_count < len(order)):
            if len(queue) < _MAX_OPEN_SHARDS and opened_count < len(order):
                queue.append((int(order[opened_count]), 0))
                opened_count += 1
                continue
            shard, index = queue.pop(0)
            reader = self._readers.pop((shard, index), None) or self._open_reader(shard, index)
            if (block := next(reader, None)) is not None:
                queue.append((shard, index + 1))
                self._readers[shard, index + 1] = reader
                contents.setdefault(shard, []).extend(block)
                memory += _estimate_memory(block)
        self._readers = {key: self._readers[key] for key in queue if key in self._readers}
        has_more = queue or opened_count < len(order)
        next_cursor = (opened_count, *chain.from_iterable(queue)) if has_more else None
        return Window([d for shard in sorted(contents) for d in contents[shard]], next_cursor)

    def _open_reader(self, shard: int, index: int) -> Iterator[list[Document]]:
        for open_shard, position in self._readers:
            if open_shard == shard and position < index:  # A one-shot generator can skip ahead too.
                return islice(self._readers.pop((shard, position)), index - position, None)
        return self.corpus.read_documents(self.corpus.shards[shard], count(index))
