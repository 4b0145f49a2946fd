"""The full check of a checkpoint."""

import math

import numpy as np

from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError
from sharded_sf.format.manifest import Manifest, StrPath
from sharded_sf.format.parallel import JOB_BYTES, for_each, parts, progress_bar
from sharded_sf.format.reader import Reader, read_companions
from sharded_sf.pieces import Piece

_EXPONENT_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}  # all are set in an infinity and in a NaN


def verify_checkpoint(src: StrPath) -> Manifest:
    """Return a checkpoint's manifest, or raise unless every checksum matches and every element is stored exactly once.

    No element may be NaN, and no trained weight or its state infinite. A buffer or a frozen weight may be.

    Args:
        src: a checkpoint's folder, sharded or consolidated.
    """
    reader = Reader(src)
    tensors = reader.manifest.tensors
    read_companions(reader.folder, reader.manifest)
    for name, info in tensors.items():
        for counter, value in info.counters.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise CheckpointError(f"{reader.folder}: the counter {counter} of {name} is {value}")
    trained = trained_names(reader.manifest)

    def check(job: tuple[str, Piece]) -> None:
        slot, piece = job
        values = reader.read(slot, piece)
        if not all_finite(values):
            check_values(values, f"{reader.folder}: {piece.name}.{slot}", trained=piece.name in trained)
        bar.update(values.nbytes)

    jobs = (
        (slot, piece)
        for name, info in tensors.items()
        for slot, dtype in info.slots.items()
        for piece in parts(Piece.whole(name, info.shape), JOB_BYTES // DTYPES[dtype].size)
    )
    with progress_bar("verify", reader.manifest.nbytes) as bar:
        for_each(check, jobs)
    return reader.manifest


def all_finite(values: np.ndarray) -> bool:
    """Tell whether no value is NaN or infinite."""
    if exponent := _EXPONENT_BITS.get(values.dtype.name):  # numpy would widen these one at a time
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < exponent)
    with np.errstate(invalid="ignore"):  # a signalling NaN would warn
        return bool(np.isfinite(values).all())


def check_values(values: np.ndarray, subject: str, *, trained: bool) -> None:
    """Raise if a value is NaN, or if a trained tensor's is infinite."""
    with np.errstate(invalid="ignore"):
        if np.isnan(values).any():
            raise CheckpointError(f"{subject} holds NaN")
        if trained and np.isinf(values).any():
            raise CheckpointError(f"{subject} holds an infinite value")


def trained_names(manifest: Manifest) -> set[str]:
    """Return the names of the tensors that training has changed.

    An optimizer may hold frozen weights too. They have no state, but nor has anything under bare SGD.
    """
    held = {name for name, info in manifest.tensors.items() if info.kind == "trainable"}
    with_state = {name for name in held if len(manifest.tensors[name].slots) > 1}
    return held if manifest.storage == "plain" and not with_state else with_state
