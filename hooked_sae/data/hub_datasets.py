"""Streaming a Hub dataset with bounded memory, and with retries."""

import logging
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any

import datasets
import pyarrow.parquet as pq
from huggingface_hub import HfFileSystem
from huggingface_hub.utils import httpx

from hooked_sae.data.readers import open_row_groups
from hooked_sae.data.shards import STREAMED_BLOCK_ROWS, RowBlock, Shard, estimate_size

if TYPE_CHECKING:
    from hooked_sae.data.text import Text

logger = logging.getLogger(__name__)

_RETRY_TIMEOUT, _MAX_RETRY_DELAY = 600, 60  # In seconds.
_MAX_BLOCK_BYTES = 2**23
_FILE_CACHE = {"cache_type": "blockcache", "block_size": 2**21, "cache_options": {"maxblocks": 6}}
_PARQUET_OPTIONS = {"columns", "features", "on_bad_files", "storage_options"}  # For `datasets`.
ALL_ROWS = range(sys.maxsize)


class HubShard(Shard):
    """The `rows` of a stream that `iterate_rows(start)` can open again at any row."""

    is_sequential, block_rows = True, STREAMED_BLOCK_ROWS

    def __init__(self, name: str, iterate_rows: Callable[[int], Iterator], rows: range) -> None:
        self.name, self._iterate_rows, self._rows = name, iterate_rows, rows

    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        streams: dict[int, Iterator] = {}  # By next row. A stream that raises is not put back.

        def read_block(rows: range) -> RowBlock:
            stream = streams.pop(rows.start, None) or self._iterate_rows(rows.start)
            block = list(zip(rows, stream, strict=False))
            streams.clear()
            streams[rows.stop] = stream
            return block

        for index in indices:
            rows = self._rows[index * self.block_rows :][: self.block_rows]
            if not rows or not (block := _call_with_retries(partial(read_block, rows), self.name)):
                return
            yield block


def _call_with_retries[T](function: Callable[[], T], name: str, is_open: bool = True) -> T:
    """Retry with exponential backoff. Until a dataset `is_open`, having no network is final."""
    deadline, delay = None, 1
    while True:
        try:
            return function()
        except Exception as error:
            if not _is_transient(error, is_open):
                raise
            deadline = deadline or time.monotonic() + _RETRY_TIMEOUT
            reason = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
            if time.monotonic() >= deadline:
                message = f"The Hub was unavailable for {_RETRY_TIMEOUT} s ({reason}). Retry later"
                raise TimeoutError(message) from error
            logger.warning("Cannot read %s (%s). Retrying in %d s.", name, reason, delay)
        time.sleep(delay)
        delay = min(2 * delay, _MAX_RETRY_DELAY)


def _is_transient(error: BaseException | None, is_open: bool) -> bool:
    while error is not None:  # `datasets` wraps the HTTP client's errors.
        if isinstance(error, httpx.TransportError):
            return is_open
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return status in (408, 429) or status >= 500
        error = error.__cause__ or error.__context__
    return False


