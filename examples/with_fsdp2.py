"""FSDP2: `torchrun --nproc_per_node 2 with_fsdp2.py FOLDER`."""

import sys

import torch.distributed as dist
from common import batches, small_llama
from torch.distributed.fsdp import fully_shard

import sharded_sf

if not dist.is_initialized():
    dist.init_process_group()

model = small_llama()
for module in [*model.model.layers, model]:
    fully_shard(module)
optimizer = sharded_sf.RefinedSFMuon(model.parameters())  # after sharding, as with any optimizer

for batch in batches(dist.get_rank(), dist.get_world_size()):
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

sharded_sf.save_checkpoint(f"{sys.argv[1]}-checkpoint", model, optimizer)
if dist.get_rank() == 0:
    sharded_sf.export_model(f"{sys.argv[1]}-checkpoint", sys.argv[1], overwrite=True)
