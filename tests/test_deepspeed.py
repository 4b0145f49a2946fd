"""DeepSpeed's own saves and loads, the fused step beside DeepSpeed's, and what is refused."""

import copy
import dataclasses
import gc
import re
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import sharded_sf
from sharded_sf.engines.deepspeed import support
from tests.engines import Probe, Setup, deepspeed_config, fresh_accelerator, ready_deepspeed, slopes, start
from tests.pretrain.support import TINY_LLAMA
from tests.ranks import Ranks
from tests.test_contract import FP32_ACCUMULATION, OFFLOAD, assert_same

OPTIONS = {"weight_decay": 0.1, "warmup_steps": 6, "decoupling_c": None}
EACH_WRAPPER = [
    (Setup("zero0"), "full"),
    (Setup("zero0", "bfloat16"), "lean"),
    (Setup("zero1", "bfloat16", config=FP32_ACCUMULATION), "full"),
    (Setup("zero1", zero=OFFLOAD), "lean"),
    (Setup("zero2", "float16"), "compact"),
    (Setup("zero2", accelerate=True), "full"),
    (Setup("zero3", "bfloat16", zero={"zero_hpz_partition_size": 2}), "lean"),
    (Setup("zero3", zero={"sub_group_size": 20}), "full"),
]
each_wrapper = pytest.mark.parametrize(("setup", "storage"), EACH_WRAPPER, ids=str)


def trained(setup, steps=4, **options):
    run = start(setup, **OPTIONS | options)
    for step in range(1, steps + 1):
        run.step(step)
    return run


def x_of(run):
    with sharded_sf.averaged(run.optimizer):
        return run.seen()


