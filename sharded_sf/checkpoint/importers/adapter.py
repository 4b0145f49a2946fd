"""The `peft` adapter that Trainer saves in a checkpoint in place of the whole model.

The base model is not at hand, so `peft` cannot be asked for names. Each of the run's names is instead looked for
among the keys of the adapter's file, without the parts that `peft` leaves out there.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharded_sf.checkpoint.importers.pickles import DiskTensor
from sharded_sf.checkpoint.importers.run import ImportedRun, SavedTensor, ScatteredTensor, restore_ties
from sharded_sf.checkpoint.importers.weight_files import read_weight_files
from sharded_sf.format.adapter import PEFT_PREFIX, AdapterRecord
from sharded_sf.format.errors import CheckpointError, some_of
from sharded_sf.format.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, weight_files


@dataclass
class StoredAdapter:
    name: str
    config: dict[str, Any]
    tensors: dict[str, DiskTensor]

    def under(self, names: Iterable[str]) -> dict[str, DiskTensor]:
        """Return the tensors under those of the model's `names` that they have, and otherwise under their keys."""
        name_of = self._names_by_key(names)
        return {name_of.get(key, key): tensor for key, tensor in self.tensors.items()}

    def add_to(self, run: ImportedRun) -> None:
        """Record the adapter in the run, with those of its tensors that the run lacks, such as saved embeddings."""
        name_of = self._names_by_key(alias for name, tensor in run.tensors.items() for alias in (name, *tensor.ties))
        for key, tensor in self.tensors.items():
            if key not in name_of:
                name_of[key], run.tensors[key] = key, SavedTensor(ScatteredTensor.of(tensor), tensor.dtype)
        restore_ties(run.tensors)
        record = AdapterRecord(self.config, name_of, has_base_weights=False)
        halves = (key.replace(".lora_B.", ".lora_A.") for key in name_of if key.endswith(".lora_B.weight"))
        if missing := [key for key in halves if key not in name_of]:  # under ZeRO-3, Trainer saves nothing frozen
            record.obstacle = f"{some_of(missing)} was frozen, and Trainer did not save it"
        run.companions |= record.as_companion()

    def _names_by_key(self, names: Iterable[str]) -> dict[str, str]:
        name_of = {}
        for name in names:
            before, found, after = f"{name}.".rpartition(f".{self.name}.")
            key = f"{before.removesuffix('.modules_to_save')}.{after}".removesuffix(".") if found else name
            # DoRA's magnitudes lose their ".weight", and an adapter that was added in place gains the prefix.
            keys = (prefix + stem for prefix in ("", PEFT_PREFIX) for stem in (key, key.removesuffix(".weight")))
            if match := next((key for key in keys if key in self.tensors), None):
                name_of[match] = name
        return name_of


def find_adapter(folder: Path) -> StoredAdapter | None:
    """Find the adapter in a checkpoint of Trainer's, if it has one.

    `peft` saves the adapter "default" in the folder itself, and any other in a folder of that name.
    """
    configs = [*folder.glob(ADAPTER_CONFIG), *folder.glob(f"*/{ADAPTER_CONFIG}")]
    if not configs:
        return None
    if len(configs) > 1:
        raise CheckpointError(f"{some_of(configs)}: only one adapter can be imported; move the others away")
    home = configs[0].parent
    if not (tensors := read_weight_files(weight_files(home, ADAPTER_WEIGHTS))):
        raise CheckpointError(f"{home} has an {ADAPTER_CONFIG}, but no tensors in {ADAPTER_WEIGHTS[0]}")
    return StoredAdapter("default" if home == folder else home.name, read_json(configs[0]), tensors)
