"""Shuffled token sequences, as a function of the seed and a serializable state."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from torch import Tensor

from hooked_sae.data import documents, windows
from hooked_sae.data.documents import CHARS_PER_TOKEN, split_document
from hooked_sae.data.held_out import HeldOutSplit, build_held_out_split
from hooked_sae.data.shards import Shard
from hooked_sae.data.text import Text
from hooked_sae.data.tokenization import SequenceBuilder, resolve_tokenization
from hooked_sae.data.windows import (
    START_CURSOR,
    UNSHARDED,
    Corpus,
    Cursor,
    DataShard,
    Passages,
    Window,
)
from hooked_sae.models.bridge import NO_USABLE_TOKENS, Model, get_model_device
from hooked_sae.models.special_tokens import get_special_token_ids, get_tokenization_config
from hooked_sae.models.token_batches import RaggedSequences, TokenBatch, count_fitting_sequences
from hooked_sae.sae.module import SAE
from hooked_sae.sae.tokenization_config import UNSET_TOKENIZATION, TokenizationConfig

_ShuffledWindow = tuple[Window, list[Passages]]  # Each group of passages is tokenized together.
SampleChunk = tuple[Window, Passages, RaggedSequences]  # `origin` is an index in the passages.

_PACKED_GROUP_CHARS = 2**17
_UNPACKED_GROUP_CHARS = 2**20  # Larger, so that each sequence has others of a similar length.
_PREFETCH_CHARS = 2**22  # Tokenized ahead on an accelerator.
_MAX_WORKERS = _PREFETCH_CHARS // _PACKED_GROUP_CHARS
_STRATUM_CHARS = 2**19
_LENGTH_BUCKETS = 16
_PROBE_TOKENS = 256


class LoaderState(NamedTuple):
    epoch: int = 0
    offset: int = 0
    group: int = 0
    cursor: Cursor = START_CURSOR
    digest: str = ""  # Of the window, to detect data that changed before a run resumed.

    @classmethod
    def from_json(cls, fields: Any) -> "LoaderState":
        epoch, offset, group, cursor, digest = fields
        return cls(epoch, offset, group, tuple(cursor), digest)


def open_token_loader(
    model: Model,
    data: Any,
    *,
    seed: int = 0,
    like: TokenizationConfig = UNSET_TOKENIZATION,
    share: DataShard = UNSHARDED,
    out: Path | None = None,
    select_shards: Callable[[list[Shard]], list[Shard]] = list,
) -> "TokenLoader":
    """Open `data`, excluding the directory `out`. Unset tokenization settings come from `like`."""
    text = data if isinstance(data, Text) else Text(data)
    corpus = Corpus(text, model.tokenizer, get_special_token_ids(model), seed, out, select_shards)
    if not corpus.first_window.documents:
        raise ValueError(f"{text.name} has no usable text: every row is blank or null.")
    config = resolve_tokenization(model, text.tokenization, like, corpus.first_window.documents)
    builder = SequenceBuilder(model, config, thread_safe=True, pack_chats=text.pack is True)
    # On a CPU, prefetching threads would only compete with the model's.
    return TokenLoader(corpus, builder, share, prefetch=get_model_device(model).type != "cpu")


def open_loader_for_saes(model: Model, saes: Sequence[SAE], data: Any) -> "TokenLoader":
    """Open `data` with the tokenization settings that `saes` were trained with."""
    explicit = data.tokenization if isinstance(data, Text) else UNSET_TOKENIZATION
    return open_token_loader(
        model,
        data,
        like=TokenizationConfig.merge_configs(
            [get_tokenization_config(model, s) for s in saes], explicit
        ),
    )


def count_workers() -> int:
    """Return the tokenization thread count: this process's fraction of the usable cores."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(2, core_count // process_count), _MAX_WORKERS)


