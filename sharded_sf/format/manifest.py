"""manifest.json: what a checkpoint holds, and the hashes that tie its files to it."""

import json
import os
import re
import secrets
import stat
from dataclasses import asdict, dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import xxhash

from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import (
    MAX_COUNT,
    CheckpointError,
    Count,
    Shape,
    expect,
    expect_choice,
    expect_count,
    expect_keys,
    naming_errors,
    one_of,
)
from sharded_sf.rules.adam import ADAM
from sharded_sf.rules.slots import POINT_SLOTS

StrPath = str | os.PathLike[str]

MANIFEST = "manifest.json"
FORMAT = "sharded_sf"
VERSIONS = (1, 2)  # 2 adds "owners", and is written only where 1 cannot say who owns the state

MAX_MANIFEST_BYTES = 64 << 20
MAX_TENSORS = 250_000
MAX_FILES = 65_536
MAX_COMPANION_BYTES = 256 << 20
MAX_CHUNK_BYTES = 4 << 20
_MOST_CHUNKS = 1 << 23  # unless they have reached 1 MiB

LAYOUTS = ("sharded", "consolidated")
STORAGES = (*POINT_SLOTS, "plain")
_DIRECTIONS = {direction.method: direction for direction in [ADAM]}
KINDS = ("trainable", "frozen", "buffer", "rank_state")
# These belong to the running optimizer, and are neither saved nor loaded.
LIVE_GROUP_KEYS = ("params", "param_names", "storage", "train_mode", "stepped")
MODULE_STATE = "@modules"  # the tensor that holds what modules return from `get_extra_state`

DtypeName = Annotated[str, one_of(DTYPES)]
StorageName = Annotated[str, one_of(STORAGES)]

# A new manifest makes these up, but one on disk must have them.
_REQUIRED_ON_DISK = {"layout", "save_id", "ranks", "chunk_bytes", "engine", "files", "companions"}
_PREFIX = b'{"checksum": "%s", '
_PREFIX_BYTES = len(_PREFIX % (b"0" * 16))


@dataclass(slots=True)
class TensorInfo:
    """A parameter, a buffer or a rank's own state. Every slot has the tensor's shape."""

    kind: Annotated[str, one_of(KINDS)]
    shape: Shape
    dtype: DtypeName  # in the model; a slot may be wider
    slots: dict[str, DtypeName]
    ties: list[str] = field(default_factory=list)
    group: Count | None = None
    counters: dict[str, Any] = field(default_factory=dict)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def in_model(self) -> bool:
        return self.kind != "rank_state"

    @property
    def model_slot(self) -> str:
        return "weight" if "weight" in self.slots else "x"

    @property
    def model_dtype(self) -> str:
        """The type of the unrounded x, which lean and compact work out from y."""
        return self.slots.get(self.model_slot) or self.slots["y"]

    @property
    def step(self) -> int:
        step = self.counters.get("step")
        return int(step) if isinstance(step, int | float) and 0 <= step < MAX_COUNT else 0

    def nbytes(self, slot: str) -> int:
        return self.numel * DTYPES[self.slots[slot]].size

    def without_derived_x(self) -> "TensorInfo":
        """Leave out the x that a consolidated checkpoint has beside y and d.

        It is there for the model's sake, and is no state.
        """
        if self.model_slot == "x" and self.slots.keys() >= {"y", "d"}:
            return replace(self, slots={slot: dtype for slot, dtype in self.slots.items() if slot != "x"})
        return self


@dataclass(frozen=True)
class Owner:
    """The kind of optimizer that a group belongs to."""

    method: str
    storage: StorageName

    @property
    def required_slots(self) -> set[str]:
        """What a tensor with state has at least. One without state has only "weight"."""
        if self.storage == "plain":
            return {"weight"}
        direction_slots = _DIRECTIONS[self.method].slots if self.method in _DIRECTIONS else ()
        return {slot.name for slot in (*POINT_SLOTS[self.storage], *direction_slots) if slot.option is None}


@dataclass(frozen=True)
class FileInfo:
    """What identifies a data file. Its header holds the checksums of its data."""

    size: Count
    header_hash: str


@dataclass(frozen=True)
class CompanionInfo:
    """A small file that is kept beside the tensors, such as the model's config."""

    file: str
    size: Count
    hash: str