def saves_x_and_resumes(setup, storage, folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    unbroken = trained(setup, storage=storage)
    x = x_of(unbroken)
    for mode in "train", "eval":
        getattr(unbroken.bare, mode)()
        unbroken.model.save_checkpoint(folder / mode)
        unbroken.model.save_16bit_model(folder / mode)
        assert unbroken.bare.training == (mode == "train")
        dist.barrier()
        exports = [torch.load(folder / mode / "pytorch_model.bin")]
        if setup.engine != "zero0" and not setup.config:  # DeepSpeed's tool cannot read BF16_Optimizer's files
            exports.append(get_fp32_state_dict_from_zero_checkpoint(folder / mode))
        for export in exports:
            assert_same(
                {name: export[name].to(weight.dtype) for name, weight in x.items() if name in export},
                {name: weight for name, weight in x.items() if name in export or "frozen" not in name},
            )
    unbroken.bare.train()
    for step in 5, 6:
        unbroken.step(step)

    for saved_in, loaded_in in ("train", "eval"), ("eval", "train"):
        resumed = trained(setup, steps=1, storage=storage)
        getattr(resumed.bare, loaded_in)()
        resumed.model.load_checkpoint(folder / saved_in)
        assert resumed.bare.training == (loaded_in == "train")
        if loaded_in == "eval":
            assert_same(resumed.seen(), x)
            resumed.bare.train()
        for step in 5, 6:
            resumed.step(step)
        assert_same(resumed.seen(), unbroken.seen())
        assert_same(x_of(resumed), x_of(unbroken))

    resumed.model.load_checkpoint(folder / "train", load_optimizer_states=False)
    assert_same(resumed.seen(), x)
    assert_same(x_of(resumed), x)


@each_wrapper
def test_own_checkpoints_hold_x_and_resume(ranks, setup, storage, tmp_path):
    ranks(2).run(saves_x_and_resumes, setup, storage, tmp_path)


def honours_edits_and_survives_misuse(setup, storage):
    from deepspeed.utils import safe_set_full_fp32_param

    run, twin = trained(setup, storage=storage), trained(setup, storage=storage)
    with sharded_sf.averaged(run.optimizer), pytest.raises(RuntimeError, match="eval mode"):
        run.model.step()
    with pytest.raises(NotImplementedError, match="offload_states"):
        run.model.offload_states()
    if run.model.optimizer is not run.bare:
        with pytest.raises(RuntimeError, match="partitioned"):
            run.bare.add_param_group({"params": [torch.zeros(2, requires_grad=True)]})
    for one in run, twin:
        one.step(5)
    assert_same(run.seen(), twin.seen())

    if setup.engine != "zero0":
        safe_set_full_fp32_param(run.module.third.weight, torch.full((2, 64), 5.0))
        run.step(6)
        assert (run.seen()["third.weight"].float() - 5).abs().max() < 0.05
        assert (x_of(run)["third.weight"].float() - 5).abs().max() < 0.1


@each_wrapper
def test_edits_and_misuse(ranks, setup, storage):
    ranks(2).run(honours_edits_and_survives_misuse, setup, storage)


def fused_equals_own(setup):
    runs = [start(dataclasses.replace(setup, fused=fused), storage="lean", **OPTIONS) for fused in (True, False)]
    assert ["step" in vars(run.optimizer) for run in runs] == [True, False]
    for step in range(1, 11):
        gradients = slopes(step)
        if step in (3, 4, 8) and dist.get_rank() == 1:
            gradients["first.weight"][0, 0] = torch.nan if step == 8 else torch.inf
        before = runs[0].seen()
        for run in runs:
            run.step(step, gradients)
        ours, theirs = ((run.optimizer.overflow, run.optimizer.loss_scale, run.model.skipped_steps) for run in runs)
        assert ours == theirs
        assert ours[0] == (step in (3, 4, 8))
        ours, theirs = (float(run.model.get_global_grad_norm()) for run in runs)
        assert ours == pytest.approx(theirs, rel=1e-6)
        if step in (3, 4, 8):
            assert_same(runs[0].seen(), before)
    for ours, theirs in zip(*(run.bare.state.items() for run in runs), strict=True):
        assert ours[1]["step"] == theirs[1]["step"] == 7
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_fused_step_skips_and_reports_as_deepspeed_does(ranks, stage, dtype):
    scaling = {"fp16": {"enabled": dtype == "float16", "initial_scale_power": 4, "loss_scale_window": 2}}
    ranks(2).run(fused_equals_own, Setup(f"zero{stage}", dtype, clip=2.0, config=scaling))


def is_fused(setup, version):
    with patch("deepspeed.__version__", version or ready_deepspeed().__version__):
        return "step" in vars(start(setup).optimizer)


@pytest.mark.parametrize(
    ("setup", "version"),
    [
        (Setup("zero3"), "0.20.99"),
        (Setup("zero2", zero=OFFLOAD), None),
        (Setup("zero2", "bfloat16", config={"bf16": {"enabled": True, "check_grad_overflow": False}}), None),
    ],
    ids=str,
)
def test_untested_versions_and_settings_take_deepspeeds_path(ranks, setup, version):
    assert ranks(2).run(is_fused, setup, version) == [False, False]


def estimates_off_the_record(setup):
    run = start(setup, "Sophia", tokens_per_step=100)
    scheduler = run.model.lr_scheduler = torch.optim.lr_scheduler.StepLR(run.bare, 1)
    run.step(1)
    before = run.seen(), run.bare.engine.counters(), scheduler.last_epoch, run.model.micro_steps
    with sharded_sf.estimating_hessian(run.optimizer):
        run.step(2)
    assert_same(run.seen(), before[0])
    assert (run.bare.engine.counters(), scheduler.last_epoch, run.model.micro_steps) == before[1:]
    assert all(state["step"] == 1 for state in run.bare.state.values())
    assert any(state["h"].any() for state in run.bare.state.values())


@pytest.mark.parametrize("setup", [Setup("zero0", clip=1.0), Setup("zero3", "float16", accumulation=2)], ids=str)
def test_estimating_the_hessian_advances_nothing(ranks, setup):
    ranks(2).run(estimates_off_the_record, setup)


def engine_out_of_sight(setup):
    """No way leads from a bare model to its engine, so a forward pass through the engine must show it."""
    run = start(setup, attach=False, **OPTIONS)
    assert sharded_sf.attach(run.module, run.optimizer, fused_step=False) is run.bare
    with sharded_sf.averaged(run.optimizer):
        assert_same(run.seen(), start(setup).seen())
    for step in range(1, 5):
        run.step(step)
    assert "step" not in vars(run.optimizer)
    assert_same(run.validate(), x_of(trained(dataclasses.replace(setup, fused=False))))

    unseen = start(setup, attach=False)
    unseen.model.backward(unseen.module(slopes(1)))
    with pytest.raises(RuntimeError, match=r"needs sharded_sf\.attach"):
        unseen.model.step()


@pytest.mark.parametrize("setup", [Setup("zero0", "bfloat16"), Setup("zero2"), Setup("zero3")], ids=str)
def test_a_bare_model_waits_for_its_engine(ranks, setup):
    ranks(2).run(engine_out_of_sight, setup)


def swapped_optimizer_is_refused():
    from accelerate import DeepSpeedPlugin

    ready_deepspeed()
    config = deepspeed_config(Setup("zero2", zero=OFFLOAD)) | {"zero_force_ds_cpu_optimizer": True}
    accelerator, module = fresh_accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config)), Probe()
    optimizer = sharded_sf.RefinedSFAdamW(module.parameters())
    # Stands in for DeepSpeedCPUAdam, which takes half a minute to compile.
    with (
        patch(
            "accelerate.accelerator.map_pytorch_optim_to_deepspeed", lambda _: torch.optim.AdamW(module.parameters())
        ),
        patch("deepspeed.DeepSpeedEngine.zero_force_ds_cpu_optimizer", lambda _: False),
    ):
        model, prepared = accelerator.prepare(module, optimizer)
    for given in prepared, optimizer:
        with pytest.raises(TypeError, match="zero_force_ds_cpu_optimizer"):
            sharded_sf.attach(model, given)
    del optimizer, given  # as `model, optimizer = accelerator.prepare(model, optimizer)` does
    gc.collect()
    with pytest.raises(TypeError, match=r"would train with AdamW, not with the RefinedSFAdamW.*zero_force_ds_cpu"):
        model(slopes(1))


