"""Train a small Llama on text, save and resume the run, and export the model: `python plain_loop.py FOLDER`."""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import sharded_sf

folder = Path(sys.argv[1])
checkpoint = folder / "checkpoint"

# Any text will do. This is a file of torch's, byte by byte, in rows of 64.
text = torch.tensor(list(Path(torch.__file__).read_bytes()))
rows = text[: len(text) // 64 * 64].view(-1, 64)
validation, training = rows[:64], rows[64:]

model = LlamaForCausalLM(
    LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2)
)
optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), lr=3e-3, warmup_steps=10)

# If an earlier run has left a checkpoint, go on from it.
done = sharded_sf.load_checkpoint(checkpoint, model, optimizer)["step"] if checkpoint.exists() else 0

for step in range(done + 1, done + 51):
    batch = training[torch.randint(len(training), (16,))]
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    if step % 25 == 0:
        model.eval()
        with torch.no_grad():  # in eval mode and without gradients, the model computes with the average
            print(f"step {step}: validation loss {model(validation, labels=validation).loss:.3f}")
        model.train()
        sharded_sf.save_checkpoint(checkpoint, model, optimizer, extra={"step": step})

sharded_sf.export_model(checkpoint, folder / "model", overwrite=True)
