"""Lightning and Fabric, with only the constructor swapped."""

import contextlib
import logging

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as FabricFSDP2
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import sharded_sf
from tests.format.samples import assert_same_bits
from tests.optim.helpers import each_storage
from tests.stacks.language import OPTIONS, assert_is_x, batch, loss_at, reference, sequences, tiny_model

each_strategy = pytest.mark.parametrize("strategy", ["alone", "ddp", "fsdp2"])
POINTS = (0.01,) * 6, 0.0, False, 0


def shard(model, mesh):
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def own_rows(step, strategy):
    return batch(step) if strategy == "alone" else batch(step).chunk(2)[dist.get_rank()]


def whole(model):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t.clone() for name, t in model.state_dict().items()}


def read(path, key):
    if path.is_dir():
        dcp_to_torch_save(path, path := path.with_suffix(".whole"))
    return {name.removeprefix("language."): t for name, t in torch.load(path, weights_only=False)[key].items()}


def on(ranks, strategy, function, *args):
    return function(strategy, *args) if strategy == "alone" else ranks(2).run(function, strategy, *args)[0]


@contextlib.contextmanager
def quietly():
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class Module(lightning.LightningModule):
    def __init__(self, strategy, storage, seed):
        super().__init__()
        self.language, self.options, self.losses = tiny_model(seed), (strategy, storage), {}

    def configure_model(self):
        if self.options[0] == "fsdp2":
            shard(self.language, self.device_mesh)

    def training_step(self, *_):
        tokens = own_rows(self.global_step + 1, self.options[0])
        return self.language(tokens, labels=tokens).loss

    def validation_step(self, *_):
        self.losses[self.global_step] = self.language(batch(1), labels=batch(1)).loss.item()

    def configure_optimizers(self):
        return sharded_sf.RefinedSFAdamW(self.parameters(), 0.01, storage=self.options[1], **OPTIONS)


def fit(strategy, storage, folder, looks, resume=None):
    module = Module(strategy, storage, seed=bool(resume))
    with quietly():
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1 if strategy == "alone" else 2,
            strategy={"alone": "auto", "ddp": "ddp"}.get(strategy) or ModelParallelStrategy(2, 1),
            max_steps=6,
            val_check_interval=2,
            limit_val_batches=int(looks),
            callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)] if looks else [],
            **dict.fromkeys(
                ["logger", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler"], False
            ),
            enable_checkpointing=looks,
        )
        trainer.fit(module, *(torch.utils.data.DataLoader(range(count)) for count in (9, 1)), ckpt_path=resume)
    return module.losses, whole(module.language)


@each_storage
@each_strategy
@pytest.mark.filterwarnings("ignore")
def test_lightning(ranks, tmp_path, strategy, storage):
    points = reference(*POINTS)
    losses, final = on(ranks, strategy, fit, storage, tmp_path, True)
    assert losses[4] == pytest.approx(loss_at(points[4]["x"], sequences(4)), abs=1e-4)
    assert losses[4] != pytest.approx(loss_at(points[4]["y"], sequences(4)), abs=3e-4)
    assert_is_x(read(tmp_path / "step=3.ckpt", "state_dict"), points[3], storage)
    assert_is_x(final, points[6], storage)
    for resume in None, tmp_path / "step=3.ckpt":
        assert_same_bits(on(ranks, strategy, fit, storage, tmp_path, False, resume)[1], final)


def with_fabric(strategy, storage, folder, looks, resume=False):
    with quietly():
        fabric = lightning.Fabric(
            accelerator="cpu",
            devices=1 if strategy == "alone" else 2,
            strategy={"alone": "auto", "ddp": "ddp"}.get(strategy) or FabricFSDP2(shard, 2, 1),
        )
        fabric.launch()
    model = fabric.setup_module(tiny_model(seed=resume))
    optimizer = fabric.setup_optimizers(sharded_sf.RefinedSFAdamW(model.parameters(), 0.01, storage=storage, **OPTIONS))
    state, loss = {"model": model, "optimizer": optimizer}, None
    if resume:
        fabric.load(folder / "3.ckpt", state)
    for step in range(4 if resume else 1, 7):
        tokens = own_rows(step, strategy)
        fabric.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        if looks and step == 3:
            fabric.save(folder / "3.ckpt", state)
        elif looks and step == 4:
            with torch.no_grad():
                loss = model.eval()(batch(1), labels=batch(1)).loss.item()
            model.train()
        elif looks and step == 5:
            sharded_sf.save_checkpoint(folder / "ours", model, optimizer)
    return loss, whole(model)


@each_storage
@each_strategy
def test_fabric(ranks, tmp_path, strategy, storage):
    points = reference(*POINTS)
    loss, final = on(ranks, strategy, with_fabric, storage, tmp_path, True)
    assert loss == pytest.approx(loss_at(points[4]["x"], sequences(4)), abs=1e-4)
    assert_is_x(read(tmp_path / "3.ckpt", "model"), points[3], storage)
    assert_is_x(final, points[6], storage)
    sharded_sf.export_model(tmp_path / "ours", tmp_path / "model")
    assert_is_x(load_file(tmp_path / "model/model.safetensors"), points[5], storage)
    for resume in False, True:
        assert_same_bits(on(ranks, strategy, with_fabric, storage, tmp_path, False, resume)[1], final)
