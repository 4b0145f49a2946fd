"""TRL's SFTTrainer with a peft adapter, with only the optimizer swapped."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, PrinterCallback
from trl import SFTConfig, SFTTrainer

import sharded_sf
from sharded_sf.engines.wrappers import unwrap
from tests.format.samples import assert_same_bits
from tests.stacks.language import OPTIONS, accelerate_state, sequences, tiny_model
from tests.stacks.trainers import VALIDATION, arguments, zero_config

TOKENS = torch.stack([row["input_ids"] for row in VALIDATION])


def dataset(rows):
    return Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in rows]})


def fine_tune(route, storage, folder, looks, resume=None):
    """Returns the logged losses, and the losses at y and through `generate`'s way in, past peft's root."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(31)}, "0"))
    options = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 3} if looks else {}
    with accelerate_state(route):
        engine = {"deepspeed": zero_config(int(route[-1]))} if route.startswith("zero") else {}
        args = arguments(folder, SFTConfig, bf16=False, lr_scheduler_type="constant", **options, **engine)
        trainer = SFTTrainer(
            get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")),
            args,
            train_dataset=dataset(sequences(24)),
            eval_dataset=dataset(VALIDATION),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0"),
            optimizer_cls_and_kwargs=(sharded_sf.RefinedSFAdamW, {"lr": 0.05, "storage": storage, **OPTIONS}),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume and str(resume))
        trainer.save_model(folder / "final")
        with torch.no_grad():
            with sharded_sf.unaveraged(trainer.optimizer):
                at_y = trainer.model(TOKENS, labels=TOKENS).loss.item()
            unwrap(trainer.optimizer).train()
            inner = trainer.model.eval().get_base_model()(TOKENS, labels=TOKENS).loss.item()
    return (
        {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry},
        at_y,
        inner,
    )


@pytest.mark.parametrize(
    ("route", "storage"),
    [
        ("alone", "full"),
        ("alone", "lean"),
        ("alone", "compact"),
        ("ddp", "lean"),
        ("zero2", "compact"),
        ("zero3", "full"),
    ],
)
def test_the_adapter_that_is_saved_is_the_one_that_was_validated(ranks, tmp_path, route, storage):
    def run(*args):
        return (
            fine_tune(route, storage, *args) if route == "alone" else ranks(2).run(fine_tune, route, storage, *args)[0]
        )

    def adapter(folder):
        return load_file(tmp_path / folder / "final/adapter_model.safetensors")

    losses, at_y, inner = run(tmp_path / "a", True)
    saved = PeftModel.from_pretrained(tiny_model(), tmp_path / "a/final")(TOKENS, labels=TOKENS).loss.item()
    assert [losses[6], inner] == pytest.approx([saved, saved], abs=1e-5)
    assert abs(saved - at_y) > 1e-4
    run(tmp_path / "never looked", False)
    run(tmp_path / "resumed", False, tmp_path / "a/checkpoint-3")
    for folder in "never looked", "resumed":
        assert_same_bits(adapter(folder), adapter("a"))
