"""Folders that `torch.distributed.checkpoint` wrote."""

from pathlib import Path
from typing import Any

from sharded_sf.checkpoint.importers.pickles import DiskTensor, TorchFiles, unpickle
from sharded_sf.checkpoint.importers.run import ImportedRun, ScatteredTensor, restore_ties
from sharded_sf.checkpoint.importers.state_dicts import run_from
from sharded_sf.format.errors import CheckpointError, expect_count, expect_shape, naming_errors
from sharded_sf.format.manifest import expect_file_name, open_regular
from sharded_sf.pieces import Piece


def read_dcp(folder: Path, names: list[str] | None) -> ImportedRun:
    with naming_errors(folder / ".metadata"), open_regular(folder / ".metadata") as file:
        metadata = unpickle(file).state
    files, items, writers = TorchFiles(), {}, set()
    for index, place in metadata["storage_data"].items():
        name = expect_file_name(place.state["relative_path"])
        if place.state.get("transform_descriptors") or not name.endswith(".distcp"):
            raise CheckpointError(f"{folder / name}: compressed and safetensors files cannot be imported")
        start, size = (expect_count(place.state[key], key) for key in ("offset", "length"))
        items[index.state["fqn"], index.state.get("offset")] = files.load(folder / name, start, size)
        writers.add(name.rpartition("_")[0])  # __<rank>_<number>.distcp
    files.check()

    tree: dict[Any, Any] = {}
    for key, description in metadata["state_dict_metadata"].items():
        *branches, leaf = (metadata["planner_data"] or {}).get(key, (key,))
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        with naming_errors(f"{folder / '.metadata'}: {key}"):
            node[leaf] = _value(key, getattr(description, "state", None), items)
    run = run_from(_with_lists(tree), folder, names)
    run.ranks = len(writers)
    restore_ties(run.tensors)
    return run


def _value(key: str, description: dict[str, Any] | None, items: dict[Any, Any]) -> Any:
    if not description:
        return items[key, None]
    shape, found = expect_shape(list(description["size"]), "the shape"), []
    for chunk in description["chunks"]:
        piece = Piece.box("", shape, chunk.state["offsets"], chunk.state["sizes"])
        if piece.numel:
            tensor = items[key, piece.offset]
            if not isinstance(tensor, DiskTensor) or tensor.shape != piece.size:
                raise CheckpointError("a chunk is not stored as described")
            found.append((piece.simplified(), tensor))
    return ScatteredTensor(shape, description["properties"].state[0], tuple(found))


def _with_lists(node: Any) -> Any:
    """Turn mappings with integer keys back into lists.

    DCP writes a mapping's keys as text, so integer keys are a list's.
    """
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, int) for key in node):
        return [_with_lists(node[key]) for key in sorted(node)]
    return {key: _with_lists(value) for key, value in node.items()}
