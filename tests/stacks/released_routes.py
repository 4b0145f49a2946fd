"""Each way to save and resume that release 0.1.0 documents, written as its docs say.

The saves in `released/` come from that release. In a checkout of it, with this file copied in, run
`python -m tests.stacks.released_routes FOLDER`.
"""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import sharded_sf
from tests.engines import Setup, deepspeed_config, ready_deepspeed
from tests.stacks.language import OPTIONS, accelerate_state, batch, fsdp1_gathering_on_a_cpu, tiny_model
from tests.stacks.trainers import arguments, trainer

SAVED_AT, STEPS = 3, 5


def steps(resume):
    """This rank's rows of each batch."""
    numbers = range(SAVED_AT + 1, STEPS + 1) if resume else range(1, SAVED_AT + 1)
    return [batch(step).chunk(2)[dist.get_rank()] for step in numbers]


def make_optimizer(model, storage):
    return sharded_sf.RefinedSFAdamW(model.parameters(), 0.01, storage=storage, **OPTIONS)


def train(model, optimizer, resume, backward=torch.Tensor.backward):
    for tokens in steps(resume):
        backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()


def state_dicts(folder, storage, resume, attach, *, at_x):
    model = torch.nn.parallel.DistributedDataParallel(tiny_model(resume))
    optimizer = make_optimizer(model, storage)
    if resume:
        weights, state = torch.load(folder / "run.pt")
        model.module.load_state_dict(weights)
        optimizer.load_state_dict(state)
        if attach:
            optimizer.train()
    train(model, optimizer, resume)
    with sharded_sf.averaged(optimizer) if at_x else contextlib.nullcontext():
        if not resume and dist.get_rank() == 0:
            torch.save([model.module.state_dict(), optimizer.state_dict()], folder / "run.pt")
    return model.module.state_dict()


def distributed_checkpoint(folder, storage, resume, attach, *, version):
    model = tiny_model(resume)
    if version == 1:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        fully_shard(model)
    optimizer = make_optimizer(model, storage)
    if attach:
        sharded_sf.attach(model, optimizer)
    with fsdp1_gathering_on_a_cpu():
        if resume:
            loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.load(loaded, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
            if attach:
                optimizer.train()
        train(model, optimizer, resume)
        if not resume:
            with sharded_sf.averaged(optimizer):
                weights, state = get_state_dict(model, optimizer)
                dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def deepspeed(folder, storage, resume, attach, *, stage):
    model, config = tiny_model(resume), deepspeed_config(Setup(f"zero{stage}"))
    engine, optimizer, *_ = ready_deepspeed().initialize(
        model=model, optimizer=make_optimizer(model, storage), config=config
    )
    if attach:
        sharded_sf.attach(engine, optimizer)
    if resume:
        engine.load_checkpoint(folder)
    for tokens in steps(resume):
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
    if not resume:
        return engine.save_checkpoint(folder)
    with ready_deepspeed().zero.GatheredParameters(list(model.parameters())):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def accelerate(folder, storage, resume, attach, *, route, files=None):
    with accelerate_state(route):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=files) if route == "fsdp2" else None
        accelerator, model = Accelerator(fsdp_plugin=plugin), tiny_model(resume)
        model, optimizer = accelerator.prepare(model, make_optimizer(model, storage))
        if attach:
            sharded_sf.attach(model, optimizer)
        if resume:
            accelerator.load_state(folder)
        train(model, optimizer, resume, accelerator.backward)
        if not resume:
            accelerator.save_state(folder)
        return accelerator.get_state_dict(model)


def with_trainer(folder, storage, resume, attach):
    with accelerate_state("ddp"):
        options = {"max_steps": STEPS} if resume else {"max_steps": SAVED_AT, "save_strategy": "steps"}
        args = arguments(folder, max_grad_norm=0, lr_scheduler_type="linear" if attach else "constant", **options)
        run = trainer(
            args, {"lr": 0.01, "storage": storage}, model=tiny_model(resume), callbacks=None if attach else []
        )
        run.train(resume_from_checkpoint=resume)
        return run.model.state_dict()


def own_checkpoint(folder, storage, resume, attach):
    model = torch.nn.parallel.DistributedDataParallel(tiny_model(resume))
    optimizer = make_optimizer(model, storage)
    if resume:
        sharded_sf.load_checkpoint(folder, model, optimizer)
    train(model, optimizer, resume)
    if not resume:
        sharded_sf.save_checkpoint(folder, model, optimizer)
    return model.module.state_dict()


ROUTES = {
    "state-dicts-at-y-full": (state_dicts, {"at_x": False}),
    "state-dicts-at-y-lean": (state_dicts, {"at_x": False}),
    "state-dicts-at-x-compact": (state_dicts, {"at_x": True}),
    "dcp-fsdp2-lean": (distributed_checkpoint, {"version": 2}),
    "dcp-fsdp1-compact": (distributed_checkpoint, {"version": 1}),
    "zero2-compact": (deepspeed, {"stage": 2}),
    "zero3-lean": (deepspeed, {"stage": 3}),
    "accelerate-ddp-lean": (accelerate, {"route": "ddp"}),
    "accelerate-fsdp2-full": (accelerate, {"route": "fsdp2"}),
    "accelerate-fsdp2-whole-lean": (accelerate, {"route": "fsdp2", "files": "FULL_STATE_DICT"}),
    "trainer-full": (with_trainer, {}),
    "own-compact": (own_checkpoint, {}),
}


def follow_route(name, root, resume, attach=True):
    """Without `attach`, the route leaves out every call that is no longer needed."""
    function, options = ROUTES[name]
    with contextlib.chdir(root):  # so that no save records an absolute path
        Path(name).mkdir(exist_ok=True)
        return function(Path(name), name.split("-")[-1], resume, attach, **options)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401 (it sets the environment up)
    from tests.ranks import Ranks
    from tests.stacks import released_routes

    pool = Ranks(2)
    for route in ROUTES:
        pool.run(released_routes.follow_route, route, sys.argv[1], resume=False)
    for unneeded in "zero_to_fp32.py", "training_args.bin":
        for path in Path(sys.argv[1]).rglob(unneeded):
            path.unlink()
