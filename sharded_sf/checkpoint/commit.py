"""The steps by which the ranks' files replace a checkpoint, such that a whole one is there at every moment."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from operator import or_
from pathlib import Path
from typing import NamedTuple

from sharded_sf.checkpoint.together import together
from sharded_sf.format.convert import CheckpointContents
from sharded_sf.format.disk import make_folder, sync, write_companions, write_synced
from sharded_sf.format.errors import CheckpointError, naming_errors
from sharded_sf.format.header import FileEntry
from sharded_sf.format.layouts import is_file_of_a_save, rank_file_name, save_prefix
from sharded_sf.format.manifest import FORMAT, MANIFEST, FileInfo, Manifest, open_regular, read_manifest
from sharded_sf.format.model_folder import ADAPTER_WEIGHTS, MODEL_WEIGHTS
from sharded_sf.format.writer import write_files
from sharded_sf.ranks import Ranks

_SHARED = "all ranks must save to the same folder on a shared file system"


class WriteReceipt(NamedTuple):
    files: dict[str, FileInfo]
    nbytes: int
    replica: int | None


def write_and_commit(
    folder: Path, contents: CheckpointContents, entries: list[FileEntry], replica: int | None, ranks: Ranks
) -> None:
    """Write this rank's file, and commit the checkpoint once all ranks have.

    Each rank gives its own view of the run, the entries that it is to write, and its `writing_replica`.
    """
    own, leader = contents.manifest, ranks.rank == 0
    manifest = _common_manifest(own, entries, ranks)
    prefix = save_prefix(manifest.save_id)
    draft = folder / (prefix + MANIFEST)  # also the sign by which ranks know that they share the folder
    try:
        with together(ranks):
            _check_agreement(own, manifest, entries)
            if leader:
                _check_replaceable(folder)
                make_folder(folder)
                write_synced(draft, b"")
        with together(ranks):
            if not draft.exists():
                raise CheckpointError(f"{folder} is not the folder that rank 0 is saving to: {_SHARED}")
        with together(ranks):
            plan = {rank_file_name(manifest.save_id, ranks.rank): entries}
            files = write_files(folder, plan, contents.read, manifest)
            sync(folder)
        receipts = ranks.gather(WriteReceipt(files, sum(entry.nbytes for entry in entries), replica))
        with together(ranks):
            if leader:
                manifest.files = files_in_order(receipts)
                _check_complete(folder, manifest, sum(receipt.nbytes for receipt in receipts))
                manifest.companions = write_companions(folder, contents.companions, prefix)
                _commit(folder, manifest, draft)
    except CheckpointError:
        if leader and draft.exists():  # not committed, and every rank has stopped writing
            _remove(folder, {path.name for path in folder.glob(f"{prefix}*")})
        raise


def _common_manifest(own: Manifest, entries: list[FileEntry], ranks: Ranks) -> Manifest:
    """Return rank 0's manifest, in which a tensor of which rank 0 writes nothing is described by a rank that does."""
    leaders, known = ranks.broadcast((own, {entry.piece.name for entry in entries}))
    begun_here = (entry.piece.name for entry in entries if entry.piece.position == 0)
    described = ranks.all_reduce({name: own.tensors[name] for name in begun_here if name not in known}, or_)
    return replace(leaders, tensors=leaders.tensors | described, ranks=ranks.size)


def files_in_order(receipts: list[WriteReceipt]) -> dict[str, FileInfo]:
    """List the files in the order of their pieces, which `FileSearch` counts on.

    The replicas of one shard stand side by side.
    """
    shards_so_far = Counter[int | None]()
    places = []
    for rank, receipt in enumerate(receipts):
        places.append((receipt.replica is None, shards_so_far[receipt.replica], rank))
        shards_so_far[receipt.replica] += 1
    return {name: info for *_, rank in sorted(places) for name, info in receipts[rank].files.items()}


def _check_agreement(own: Manifest, common: Manifest, entries: list[FileEntry]) -> None:
    for name in dict.fromkeys(entry.piece.name for entry in entries):
        ours, theirs = own.tensors[name], common.tensors.get(name)
        if ours != theirs and repr(ours) != repr(theirs):  # a NaN counter equals itself only as text
            raise CheckpointError(f"the ranks disagree about {name}: {theirs} and {ours}")


def _check_replaceable(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        with naming_errors(folder / MANIFEST), open_regular(folder / MANIFEST) as file:
            start = file.read(256)
            if start and not re.search(rf'"{FORMAT}"|"save_id"'.encode(), start):
                raise CheckpointError("belongs to something else; save to another folder")
    models = {name for name in MODEL_WEIGHTS + ADAPTER_WEIGHTS if (folder / name).exists()}
    if models and (left := models - _files_in(folder)):  # a consolidated checkpoint's own go with it
        raise CheckpointError(
            f"{folder} holds {min(left)}, which from_pretrained would go on loading in place of the new weights; "
            "save to another folder, or remove that model"
        )


def _check_complete(folder: Path, manifest: Manifest, written: int) -> None:
    if written != manifest.nbytes:
        raise CheckpointError(f"the ranks hold {written} bytes of a run that has {manifest.nbytes}")
    if unseen := [name for name in manifest.files if not (folder / name).exists()]:
        raise CheckpointError(f"rank 0 cannot see {folder / unseen[0]}: {_SHARED}")


def _commit(folder: Path, manifest: Manifest, draft: Path) -> None:
    earlier = {path.name for path in folder.iterdir() if is_file_of_a_save(path.name)} | _files_in(folder)
    write_synced(draft, manifest.encode())
    with naming_errors(folder):
        sync(folder)
        draft.replace(folder / MANIFEST)
        sync(folder)
    _remove(folder, earlier - _files_of(manifest))


def _files_in(folder: Path) -> set[str]:
    """Return the files of the checkpoint that is there now."""
    try:
        return _files_of(read_manifest(folder))
    except CheckpointError:  # there is none, or it is too damaged to name its files
        return set()


def _files_of(manifest: Manifest) -> set[str]:
    return {*manifest.files, *(companion.file for companion in manifest.companions.values())}


def _remove(folder: Path, names: set[str]) -> None:
    for name in names:
        with suppress(OSError):  # it only takes up room, and the next save tries again
            (folder / name).unlink()