def test_an_optimizer_swapped_by_accelerate_is_refused(ranks):
    ranks(2).run(swapped_optimizer_is_refused)


def initialize(module, config, groups=None):
    optimizer = sharded_sf.RefinedSFAdamW(groups or module.parameters())
    return ready_deepspeed().initialize(model=module, optimizer=optimizer, config=copy.deepcopy(config))[:2]


def refuses(feature):
    deepspeed, config = ready_deepspeed(), deepspeed_config(Setup("zero1"))
    if feature == "pipeline":
        module = deepspeed.PipelineModule([torch.nn.Linear(2, 2)], num_stages=1, loss_fn=torch.nn.MSELoss())
        engine, optimizer = initialize(module, config)
    elif feature == "MoE":
        from deepspeed.moe.layer import MoE
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

        module = MoE(4, torch.nn.Linear(4, 4), num_experts=2)
        engine, optimizer = initialize(module, config, split({"params": list(module.parameters()), "name": "all"}))
    elif feature == "universal":
        engine, optimizer = initialize(Probe(), config | {"checkpoint": {"load_universal": True}})
    elif feature == "elastic":
        engine, optimizer = initialize(Probe(), deepspeed_config(Setup("zero2", zero={"elastic_checkpoint": True})))
    elif feature == "tensor":
        from transformers import LlamaConfig, LlamaForCausalLM

        module = LlamaForCausalLM(LlamaConfig(**TINY_LLAMA, vocab_size=32))
        engine, optimizer = initialize(module, config | {"tensor_parallel": {"autotp_size": 2}})
    elif feature == "sequence":
        engine, optimizer = initialize(Probe(), config | {"sequence_parallel_size": 2, "data_parallel_size": 1})
    else:  # these start only with a GPU, libaio or DeepSpeed's own Adam, so set what they would set
        engine, optimizer = initialize(Probe(), deepspeed_config(Setup("zero3", zero=OFFLOAD)))
        zero = engine._config.zero_config
        owner, name, value = {
            "quantized": (zero, "zero_quantized_weights", True),
            "NVMe": (zero.offload_optimizer, "device", "nvme"),
            "partial": (zero.offload_optimizer, "ratio", 0.5),
            "SuperOffload": (optimizer, "__class__", type("SuperOffload", (type(optimizer),), {})),
        }[feature]
        setattr(owner, name, value)
    with pytest.raises((NotImplementedError, TypeError), match=f"does not support.*{feature}"):
        sharded_sf.attach(engine, optimizer)


@pytest.mark.parametrize(
    "features",
    [
        ["universal", "elastic", "quantized", "NVMe", "partial", "SuperOffload", "MoE", "pipeline", "sequence"],
        ["tensor"],
    ],
)
def test_what_is_not_supported_is_refused_by_name(features):
    pool = Ranks(2)  # of its own: these features leave process groups behind
    try:
        for feature in features:
            pool.run(refuses, feature)
    finally:
        pool.stop()


def has_every_name(setup):
    run = start(setup, attach=False)
    support.check_names(run.model)
    name = support.NAMES[type(run.optimizer).__name__].split()[0]
    delattr(run.optimizer, name)
    with pytest.raises(RuntimeError, match=f"{name}.*{support.SUPPORTED}"):
        sharded_sf.attach(run.model, run.optimizer)


def test_every_deepspeed_name_that_we_touch_is_checked_and_exists(ranks):
    root = Path(__file__).parents[1]
    source = "".join(path.read_text() for path in (root / "sharded_sf/engines/deepspeed").glob("*.py"))
    touched = set(re.findall(r"(?<!runtime\.)\bzero\.(\w+)", source)) - {"optimizer", "step"}
    touched |= set(re.findall(r"\b(?:engine\.(_\w+))", source)) | set(re.findall(r"\.(ds_\w+)", source))
    assert touched <= set(" ".join([*support.NAMES.values(), support.PARAMETER_NAMES]).split())
    for setup, _ in EACH_WRAPPER[1:3] + EACH_WRAPPER[4:5] + EACH_WRAPPER[7:]:
        ranks(2).run(has_every_name, setup)
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert support.SUPPORTED in extras["deepspeed"]


def config_attaches_itself():
    sharded_sf.register_with_deepspeed()
    config, module = deepspeed_config(Setup("zero2")) | {"optimizer": {"type": "RefinedSFAdamW"}}, Probe()
    engine, *_ = ready_deepspeed().initialize(model=module, model_parameters=module.parameters(), config=config)
    engine(slopes(1))
    assert "step" in vars(engine.optimizer)
    sharded_sf.attach(engine, engine.optimizer, fused_step=False)
    assert "step" not in vars(engine.optimizer)


def test_an_optimizer_from_a_config_attaches_itself(ranks):
    ranks(2).run(config_attaches_itself)
