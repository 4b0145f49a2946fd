"""A `peft` model is exported, loaded and imported as an adapter."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from sharded_sf import (
    CheckpointError,
    averaged,
    consolidate_checkpoint,
    export_model,
    import_checkpoint,
    load_checkpoint,
    load_weights,
    read_manifest,
    save_checkpoint,
)
from tests.checkpoint.hub_models import (
    assert_has_the_state_of,
    logits,
    optimizer_of,
    tiny,
    trained,
    trainer_checkpoint,
)
from tests.format.samples import assert_same_bits
from tests.stacks.language import accelerate_state
from tests.stacks.trainers import arguments, trainer, zero_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTERS = {
    "plain": {},
    "named": {"name": "weight_of_words", "modules_to_save": ["norm"]},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "DoRA": {"use_dora": True},
    "PiSSA": {"init_lora_weights": "pissa"},
    "tokens": {"trainable_token_indices": [1, 2]},
}


@pytest.fixture
def base(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def lora(base, seed=0, name="default", **settings):
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)
    return peft.get_peft_model(model, config, name)


def assert_is_adapter(folder, base, expected):
    loaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    torch.testing.assert_close(logits(loaded), expected, rtol=0, atol=1e-5)
    assert (logits(AutoModelForCausalLM.from_pretrained(base)) - expected).abs().max() > 1e-3


@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_export_is_what_peft_saves_at_x_and_loads_again(tmp_path, base, kind):
    model = lora(base, **ADAPTERS[kind])
    save_checkpoint(tmp_path / "saved", model, optimizer := trained(model))
    export_model(tmp_path / "saved", exported := tmp_path / "exported", max_shard_size=100)
    optimizer.eval()
    model.save_pretrained(tmp_path / "theirs")
    theirs = tmp_path / "theirs" / ADAPTERS[kind].get("name", "")
    assert {path.name for path in exported.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    assert_same_bits(*(load_file(folder / "adapter_model.safetensors") for folder in (exported, theirs)))
    assert peft.PeftConfig.from_pretrained(exported) == peft.PeftConfig.from_pretrained(theirs)
    assert_is_adapter(exported, base, logits(model))

    other = lora(base, seed=1, **ADAPTERS[kind])
    load_weights(theirs, other, trained(other))
    assert_same_bits(other.state_dict(), model.state_dict())


def test_an_adapter_that_was_added_in_place(tmp_path, base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"]))
    save_checkpoint(tmp_path / "saved", model, optimizer := trained(model))
    export_model(tmp_path / "saved", tmp_path / "exported")
    optimizer.eval()
    assert_is_adapter(tmp_path / "exported", base, logits(model))
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "exported")), logits(model))


def with_a_base_weight_trained(base):
    (model := lora(base)).get_base_model().model.norm.requires_grad_()
    return model


def with_two_adapters(base):
    (model := lora(base)).add_adapter("second", peft.LoraConfig(target_modules=["k_proj"]))
    model.base_model.set_adapter(["default", "second"])
    return model


def with_a_prompt(base):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (with_a_base_weight_trained, r"training changes \S+\.norm\.weight"),
        (with_two_adapters, "default, second are active"),
        (with_a_prompt, "PROMPT_TUNING"),
        (lambda base: lora(base, init_lora_weights="pissa_niter_2"), "changed the base weights"),
    ],
)
def test_what_is_no_adapter_is_saved_but_not_exported(tmp_path, base, build, cause):
    save_checkpoint(tmp_path / "saved", model := build(base), trained(model))
    with pytest.raises(CheckpointError, match=cause):
        export_model(tmp_path / "saved", tmp_path / "exported")
    load_checkpoint(tmp_path / "saved", other := build(base), optimizer_of(other))
    assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize("recorded", [True, False], ids=["now", "as release 0.1 saved it"])
def test_a_peft_checkpoint_never_passes_for_a_plain_model(tmp_path, base, recorded):
    model = lora(base)
    save_checkpoint(saved := tmp_path / "saved", model, trained(model), files={"config.json": base / "config.json"})
    if not recorded:
        manifest = read_manifest(saved)
        manifest.companions = {"config.json": manifest.companions["config.json"]}
        (saved / "manifest.json").write_bytes(manifest.encode())
        with pytest.raises(CheckpointError, match="does not record an adapter"):
            export_model(saved, tmp_path / "exported")
    consolidate_checkpoint(saved, tmp_path / "whole")
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    load_checkpoint(tmp_path / "whole", other := lora(base, seed=1), optimizer_of(other))
    assert torch.equal(logits(other), logits(model))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path, base):
    lora(base).save_pretrained(folder := tmp_path / "adapter")
    for model, cause in [
        (lora(base, lora_alpha=3), "lora_alpha is 8 in adapter_config.json but 3"),
        (lora(base, target_modules=["q_proj"]), r"the model lacks \S+v_proj"),
        (lora(base, target_modules=["q_proj", "k_proj", "v_proj"]), r"the checkpoint lacks \S+k_proj"),
        (lora(base, modules_to_save=["norm"]), r"the adapter lacks \S+norm\.weight"),
        (with_a_base_weight_trained(base), r"the checkpoint lacks \S+norm\.weight"),
        (tiny("llama"), "the model has none"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            load_weights(folder, model, optimizer_of(model))
    with pytest.raises(CheckpointError, match="load_weights takes it"):
        import_checkpoint(folder, tmp_path / "imported")


@pytest.mark.parametrize("kind", ["named", "embeddings", "tied", "DoRA"])
def test_a_trainer_checkpoint_resumes_and_exports(tmp_path, base, kind):
    adamw, source = trainer_checkpoint(old := lora(base, **ADAPTERS[kind]), tmp_path)
    name_of = {weight: name for name, weight in old.named_parameters()}
    names = [name_of[weight] for group in adamw.param_groups for weight in group["params"]]
    import_checkpoint(source, tmp_path / "imported", names=names)
    export_model(tmp_path / "imported", tmp_path / "exported")
    assert_is_adapter(tmp_path / "exported", base, logits(old))
    model = lora(base, seed=1, **ADAPTERS[kind])
    load_checkpoint(tmp_path / "imported", model, optimizer := optimizer_of(model))
    assert_has_the_state_of(model, optimizer, old, adamw)


def trains_under_zero(folder, base, stage):
    with accelerate_state(f"zero{stage}"):
        args = arguments(folder, deepspeed=zero_config(stage), max_steps=3, save_strategy="steps")
        run = trainer(args, {"lr": 0.05}, model=lora(base, modules_to_save=["norm"]))
        run.train()
        save_checkpoint(folder / "saved", run.deepspeed, run.optimizer)
        load_weights(folder / "zeroed", run.deepspeed, run.optimizer)
        assert not logits(run.model).any()
        load_weights(folder / "checkpoint-3", run.deepspeed, run.optimizer)
        found = logits(run.model).numpy()
        run.deepspeed.destroy()
        return found


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_under_zero(ranks, tmp_path, base, stage):
    lora(base, modules_to_save=["norm"]).save_pretrained(tmp_path / "zeroed")
    file = tmp_path / "zeroed/adapter_model.safetensors"
    save_file({key: 0 * weight for key, weight in load_file(file).items()}, file)
    expected = torch.from_numpy(ranks(2).run(trains_under_zero, tmp_path, base, stage)[0])
    assert_is_adapter(source := tmp_path / "checkpoint-3", base, expected)

    import_checkpoint(source, tmp_path / "imported")
    import_checkpoint(source / "global_step3", tmp_path / "from_the_tag")
    for name in "saved", "imported", "from_the_tag":
        export_model(tmp_path / name, tmp_path / "exported", overwrite=True)
        assert_is_adapter(tmp_path / "exported", base, expected)
    load_checkpoint(tmp_path / "imported", model := lora(base, modules_to_save=["norm"]), ours := optimizer_of(model))
    with averaged(ours):
        torch.testing.assert_close(logits(model), expected)

    (source / "adapter_config.json").unlink()
    with pytest.raises(CheckpointError, match="exclude_frozen_parameters"):
        import_checkpoint(source, tmp_path / "bare")


def reloads_under_fsdp2(folder, base):
    model, mesh = lora(base, seed=1, **ADAPTERS["named"]), init_device_mesh("cpu", (2,))
    layers = model.get_base_model().model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    for module in *layers, model:
        fully_shard(module, mesh=mesh)
    load_weights(folder / "adapter" / ADAPTERS["named"]["name"], model, optimizer := optimizer_of(model))
    save_checkpoint(folder / "saved", model, optimizer)


def test_under_fsdp2_with_wrappers(ranks, tmp_path, base):
    trained(model := lora(base, **ADAPTERS["named"])).eval()
    model.save_pretrained(tmp_path / "adapter")
    ranks(2).run(reloads_under_fsdp2, tmp_path, base)
    export_model(tmp_path / "saved", tmp_path / "exported")
    assert_is_adapter(tmp_path / "exported", base, logits(model))