def open_hub_shards(name: str, text: "Text") -> list[HubShard]:
    """Return a shard per file, or per slice of a split that is not Parquet."""
    shards = _call_with_retries(partial(_list_shards, name, text), name, is_open=False)
    # Each open shard retains a block, so long rows need smaller blocks.
    sample = [row for _, row in next(shards[0].read_blocks([0]), [])] if shards else []
    max_rows = max(1, _MAX_BLOCK_BYTES * len(sample) // max(1, estimate_size(sample)))
    for shard in shards if sample else ():
        shard.block_rows = min(shard.block_rows, max_rows)
    return shards


def _load_builder(name: str, options: dict[str, Any]) -> datasets.DatasetBuilder:
    hint = "Select a config with Text(..., options={'name': ...})."
    try:
        builder = datasets.load_dataset_builder(name, **options)
    except ValueError as error:
        if re.match("Config name is missing|BuilderConfig '", str(error)):
            raise ValueError(f"{name}: {' '.join(str(error).splitlines()[:2])}. {hint}") from error
        raise
    if not builder.config.data_files:
        raise ValueError(f"{name} has the configs {list(builder.builder_configs)}. {hint}")
    return builder


def _list_shards(name: str, text: "Text") -> list[HubShard]:
    config = (builder := _load_builder(name, text.options)).config
    is_parquet = all(re.match(r"hf:.*\.parquet$", f) for f in chain(*config.data_files.values()))
    if is_parquet and config.filters is None and not text.options.keys() & _PARQUET_OPTIONS:
        shards = list(_iterate_parquet_shards(builder, text))
    else:
        shards = list(_iterate_stream_shards(builder, text))
    if commit := re.match(r"hf://[^@]+@(\w+)", builder.base_path or ""):
        config_name = config.name if config.name in builder.builder_configs else None
        for shard in shards:
            shard.hub_options = {"name": config_name, "revision": commit[1]}
    return shards


def _iterate_parquet_shards(builder: datasets.DatasetBuilder, text: "Text") -> Iterator[HubShard]:
    """Read page by page, since `datasets` holds at least a row group of each open file."""
    filesystem = HfFileSystem(endpoint=datasets.config.HF_ENDPOINT, token=builder.token)
    files = builder.config.data_files

    def iterate_rows(path: str, start: int) -> Iterator[Any]:
        with filesystem.open(path, **_FILE_CACHE) as file:
            groups = (g for g in open_row_groups(path, file, text.column) if g.rows.stop > start)
            for block in chain.from_iterable(group.read_blocks(count()) for group in groups):
                yield from (row for index, row in block if index >= start)

    @cache
    def count_rows(path: str) -> int:
        with filesystem.open(path, cache_type="none") as file:
            return pq.read_metadata(file).num_rows

    for split, rows in select_splits(text, files, lambda key: sum(map(count_rows, files[key]))):
        start, stop = rows.start, rows.stop  # Relative to the next file.
        for path in files[split]:
            row_count = 0 if rows == ALL_ROWS or stop <= 0 else count_rows(path)
            if rows == ALL_ROWS or max(0, start) < min(stop, row_count):
                yield HubShard(path, partial(iterate_rows, path), range(max(0, start), stop))
            start, stop = start - row_count, stop - row_count


def _iterate_stream_shards(builder: datasets.DatasetBuilder, text: "Text") -> Iterator[HubShard]:
    streams, recorded = builder.as_streaming_dataset(), builder.info.splits or {}

    def count_rows(split: str) -> int:
        return recorded[split].num_examples if split in recorded else sum(1 for _ in streams[split])

    def iterate_rows(split: str, shard_count: int, index: int, start: int) -> Iterator[Any]:
        # Without `reshard`, each Parquet file is read up to 1 GB ahead.
        return islice(streams[split].shard(shard_count, index).reshard(), start, None)

    for split, rows in select_splits(text, streams, count_rows):
        shard_count = streams[split].num_shards if rows == ALL_ROWS else 1
        for index in range(shard_count):
            yield HubShard(text.name, partial(iterate_rows, split, shard_count, index), rows)


def select_splits(
    text: "Text", available: Collection[str], count_rows: Callable[[str], int]
) -> Iterator[tuple[str, range]]:
    """Yield each split's name and rows, for `datasets`' syntax such as "train[:1%]+test"."""
    names = list(map(str, available))
    default = names[0] if len(names) == 1 else "train"
    for part in map(str.strip, str(text.split or default).split("+")):
        split, _, bounds = part.partition("[")
        if split not in names:
            hint = f"Select one of {names} with Text(..., split=...)."
            raise ValueError(f"{text.name} has no split {split!r}. {hint}")
        lengths = {split: count_rows(split) if re.search("[%-]", bounds) else sys.maxsize}
        (rows,) = datasets.ReadInstruction.from_spec(part).to_absolute(lengths)
        yield split, ALL_ROWS[rows.from_ : rows.to]
