"""DeepSpeed ZeRO-3: `torchrun --nproc_per_node 2 with_deepspeed.py FOLDER`."""

import sys

import deepspeed
import torch.distributed as dist
from common import batches, small_llama

import sharded_sf

config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1_000_000}}
config["zero_allow_untested_optimizer"] = True  # DeepSpeed asks for this with any optimizer but its own

model = small_llama()
optimizer = sharded_sf.RefinedSFMuon(model.parameters())
engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for batch in batches(dist.get_rank(), dist.get_world_size()):
    engine.backward(engine(**{name: tokens.to(engine.device) for name, tokens in batch.items()}).loss)
    engine.step()

sharded_sf.save_checkpoint(f"{sys.argv[1]}-checkpoint", engine, optimizer)
if dist.get_rank() == 0:
    sharded_sf.export_model(f"{sys.argv[1]}-checkpoint", sys.argv[1], overwrite=True)
