"""Trainer evaluates at x, saves x and resumes exactly, under every engine."""

import copy
import json
import os

import pytest
import torch
import torch.distributed as dist

import sharded_sf
from sharded_sf.engines.wrappers import unwrap
from tests.format.samples import assert_same_bits
from tests.ranks import reset_accelerate
from tests.stacks.language import (
    OPTIONS,
    accelerate_state,
    assert_is_x,
    loss_at,
    reference,
    saved_weights,
    tiny_model,
)
from tests.stacks.trainers import ROOT, VALIDATION, arguments, shipped_config, trainer, zero_config

RATES = (0.0, 0.005, 0.01, 0.01, 0.01, 0.01)  # Trainer's warm-up of two steps, and no decay
EVALUATE_AT_4 = {"eval_strategy": "steps", "eval_steps": 4}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def fsdp(version, **config):
    return {"fsdp": True, "fsdp_config": {"version": version, "sync_module_states": False, **config}}


def shipped(name, storage):
    config = shipped_config(name, decoupling_c=OPTIONS["decoupling_c"], betas="auto", eps="auto", storage=storage)
    return {"deepspeed": config, "adam_beta1": 0.5, "adam_beta2": 0.99, "adam_epsilon": OPTIONS["eps"]}


# By route: the storage, the engine that must have been attached, and further arguments.
ROUTES = {
    "alone": ("compact", "Replicated", {"activation_checkpointing": True}),
    "alone-ready-made": ("full", "Replicated", {}),
    "ddp": ("lean", "DDP", {"gradient_accumulation_steps": 2}),
    "ddp-ready-made": ("full", "DDP", {}),
    "zero1": ("full", "Stage1And2", {"deepspeed": zero_config(1), "gradient_accumulation_steps": 2}),
    "zero2-offload": ("compact", "Stage1And2", {"deepspeed": zero_config(2, **OFFLOAD)}),
    "zero3": ("lean", "Stage3", {"deepspeed": zero_config(3)}),
    "zero2-json": ("lean", "Stage1And2", shipped("zero2", "lean")),
    "zero3-offload-json": ("full", "Stage3", shipped("zero3-offload", "full")),
    "fsdp2": ("full", "FSDP2", fsdp(2)),
    "fsdp2-compact": ("compact", "FSDP2", fsdp(2, activation_checkpointing=True)),
    "fsdp1": ("compact", "FSDP1", fsdp(1)),
    "fsdp1-flat": ("lean", "FSDP1", fsdp(1, use_orig_params=False)),
}


def fine_tune(route, folder, resume=None, callback=True, **further):
    storage, engine, options = ROUTES[route]
    with accelerate_state(route):
        if not callback:
            further["lr_scheduler_type"] = "constant_with_warmup"
            if "deepspeed" in options:
                options = options | {"deepspeed": options["deepspeed"] | {"zero_force_ds_cpu_optimizer": False}}
        callbacks = None if callback else []
        args = arguments(
            folder, learning_rate=0.01, weight_decay=0.1, warmup_steps=2, **copy.deepcopy(options), **further
        )
        if route.endswith("json"):
            sharded_sf.register_with_deepspeed()
        model = tiny_model(seed=1 if resume else 0)
        if route.endswith("ready-made"):
            decay = {} if callback else {"weight_decay": 0.1}
            optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), 0.01, storage=storage, **decay, **OPTIONS)
            run = trainer(args, model=model, optimizers=(optimizer, None), callbacks=callbacks)
        else:
            given = {"storage": storage} | ({} if callback else {"lr": 0.01})
            run = trainer(args, None if route.endswith("json") else given, model=model, callbacks=callbacks)
        run.train(resume and str(resume))
        run.save_model(folder / "final")
        assert type(unwrap(run.optimizer).engine).__name__ == engine
        return {entry["step"]: entry["eval_loss"] for entry in run.state.log_history if "eval_loss" in entry}


def on_route(ranks, route, *args, **kwargs):
    if route.startswith("alone"):
        return fine_tune(route, *args, **kwargs)
    return ranks(2).run(fine_tune, route, *args, **kwargs)[0]


def expected(route):
    return reference(RATES, 0.1, decay_all=route.endswith(("ready-made", "json", "flat")))


