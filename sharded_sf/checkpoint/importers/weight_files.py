"""A model's files, as `save_pretrained`, Trainer and Accelerate write them, with its tensors left on disk."""

import zipfile
from math import prod
from pathlib import Path

from sharded_sf.checkpoint.importers.pickles import DiskTensor, TorchFiles
from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError, expect_choice, expect_count, expect_shape, naming_errors
from sharded_sf.format.header import MAX_HEADER_BYTES
from sharded_sf.format.manifest import open_regular, parse_json

_DTYPE_OF = {dtype.code: name for name, dtype in DTYPES.items()}


def read_weight_files(paths: list[Path]) -> dict[str, DiskTensor]:
    """Read a state dict from safetensors or `torch.save` files. Only the latter keep its order."""
    tensors: dict[str, DiskTensor] = {}
    files = TorchFiles()
    for path in paths:
        if path.suffix == ".bin":
            if path.is_file() and not zipfile.is_zipfile(path):
                raise CheckpointError(f"{path} is damaged, or in torch's format before 1.6, which load_weights reads")
            tensors |= {name: value for name, value in files.load(path).items() if isinstance(value, DiskTensor)}
        else:
            with naming_errors(path):
                tensors |= _read_safetensors(path)
    files.check()
    return tensors


def _read_safetensors(path: Path) -> dict[str, DiskTensor]:
    with open_regular(path) as file:
        length = expect_count(int.from_bytes(file.read(8), "little"), "the size of the header", MAX_HEADER_BYTES)
        header = parse_json(file.read(length), "the header")
    metadata, tensors, data_bytes = header.pop("__metadata__", None) or {}, {}, path.stat().st_size - 8 - length
    for name, record in header.items():
        dtype = _DTYPE_OF[expect_choice(record["dtype"], _DTYPE_OF, f"the dtype of {name}")]
        shape = expect_shape(record["shape"], f"the shape of {name}")
        start, stop = expect_shape(record["data_offsets"], f"the place of {name}")
        if stop - start != prod(shape) * DTYPES[dtype].size or stop > data_bytes:
            raise CheckpointError(f"is damaged or cut short: it does not hold {name}")
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name] = DiskTensor(path, 8 + length + start, dtype, shape, strides)
    # `safetensors.torch.save_model` notes each tied name that it leaves out, with the one that it keeps.
    return tensors | {tie: tensors[kept] for tie, kept in metadata.items() if tie != "format" and kept in tensors}
