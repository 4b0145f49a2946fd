"""An export never holds NaN, or an infinite trained weight."""

import numpy as np
import pytest
from safetensors.torch import load_file

from sharded_sf import CheckpointError, export_model
from tests.format.samples import write_sample


@pytest.mark.parametrize(
    ("storage", "place", "value", "dtype", "cause"),
    [
        ("full", ("layer0.w", "x"), np.nan, None, "layer0.w holds NaN"),
        ("compact", ("layer0.w", "d"), np.nan, "float16", "layer0.w holds NaN"),
        ("full", ("frozen", "weight"), np.nan, None, "frozen holds NaN"),
        ("plain", ("layer0.w", "weight"), -np.inf, "bfloat16", "layer0.w holds an infinite value"),
        ("full", ("layer0.w", "x"), -3.4e38, "bfloat16", "layer0.w has values too large for bfloat16"),
        ("full", ("frozen", "weight"), 1e6, "float16", "frozen has values too large for float16"),
    ],
)
def test_values_that_are_not_finite_are_refused(tmp_path, storage, place, value, dtype, cause):
    write_sample(tmp_path / "a", storage=storage, edit_arrays=lambda arrays: arrays[place].put(7, value))
    with pytest.raises(CheckpointError, match=cause):
        export_model(tmp_path / "a", tmp_path / "b", dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_frozen_mask_may_be_infinite(tmp_path):
    write_sample(tmp_path / "a", edit_arrays=lambda arrays: arrays["frozen", "weight"].put(0, -np.inf))
    export_model(tmp_path / "a", tmp_path / "b", dtype="float16")
    assert load_file(tmp_path / "b/model.safetensors")["frozen"][0, 0] == -np.inf
