"""A shard type for each file format. A block of bytes contains the rows that start in it."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, islice, repeat
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from hooked_sae.data.chats import OPTION_COLUMNS, SYSTEM_COLUMNS
from hooked_sae.data.decompression import DecodedFile
from hooked_sae.data.documents import MASK_COLUMN, STANDARD_COLUMNS
from hooked_sae.data.shards import (
    BLOCK_BYTES,
    IndexedShard,
    RowBlock,
    Shard,
    StreamedShard,
    take_indices,
)

_MAX_LINE_BYTES = 2**26
_MAX_HEADER_BYTES = 2**18
_MAX_DECOMPRESSED_BYTES = 2**30  # For compressed formats that must be loaded into memory.
_COMPRESSION_RATIO = 4  # An estimate.
_BOM = b"\xef\xbb\xbf"
_DIALECT_OPTIONS = ("quoting", "quotechar", "skipinitialspace")
_NATIVE_OPTIONS = {"encoding", "sep", "delimiter", "names", "skiprows", *_DIALECT_OPTIONS}


def open_file_shards(path: Path, format: str, column: str | None, options: dict) -> list[Shard]:
    if path.stat().st_size == 0:
        return []
    if options.keys() - _NATIVE_OPTIONS:
        if format == "tsv":
            format, options = "csv", {"sep": "\t"} | options
        splits = datasets.load_dataset(format, data_files=str(path), streaming=True, **options)
        return [StreamedShard(str(path), lambda: splits["train"], runs_user_code=False)]
    file = DecodedFile(path, options.get("encoding"))
    shard_type: Any = {"text": PlainTextFile, "csv": CsvFile, "tsv": CsvFile}.get(
        format, JsonLinesFile
    )
    shard = shard_type(file, options)
    try:
        if format == "parquet":
            return _open_parquet(file, column)
        if format == "arrow":
            return [_open_arrow(file)]
        if format == "json" and not _is_json_lines(file):
            return [_open_json(file)]
    except Exception as error:
        raise shard.wrap_error(error) from error
    return [shard]


class _LineFile(Shard):
    def __init__(self, file: DecodedFile, options: dict[str, Any]) -> None:
        self.file, self.options, self.name = file, options, str(file.path)
        self.size = file.path.stat().st_size * (_COMPRESSION_RATIO if file.codec else 1)
        self.block_count = -(-self.size // BLOCK_BYTES) if file.is_plain else None
        self.is_sequential = not file.is_plain

    def format_location(self, offset: int) -> str:
        return f"{self.name}, line {self.file.find_line_number(offset)}"

    def get_hint(self, error: Exception) -> str:
        if isinstance(error, UnicodeError) and not isinstance(error, UnicodeEncodeError):
            return " Save it as UTF-8, or pass Text(..., options={'encoding': ...})."
        if isinstance(error, json.JSONDecodeError):
            return " It must be strict JSON, without comments, code fences or trailing commas."
        return ""

    def _check_line_length(self, length: int, offset: int) -> None:
        if length >= _MAX_LINE_BYTES:
            problem = f"it exceeds the limit of {_MAX_LINE_BYTES // 2**20} MB per line. Split it"
            raise self.wrap_error(ValueError(problem), offset)

    def _decode_bytes(self, data: bytes, offset: int) -> str:
        try:
            if b"\0" in data:
                raise UnicodeError("it contains NUL characters, as UTF-16 and binary files do")
            return data.removeprefix(_BOM).decode()
        except UnicodeError as error:
            raise self.wrap_error(error, offset + getattr(error, "start", 0)) from error


class JsonLinesFile(_LineFile):
    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        with self.file.open_stream() as stream:
            for index in indices:
                if (offset := stream.tell()) < index * BLOCK_BYTES:
                    offset = stream.seek(index * BLOCK_BYTES - 1)
                    offset += len(self._read_line(stream, offset))
                block = []
                while offset < (index + 1) * BLOCK_BYTES and (
                    line := self._read_line(stream, offset)
                ):
                    if (text := self._decode_bytes(line, offset)).strip():
                        block.append((offset, self._parse_line(text, offset)))
                    offset += len(line)
                yield block
                if not stream.peek(1):
                    return

    def _read_line(self, stream: io.BufferedReader, offset: int) -> bytes:
        line = stream.readline(_MAX_LINE_BYTES)
        self._check_line_length(len(line), offset)
        return line

    def _parse_line(self, text: str, offset: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            error.args = (f"{error.msg} at column {error.pos + 1}",)
            raise self.wrap_error(error, offset) from error


class PlainTextFile(_LineFile):
    """Each block is one document."""

    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        with self.file.open_stream() as stream:
            for index in indices:
                if stream.tell() < index * BLOCK_BYTES:
                    stream.seek(index * BLOCK_BYTES)
                    _read_to_boundary(stream)
                offset = stream.tell()
                data = stream.read(max(0, (index + 1) * BLOCK_BYTES - offset)) + _read_to_boundary(
                    stream
                )
                text = self._decode_bytes(data, offset)
                yield [(offset, text.replace("\r\n", "\n").replace("\r", "\n"))]
                if not stream.peek(1):
                    return


def _read_to_boundary(stream: io.BufferedReader) -> bytes:
    """Read to the end of the line or, if that is far, to the end of a word or character."""
    limit = BLOCK_BYTES // 32
    data = stream.readline(limit)
    while not data.endswith(b"\n") and (byte := stream.peek(1)[:1]) and len(data) < 2 * limit + 4:
        is_continuation_byte = 0x80 <= byte[0] < 0xC0
        if byte == b" " or (len(data) >= 2 * limit and not is_continuation_byte):
            break
        data += stream.read(1)
    return data


class CsvFile(_LineFile):
    """A block contains the rows that end in it.

    Only a scan from the start can find row boundaries, so later reads reuse its offsets.
    """

    def __init__(self, file: DecodedFile, options: dict[str, Any]) -> None:
        super().__init__(file, options)
        self._block_offsets: list[int] = []  # Of the first row of each block scanned so far.

    def get_hint(self, error: Exception) -> str:
        return super().get_hint(error) or (
            " Specify its dialect with Text(..., options=...): 'sep', 'names' if it has "
            "no header, 'skiprows', or 'quoting': 3 if its quotes are plain text."
        )

    def _read_header(self) -> None:
        options = self.options
        with self.file.open_stream() as stream:
            lines = stream.read(_MAX_HEADER_BYTES).splitlines(keepends=True)
        offsets = [0, *accumulate(map(len, lines))]
        nonblank = (i for i in range(options.get("skiprows", 0), len(lines)) if lines[i].strip())
        first, second = next(nonblank, -1), next(nonblank, -1)
        header = self._decode_bytes(lines[first], offsets[first]) if first >= 0 else ""
        unquoted, next_line = re.sub(r'"[^"]*"', "x", header), lines[second] if second > 0 else b""
        separator = options.get("sep") or options.get("delimiter")
        separator = separator or self._infer_separator(unquoted, next_line.decode("latin-1"))
        self._dialect: dict[str, Any] = {
            "delimiter": separator,
            "skipinitialspace": f"{separator} " in unquoted and "names" not in options,
            "strict": True,
        } | {name: options[name] for name in _DIALECT_OPTIONS if name in options}
        reader = csv.reader([header], **self._dialect)
        self._rows_pattern = _compile_rows_pattern(reader.dialect)
        with _raise_field_limit():
            self._columns = options.get("names") or next(reader, [])
        self._block_offsets = [offsets[first if "names" in options or first < 0 else first + 1]]

    def _infer_separator(self, header: str, next_line: str) -> str:
        candidates = [separator for separator in ",;\t|" if separator in header]
        cells = {cell.strip('" \r\n').lower() for cell in re.split(r"[,;\t|]", next_line)}
        if not candidates and len(cells) > 1 and cells & set(STANDARD_COLUMNS):
            raise csv.Error("its header seems to be on the second line")
        if ".tsv" in self.file.path.name.lower() and "\t" in candidates:
            return "\t"
        if len(candidates) > 1:
            raise csv.Error(f"its first line has more than one separator: {candidates}")
        return candidates[0] if candidates else "\x1f"  # With one column, every comma is text.

    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        if not self._block_offsets:
            self._read_header()
        offsets, next_index, remainder = self._block_offsets, -1, b""
        with self.file.open_stream() as stream:
            for index in indices:
                nearest = min(index, len(offsets) - 1)
                if next_index < 0 or offsets[nearest] > stream.tell():
                    next_index, remainder = nearest, b""
                    stream.seek(offsets[nearest])
                while next_index <= index:
                    offset, next_index = stream.tell() - len(remainder), next_index + 1
                    chunk = stream.read(max(0, next_index * BLOCK_BYTES - stream.tell()))
                    data, is_last = remainder + chunk, not stream.peek(1)
                    end = len(data) if is_last else self._find_rows_end(data, chunk, offset)
                    remainder = data[end:]
                    offsets[next_index : next_index + 1] = [offset + end]
                    if next_index > index:
                        yield self._parse_rows(data[:end], offset)
                    if is_last:
                        return

    def _find_rows_end(self, data: bytes, chunk: bytes, offset: int) -> int:
        match = self._rows_pattern.match(data) if b"\n" in chunk or b"\r" in chunk else None
        end = match.end() if match else 0
        self._check_line_length(len(data) - end, offset + end)
        return end

    def _parse_rows(self, data: bytes, offset: int) -> RowBlock:
        self._decode_bytes(data, offset)
        lines = data.removeprefix(_BOM).splitlines(keepends=True)
        line_offsets = list(accumulate(map(len, lines), initial=offset))
        reader = csv.reader(map(bytes.decode, lines), **self._dialect)
        block: RowBlock = []
        try:
            with _raise_field_limit():
                for cells in reader:
                    if any(cells[len(self._columns) :]):
                        raise csv.Error("it has more cells than the header")
                    record = dict(zip(self._columns, chain(cells, repeat("")), strict=False))
                    block.append((offset, record))
                    offset = line_offsets[reader.line_num]
        except csv.Error as error:
            raise self.wrap_error(error, offset) from error
        return block


def _compile_rows_pattern(dialect: Any) -> re.Pattern[bytes]:
    """Match a run of complete rows, which is many times faster than parsing them."""
    separator, quote = re.escape(dialect.delimiter), re.escape(dialect.quotechar or "")
    cell = f"[^{separator}\r\n]*+"
    if dialect.quoting != csv.QUOTE_NONE:
        spaces = " *+" if dialect.skipinitialspace else ""
        cell = f"{spaces}(?:{quote}[^{quote}]*+{quote})*+(?!{quote}){cell}"
    return re.compile(f"(?:{cell}(?:{separator}{cell})*+[\r\n])*+".encode())


@contextmanager
def _raise_field_limit() -> Iterator[None]:
    previous_limit = csv.field_size_limit(_MAX_LINE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


class ParquetRowGroup(Shard):
    is_sequential = True

    def __init__(self, path: Path, source: Any, metadata: Any, index: int, columns: Any) -> None:
        self.name, self._source, self._metadata = str(path), source, metadata
        self._index, self._columns, group = index, columns, metadata.row_group(index)
        self.size = max(group.total_byte_size, 64 * group.num_rows, 1)
        self._step = max(1, BLOCK_BYTES * group.num_rows // self.size)
        self.block_count = -(-group.num_rows // self._step)

    def format_location(self, offset: int) -> str:
        first_row = sum(self._metadata.row_group(index).num_rows for index in range(self._index))
        return super().format_location(first_row + offset)

    def read_blocks(self, indices: Iterable[int]) -> Iterator[RowBlock]:
        options = {"metadata": self._metadata, "buffer_size": 2**20, "pre_buffer": False}
        with pq.ParquetFile(self._source, **options) as file:
            batches = file.iter_batches(self._step, [self._index], self._columns, use_threads=False)
            for index, batch in take_indices(enumerate(batches), indices):
                yield list(enumerate(batch.to_pylist(), index * self._step))


def _open_parquet(file: DecodedFile, column: str | None) -> list[Shard]:
    source = file.path if file.is_plain else pa.py_buffer(_read_all(file))
    with pq.ParquetFile(source) as parquet:
        metadata, names = parquet.metadata, parquet.schema_arrow.names
    column = column or "text"
    known = (*STANDARD_COLUMNS, MASK_COLUMN, *OPTION_COLUMNS, *SYSTEM_COLUMNS)
    extra = [name for name in names if name in known and name != column]
    columns = [column, *extra] if column in names else None
    indices = range(metadata.num_row_groups)
    return [ParquetRowGroup(file.path, source, metadata, index, columns) for index in indices]


def _open_arrow(file: DecodedFile) -> Shard:
    source = pa.memory_map(str(file.path)) if file.is_plain else pa.BufferReader(_read_all(file))
    is_stream = source.read_at(6, 0) != b"ARROW1"
    table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(source).read_all()
    return IndexedShard(str(file.path), len(table), lambda rows: table[rows].to_pylist())


def _open_json(file: DecodedFile) -> Shard:
    text, values, decoder, offset = _read_all(file).decode("utf-8-sig"), [], json.JSONDecoder(), 0
    while match := re.compile(r"\S").search(text, offset):
        value, offset = decoder.raw_decode(text, match.start())
        values.append(value)
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return IndexedShard(str(file.path), len(rows), rows.__getitem__)


def _read_all(file: DecodedFile) -> bytes:
    if file.is_plain:
        return file.path.read_bytes()
    with file.open_stream() as stream:
        chunks = iter(lambda: stream.read(2**20), b"")
        data = b"".join(islice(chunks, _MAX_DECOMPRESSED_BYTES >> 20))
        if stream.peek(1):
            raise ValueError("it expands to over 1 GB. Decompress it, or save it as JSON lines")
    return data


def _is_json_lines(file: DecodedFile) -> bool:
    """Return False for a single JSON list, or for values that each span several lines."""
    with file.open_stream() as stream:
        lines = iter(lambda: stream.readline(_MAX_LINE_BYTES), b"")
        nonblank = filter(None, (line.removeprefix(_BOM).strip() for line in lines))
        first = next(nonblank, b"")
        if first.startswith(b"["):
            return first.endswith(b"]") and next(nonblank, None) is not None
    return first != b"{"
