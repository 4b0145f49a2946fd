"""The state of our optimizer, of `schedulefree`'s and of AdamW, as the slots and counters of a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from sharded_sf.checkpoint.importers.run import ImportedRun, SavedTensor, ScatteredTensor, to_json_value
from sharded_sf.format.arrays import read_model
from sharded_sf.format.convert import CheckpointContents
from sharded_sf.format.errors import CheckpointError, naming_errors, some_of
from sharded_sf.format.manifest import LIVE_GROUP_KEYS, Manifest, TensorInfo
from sharded_sf.format.parallel import JOB_BYTES, for_each, parts
from sharded_sf.pieces import Piece
from sharded_sf.rules.adam import ADAM
from sharded_sf.rules.averaging import Counters
from sharded_sf.rules.points import y_from_full
from sharded_sf.rules.slots import POINT_SLOTS

Group = dict[str, Any]

_SCHEDULEFREE_BOOKKEEPING = ("k", "weight_sum", "lr_max", "scheduled_lr", "foreach")


class ImportedSlot(NamedTuple):
    dtype: str
    read: Callable[[Piece], np.ndarray]


State = tuple[dict[str, ImportedSlot], Counters]


def translate(run: ImportedRun) -> CheckpointContents:
    first = run.groups[0]
    if {"decoupling_c", "storage"} <= first.keys():
        if any("method" in group or group["storage"] != first["storage"] for group in run.groups):
            raise CheckpointError(
                f"only {ADAM.method} can be imported, and all its groups must have one storage. Resume any other "
                "run with the library that saved it, and call sharded_sf.save_checkpoint"
            )
        storage, translate_group, translate_state = first["storage"], _our_group, _our_state
    elif {"k", "weight_sum", "train_mode", "warmup_steps", "betas"} <= first.keys():
        storage, translate_group, translate_state = "full", _schedulefree_group, _schedulefree_state
    elif {"betas", "eps"} <= first.keys():
        storage, translate_group, translate_state = "full", _adamw_group, _adamw_state
    else:
        raise _unknown("settings", first)
    groups = [{k: v for k, v in translate_group(group).items() if k not in LIVE_GROUP_KEYS} for group in run.groups]

    tensors, slots = {}, {}
    for name, tensor in run.tensors.items():
        slots[name], counters = {"weight": ImportedSlot(tensor.weight.dtype, tensor.weight.read)}, {}
        if tensor.state and tensor.group is not None:
            with naming_errors(name):
                state, progress = translate_state(tensor, run.groups[tensor.group])
            if progress.step:  # before the first step, the weight is all there is
                slots[name], counters = state, progress._asdict()
        dtypes = {key: slot.dtype for key, slot in slots[name].items()}
        tensors[name] = TensorInfo(
            tensor.kind, tensor.weight.shape, tensor.dtype, dtypes, tensor.ties, tensor.group, counters
        )
    manifest = Manifest(
        ranks=run.ranks,
        optimizer=ADAM.method,
        storage=storage,
        groups=groups,
        engine=run.engine,
        extra=run.extra,
        tensors=tensors,
    )
    contents = CheckpointContents(manifest, lambda slot, piece: slots[piece.name][slot].read(piece), {})
    if translate_state is _our_state:
        _check_weights(run, contents)
    return contents


def _unknown(what: str, keys: dict[str, Any]) -> CheckpointError:
    return CheckpointError(
        f"an optimizer with the {what} {some_of(keys, 10)} is not RefinedSFAdamW, "
        "schedulefree's AdamWScheduleFree or AdamW"
    )


def _state(tensor: SavedTensor, key: str) -> ScatteredTensor:
    if (values := tensor.state[key]).shape != tensor.weight.shape:
        raise CheckpointError(f"has the shape {tensor.weight.shape}, but its {key} has {values.shape}")
    return values


def _widened(values: ScatteredTensor, tensor: SavedTensor) -> ImportedSlot:
    dtype = "float64" if tensor.weight.dtype == "float64" else "float32"
    return ImportedSlot(dtype, lambda piece: values.read(piece).astype(dtype, copy=False))


def _our_group(group: Group) -> Group:
    return group


def _our_state(tensor: SavedTensor, group: Group) -> State:
    names = [slot.name for slot in (*POINT_SLOTS[group["storage"]], *ADAM.slots)]
    stored = {key: _state(tensor, key) for key in names if key in tensor.state}
    counters = Counters(*(to_json_value(tensor.state[key]) for key in Counters._fields))
    return {key: ImportedSlot(values.dtype, values.read) for key, values in stored.items()}, counters


def _check_weights(run: ImportedRun, contents: CheckpointContents) -> None:
    """Refuse weights that are not those of the optimizer's state.

    Our state says what the weights are, in either mode. If they differ, two saves were mixed.
    """

    def check(piece: Piece) -> None:
        info, weight = contents.manifest.tensors[piece.name], run.tensors[piece.name].weight.read(piece)
        x = read_model(contents.read, info, piece)
        other = contents.read("y" if "y" in info.slots else "z", piece)
        y = other if "y" in info.slots else y_from_full(other, x, x.dtype.type(1 - info.counters["beta1"]))
        # One rounding to the weight's type, and those of the arithmetic, which an edit leaves behind.
        own, slack = ml_dtypes.finfo(weight.dtype), 4 * np.finfo(x.dtype).eps * (abs(x) + abs(other))
        slack += float(own.eps) * (abs(weight := weight.astype(x.dtype)) + float(own.tiny))
        if all((abs(weight - point) > slack).any() for point in (y, x)):
            raise CheckpointError(
                f"the weight {piece.name} is neither the x nor the y of its optimizer state: "
                "the two are from different saves, or list the parameters in different orders"
            )

    trained = ((name, info) for name, info in contents.manifest.tensors.items() if info.counters)
    for_each(
        check,
        (part for name, info in trained for part in parts(Piece.whole(name, info.shape), JOB_BYTES // 8)),
    )


def _schedulefree_group(group: Group) -> Group:
    kept = {key: value for key, value in group.items() if key not in _SCHEDULEFREE_BOOKKEEPING}
    return {"inner_momentum": 0.0} | kept | {"decoupling_c": None}


def _schedulefree_state(tensor: SavedTensor, group: Group) -> State:
    if not {"z", "exp_avg_sq"} <= tensor.state.keys() <= {"z", "exp_avg_sq", "exp_avg", "x", "y"}:
        raise _unknown("state", tensor.state)
    renamed = {"z": "z", "x": "x", "exp_avg_sq": "v", "exp_avg": "m"}
    slots = {ours: _widened(_state(tensor, key), tensor) for key, ours in renamed.items() if key in tensor.state}
    weight, beta1 = _widened(tensor.weight, tensor), group["betas"][0]

    def x_from_y(piece: Piece) -> np.ndarray:
        y = weight.read(piece).astype(np.float64)
        return (y + (1 - 1 / beta1) * (slots["z"].read(piece) - y)).astype(weight.dtype)

    if "x" not in slots:
        if group["train_mode"] and not beta1:
            raise CheckpointError("x cannot be recovered from y and z where beta1 is 0")
        slots["x"] = ImportedSlot(weight.dtype, x_from_y) if group["train_mode"] else weight
    return slots, Counters(group["k"], group["k"], float(group["weight_sum"]), beta1)


def _adamw_group(group: Group) -> Group:
    """Translate a parameter group of AdamW's.

    What AdamW has no word for, such as the warm-up and C, is left to the optimizer that loads it.
    """
    if group.get("maximize"):
        raise CheckpointError("the optimizer was maximizing, which RefinedSFAdamW cannot do")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise CheckpointError("the optimizer is Adam with an L2 penalty, whose weight_decay is not AdamW's")
    # Schedule-Free wants the undecayed rate. Schedulers record it as initial_lr, and OneCycleLR as max_lr.
    rate = group.get("max_lr", group.get("initial_lr", group["lr"]))
    return ({"lr": rate} if rate else {}) | {key: group[key] for key in ("betas", "eps", "weight_decay")}


def _adamw_state(tensor: SavedTensor, group: Group) -> State:
    if tensor.state.keys() - {"step", "max_exp_avg_sq"} != {"exp_avg", "exp_avg_sq"}:
        raise _unknown("state", tensor.state)
    weight = _widened(tensor.weight, tensor)
    step = to_json_value(tensor.state["step"]) if "step" in tensor.state else group["step"]  # apex counts by group
    slots = {"z": weight, "x": weight, "v": _widened(_state(tensor, "exp_avg_sq"), tensor)}
    return slots, Counters(step=int(step), beta1=group["betas"][0])
