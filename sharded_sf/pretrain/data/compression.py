"""Opening a file that may be compressed, as its name says."""

import io
import lzma
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import zstandard

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz", ".lz4": "lz4"}
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zstandard.ZstdError)


def compression_of(path: Path) -> str | None:
    return CODECS.get(path.suffix.lower())


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading its decompressed bytes. Reading one that is cut short raises."""
    codec = compression_of(path)
    if codec == "xz":
        return lzma.open(path)
    return io.BufferedReader(_Zstd(path) if codec == "zstd" else pa.input_stream(path, compression=codec), 1 << 20)


class _Zstd(io.RawIOBase):
    """Reads a zstd file, and raises if it is cut short.

    Arrow refuses the windows of `zstd --long=31`, and zstandard's own reader takes a cut file for a whole one.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._input, self._output = b"", io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._output.readinto(buffer)):
            compressed, self._input = self._input or self._file.read(1 << 13), b""
            if not compressed:
                if self._frame is not None:
                    raise EOFError("the compressed stream is cut short")
                break
            self._frame = self._frame or self._decompressor.decompressobj()
            self._output = io.BytesIO(self._frame.decompress(compressed))
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