@dataclass(kw_only=True)
class Manifest:
    """The contents of manifest.json. The annotations are its schema."""

    layout: Annotated[str, one_of(LAYOUTS)] = "sharded"
    save_id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")] = field(
        default_factory=lambda: secrets.token_hex(8)
    )
    # The ranks of the run that saved, whatever the number of files is now.
    ranks: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILES)] = 1
    # What one checksum covers. A new manifest chooses it by its tensors.
    chunk_bytes: Annotated[int, msgspec.Meta(gt=0, le=MAX_CHUNK_BYTES, multiple_of=8)] = 0
    optimizer: str
    storage: StorageName
    groups: list[dict[str, Any]]
    owners: list[Owner] = field(default_factory=list)  # for each group; see `owner_of`
    engine: dict[str, Any] = field(default_factory=dict)
    extra: Any = None
    tensors: dict[str, TensorInfo]
    files: dict[str, FileInfo] = field(default_factory=dict)
    companions: dict[str, CompanionInfo] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.chunk_bytes:
            self.chunk_bytes = chunk_bytes_for(self.nbytes)

    @property
    def version(self) -> int:
        return 2 if any(owner != self._implied_owner for owner in self.owners) else 1

    def owner_of(self, tensor: TensorInfo) -> Owner:
        return self.owners[tensor.group] if self.owners and tensor.group is not None else self._implied_owner

    @property
    def _implied_owner(self) -> Owner:
        """The owner of every group, where the manifest lists none.

        Version 1 has one optimizer, and one Schedule-Free method, whatever a subclass of it was called.
        """
        return Owner(self.optimizer if self.storage == "plain" else ADAM.method, self.storage)

    @property
    def step(self) -> int:
        """The most steps that any parameter has taken."""
        return max((tensor.step for tensor in self.tensors.values()), default=0)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes(slot) for tensor in self.tensors.values() for slot in tensor.slots)

    def encode(self) -> bytes:
        tensors = {name: _without_defaults(tensor) for name, tensor in self.tensors.items()}
        document = {"format": FORMAT, "version": self.version, **vars(self), "tensors": tensors}
        if document.pop("owners") and self.version > 1:
            document["owners"] = [asdict(owner) for owner in self.owners]
        document["files"] = {name: vars(info) for name, info in self.files.items()}
        document["companions"] = {name: vars(info) for name, info in self.companions.items()}
        encoded = encode_with_checksum(document)
        decode_manifest(encoded)  # never write what cannot be read back
        return encoded


