"""The hooks under torch.compile: no graph break or new graph in a loop that never looks, and x in one that does."""

import subprocess
import sys

import pytest
import torch

import sharded_sf
from tests.following.support import INPUTS, OPTIONS, Net, loss_of, shown, train, trained, validate
from tests.optim.helpers import assert_identical, each_storage, snapshot


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(how, model, **options):
    if how == "wrapper":
        return torch.compile(model, **options)
    for part in [model] if how == "in place" else [model.encoder[0], model.head]:
        part.compile(**options) if how == "in place" else setattr(
            part, "forward", torch.compile(part.forward, **options)
        )
    return model


def count_graphs(how, attach):
    graphs = []
    model = compiled(how, Net(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), **OPTIONS)
    if attach:
        sharded_sf.attach(model, optimizer)
    train(model, optimizer, 4)
    assert shown(model.state_dict().values()) == "x"
    return len(graphs)


def check_graph_counts():
    for how, attach, expected in (
        ("wrapper", False, 1),
        ("parts", False, 2),
        ("in place", True, 1),
        ("in place", False, 2),
    ):
        torch.compiler.reset()
        assert (graphs := count_graphs(how, attach)) == expected, (how, attach, graphs)


def test_a_loop_that_never_looks_has_whole_graphs_and_no_more_of_them():
    """In a process of its own, since other tests leave optimizers that are still looking for their models."""
    program = "from tests.following.test_compile import check_graph_counts; check_graph_counts()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0 and "global hooks" not in result.stderr, result.stderr


@each_storage
@pytest.mark.parametrize("how", ["wrapper", "in place", "parts"])
def test_validation_and_resume(storage, how):
    def start():
        model = compiled(how, Net(), backend="eager")
        return model, sharded_sf.RefinedSFAdamW(model.parameters(), storage=storage, **OPTIONS)

    (model, optimizer), (plain, expected) = start(), trained(storage, 0)
    for step in range(8):
        train(model, optimizer), train(plain, expected)
        with torch.compiler.set_stance("fail_on_recompile" if step > 3 else "default"):
            assert validate(model) == validate(plain)
    other, resumed = start()
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    for pair in (other, resumed), (plain, expected):
        train(*pair, 2)
    assert_identical(snapshot(resumed), snapshot(expected))


def test_a_compiled_function_that_calls_the_model():
    model = Net()
    optimizer, loss = sharded_sf.RefinedSFAdamW(model.parameters(), **OPTIONS), torch.compile(loss_of, backend="eager")
    for step in range(1, 5):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected = validate(trained(steps=step)[0])
        with torch.no_grad():
            assert loss(model.eval()) == expected
        model.train()


def test_a_switch_inside_a_full_graph_names_the_fix():
    model = compiled("in place", Net(), backend="eager", fullgraph=True)
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), **OPTIONS)
    train(model, optimizer, 4)
    expected = validate(trained()[0])
    with torch.no_grad():
        with sharded_sf.averaged(optimizer):
            assert loss_of(model.eval()) == expected
        with pytest.raises(RuntimeError, match=r"sharded_sf\.averaged"):
            model(INPUTS)
