"""Whether what was saved fits the running model and optimizer. Nothing here changes either."""

from collections.abc import Mapping
from typing import Any

from sharded_sf.checkpoint.live import LiveRun
from sharded_sf.format.errors import CheckpointError, some_of
from sharded_sf.format.manifest import Manifest, Owner, TensorInfo

# Each live tensor's name, with those under which it was saved: one, unless a tied weight was saved twice.
Sources = dict[str, list[str]]


def match_tensors(live: LiveRun, saved: Mapping[str, TensorInfo]) -> Sources:
    owner = {alias: name for name, info in saved.items() if info.in_model for alias in (name, *info.ties)}
    sources = {
        name: list(dict.fromkeys(owner[alias] for alias in (name, *ties) if alias in owner))
        for name, ties in live.ties.items()
    }
    used = {source for names in sources.values() for source in names}
    problems = []
    if missing := [name for name, found in sources.items() if not found]:
        problems.append(f"the checkpoint lacks {some_of(missing)}")
    if extra := [name for name, info in saved.items() if info.in_model and name not in used]:
        problems.append(f"the model lacks {some_of(extra)}")
    shapes = ((name, tuple(live.held[name][0].piece.shape), saved[s].shape) for name in sources for s in sources[name])
    if other := [
        f"{name} is {ours} in the model but was saved as {theirs}" for name, ours, theirs in shapes if ours != theirs
    ]:
        problems.append(some_of(other, 3))
    if problems:
        raise CheckpointError("; ".join(problems))
    return sources


def check_state(live: LiveRun, manifest: Manifest, sources: Sources) -> None:
    """Raise unless the optimizer can go on from all the saved state, and from nothing else."""
    first_user: dict[str, str] = {}
    for name, (source, *copies) in sources.items():
        trained = manifest.tensors[source].group is not None
        if trained and (group := live.held[name][0].shard.group) is not None:
            _check_method(manifest.owner_of(manifest.tensors[source]), live.owners[group])
            if mismatch := live.state_of(live.held[name][0].shard).mismatch(name, manifest.tensors[source].slots):
                raise CheckpointError(mismatch)
        if trained and first_user.setdefault(source, name) != name:
            raise CheckpointError(f"{first_user[source]} and {name} were saved tied, but are apart in the model")
        if any(_has_state(manifest.tensors[copy]) for copy in copies):
            raise CheckpointError(f"{source} and {some_of(copies)} were trained apart, but are tied in the model")
        if _has_state(manifest.tensors[source]) and live.held[name][0].shard.group is None:
            raise CheckpointError(
                f"{name} was being trained, but the optimizer does not have it; "
                "load_weights() starts from the weights alone"
            )
    for shard in live.shards:
        infos = {span.piece.name: manifest.tensors[sources[span.piece.name][0]] for span in shard.spans}
        own_slots = live.state_of(shard).slots_may_differ  # within one flat partition
        states = {
            name: info.counters | ({} if own_slots else {"slots": sorted(info.slots)}) for name, info in infos.items()
        }
        _common(states, "one flat partition")


def match_groups(live: LiveRun, manifest: Manifest, sources: Sources) -> dict[int, dict[str, Any]]:
    """Return the saved hyperparameters for each live group, found by the names of its parameters."""
    members: dict[int, dict[str, dict[str, Any]]] = {}
    for name, (held, *_) in live.held.items():
        saved = manifest.tensors[sources[name][0]].group
        if held.shard.group is not None and saved is not None:
            members.setdefault(held.shard.group, {})[name] = manifest.groups[saved]
    return {number: _common(settings, f"the optimizer's group {number}") for number, settings in members.items()}


def _check_method(saved: Owner, live: Owner) -> None:
    if saved.method != live.method or (saved.storage == "plain") != (live.storage == "plain"):
        raise CheckpointError(
            f"the checkpoint holds the state of {saved.method}, but the optimizer is "
            f"{live.method}; change_method=True converts it, and load_weights() starts from the weights alone"
        )


def _has_state(info: TensorInfo) -> bool:
    return bool(info.step) if "step" in info.counters else len(info.slots) > 1


def _common(values: Mapping[str, dict[str, Any]], place: str) -> dict[str, Any]:
    """Return what all these parameters were saved with."""
    first, ours = next(iter(values.items()), ("", {}))
    for name, theirs in values.items():
        if theirs != ours:
            keys = (key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key))
            differences = ", ".join(f"{key} {ours.get(key)} and {theirs.get(key)}" for key in keys)
            raise CheckpointError(f"{first} and {name} now share {place}, but were saved with {differences}")
    return ours
