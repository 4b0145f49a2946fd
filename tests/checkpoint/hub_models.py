"""Tiny `transformers` models whose files differ from their tensors, and short runs of them."""

import torch
import transformers

import sharded_sf

TOKENS = torch.arange(24).view(2, 12)
_SIZES = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SETTINGS = {
    "gpt_neox": {},  # its output layer has another name on disk
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 11},  # fused on load, with expert 10 after expert 2
}


def tiny(kind, seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, **_SIZES | _SETTINGS[kind] | settings)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def optimizer_of(model):
    """Its x lags far behind its y."""
    return sharded_sf.RefinedSFAdamW(model.parameters(), lr=0.05, betas=(0.5, 0.99), decoupling_c=1.0)


def trained(model, optimizer=None):
    optimizer = optimizer or optimizer_of(model)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return optimizer


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def trainer_checkpoint(model, folder):
    """Two steps of Trainer with its own AdamW. Returns that optimizer, and the checkpoint."""
    args = transformers.TrainingArguments(folder, max_steps=2, learning_rate=0.01, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, args, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS])
    trainer.train()
    return trainer.optimizer, folder / "checkpoint-2"


def assert_has_the_state_of(model, optimizer, old_model, adamw):
    for new, old in zip(model.parameters(), old_model.parameters(), strict=True):
        assert torch.equal(new, old)
        if old.requires_grad:
            assert torch.equal(optimizer.state[new]["v"].view_as(old), adamw.state[old]["exp_avg_sq"])
