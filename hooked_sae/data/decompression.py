"""Forward-seekable streams of a file's bytes, decompressed and transcoded to UTF-8."""

import io
import lzma
import zlib
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

CODECS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd", "lz4": "lz4"}
_GZIP_WBITS = zlib.MAX_WBITS | 16
_BUFFER_BYTES = 2**16

_SeekPoints = dict[int, tuple[int, Any]]  # Decompressed offset -> (file offset, zlib state).


class DecodedFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.codec = path, CODECS.get(path.suffix.lower()[1:])
        is_utf8 = encoding is None or encoding.lower().replace("-", "").startswith("utf8")
        self.encoding = None if is_utf8 else encoding
        self.is_plain = self.codec is None and self.encoding is None
        self._seek_points: _SeekPoints = {}

    def open_stream(self) -> io.BufferedReader:
        if self.is_plain:
            return self.path.open("rb", _BUFFER_BYTES)  # type: ignore[return-value]
        stream: Any = (lzma.open if self.codec == "xz" else open)(self.path, "rb")
        if self.codec == "gzip" and self.encoding is None:
            return io.BufferedReader(_GzipStream(stream, self._seek_points), _BUFFER_BYTES)
        if self.codec not in (None, "xz"):
            stream = pa.input_stream(stream, self.codec)
        if self.encoding:
            stream = pa.transcoding_input_stream(pa.input_stream(stream), self.encoding, "utf-8")
        return io.BufferedReader(_ForwardStream(stream), _BUFFER_BYTES)

    def find_line_number(self, offset: int) -> int:
        with self.open_stream() as stream:
            chunks = iter(lambda: stream.read(min(2**20, offset - stream.tell())), b"")
            return 1 + sum(chunk.count(b"\n") for chunk in chunks)


class _ForwardStream(io.RawIOBase):
    """Seeks forward by reading and discarding."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._offset = stream, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def close(self) -> None:
        self._stream.close()
        super().close()

    def _read_bytes(self, size: int) -> bytes:
        return self._stream.read(size)

    def readinto(self, buffer: Any) -> int:
        data = self._read_bytes(len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        assert whence == 0 and offset >= self._offset
        while (gap := offset - self._offset) and (data := self._read_bytes(min(2**20, gap))):
            self._offset += len(data)
        return self._offset


class _GzipStream(_ForwardStream):
    """Saves zlib's state at each seek target, so that the next pass can start near it.

    With `gzip.GzipFile` or pyarrow, every window would decompress the whole file.
    """

    def __init__(self, stream: IO[bytes], seek_points: _SeekPoints) -> None:
        super().__init__(stream)
        self._inflater, self._input = zlib.decompressobj(_GZIP_WBITS), b""
        self._seek_points, self._new_seek_points = seek_points, _SeekPoints()

    def _read_bytes(self, size: int) -> bytes:
        while True:
            self._input = self._input or self._stream.read(_BUFFER_BYTES)
            if self._inflater.eof:  # Files often concatenate several gzip members.
                self._input = self._input.lstrip(b"\0")
                if not self._input:
                    return b""
                self._inflater = zlib.decompressobj(_GZIP_WBITS)
            inflater, is_exhausted = self._inflater, not self._input
            data = inflater.decompress(self._input, size)
            self._input = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if data:
                return data
            if is_exhausted and not inflater.eof:
                raise EOFError("the gzip file is truncated")

    def seek(self, offset: int, whence: int = 0) -> int:
        if candidates := [point for point in self._seek_points if self._offset < point <= offset]:
            self._offset = max(candidates)
            file_offset, inflater = self._seek_points[self._offset]
            self._stream.seek(file_offset)
            self._inflater, self._input = inflater.copy(), b""
        super().seek(offset, whence)
        file_offset = self._stream.tell() - len(self._input)
        self._new_seek_points[self._offset] = (file_offset, self._inflater.copy())
        return self._offset

    def close(self) -> None:
        if self._new_seek_points and not self.closed:
            self._seek_points.clear()
            self._seek_points.update(self._new_seek_points)
        super().close()
