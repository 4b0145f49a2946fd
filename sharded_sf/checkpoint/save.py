"""Saving a live run."""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sharded_sf.checkpoint.commit import write_and_commit
from sharded_sf.checkpoint.companions import model_companions
from sharded_sf.checkpoint.live import LiveRun, as_json
from sharded_sf.checkpoint.rank_state import encode_rank_state
from sharded_sf.checkpoint.shares import copy_to_host, share_of, writing_replica
from sharded_sf.checkpoint.together import together
from sharded_sf.format.convert import CheckpointContents
from sharded_sf.format.errors import CheckpointError, expect_count, naming_errors
from sharded_sf.format.layouts import INDEX_SUFFIX, rank_entries
from sharded_sf.format.manifest import (
    MAX_COMPANION_BYTES,
    MODULE_STATE,
    StrPath,
    TensorInfo,
    expect_companion_name,
    rank_state_name,
)
from sharded_sf.pieces import Piece
from sharded_sf.ranks import Ranks

_in_flight: list["PendingSave"] = []


class PendingSave:
    """A save that may still be writing. Every rank has its own, and they all end alike."""

    def __init__(self, write: Callable[[], None] | None = None) -> None:
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(write,), name="save_checkpoint")
        if write:
            _in_flight.append(self)
            self._thread.start()

    def done(self) -> bool:
        """Tell whether `wait` would return at once on this rank."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return when the checkpoint is whole on disk. Raise if the save failed on any rank."""
        if self in _in_flight:
            self._thread.join()
            _in_flight.remove(self)
        if self._failure:
            raise self._failure

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            logging.getLogger(__name__).error("The checkpoint was not saved: %s", error)
            self._failure = error


def finish_saves() -> None:
    """Wait for the save in the background, if there is one, and raise its error if nobody has seen that."""
    for pending in list(_in_flight):
        pending.wait()


def save_checkpoint(
    path: StrPath,
    model: Any,
    optimizer: Any,
    extra: Any = None,
    *,
    rank_state: Any = None,
    files: Mapping[str, bytes | StrPath] | None = None,
    blocking: bool = True,
) -> PendingSave:
    """Save the whole run to the folder `path`, replacing atomically any checkpoint there. Call on every rank.

    Args:
        path: a folder on a file system that all ranks share.
        model: the model, as its engine returned it.
        optimizer: one optimizer, a stack's wrapper or container of them, or a list.
        extra: rank 0's is kept, as JSON, and `load_checkpoint` returns it.
        rank_state: this rank's own, for `load_rank_state`: JSON, tuples, bytes, arrays and tensors.
        files: small files by name, as contents or paths. Rank 0's are kept, and exported with the model.
        blocking: if False, return once the state is copied to host memory, and write in the background.
    """
    finish_saves()
    live = LiveRun(model, optimizer)
    with live.others_at_x():
        return _save(Path(path).absolute(), live, extra, rank_state, files, blocking)


def _save(
    folder: Path,
    live: LiveRun,
    extra: Any,
    rank_state: Any,
    files: Mapping[str, bytes | StrPath] | None,
    blocking: bool,
) -> PendingSave:
    ranks = Ranks()
    live.prepare_save()
    with together(ranks):
        live.synchronize()
        manifest, companions, states = live.describe(), {}, {}
        if rank_state is not None:
            states[rank_state_name(ranks.rank)] = _encoded(rank_state, "rank_state")
        if ranks.rank == 0:
            manifest.extra = as_json(extra, "extra")
            companions = model_companions(live) | _read_files(files or {})
            if modules := live.modules_with_extra_state():
                extra_states = {key: module.get_extra_state() for key, module in modules.items()}
                states[MODULE_STATE] = _encoded(extra_states, "a module's extra state")
        pieces = list(share_of(live, manifest))
        for name, state in states.items():
            manifest.tensors[name] = TensorInfo("rank_state", state.shape, "uint8", {"weight": "uint8"})
            pieces.append((Piece.whole(name, state.shape), manifest.tensors[name].slots))

        def read(slot: str, part: Piece) -> np.ndarray:
            return states[part.name][part.start : part.stop] if part.name in states else live.read(slot, part)

        entries = rank_entries(pieces)
        contents = CheckpointContents(manifest, read if blocking else copy_to_host(entries, read), companions)
    write = partial(write_and_commit, folder, contents, entries, writing_replica(live))
    if not blocking:
        return PendingSave(partial(write, ranks.for_background()))
    write(ranks)
    return PendingSave()


def _encoded(state: Any, what: str) -> np.ndarray:
    with naming_errors(what):
        return np.frombuffer(encode_rank_state(state), np.uint8)


def _read_files(files: Mapping[str, bytes | StrPath]) -> dict[str, bytes]:
    sizes = (len(file) if isinstance(file, bytes) else Path(file).stat().st_size for file in files.values())
    expect_count(sum(sizes), "the size of `files`", MAX_COMPANION_BYTES)
    contents = {}
    for name, file in files.items():
        if expect_companion_name(name).endswith(INDEX_SUFFIX):
            raise CheckpointError(f"{name} cannot be among `files`: a conversion writes its own index")
        with naming_errors(name):
            contents[name] = file if isinstance(file, bytes) else Path(file).read_bytes()
    return contents
