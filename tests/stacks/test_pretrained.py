"""Real work: distilgpt2, whose embeddings are tied, fine-tuned under ZeRO-3 and loaded again."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharded_sf
from sharded_sf.engines.wrappers import unwrap
from tests.stacks.language import accelerate_state
from tests.stacks.trainers import arguments, trainer, zero_config

MODEL = "distilbert/distilgpt2"
PLACES = ("mill", "bridge", "harbour", "valley", "castle", "village", "forest", "station")


def rows(places):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [f"The river runs past the {place}, and the average follows the river down to the sea." for place in places]
    # Nothing predicts the first token, but for GPT-2 Trainer would count its label when it takes the mean.
    return [{"input_ids": tokens[:16], "labels": [-100, *tokens[1:16]]} for tokens in tokenizer(texts)["input_ids"]]


def fine_tune(folder, training, validation, lora):
    with accelerate_state("zero3"):
        config = zero_config(3, reduce_bucket_size=5_000_000, stage3_param_persistence_threshold=10_000)
        args = arguments(folder, deepspeed=config, max_steps=3, per_device_train_batch_size=1)
        model = AutoModelForCausalLM.from_pretrained(MODEL)  # after the arguments, so it is partitioned as it loads
        if lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True))
        options = {"lr": 1e-2, "storage": "compact"} if lora else {"lr": 1e-4, "storage": "lean"}
        run = trainer(args, options, model=model, train_dataset=training, eval_dataset=validation)
        run.train()
        run.save_model()
        at_x, optimizer = run.evaluate()["eval_loss"], unwrap(run.optimizer)
        with torch.no_grad(), sharded_sf.unaveraged(optimizer):
            at_y = loss_of(run.model, validation)
        run.deepspeed.destroy()
        return at_x, at_y, sum(state["v"].numel() for state in optimizer.state.values())


def loss_of(model, validation):
    tokens = torch.tensor([row["input_ids"] for row in validation])
    return model(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_the_saved_model_has_the_loss_that_trainer_reported(ranks, tmp_path, lora):
    model, validation = AutoModelForCausalLM.from_pretrained(MODEL), rows(PLACES[4:])
    before, weights = loss_of(model, validation), model.num_parameters()
    results = ranks(2).run(fine_tune, tmp_path, rows(PLACES[:4]), validation, lora)
    reported, at_y, _ = results[0]

    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)  # with peft, this finds the adapter's base model
    assert loss_of(reloaded, validation) == pytest.approx(reported, abs=1e-4)
    assert reported < before - 0.05 and abs(at_y - reported) > 2e-3
    assert reloaded.lm_head.weight is reloaded.transformer.wte.weight
    trainable = 6 * 4 * (768 + 3 * 768) if lora else weights  # rank 4 on each layer's attention
    assert sum(held for _, _, held in results) == trainable
