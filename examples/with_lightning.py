"""Lightning: `python with_lightning.py FOLDER`."""

import sys

import lightning
from common import STEPS, batches, small_llama

import sharded_sf


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = small_llama()

    def training_step(self, batch):
        return self.llama(**batch).loss

    def configure_optimizers(self):
        return sharded_sf.RefinedSFAdamW(self.parameters(), lr=3e-3)


module = LanguageModel()
lightning.Trainer(max_steps=STEPS, devices=1, logger=False, enable_checkpointing=False).fit(module, batches())
module.llama.save_pretrained(sys.argv[1])
