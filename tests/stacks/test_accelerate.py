"""Accelerate's own ways to save and load, with gradient accumulation, under every engine."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import DummyOptim
from safetensors.torch import load_file

import sharded_sf
from sharded_sf.engines.wrappers import unwrap
from tests.format.samples import assert_same_bits
from tests.ranks import reset_accelerate
from tests.stacks.language import BATCH, OPTIONS, accelerate_state, assert_is_x, batch, reference, tiny_model
from tests.stacks.trainers import shipped_config, zero_config

SHARDED_FILES = {"state_dict_type": "SHARDED_STATE_DICT"}
WHOLE_FILES = {"state_dict_type": "FULL_STATE_DICT"}
# By route: the storage, and the options of the engine's plugin.
ROUTES = {
    "ddp": ("compact", None),
    "zero2": ("lean", zero_config(2)),
    "zero3": ("compact", zero_config(3)),
    "zero3-offload-json": ("lean", shipped_config("zero3-offload", storage="lean", **OPTIONS)),
    "fsdp2": ("lean", {"fsdp_version": 2, **SHARDED_FILES}),
    "fsdp2-whole": ("lean", {"fsdp_version": 2, **WHOLE_FILES}),
    "fsdp1": ("lean", {"fsdp_version": 1, "use_orig_params": True, **SHARDED_FILES}),
    "fsdp1-flat": ("compact", {"fsdp_version": 1, "use_orig_params": False, **WHOLE_FILES}),
}


def prepare(route, seed):
    storage, options = ROUTES[route]
    if route.startswith("zero"):
        config = options | {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
        plugin = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)}
    elif route.startswith("fsdp"):
        layers = {"auto_wrap_policy": "transformer_based_wrap", "cpu_ram_efficient_loading": False}
        plugin = {"fsdp_plugin": FullyShardedDataParallelPlugin(**layers, **options)}
    else:
        plugin = {}
    accelerator, model = Accelerator(gradient_accumulation_steps=2, **plugin), tiny_model(seed)
    if route.startswith("fsdp1"):
        model = accelerator.prepare(model)
    if route.endswith("json"):
        sharded_sf.register_with_deepspeed()
        optimizer = DummyOptim(model.parameters(), lr=0.01, weight_decay=0.1)
    else:
        optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), 0.01, weight_decay=0.1, storage=storage, **OPTIONS)
    if route.startswith("fsdp1"):
        optimizer = accelerator.prepare(optimizer)
    else:
        model, optimizer = accelerator.prepare(model, optimizer)
    assert accelerator.distributed_type == {"ddp": "MULTI_CPU", "zer": "DEEPSPEED", "fsd": "FSDP"}[route[:3]]
    return accelerator, model, optimizer, unwrap(optimizer)


def train(accelerator, model, optimizer, steps):
    for step in steps:
        for tokens in batch(step).view(2, 2, BATCH // 4, -1)[dist.get_rank()]:
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens, labels=tokens).loss)
                optimizer.step()
                optimizer.zero_grad()


def saves_and_resumes(folder, route):
    with accelerate_state(route):
        accelerator, model, optimizer, bare = prepare(route, seed=0)
        accelerator.save_state(folder / "before")  # changes nothing
        train(accelerator, model, optimizer, (1, 2, 3))
        accelerator.save_state(folder / "state")
        accelerator.save_model(model, folder / "model")
        at_3 = copy.deepcopy(accelerator.get_state_dict(model))
        assert bare.training
        train(accelerator, model, optimizer, (4, 5))
        unbroken = accelerator.get_state_dict(model)
    dist.barrier()
    with accelerate_state(route):
        accelerator, model, optimizer, bare = prepare(route, seed=1)
        accelerator.load_state(folder / "state")
        train(accelerator, model, optimizer, (4, 5))
        optimizer.eval()
        return at_3, unbroken, accelerator.get_state_dict(model)


@pytest.mark.parametrize("route", ROUTES)
def test_saves_x_and_resumes_exactly(ranks, tmp_path, route):
    at_3, unbroken, resumed = ranks(2).run(saves_and_resumes, tmp_path, route)[0]
    storage, points = ROUTES[route][0], reference((0.01,) * 5, 0.1, decay_all=True, clip=0)
    assert_is_x(at_3, points[3], storage)
    assert_is_x(unbroken, points[5], storage)
    assert_same_bits(resumed, unbroken)
    for file in [tmp_path / "model/model.safetensors", *tmp_path.glob("state/model.safetensors")]:
        saved = load_file(file)
        assert len(saved) >= len(at_3) - 1  # one name of the tie may be left out
        assert_same_bits(saved, {name: at_3[name] for name in saved})


def test_two_models_each_save_their_own_x(tmp_path):
    with accelerate_state("alone"):
        gc.freeze()  # nothing may depend on finding the accelerator among the live objects
        accelerator, pairs = Accelerator(cpu=True), []
        for storage in "full", "lean":
            model = tiny_model()
            optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), 0.01, storage=storage, **OPTIONS)
            model, _ = accelerator.prepare(model, optimizer)
            pairs.append((model, optimizer))
            for step in 1, 2, 3:
                model(batch(step), labels=batch(step)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        gc.unfreeze()
        points = reference((0.01,) * 3, clip=0)[3]
        for (model, optimizer), file in zip(pairs, ["model.safetensors", "model_1.safetensors"], strict=True):
            assert_is_x(load_file(tmp_path / file), points)
            assert_is_x(accelerator.get_state_dict(model), points)
            assert optimizer.training


def upcasts_bf16_weights():
    """With mixed precision, Accelerate turns FSDP1's flat parameters into fp32 behind the views' backs."""
    with accelerate_state("fsdp1"):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True, cpu_ram_efficient_loading=False)
        accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision="bf16")
        model = accelerator.prepare(tiny_model().bfloat16())
        optimizer = accelerator.prepare(sharded_sf.RefinedSFAdamW(model.parameters(), storage="lean"))
        bare = sharded_sf.attach(model, optimizer)
        train(accelerator, model, optimizer, (1,))
        assert {param.dtype for param in bare.state} == {torch.float32}
        assert not any("correction" in state for state in bare.state.values())


def test_the_state_fits_weights_that_accelerate_has_upcast(ranks):
    ranks(2).run(upcasts_bf16_weights)


def refuses_separate_replicas():
    reset_accelerate()
    accelerator, model = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2)), tiny_model()
    model, _optimizer = accelerator.prepare(model, sharded_sf.RefinedSFAdamW(model.parameters()))
    with pytest.raises(RuntimeError, match="2 processes were started"):
        model(batch(1))
    reset_accelerate()


def test_fsdp_on_cpus_never_trains_separate_replicas(ranks):
    ranks(2).run(refuses_separate_replicas)
