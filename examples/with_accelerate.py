"""Accelerate: `accelerate launch with_accelerate.py FOLDER`."""

import sys

from accelerate import Accelerator
from common import batches, small_llama

import sharded_sf

accelerator = Accelerator()
model = small_llama()
optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), lr=3e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, batches())

for batch in loader:
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()

accelerator.save_model(model, sys.argv[1])