class _Job[T]:
    """A cached call that starts immediately in `pool`, or on demand if `pool` is None."""

    def __init__(self, function: Callable[[], T], pool: ThreadPoolExecutor | None) -> None:
        self._function = cache(function)
        self._future = pool.submit(self._function) if pool else None

    @property
    def has_result(self) -> bool:
        return self._function.cache_info().currsize > 0

    def result(self) -> T:
        if self._future is not None and (error := self._future.exception()) is not None:
            self._future = None  # The next call retries.
            raise error
        return self._function()


class TokenLoader:
    def __init__(
        self, corpus: Corpus, builder: SequenceBuilder, data_shard: DataShard, prefetch: bool
    ) -> None:
        self.corpus, self.sequence_builder, self.data_shard = corpus, builder, data_shard
        self.tokenization, self.context, self.pad = builder.config, builder.context, builder.pad
        self.held_out: HeldOutSplit | None = None
        self.shuffle_index = 0  # Seeds each window's shuffle. Set it before the first batch.
        self._group_chars = _PACKED_GROUP_CHARS if self.tokenization.pack else _UNPACKED_GROUP_CHARS
        self._tokenizer_pool = ThreadPoolExecutor(count_workers()) if prefetch else None
        has_user_stream = any(s.runs_user_code and s.is_sequential for s in corpus.shards)
        self._reader_pool = ThreadPoolExecutor(1) if prefetch and not has_user_stream else None
        self._window_jobs: dict[tuple[int, Cursor], _Job[_ShuffledWindow]] = {}
        self._group_jobs: dict[tuple[int, Cursor, int], _Job[RaggedSequences]] = {}

    def sample_probe_ids(self) -> Int[Tensor, "sequences pos"]:
        """Return a few sequences for probing the model, identical in every process."""
        window = self.corpus.first_window
        indices = np.unique(window.hashes, return_index=True)[1][: max(8, self.context // 8)]
        passages = [split_document(window.documents[index], 2048)[0] for index in indices]
        sequences = self.sequence_builder.build_sequences(passages)
        sequences = sequences if len(sequences) else self.read_first_epoch(_PROBE_TOKENS)
        return sequences.take_prefix(_PROBE_TOKENS).build_batch(self.pad).ids

    def read_first_epoch(self, token_count: int) -> RaggedSequences:
        """Return about `token_count` tokens, or fewer if the data ends first."""
        return RaggedSequences.concat_chunks(list(self.iterate_first_epoch(token_count)))

    def iterate_first_epoch(self, token_count: int) -> Iterator[RaggedSequences]:
        """Yield the sequences of `read_first_epoch` incrementally."""
        return (sequences for _, _, sequences in self.iterate_sample(token_count))

    def hold_out(self) -> HeldOutSplit:
        """Exclude a held-out split from every epoch. Call this before the first batch."""
        can_split = self.sequence_builder.can_split
        self.held_out = build_held_out_split(self.corpus.first_window, can_split)
        return self.held_out

    def iterate_sample(self, token_count: int, is_held_out: bool = False) -> Iterator[SampleChunk]:
        """Yield about `token_count` tokens of the first epoch, or of the held-out split."""
        remaining = token_count
        for window, group in self._iterate_sample_groups(is_held_out):
            while group:
                # Unpacked sequences do not depend on their group, so a prefix of it suffices.
                ends = np.cumsum([documents.count_characters(passage) for _, passage in group])
                required = int(np.searchsorted(ends, (CHARS_PER_TOKEN + 1) * remaining)) + 1
                count = len(group) if self.tokenization.pack else required
                indices, passages = zip(*group[:count], strict=True)
                sequences = self.sequence_builder.build_sequences(passages).take_prefix(remaining)
                if len(sequences):  # A packed sequence keeps its document index of -1.
                    document = np.array([*indices, -1])[sequences.document]
                    yield window, group[:count], replace(sequences, document=document)
                group, remaining = group[count:], remaining - len(sequences.ids)
                if remaining <= 0:
                    return
        if remaining == token_count:
            raise ValueError(NO_USABLE_TOKENS)

    def _iterate_sample_groups(self, is_held_out: bool) -> Iterator[tuple[Window, Passages]]:
        cursor: Cursor | None = START_CURSOR
        while cursor is not None:
            if is_held_out and self.held_out:
                window, rng, cursor = self.corpus.first_window, np.random.default_rng(0), None
                passages = self.held_out.select_passages(window, is_held_out=True)
                groups = self._shuffle_passages(window, passages, rng, UNSHARDED)
            else:
                window, groups = self._load_window(0, cursor)
                cursor = window.next_cursor
            yield from ((window, group) for group in groups)

    def read_batch(self, state: LoaderState, batch_size: int) -> tuple[TokenBatch, LoaderState]:
        """Return a batch of up to `batch_size * context` tokens at `state`, and the next state."""
        budget, parts, lengths = batch_size * self.context, [], np.zeros(0, np.int64)
        while (len(lengths) + 1) * lengths.max(initial=0) <= budget:
            sequences, state = self._find_next_sequences(state)
            pending = np.concatenate([lengths, sequences.lengths[state.offset :]])
            count = (
                count_fitting_sequences(pending, budget, 0)
                if self.tokenization.pack
                else count_fitting_sequences(pending, budget)
            )
            if count <= len(lengths):
                break
            stop = state.offset + count - len(lengths)
            parts.append(sequences[state.offset : stop])
            state, lengths = state._replace(offset=stop), pending[:count]
            if stop < len(sequences):
                break
        return RaggedSequences.concat_chunks(parts).build_batch(self.pad), state

    def _find_next_sequences(self, state: LoaderState) -> tuple[RaggedSequences, LoaderState]:
        """Advance `state`, across epochs too, until it is at a sequence, and return its group."""
        last_epoch = state.epoch + 2
        while state.epoch <= last_epoch:
            window, groups = self._fetch_window(state)
            if state.digest not in ("", window.digest):
                problem = f"{self.corpus.text.name} has changed since this run was saved."
                raise ValueError(f"{problem} Restore it, or start a new run.")
            if state.group >= len(groups):
                state = _advance_window(state, window)
            elif state.offset < len(sequences := self._fetch_group(state)):
                return sequences, state._replace(digest=window.digest)
            else:
                state = state._replace(group=state.group + 1, offset=0)
        if (world_size := self.data_shard.world_size) > 1:
            raise ValueError(f"The data has too few documents for {world_size} processes.")
        raise ValueError(NO_USABLE_TOKENS)

    def _fetch_window(self, state: LoaderState) -> _ShuffledWindow:
        """Also prefetch the next window. Only one thread reads, so shards need no lock."""

        def get_job(key: tuple[int, Cursor]) -> _Job[_ShuffledWindow]:
            load = partial(self._load_window, *key)
            return self._window_jobs.get(key) or _Job(load, self._reader_pool)

        key = (state.epoch, state.cursor)
        jobs = {key: get_job(key)}
        window, groups = jobs[key].result()
        if self._reader_pool and state.group >= len(groups) // 8:
            next_state = _advance_window(state, window)
            key = (next_state.epoch, next_state.cursor)
            jobs[key] = get_job(key)
        self._window_jobs = jobs
        return window, groups

    def _load_window(self, epoch: int, cursor: Cursor) -> _ShuffledWindow:
        window = self.corpus.read_window(epoch, cursor, self.data_shard)
        split = self.held_out
        texts = split.select_passages(window, False) if split else enumerate(window.documents)
        rng = np.random.default_rng([self.corpus.seed, epoch, self.shuffle_index])
        data_shard = UNSHARDED if self.corpus.can_partition(self.data_shard) else self.data_shard
        return window, self._shuffle_passages(window, texts, rng, data_shard)

    def _shuffle_passages(
        self, window: Window, texts: Iterable, rng: np.random.Generator, data_shard: DataShard
    ) -> list[Passages]:
        """Shuffle (document index, text) pairs so that every slice samples `window` evenly."""
        # Long text is shuffled as passages, so that no single book fills the buffer.
        max_chars = max(min(16 * self.context, 2048), 4 * self.context) * CHARS_PER_TOKEN
        passages: Passages = []
        for index, document in texts:
            can_split = self.sequence_builder.can_split(document)
            pieces = split_document(document, max_chars) if can_split else [document]
            passages += [(index, piece) for piece in pieces]
        sizes = np.array(
            [documents.count_characters(passage) + 1 for _, passage in passages], np.int64
        )
        # Sorting by hash first makes a small corpus's sequences independent of its input order.
        order = window.hashes[[index for index, _ in passages]].argsort(kind="stable")
        order = data_shard.select_items(_merge_strata(rng.permutation(order), sizes, rng))
        group_indices = (sizes[order].cumsum() - sizes[order]) // self._group_chars
        groups = np.split(order, np.flatnonzero(np.diff(group_indices)) + 1)
        return [[passages[index] for index in group.tolist()] for group in groups if len(group)]

    def _fetch_group(self, state: LoaderState) -> RaggedSequences:
        job_count = _PREFETCH_CHARS // self._group_chars if self._tokenizer_pool else 1
        jobs = {}
        for key, group in islice(self._iterate_groups(state), job_count):
            epoch, _, index = key
            build = partial(
                _build_training_sequences,
                self.sequence_builder,
                group,
                [self.corpus.seed, epoch, index],
            )
            jobs[key] = self._group_jobs.get(key) or _Job(build, self._tokenizer_pool)
        self._group_jobs = jobs
        return jobs[state.epoch, state.cursor, state.group].result()

    def _iterate_groups(self, state: LoaderState) -> Iterator[tuple[tuple, Passages]]:
        """Yield (key, group) pairs from `state` on, then the next window's if it is loaded."""
        start = state.group
        for (epoch, cursor), job in self._window_jobs.items():
            groups = job.result()[1] if job.has_result else []
            for index in range(start, len(groups)):
                yield (epoch, cursor, index), groups[index]
            start = 0


def _build_training_sequences(
    builder: SequenceBuilder, group: Passages, seed: list[int]
) -> RaggedSequences:
    """Tokenize `group` and bucket its sequences by length, interleaving short and long buckets."""
    sequences = builder.build_sequences([text for _, text in group], [index for index, _ in group])
    if builder.config.pack or len(set(sequences.lengths.tolist())) < 2:
        return sequences
    by_length = (-sequences.lengths).argsort(kind="stable")
    buckets = (sequences.lengths[by_length].cumsum() - 1) * _LENGTH_BUCKETS // len(sequences.ids)
    order = windows.draw_even_permutation(_LENGTH_BUCKETS, np.random.default_rng(seed)).argsort()
    return sequences[by_length[order[buckets].argsort(kind="stable")]]


def _advance_window(state: LoaderState, window: Window) -> LoaderState:
    if window.next_cursor is None:
        return LoaderState(state.epoch + 1)
    return LoaderState(state.epoch, cursor=window.next_cursor)


def _merge_strata(order: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Interleave the corpus's halves evenly, recursing to strata, within which `order` is kept."""
    indices = np.sort(order)
    ends = sizes[indices].cumsum()
    if len(order) < 2 or ends[-1] < 2 * _STRATUM_CHARS:
        return order
    middle = indices[max(1, int(np.searchsorted(ends, ends[-1] / 2)))]
    halves = [_merge_strata(order[half], sizes, rng) for half in (order < middle, order >= middle)]
    keys = [(s.cumsum() - s * rng.random(len(s))) / s.sum() for s in map(sizes.take, halves)]
    return np.concatenate(halves)[np.concatenate(keys).argsort(kind="stable")]
