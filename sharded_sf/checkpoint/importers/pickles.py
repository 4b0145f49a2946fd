"""Reading `torch.save` files with an unpickler that imports nothing, and that leaves tensors on disk."""

import io
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sharded_sf.format.arrays import numpy_dtype
from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError, expect_choice, expect_count, expect_shape, naming_errors
from sharded_sf.format.manifest import open_regular
from sharded_sf.format.parallel import JOB_BYTES, for_each, progress_bar

_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "ComplexFloatStorage": "complex64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
}


class DiskTensor(NamedTuple):
    """A tensor where it lies in a file. Two that are equal share their memory, as tied weights do."""

    path: Path
    at: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def reach(self) -> int:
        """The number of elements from the first to the last, with any gaps."""
        return self.numel and 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def narrow(self, start: int, numel: int) -> "DiskTensor":
        if (self.strides != (1,) and self.numel > 1) or start + numel > self.numel:
            raise CheckpointError(f"{self.path}: a flat partition is not as long as its parameters")
        return self._replace(at=self.at + start * DTYPES[self.dtype].size, shape=(numel,), strides=(1,))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read elements in row-major order. The mapping ends with the call, so its pages do not pile up."""
        dtype = numpy_dtype(self.dtype)
        if start == stop:
            return np.empty(0, dtype)
        with naming_errors(self.path):
            mapped = np.memmap(self.path, dtype, "r", self.at, (self.reach,))
        tensor = np.ndarray(self.shape, dtype, mapped, 0, [s * mapped.itemsize for s in self.strides])
        return tensor.reshape(-1)[start:stop].copy() if tensor.flags.c_contiguous else tensor.flat[start:stop]


class StandIn:
    """Takes the place of any class or function that a pickle names. It keeps attributes, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any, **kwargs: Any) -> "StandIn":
        return StandIn()

    __setitem__ = append = extend = __init__


class _ZipMember(NamedTuple):
    """A file in a zip archive."""

    path: Path
    at: int
    size: int
    crc: int


class _PickledStorage(NamedTuple):
    member: _ZipMember
    dtype: str


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, members: dict[str, _ZipMember]) -> None:
        super().__init__(file)
        self.members = members

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage") and (name in DTYPES or name in _STORAGE_DTYPES):
            return _STORAGE_DTYPES.get(name, name)
        # A pickle may set attributes on what it is given, so each gets an object of its own.
        known = _KNOWN.get(f"{module}.{name}")
        return partial(known) if known else type("StandIn", (StandIn,), {})

    def persistent_load(self, identifier: Any) -> _PickledStorage:
        _, dtype, key, *_ = identifier
        return _PickledStorage(self.members[f"data/{key}"], expect_choice(dtype, DTYPES, "a tensor's dtype"))


def _rebuild_tensor(storage: _PickledStorage, offset: int, shape: Any, strides: Any, *rest: Any) -> DiskTensor:
    member, dtype = storage
    if len(rest) > 2 and isinstance(rest[2], str):  # newer types come in an untyped storage
        dtype = rest[2]
    size, first = DTYPES[dtype].size, expect_count(offset, "a tensor's offset")
    shape, strides = expect_shape(list(shape), "a shape"), expect_shape(list(strides), "a stride")
    tensor = DiskTensor(member.path, member.at + first * size, dtype, shape, strides)
    if tensor.numel and (first + tensor.reach) * size > member.size:
        raise CheckpointError("a tensor reaches beyond its storage")
    return tensor


_KNOWN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *factory: {},
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "deepspeed.runtime.zero.config.ZeroStageEnum": int,
}


def unpickle(file: BinaryIO, members: dict[str, _ZipMember] | None = None) -> Any:
    try:
        return _Unpickler(file, members or {}).load()
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"the pickle is damaged: {error!r}") from error


class _FileSlice(io.RawIOBase):
    """A part of a file as a file of its own: DCP writes many archives end to end."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self.file, self.start, self.size, self.position = file, start, size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def read(self, count: int = -1) -> bytes:
        left = max(0, self.size - self.position)
        self.file.seek(self.start + self.position)
        data = self.file.read(left if count < 0 else min(count, left))
        self.position += len(data)
        return data


class TorchFiles:
    """Loads archives, and then checks the CRC of everything in them in one parallel pass."""

    def __init__(self) -> None:
        self._members: list[_ZipMember] = []

    def load(self, path: Path, start: int = 0, size: int | None = None) -> Any:
        with naming_errors(path), open_regular(path) as file:
            left = path.stat().st_size - start
            window = _FileSlice(file, start, left if size is None else min(size, left))
            try:
                with zipfile.ZipFile(window) as archive:
                    members = {i.filename.partition("/")[2]: _locate(path, window, i) for i in archive.infolist()}
                    root = archive.namelist()[0].partition("/")[0]
                    pickled = archive.read(f"{root}/data.pkl")
                    if "byteorder" in members and archive.read(f"{root}/byteorder") != b"little":
                        raise CheckpointError("was written on a big-endian machine")
            except (
                zipfile.BadZipFile,
                struct.error,
                LookupError,
                ValueError,
                EOFError,
                RuntimeError,
            ) as error:
                raise CheckpointError(f"is damaged, or not a file that torch.save wrote ({error})") from error
            self._members += members.values()
            return unpickle(io.BytesIO(pickled), members)

    def check(self) -> None:
        def check_member(member: _ZipMember) -> None:
            crc = 0
            with naming_errors(member.path), member.path.open("rb") as file:
                file.seek(member.at)
                for done in range(0, member.size, JOB_BYTES):
                    crc = zlib.crc32(data := file.read(min(JOB_BYTES, member.size - done)), crc)
                    bar.update(len(data))
                if crc != member.crc:
                    raise CheckpointError("the data is damaged (wrong CRC)")

        with progress_bar("check", sum(member.size for member in self._members)) as bar:
            for_each(check_member, self._members)


def _locate(path: Path, window: _FileSlice, info: zipfile.ZipInfo) -> _ZipMember:
    if info.compress_type != zipfile.ZIP_STORED:
        raise zipfile.BadZipFile("it is compressed")
    window.seek(info.header_offset)
    name_length, extra_length = struct.unpack("<26xHH", window.read(30))  # the member's local header
    at = window.position + name_length + extra_length
    if at + info.file_size > window.size:
        raise zipfile.BadZipFile("it is cut short")
    return _ZipMember(path, window.start + at, info.file_size, info.CRC)
