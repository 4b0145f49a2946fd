"""Small state, a rank's or a module's, as JSON. What JSON lacks is written as an object with one key, its tag."""

import base64
import json
from typing import Any

import numpy as np
import torch

from sharded_sf.checkpoint.live import dtype_name, to_numpy, to_torch
from sharded_sf.format.arrays import numpy_dtype
from sharded_sf.format.dtypes import DTYPES
from sharded_sf.format.errors import CheckpointError, expect_choice


def encode_rank_state(state: Any) -> bytes:
    return json.dumps(_tagged(state)).encode()


def decode_rank_state(encoded: bytes) -> Any:
    return json.loads(encoded, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"@tensor": _array(to_numpy(value.detach().flatten()).reshape(value.shape))}
    if isinstance(value, np.ndarray | np.generic):
        return {"@array" if isinstance(value, np.ndarray) else "@scalar": _array(np.asarray(value))}
    if isinstance(value, bytes):
        return {"@bytes": base64.b64encode(value).decode()}
    if isinstance(value, tuple):
        return {"@tuple": [_tagged(item) for item in value]}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("@") for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"@dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if value is None or isinstance(value, int | float | str):
        return value
    raise CheckpointError(f"cannot hold a {type(value).__name__}")


def _array(values: np.ndarray) -> list[Any]:
    return [dtype_name(values.dtype), values.shape, _tagged(values.tobytes())]


def _untagged(record: dict[str, Any]) -> Any:
    match record:
        case {"@bytes": text}:
            return base64.b64decode(text)
        case {"@tuple": items}:
            return tuple(items)
        case {"@dict": pairs}:
            return dict(pairs)
        case {"@array": [dtype, shape, data]}:
            return np.frombuffer(data, numpy_dtype(expect_choice(dtype, DTYPES, "a dtype"))).reshape(shape).copy()
        case {"@scalar": array}:
            return _untagged({"@array": array})[()]
        case {"@tensor": array}:
            values = _untagged({"@array": array})
            return to_torch(values.reshape(-1)).view(values.shape)
    return record