@pytest.mark.parametrize("callback", [True, False], ids=["callback", "constructor alone"])
@pytest.mark.parametrize("route", ROUTES)
def test_evaluates_saves_and_resumes(ranks, tmp_path, route, callback):
    storage, points = ROUTES[route][0], expected(route)
    # Step 3 is saved with no evaluation before it, and training ends with none.
    losses = on_route(
        ranks, route, tmp_path / "a", None, callback, save_strategy="steps", save_steps=3, **EVALUATE_AT_4
    )
    assert losses[4] == pytest.approx(loss_at(points[4]["x"], VALIDATION), abs=1e-4)
    assert losses[4] != pytest.approx(loss_at(points[4]["y"], VALIDATION), abs=3e-4)
    for step, name in (3, "checkpoint-3"), (6, "checkpoint-6"), (6, "final"):
        assert_is_x(saved_weights(tmp_path / "a" / name), points[step], storage)
    if route.startswith("fsdp"):
        assert_is_x(torch.load(tmp_path / "a/checkpoint-3/pytorch_model_fsdp.bin"), points[3], storage)

    on_route(ranks, route, tmp_path / "b", tmp_path / "a/checkpoint-3", callback)
    assert_same_bits(saved_weights(tmp_path / "b/final"), saved_weights(tmp_path / "a/final"))


@pytest.mark.parametrize("route", ["alone", "ddp-ready-made", "zero3", "fsdp2", "fsdp1"])
def test_the_best_model_is_loaded_as_x(ranks, tmp_path, route):
    at_4, at_6 = (loss_at(expected(route)[step]["x"], VALIDATION) for step in (4, 6))
    best = {"load_best_model_at_end": True, "greater_is_better": at_4 > at_6}  # so that step 4 wins
    on_route(ranks, route, tmp_path, None, False, save_strategy="steps", save_steps=4, **EVALUATE_AT_4, **best)
    assert_same_bits(saved_weights(tmp_path / "final"), saved_weights(tmp_path / "checkpoint-4"))
    assert_is_x(saved_weights(tmp_path / "final"), expected(route)[4], ROUTES[route][0])


def refuses_a_swapped_optimizer(folder):
    with accelerate_state("zero2"):
        model = tiny_model()
        optimizer = sharded_sf.RefinedSFAdamW(model.parameters())
        run = trainer(arguments(folder, deepspeed=zero_config(2)), model=model, optimizers=(optimizer, None))
        with pytest.raises(TypeError, match=r"would train with AdamW.*optimizer_cls_and_kwargs=\(sharded_sf"):
            run.train()
    with accelerate_state("zero2"):
        model = tiny_model()
        given = {"optimizers": (sharded_sf.RefinedSFAdamW(model.parameters()), None), "callbacks": []}
        run = trainer(arguments(folder, deepspeed=zero_config(2)), model=model, **given)
        del given
        with pytest.raises(TypeError, match=r"would train with AdamW.*optimizer_cls_and_kwargs=\(sharded_sf"):
            run.train()
    with accelerate_state("zero2"):
        scheduler = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}
        run = trainer(arguments(folder, deepspeed=zero_config(2) | scheduler), {"warmup_steps": 2})
        with pytest.raises(ValueError, match="warmup_steps=2 and the DeepSpeed config has the scheduler WarmupLR"):
            run.train()


def test_deepspeed_set_up_wrongly_is_refused(ranks, tmp_path):
    ranks(2).run(refuses_a_swapped_optimizer, tmp_path)


def refuses_separate_replicas(folder):
    reset_accelerate()
    os.environ["ACCELERATE_USE_FSDP"] = "true"  # as `accelerate launch` does. Trainer itself refuses `fsdp=True`.
    run = trainer(arguments(folder, use_cpu=False, accelerator_config=None), {})
    assert run.accelerator.num_processes == 1 < dist.get_world_size()
    with pytest.raises(RuntimeError, match="they would train separate models"):
        run.train()
    reset_accelerate()


def test_fsdp_on_cpus_never_trains_separate_replicas(ranks, tmp_path):
    ranks(2).run(refuses_separate_replicas, tmp_path)


def test_every_shipped_zero3_config_lets_save_model_write_a_model():
    configs = [json.loads(path.read_text())["zero_optimization"] for path in ROOT.glob("configs/deepspeed/*zero3*")]
    assert len(configs) == 6 and all(zero["stage3_gather_16bit_weights_on_model_save"] for zero in configs)
