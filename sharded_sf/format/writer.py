"""A streaming safetensors writer: data first, on several threads, and then headers with the checksums."""

import os
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path

from sharded_sf.format.arrays import Read, as_bytes
from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError, naming_errors
from sharded_sf.format.header import CHECKSUM_BYTES, FileEntry, checksum_bytes, chunk_checksums, encode_header
from sharded_sf.format.manifest import FileInfo, Manifest, checksum
from sharded_sf.format.parallel import JOB_BYTES, for_each, progress_bar

# Bytes `low` to `high` of the entry with that index. A job is a run of these that is contiguous in the file.
Span = tuple[int, int, int]


def write_files(
    folder: Path, plan: Mapping[str, list[FileEntry]], read: Read, manifest: Manifest, label: str | None = None
) -> dict[str, FileInfo]:
    """Write and sync the planned files, asking `read` for a few megabytes at a time."""
    files = [_DataFile(folder / name, entries, manifest) for name, entries in plan.items()]
    with progress_bar(label, sum(file.data_bytes for file in files)) as bar:
        jobs = ((file, spans) for file in files for spans in file.jobs())
        for_each(lambda job: bar.update(job[0].write(job[1], read)), jobs)
        for_each(_DataFile.finish, files)
    return {file.path.name: file.info for file in files}


class _DataFile:
    """A data file that is being written.

    It is open only during a job, so that any number of files can be written at once.
    """

    info: FileInfo

    def __init__(self, path: Path, entries: list[FileEntry], manifest: Manifest) -> None:
        self.path, self.save_id, self.chunk_bytes = path, manifest.save_id, manifest.chunk_bytes
        # Wide types go first, so that a reader that maps the file finds every tensor aligned.
        self.entries = sorted(entries, key=lambda entry: -DTYPES[entry.dtype].size)
        self.checksums = [bytearray(checksum_bytes(e.nbytes, self.chunk_bytes)) for e in self.entries]
        with naming_errors(path):
            header_bytes = len(self._header())
            path.touch(exist_ok=False)
        self.starts = list(accumulate((entry.nbytes for entry in self.entries), initial=header_bytes))
        self.data_bytes = self.starts[-1] - header_bytes

    def jobs(self) -> Iterator[list[Span]]:
        most = JOB_BYTES - JOB_BYTES % self.chunk_bytes
        spans: list[Span] = []
        held = 0
        for index, entry in enumerate(self.entries):
            for low in range(0, entry.nbytes, most):
                high = min(low + most, entry.nbytes)
                spans.append((index, low, high))
                held += high - low
                if 2 * held >= most:
                    yield spans
                    spans, held = [], 0
        if spans:
            yield spans

    def write(self, spans: list[Span], read: Read) -> int:
        buffers = [self._fetch(span, read) for span in spans]
        at, nbytes = self.starts[spans[0][0]] + spans[0][1], sum(map(len, buffers))
        with naming_errors(self.path), self.path.open("r+b") as file:
            file.seek(at)
            file.writelines(buffers)
            file.flush()
            if hasattr(os, "posix_fadvise"):  # Linux starts the write-back now, not at the final sync
                os.posix_fadvise(file.fileno(), at, nbytes, os.POSIX_FADV_DONTNEED)
        return nbytes

    def finish(self) -> None:
        header = self._header()
        with naming_errors(self.path), self.path.open("r+b") as file:
            file.write(header)
            file.flush()
            os.fsync(file.fileno())
        self.info = FileInfo(self.starts[-1], checksum(header))

    def _fetch(self, span: Span, read: Read) -> memoryview:
        index, low, high = span
        entry = self.entries[index]
        size = DTYPES[entry.dtype].size
        values = read(entry.slot, entry.piece.part(low // size, high // size))
        if values.dtype.name != entry.dtype or values.nbytes != high - low:
            raise CheckpointError(f"{entry.key} came as {values.size} {values.dtype}, which is not as planned")
        data = as_bytes(values).data
        sums, first = chunk_checksums(data, self.chunk_bytes), low // self.chunk_bytes * CHECKSUM_BYTES
        self.checksums[index][first : first + len(sums)] = sums
        return data

    def _header(self) -> bytes:
        return encode_header(self.entries, self.checksums, self.save_id)
