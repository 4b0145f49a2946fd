"""Pretraining of causal language models: `accelerate launch -m sharded_sf.pretrain`.

From Python, call `loop.train` with a `config.TrainConfig`.
"""
