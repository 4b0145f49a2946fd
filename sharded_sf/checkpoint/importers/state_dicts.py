"""A model's and an optimizer's state dicts, wherever they are in what was saved."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sharded_sf.checkpoint.importers.pickles import DiskTensor, StandIn
from sharded_sf.checkpoint.importers.run import (
    ImportedRun,
    SavedTensor,
    ScatteredTensor,
    StoredModel,
    hyperparameters,
    json_items,
    own_names,
)
from sharded_sf.format.dtypes import WEIGHT_DTYPES
from sharded_sf.format.errors import CheckpointError, naming_errors, some_of

Shape = tuple[int, ...]

MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state", "pytorch_model")
_ASK_FOR_NAMES = "list the optimizer's parameters in order, one a line, in a file for --names"
_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def run_from(tree: Any, source: Path, names: list[str] | None, model: StoredModel | None = None) -> ImportedRun:
    """Find the optimizer's state dict in what was saved, whatever its key, and the model's unless that is given."""
    with naming_errors(source):
        optimizer = _find_optimizer(tree)
        model = model or StoredModel(_find(tree, _is_model, "a model's state dict of plain tensors", MODEL_KEYS))
        tensors = model_tensors(model)
        by_name = {alias: tensor for name, tensor in tensors.items() for alias in (name, *tensor.ties)}
        groups = optimizer["param_groups"]
        states = {str(key): state for key, state in optimizer.get("state", {}).items()}
        states = {key: {slot: _scattered(value) for slot, value in state.items()} for key, state in states.items()}
        keys = [(str(key), number) for number, group in enumerate(groups) for key in group.get("params", [])]
        given = names or _recorded_names(groups)
        if not given and not model.in_order:
            raise CheckpointError(
                f"the optimizer's state has no names, and safetensors does not keep the model's order; {_ASK_FOR_NAMES}"
            )
        given = given or _names_by_shape(groups, states, tensors)
        if len(given) != len(keys) or len(set(given)) != len(given):
            raise CheckpointError(f"the optimizer has {len(keys)} parameters, but {len(set(given))} are named")
        for (key, group), (saved_name, name) in zip(keys, own_names(given).items(), strict=True):
            tensor = by_name.get(name) or by_name.get(saved_name)
            if tensor is None:
                raise CheckpointError(f"the optimizer's parameter {name} is not in the model")
            tensor.kind, tensor.group, tensor.state = "trainable", group, states.get(key, {})
    items = tree.items() if isinstance(tree, dict) else ()
    others = {key: value for key, value in items if value is not model.tensors and value is not optimizer}
    return ImportedRun(tensors, [hyperparameters(group) for group in groups], extra=json_items(others))


def has_optimizer(tree: Any) -> bool:
    return bool(_find_all(tree, _is_optimizer))


def recorded_names(tree: Any) -> list[str] | None:
    """Return the names of the optimizer's parameters, if its state dict has them."""
    return _recorded_names(_find_optimizer(tree)["param_groups"])


def _find_optimizer(tree: Any) -> dict[str, Any]:
    return _find(tree, _is_optimizer, "an optimizer's state dict", ("optimizer",))


def _scattered(value: Any) -> Any:
    return ScatteredTensor.of(value) if isinstance(value, DiskTensor) else value


def _is_optimizer(node: dict[Any, Any]) -> bool:
    return isinstance(node.get("param_groups"), list)


def _is_model(node: dict[Any, Any]) -> bool:
    values = [value for key, value in node.items() if not str(key).endswith("_extra_state")]
    return bool(values) and all(isinstance(value, DiskTensor | ScatteredTensor) for value in values)


def _find_all(tree: Any, matches: Callable[[Any], bool]) -> dict[tuple[str, ...], Any]:
    found = {}
    queue: list[tuple[tuple[str, ...], Any]] = [((), tree)]
    for path, node in queue:
        if isinstance(node, dict) and matches(node):
            found[path] = node
        elif isinstance(node, dict | list | tuple) and not isinstance(node, DiskTensor) and len(path) < 3:
            children = node.items() if isinstance(node, dict) else enumerate(node)
            if not (isinstance(node, dict) and _is_optimizer(node)):
                queue += [((*path, str(key)), child) for key, child in children if not isinstance(child, StandIn)]
    return found


def _find(tree: Any, matches: Callable[[Any], bool], what: str, usual_keys: tuple[str, ...]) -> Any:
    if not (found := _find_all(tree, matches)):
        raise CheckpointError(f"found no {what.partition(' ')[2]}; import needs the model's and the optimizer's")
    usual = [node for path, node in found.items() if path and path[-1] in usual_keys]
    if len(found) > 1 and len(usual) != 1:
        places = some_of(".".join(path) for path in found)
        raise CheckpointError(f"each of {places} could be {what}; call the right one {usual_keys[0]!r}")
    return (usual or list(found.values()))[0]


def model_tensors(model: StoredModel) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {}
    first_with: dict[ScatteredTensor, SavedTensor] = {}
    for saved_name, name in own_names(model.tensors).items():
        if name.endswith("_extra_state") or not isinstance(
            weight := _scattered(model.tensors[saved_name]), ScatteredTensor
        ):
            continue
        if weight.whole.numel and weight in first_with:
            first_with[weight].ties.append(name)
            continue
        # A state dict does not tell buffers from frozen weights, and nothing that follows needs it to.
        buffer = weight.dtype not in WEIGHT_DTYPES or name.endswith(_NORM_BUFFERS) or name in model.buffers
        tensors[name] = first_with[weight] = SavedTensor(weight, weight.dtype, "buffer" if buffer else "frozen")
    return tensors


def _recorded_names(groups: list[dict[str, Any]]) -> list[str] | None:
    """Read the parameters' names from an optimizer's state dict, if it has them.

    torch records names when it was given `named_parameters()`, and DCP's helpers key the state by them.
    """
    names = [name for group in groups for name in group.get("param_names", group.get("params", []))]
    return names if all(isinstance(name, str) for name in names) else None


def _names_by_shape(
    groups: list[dict[str, Any]], states: dict[str, dict[str, Any]], tensors: dict[str, SavedTensor]
) -> list[str]:
    """Take each group to list its parameters in the model's order, and accept only the one way that fits."""
    shapes = [[_shape_of(states.get(str(key), {})) for key in group["params"]] for group in groups]
    free = {name: tensor.weight.shape for name, tensor in tensors.items() if tensor.kind != "buffer"}
    names: dict[int, list[str]] = {}
    while len(names) < len(groups):
        for number in sorted(set(range(len(groups))) - names.keys()):
            earliest = _first_fit(shapes[number], free.items())
            latest = _first_fit(shapes[number][::-1], reversed(free.items()))[::-1]
            if len(earliest) == len(shapes[number]) and earliest == latest:
                names[number] = earliest
                for name in earliest:
                    del free[name]
                break
        else:
            raise CheckpointError(
                "the optimizer's state has no names, and its shapes do not settle which parameter is which; "
                + _ASK_FOR_NAMES
            )
    return [name for number in sorted(names) for name in names[number]]


def _shape_of(state: dict[str, Any]) -> Shape | None:
    return max((value.shape for value in state.values() if isinstance(value, ScatteredTensor)), key=len, default=None)


def _first_fit(shapes: list[Shape | None], candidates: Iterable[tuple[str, Shape]]) -> list[str]:
    """Give each shape the next candidate that has it. A parameter without state fits any."""
    names: list[str] = []
    for name, shape in candidates:
        if len(names) < len(shapes) and shapes[len(names)] in (shape, None):
            names.append(name)
    return names
