"""A summary of a checkpoint from its manifest alone. It loads no numpy, so that it is instant."""

import json
from collections import Counter
from typing import Any

from sharded_sf.format.manifest import KINDS, StrPath, read_manifest


def inspect_checkpoint(src: StrPath) -> dict[str, Any]:
    """Return a checkpoint's step, hyperparameters, layout and sizes, as a dictionary that JSON can hold.

    Args:
        src: a checkpoint's folder, sharded or consolidated.
    """
    manifest = read_manifest(src)
    kinds = {kind: {"tensors": 0, "elements": 0} for kind in KINDS}
    groups: list[dict[str, Any]] = [{"tensors": 0, "elements": 0} for _ in manifest.groups]
    slots = Counter[str]()
    for info in manifest.tensors.values():
        for tally in [kinds[info.kind]] + ([] if info.group is None else [groups[info.group]]):
            tally["tensors"] += 1
            tally["elements"] += info.numel
        for slot, dtype in info.slots.items():
            slots[f"{slot} ({dtype})"] += info.nbytes(slot)
    for tally, owner in zip(groups, manifest.owners, strict=False):
        tally.update(vars(owner))
    return {
        "version": manifest.version,
        "layout": manifest.layout,
        "save_id": manifest.save_id,
        "step": manifest.step,
        "optimizer": manifest.optimizer,
        "storage": manifest.storage,
        "saved_by_ranks": manifest.ranks,
        "files": len(manifest.files),
        "bytes": sum(file.size for file in manifest.files.values()),
        "tensors": kinds,
        "slot_bytes": dict(slots),
        "groups": [tally | {"hyperparameters": group} for tally, group in zip(groups, manifest.groups, strict=True)],
        "engine": manifest.engine,
        "companions": list(manifest.companions),
        "extra": manifest.extra,
    }


def as_text(summary: dict[str, Any]) -> str:
    rows = [
        ("step", f"{summary['step']:,}"),
        ("optimizer", f"{summary['optimizer']}, {summary['storage']} storage"),
        ("layout", f"{summary['layout']}, format version {summary['version']}"),
        ("ranks at the save", f"{summary['saved_by_ranks']:,}"),
        ("data files", f"{summary['files']:,}, {_size(summary['bytes'])}"),
        *((kind, _tally(tally)) for kind, tally in summary["tensors"].items() if tally["tensors"]),
        *((f"slot {slot}", _size(nbytes)) for slot, nbytes in summary["slot_bytes"].items()),
    ]
    for number, group in enumerate(summary["groups"]):
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in group["hyperparameters"].items())
        owner = f", {group['method']}, {group['storage']} storage" if "method" in group else ""
        rows += [(f"group {number}", _tally(group) + owner), ("", settings)]
    rows += [(key, json.dumps(summary[key])) for key in ("engine", "companions", "extra") if summary[key]]
    width = max(len(label) for label, _ in rows)
    return "\n".join(printable(f"{label:{width}}  {text}") for label, text in rows)


def printable(text: str) -> str:
    """Escape line breaks and a terminal's control codes, which a name from a file may hold."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _tally(tally: dict[str, int]) -> str:
    return f"{tally['tensors']:,} tensors, {tally['elements']:,} elements"


def _size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
