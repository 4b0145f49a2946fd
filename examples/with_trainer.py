"""Hugging Face Trainer: `python with_trainer.py FOLDER`."""

import sys

from common import STEPS, sequences, small_llama
from transformers import Trainer, TrainingArguments

import sharded_sf

trainer = Trainer(
    small_llama(),
    TrainingArguments(sys.argv[1], max_steps=STEPS, save_strategy="no"),
    train_dataset=sequences(),
    optimizer_cls_and_kwargs=(sharded_sf.RefinedSFAdamW, {"lr": 3e-3}),
    callbacks=[sharded_sf.hf.ScheduleFreeCallback()],  # keeps Trainer from decaying the rate
)
trainer.train()
trainer.save_model()
