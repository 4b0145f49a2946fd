"""The Hugging Face Trainer on the ranks of a pool."""

import json
from pathlib import Path

import torch.distributed as dist
from transformers import PrinterCallback, Trainer, TrainingArguments

import sharded_sf
from tests.stacks.language import BATCH, OPTIONS, sequences, tiny_model

ROOT = Path(__file__).parents[2]
SMALL_BUCKETS = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
VALIDATION = sequences(4, seed=1)


def zero_config(stage, **zero):
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    gather = {"stage3_gather_16bit_weights_on_model_save": True, "stage3_param_persistence_threshold": 20}
    return dict.fromkeys((*automatic, "gradient_clipping"), "auto") | {
        "zero_optimization": {"stage": stage, **SMALL_BUCKETS, **(gather if stage == 3 else {}), **zero}
    }


def shipped_config(name, **params):
    config = json.loads((ROOT / f"configs/deepspeed/{name}-optimizer.json").read_text())
    config["optimizer"]["params"] |= params
    config["zero_optimization"] |= SMALL_BUCKETS
    return config


def arguments(folder, kind=TrainingArguments, **options):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    defaults = {
        "per_device_train_batch_size": BATCH // ranks // options.get("gradient_accumulation_steps", 1),
        "per_device_eval_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "max_steps": 6,
        "save_strategy": "no",
        "use_cpu": "deepspeed" not in options,
        "accelerator_config": {"use_configured_state": True},
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(folder, **defaults | options)


def trainer(args, options=None, *, model=None, callbacks=None, **others):
    """`options` are the optimizer's. With None, it comes from `others` or from the DeepSpeed config."""
    if options is not None:
        others["optimizer_cls_and_kwargs"] = sharded_sf.RefinedSFAdamW, OPTIONS | options
    others = {"train_dataset": sequences(6 * BATCH), "eval_dataset": VALIDATION} | others
    callbacks = [sharded_sf.hf.ScheduleFreeCallback()] if callbacks is None else callbacks
    made = Trainer(model or tiny_model(), args, callbacks=callbacks, **others)
    made.remove_callback(PrinterCallback)
    return made
