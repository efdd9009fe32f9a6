"""Shards: the units of a corpus, each a sequence of blocks that are addressed by index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from hooked_sae.data import documents
from hooked_sae.data.documents import MASK_COLUMN, Document, TokenizedDocument
from hooked_sae.models.special_tokens import TokenIds

BLOCK_BYTES = 2**17  # Approximate bytes of text per block.
STREAMED_BLOCK_ROWS = 128

RowBlock = list[tuple[int, Any]]  # Records or bare values, each with its offset in the shard.


class ShardReadError(ValueError):
    pass


class Shard(ABC):
    name: str
    size: int | None = None  # Approximate bytes of text. None for a stream, which is read in order.
    block_count: int | None = None  # None if unknown.
    is_sequential = False  # Whether reaching a block requires reading all earlier blocks.
    runs_user_code = False  # User code keeps its exception types and stays on its thread.
    hub_options: dict[str, Any] | None = None  # Those that pin a Hub dataset's config and commit.

    @abstractmethod
    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        """Yield the blocks at the ascending `indices`, until the shard ends."""

    def format_location(self, offset: int) -> str:
        return f"{self.name}, row {offset}"

    def get_hint(self, error: Exception) -> str:
        return ""

    def wrap_error(self, error: Exception, offset: int | None = None) -> Exception:
        location = self.name if offset is None else self.format_location(offset)
        reason = str(error).rstrip().rstrip(".")
        message = f"Cannot read {location}: {reason}.{self.get_hint(error)}"
        return OSError(message) if isinstance(error, OSError) else ShardReadError(message)

    def parse_blocks(
        self, indices: Iterable[int], column: str | None, prefer_chats: bool, special: TokenIds
    ) -> Iterator[list[Document | None]]:
        """Yield each block at `indices` as one document per row, with None for a blank row."""
        try:
            for block in self.read_blocks(indices):
                yield self._parse_block(block, column, prefer_chats, special)
        except Exception as error:
            if isinstance(error, ShardReadError) or self.runs_user_code:
                raise
            raise self.wrap_error(error) from error

    def _parse_block(
        self, block: RowBlock, column: str | None, prefer_chats: bool, special: TokenIds
    ) -> list[Document | None]:
        records = [(offset, row) for offset, row in block if isinstance(row, Mapping) and row]
        parsed: list[Any] = []
        offset, has_masks = records[0][0] if records else 0, False
        key = documents.ColumnChoice(("",), prefer_chats)
        try:
            if records:
                key = documents.choose_column([row for _, row in records], column, prefer_chats)
            for offset, row in block:
                value, mask = row, None
                if isinstance(row, Mapping):
                    value = documents.get_column_value(row, key, is_explicit=column is not None)
                    mask = row.get(MASK_COLUMN)
                has_masks |= mask is not None
                get_location = partial(self.format_location, offset)
                parsed.append(documents.to_document(value, mask, get_location, special.vocab_size))
        except ValueError as error:
            raise self.wrap_error(error, offset) from error
        nonblank = [document for document in parsed if document is not None]
        widths = {
            document.width if isinstance(document, TokenizedDocument) else None
            for document in nonblank
        }
        if len(widths) == 1 and None not in widths and not has_masks:
            unpadded = iter(documents.strip_padding(nonblank, special))
            return [document and next(unpadded) for document in parsed]
        return parsed


class IndexedShard(Shard):
    """Rows with random access: a list, a tensor, a table or a `Dataset`."""

    runs_user_code = True

    def __init__(self, name: str, row_count: int, get_slice: Callable[[slice], Any]) -> None:
        self.name, self._get_slice = name, get_slice
        starts = range(0, row_count, max(1, row_count // 32))
        sizes = [estimate_size(self._read_rows(start, 1)) for start in starts]
        row_size = max(64, sum(sizes) // max(1, len(sizes)))
        self._step = max(1, BLOCK_BYTES // row_size)
        self.size, self.block_count = row_count * row_size, -(-row_count // self._step)

    def _read_rows(self, start: int, count: int) -> Sequence[Any]:
        rows = self._get_slice(slice(start, start + count))
        if isinstance(rows, Mapping):  # Columns by name.
            return [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        return rows

    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        for start in (index * self._step for index in indices):
            if len(rows := self._read_rows(start, self._step)) == 0:
                return
            yield list(enumerate(rows, start))


def estimate_size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(estimate_size(item) for name, item in value.items() if name != MASK_COLUMN)
    if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0:
        if len(value) and not hasattr(value[0], "__len__"):
            return len(value) * documents.CHARS_PER_TOKEN
        return sum(map(estimate_size, value))
    return 0


class StreamedShard(Shard):
    """Rows with only sequential access: any iterable."""

    is_sequential = True
    _is_consumed = False

    def __init__(self, name: str, get_source: Callable[[], Iterable], runs_user_code: bool) -> None:
        self.name, self._get_source, self.runs_user_code = name, get_source, runs_user_code

    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        if self._is_consumed:
            raise ShardReadError(
                f"{self.name} can be read only once, and more text is needed than it yielded. Pass "
                "a list, a file or a datasets object, which are reusable, or train on fewer tokens."
            )
        source = self._get_source()
        self._is_consumed, rows = isinstance(source, Iterator), enumerate(source)
        yield from take_indices(iter(lambda: list(islice(rows, STREAMED_BLOCK_ROWS)), []), indices)


def take_indices(items: Iterator[Any], indices: Iterable[int]) -> Iterator[Any]:
    """Yield the `items` at the ascending `indices`, until either is exhausted."""
    next_index = 0
    for index in indices:
        if (item := next(islice(items, index - next_index, None), None)) is None:
            return
        next_index = index + 1
        yield item
