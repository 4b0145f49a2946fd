"""`load_weights` and `import` take what `from_pretrained` takes, and `from_pretrained` takes what `export` writes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.utils import cached_file

from sharded_sf import CheckpointError, export_model, import_checkpoint, load_checkpoint, load_weights, save_checkpoint
from tests.checkpoint.hub_models import assert_has_the_state_of, logits, optimizer_of, tiny, trained, trainer_checkpoint
from tests.format.samples import assert_same_bits
from tests.stacks.language import accelerate_state
from tests.stacks.trainers import arguments, trainer, zero_config


def pretrained_weights(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.state_dict()


def assert_loads_both_ways(folder, new_model, expected):
    load_weights(folder, model := new_model(), optimizer_of(model))
    assert_same_bits(model.state_dict(), expected)
    import_checkpoint(folder, folder.with_name("imported"))
    load_checkpoint(folder.with_name("imported"), model := new_model(), optimizer := optimizer_of(model))
    assert_same_bits(model.state_dict(), expected)
    assert optimizer.param_groups[0]["lr"] == 0.05


def edit_weights(folder, edit):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")


def convert_to_pickles(folder):
    for path in folder.glob("*.safetensors"):
        torch.save(load_file(path), folder / f"pytorch_{path.stem}.bin")
        path.unlink()
    for path in folder.glob("*.index.json"):
        index = path.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        (folder / "pytorch_model.bin.index.json").write_text(index)
        path.unlink()


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral", "llama"])
@pytest.mark.parametrize(("size", "pickled"), [("1GB", False), ("9kB", False), ("1GB", True), ("9kB", True)])
def test_a_folder_loads_as_with_from_pretrained(tmp_path, kind, size, pickled):
    (origin := tiny(kind)).save_pretrained(folder := tmp_path / "model", max_shard_size=size)
    if pickled:
        convert_to_pickles(folder)
    assert_loads_both_ways(folder, lambda: tiny(kind, seed=1), origin.state_dict())
    export_model(tmp_path / "imported", tmp_path / "exported")
    assert_same_bits(pretrained_weights(tmp_path / "exported"), origin.state_dict())


def test_distilgpt2_with_its_old_buffers(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in "config.json", "model.safetensors":
        (folder / name).symlink_to(cached_file("distilbert/distilgpt2", name))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

    def emptied():
        model.to_empty(device="cpu").tie_weights()
        return model.apply(lambda module: [weight.data.zero_() for weight in module.parameters(recurse=False)])

    assert "transformer.h.0.attn.bias" in load_file(folder / "model.safetensors").keys() - model.state_dict().keys()
    assert_loads_both_ways(folder, emptied, pretrained_weights(folder))


def test_the_base_models_prefix_is_added_or_removed(tmp_path, caplog):
    (origin := tiny("llama")).model.save_pretrained(tmp_path / "base")
    load_weights(tmp_path / "base", model := tiny("llama", seed=1), optimizer_of(model))
    assert_same_bits(model.state_dict(), origin.state_dict())

    (origin := tiny("mixtral")).save_pretrained(tmp_path / "whole")
    load_weights(tmp_path / "whole", model := AutoModel.from_config(origin.config), optimizer_of(model))
    assert_same_bits(model.state_dict(), origin.model.state_dict())
    assert "left out lm_head.weight" in caplog.text


@pytest.mark.parametrize(
    ("kind", "lost", "named"),
    [
        ("gpt_neox", "embed_out.weight", "lm_head.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w1.weight", "layers.1.mlp.experts.gate_up_proj"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w2.weight", "layers.1.mlp.experts.down_proj"),
    ],
)
def test_a_missing_weight_is_refused_by_name(tmp_path, kind, lost, named):
    tiny(kind).save_pretrained(tmp_path / "model")
    edit_weights(tmp_path / "model", lambda tensors: tensors.pop(lost))
    with pytest.raises(CheckpointError, match=named):
        load_weights(tmp_path / "model", model := tiny(kind, seed=1), optimizer_of(model))
    assert_same_bits(model.state_dict(), tiny(kind, seed=1).state_dict())
    with pytest.raises(CheckpointError, match=named):
        import_checkpoint(tmp_path / "model", tmp_path / "imported")


def test_tensors_that_matter_are_not_left_out(tmp_path):
    tiny("llama").save_pretrained(folder := tmp_path / "model")
    with pytest.raises(CheckpointError, match=r"the model lacks model\.layers\.1"):
        load_weights(folder, model := tiny("llama", num_hidden_layers=1), optimizer_of(model))

    (folder / "optimizer.safetensors").touch()
    with pytest.raises(CheckpointError, match=r"no optimizer's state dict in optimizer\.safetensors"):
        import_checkpoint(folder, tmp_path / "imported")
    (folder / "optimizer.safetensors").unlink()

    edit_weights(folder, lambda tensors: tensors.update({"model.norm.weight_scale": torch.ones(1)}))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="quantized"):
        load_weights(folder, model := tiny("llama"), optimizer_of(model))
    with pytest.raises(CheckpointError, match="quantized"):
        import_checkpoint(folder, tmp_path / "imported")


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_a_trainer_checkpoint_resumes_and_exports(tmp_path, kind):
    adamw, source = trainer_checkpoint(old := tiny(kind), tmp_path)
    import_checkpoint(source, tmp_path / "imported")
    load_checkpoint(tmp_path / "imported", model := tiny(kind, seed=1), optimizer := optimizer_of(model))
    assert_has_the_state_of(model, optimizer, old, adamw)
    save_checkpoint(tmp_path / "saved", model, trained(model, optimizer))
    export_model(tmp_path / "saved", tmp_path / "exported")
    optimizer.eval()
    assert_same_bits(pretrained_weights(tmp_path / "exported"), model.state_dict())


def loads_under_fsdp2(folder, kind):
    model, mesh = tiny(kind, seed=1), init_device_mesh("cpu", (2,))
    for module in *model.base_model.layers, model:
        fully_shard(module, mesh=mesh)
    load_weights(folder / "wanted", model, optimizer_of(model))
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_same_bits(weights, tiny(kind).state_dict())


def loads_under_fsdp1(folder, kind):
    model = FullyShardedDataParallel(tiny(kind, seed=1), device_id=torch.device("cpu"))  # it hides the parameters
    load_weights(folder / "wanted", model, optimizer_of(model))
    assert torch.equal(logits(model), logits(tiny(kind)))


def loads_under_zero3(folder, kind):
    from deepspeed.utils import safe_get_full_fp32_param

    with accelerate_state("zero3"):
        args = arguments(folder / "run", deepspeed=zero_config(3), max_steps=1)
        model = AutoModelForCausalLM.from_pretrained(folder / "other", experts_implementation="eager")  # partitioned
        (run := trainer(args, {"lr": 0.01}, model=model)).train()
        load_weights(folder / "wanted", run.deepspeed, run.optimizer)
        weights = {name: safe_get_full_fp32_param(weight) for name, weight in model.named_parameters()}
        run.deepspeed.destroy()
    assert_same_bits(weights, load_file(folder / "expected.safetensors"))


@pytest.mark.parametrize(
    ("loads", "kind"), [(loads_under_fsdp2, "gpt_neox"), (loads_under_fsdp1, "mixtral"), (loads_under_zero3, "mixtral")]
)
def test_sharded_models_load_converted_weights(ranks, tmp_path, loads, kind):
    (origin := tiny(kind)).save_pretrained(tmp_path / "wanted")
    save_file(origin.state_dict(), tmp_path / "expected.safetensors")
    edit_weights(tmp_path / "wanted", lambda tensors: tensors.update(old_buffer=torch.ones(1)))
    tiny(kind, seed=1).save_pretrained(tmp_path / "other")
    ranks(2).run(loads, tmp_path, kind)