def chunk_bytes_for(total_bytes: int) -> int:
    """Choose how many bytes one checksum covers.

    Small chunks let a rank check little more than its share. A huge model takes larger ones, to have fewer.
    """
    return min(max(1 << 16, 1 << (total_bytes // _MOST_CHUNKS).bit_length()), 1 << 20)


def rank_state_name(rank: int) -> str:
    return f"@rank/{rank}"


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def encode_with_checksum(document: dict[str, Any]) -> bytes:
    """Encode JSON whose first key is the checksum of all the bytes after it."""
    rest = json.dumps(document).encode()[1:] + b"\n"
    return _PREFIX % checksum(rest).encode() + rest


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read; a pipe or a device in its place would block or never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise CheckpointError("not a regular file")
    return path.open("rb")


def read_manifest(path: StrPath) -> Manifest:
    """Return a checkpoint's manifest, once it has been checked. No other file is opened.

    Args:
        path: a checkpoint's folder.
    """
    folder = Path(path)
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise CheckpointError(f"{folder} {problem}; a checkpoint is a folder with a {MANIFEST}")
    if not (folder / MANIFEST).exists():
        raise CheckpointError(
            f"{folder / MANIFEST} is missing: this is no checkpoint, or its save did not finish "
            "(`sharded-sf import` converts those of DeepSpeed and torch)"
        )
    with naming_errors(folder / MANIFEST), open_regular(folder / MANIFEST) as file:
        _check_size(os.fstat(file.fileno()).st_size)
        return decode_manifest(file.read())


def parse_json(encoded: bytes | str, what: str) -> dict[str, Any]:
    try:
        return expect(json.loads(encoded), dict, what)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is damaged: {error}") from None


def expect_file_name(name: Any) -> str:
    """Accept only a name that means a file directly inside the checkpoint's folder."""
    if not re.fullmatch(r"\w[\w.+ -]{0,199}", expect(name, str, "a file's name"), re.ASCII):
        raise CheckpointError(f"{name[:200]!r} is not the plain name of a file in the checkpoint's folder")
    if name == MANIFEST:
        raise CheckpointError(f"the name {MANIFEST} is taken")
    return name


def expect_companion_name(name: Any) -> str:
    if expect_file_name(name).endswith(".safetensors"):
        raise CheckpointError(f"{name} cannot be a companion: such names are kept for the tensors")
    return name


def decode_manifest(encoded: bytes) -> Manifest:
    _check_size(len(encoded))
    document = parse_json(encoded, "the manifest")
    if document.get("format") != FORMAT:
        raise CheckpointError(f"not the manifest of a {FORMAT} checkpoint")
    if (version := expect_count(document.get("version"), "version")) not in VERSIONS:
        raise CheckpointError(
            f"format version {version} is not known to this release, which reads up to {VERSIONS[-1]}; "
            "upgrade sharded_sf"
        )
    if encoded[:_PREFIX_BYTES] != _PREFIX % checksum(memoryview(encoded)[_PREFIX_BYTES:]).encode():
        raise CheckpointError("the checksum does not match: the file is damaged or was edited")

    expect_keys(document, _REQUIRED_ON_DISK, "the manifest")
    for key, limit in ("tensors", MAX_TENSORS), ("files", MAX_FILES), ("companions", MAX_FILES):
        if (count := len(expect(document.get(key), dict, key))) > limit:
            raise CheckpointError(f"there are {count} {key}, and the limit is {limit}")
    owners = document.get("owners") if version > 1 else []
    manifest = expect(document | {"owners": owners, "tensors": {}}, Manifest, "the manifest")
    if version > 1 and len(manifest.owners) != len(manifest.groups):
        raise CheckpointError(f"there are {len(manifest.owners)} owners for {len(manifest.groups)} groups")
    for name, record in document["tensors"].items():  # one by one, so that an error can name the tensor
        with naming_errors(f"tensor {name}"):
            manifest.tensors[name] = expect(record, TensorInfo, "its record")
            _check_tensor(manifest.tensors[name], manifest)
    _check_files(manifest)
    return manifest


def _check_size(size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise CheckpointError(f"the manifest has {size} bytes, and the limit is {MAX_MANIFEST_BYTES}")


def _without_defaults(tensor: TensorInfo) -> dict[str, Any]:
    record = {"kind": tensor.kind, "shape": tensor.shape, "dtype": tensor.dtype, "slots": tensor.slots}
    optional = {"ties": tensor.ties, "group": tensor.group, "counters": tensor.counters}
    return record | {key: value for key, value in optional.items() if value or value == 0}


def _check_tensor(tensor: TensorInfo, manifest: Manifest) -> None:
    slots = tensor.slots
    if tensor.group is not None:
        expect_count(tensor.group, "group", len(manifest.groups) - 1)
    expect_count(tensor.numel, "the number of elements")
    if slots.keys() != {"weight"} and (missing := manifest.owner_of(tensor).required_slots - slots.keys()):
        raise CheckpointError(f"lacks the slots {', '.join(sorted(missing))}")
    if tensor.model_slot not in tensor.without_derived_x().slots:
        expect_choice(slots["y"], ("float32", "float64"), "the dtype of y")
        expect_choice(slots["d"], (slots["y"], "float16"), "the dtype of d")
        beta1 = tensor.counters.get("beta1")
        if not (isinstance(beta1, int | float) and 0 <= beta1 <= 1):
            raise CheckpointError("x cannot be worked out without a counter beta1 from 0 to 1")


def _check_files(manifest: Manifest) -> None:
    for name in (*manifest.files, *(companion.file for companion in manifest.companions.values())):
        expect_file_name(name)
    for name in manifest.companions:
        expect_companion_name(name)
    if (claimed := manifest.nbytes) > (held := sum(file.size for file in manifest.files.values())):
        raise CheckpointError(f"the tensors take {claimed} bytes, but the files hold only {held}")
    companion_bytes = sum(companion.size for companion in manifest.companions.values())
    expect_count(companion_bytes, "the size of the companion files", MAX_COMPANION_BYTES)
