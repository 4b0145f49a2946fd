"""The layers of docs/architecture.md, and what happens when a library drops a private name."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest
import torch

import sharded_sf
from tests.engines import Setup, start
from tests.optim.helpers import assert_identical, make, snapshot, train

ROOT = Path(sharded_sf.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "sharded_sf").rglob("*.py")
}


def imports_of(module):
    """Everywhere in the file: in functions, and for type checkers too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            parts = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {part if part in FILES else node.module for part in parts}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found


def test_there_is_no_import_cycle():
    graph = {module: imports_of(module) & FILES.keys() for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_a_module_imports_only_from_those_above_it():
    table = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
    rows = [
        re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")
    ]
    layer = {name: number for number, names in enumerate(rows) for name in names}
    for module in FILES.keys() - {"sharded_sf"}:
        for other in imports_of(module) & FILES.keys() - {"sharded_sf"}:
            assert layer[other.split(".")[1]] <= layer[module.split(".")[1]], f"{module} imports {other}"
        assert not {"unittest", "unittest.mock"} & imports_of(module), module


def test_without_dynamos_guards_a_step_is_only_slower(monkeypatch):
    def run():
        params, optimizer = make()
        train(optimizer, 2)
        params[0].data = params[0].data.t().contiguous().t()  # a plan must notice this
        train(optimizer, 2)
        return snapshot(optimizer)

    expected = run()
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    assert_identical(run(), expected)


def lacks_a_private_name(engine, module, name):
    run = start(Setup(engine), attach=False)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=f"does not fit torch .*{name}"):
        patch.delattr(sys.modules[module], name)
        sharded_sf.attach(run.model, run.optimizer)


def test_an_engine_that_loses_a_private_name_says_so(ranks):
    ranks(2).run(lacks_a_private_name, "fsdp1", "torch.distributed.fsdp._runtime_utils", "_reshard")
    ranks(2).run(
        lacks_a_private_name, "fsdp2", "torch.distributed.tensor._utils", "compute_local_shape_and_global_offset"
    )
