"""The record of a `peft` adapter in a checkpoint, from which an export writes the adapter without `peft`."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from sharded_sf.format.errors import CheckpointError, expect, expect_keys, naming_errors, some_of
from sharded_sf.format.manifest import Manifest, TensorInfo, parse_json
from sharded_sf.format.model_folder import MODEL_CONFIG
from sharded_sf.format.reader import read_companions

ADAPTER_RECORD = "sharded_sf_adapter.json"
PEFT_PREFIX = "base_model.model."

_IN_A_PEFT_MODEL = re.compile(
    r"base_model\.model\..*\.(base_layer|default|lora_[AB]|modules_to_save)\.|prompt_encoder\.[^.]+\.embedding\."
)
_IN_A_PEFT_LAYER = re.compile(r"\.(base_layer|modules_to_save)\.")


@dataclass
class AdapterRecord:
    """What a save or an import knew about the adapter. It is kept as the companion file `ADAPTER_RECORD`."""

    config: dict[str, Any] = field(default_factory=dict)  # the contents of adapter_config.json
    tensors: dict[str, str] = field(default_factory=dict)  # the model's name for each key of the adapter's file
    has_base_weights: bool = True  # Trainer leaves them out of its checkpoints
    obstacle: str = ""  # why the adapter cannot be exported, if it cannot

    def as_companion(self) -> dict[str, bytes]:
        return {ADAPTER_RECORD: json.dumps(asdict(self), indent=2).encode()}

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        with naming_errors(ADAPTER_RECORD):
            record = parse_json(encoded, "the record")
            expect_keys(record, (each.name for each in fields(cls)), "the record")
            return expect(record, cls, "the record")


def record_without_base(folder: Path, manifest: Manifest) -> AdapterRecord | None:
    """Return the record if the checkpoint holds an adapter without the base weights. No other companion is read."""
    if ADAPTER_RECORD not in manifest.companions:
        return None
    alone = replace(manifest, companions={ADAPTER_RECORD: manifest.companions[ADAPTER_RECORD]})
    record = AdapterRecord.decode(read_companions(folder, alone)[ADAPTER_RECORD])
    return None if record.has_base_weights else record


def is_of_peft_model(names: Collection[str], companions: Mapping[str, bytes]) -> bool:
    """Tell whether a checkpoint has `peft`'s layers where `from_pretrained` would look for a plain model's.

    Release 0.1 kept no record, and nor do most imports, so the tensors' names are searched too.
    """
    if ADAPTER_RECORD in companions or any(map(_IN_A_PEFT_MODEL.match, names)):
        return True
    config = companions.get(MODEL_CONFIG)
    return config is not None and (b'"PeftModel' in config or any(map(_IN_A_PEFT_LAYER.search, names)))


def exportable_adapter(
    tensors: Mapping[str, TensorInfo], trained: set[str], companions: Mapping[str, bytes]
) -> AdapterRecord:
    """Return the record with each tie resolved. Raise unless the adapter holds all that training has changed."""
    if ADAPTER_RECORD not in companions:
        raise CheckpointError(
            "this is a checkpoint of a model with peft layers, but it does not record an adapter, and from_pretrained "
            "would load it as random weights. Load it into the PeftModel with load_checkpoint, and save that again"
        )
    record = AdapterRecord.decode(companions[ADAPTER_RECORD])
    owner = {alias: name for name, info in tensors.items() for alias in (name, *info.ties)}
    if record.obstacle:
        raise _refusal(record.obstacle)
    if missing := [name for name in record.tensors.values() if name not in owner]:
        raise _refusal(f"the checkpoint lacks {some_of(missing)}")
    record.tensors = {key: owner[name] for key, name in record.tensors.items()}
    kept = set(record.tensors.values())
    if lost := [name for name in tensors if name not in kept and (name in trained or _is_running_statistic(name))]:
        raise _refusal(
            f"training changes {some_of(lost)}, which the adapter would not hold (see peft's modules_to_save)"
        )
    return record


def _is_running_statistic(name: str) -> bool:
    """Tell whether a buffer is one of BatchNorm's running statistics.

    BatchNorm updates these even when it is frozen, except in the original of a module that `peft` has copied.
    """
    return name.endswith(".num_batches_tracked") and ".original_module." not in name


def _refusal(cause: str) -> CheckpointError:
    return CheckpointError(
        f"the peft adapter cannot be exported: {cause}. Load the checkpoint into the model with load_weights, "
        "and use peft's save_pretrained or merge_and_unload"
    )
