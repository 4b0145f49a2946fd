"""A model that shows which weights its forward pass sees, and a way to train it under every engine.

run = start(Setup("zero3", dtype="bfloat16"), storage="lean")     # on every rank of a pool
run.step(1)
run.seen()["root"]
"""

import contextlib
import functools
import logging
import math
import zlib
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import sharded_sf
from sharded_sf.engines.wrappers import unwrap
from tests.ranks import DEVICE, reset_accelerate

# Sizes that two and three ranks do not divide, so that shards are padded or empty.
SHAPES = {
    "root": (13,),
    "first.weight": (37, 11),
    "first.bias": (1,),
    "second.weight": (7, 5, 9),
    "second.bias": (7,),
    "second.frozen": (5, 3),
    "third.weight": (2, 64),
    "third.scale": (3,),
}
TIES = {"third.again": "third.weight"}


class Leaf(nn.Module):
    own = ()  # its weights' names: FSDP1 takes them out of `named_parameters`

    def forward(self, slopes, seen):
        """A loss whose gradient for each weight is its slope."""
        loss = 0
        for leaf in self.own:
            name, weight = self.prefix + leaf, getattr(self, leaf)
            if isinstance(weight, DTensor):  # tensor parallelism
                weight = weight.full_tensor()
            seen[name] = weight.detach().to("cpu", copy=True)
            if weight.requires_grad:
                loss = loss + (weight * slopes[name].to(weight)).sum()
        return loss


class Probe(Leaf):
    """Has a weight on the root module, a frozen one, a tie and a buffer."""

    def __init__(self, shapes=SHAPES, ties=TIES, seed=0):
        super().__init__()
        self.prefix = ""
        generator = torch.Generator().manual_seed(seed)
        for name, shape in shapes.items():
            # Exact in bf16 and fp16, so that every engine starts from the same numbers.
            weight = torch.randint(-100, 100, shape, generator=generator) / 128
            self._add(name, nn.Parameter(weight, requires_grad="frozen" not in name))
        for alias, name in ties.items():
            self._add(alias, self.get_parameter(name))
        self.register_buffer("statistics", torch.randint(0, 9, (3,), generator=generator).float())

    def _add(self, name, weight):
        owner, _, leaf = name.rpartition(".")
        if owner and not hasattr(self, owner):
            self.add_module(owner, Leaf())
            getattr(self, owner).prefix = f"{owner}."
        module = self.get_submodule(owner)
        if not any(weight is other for other in module.parameters(recurse=False)):
            module.own = (*module.own, leaf)
        module.register_parameter(leaf, weight)

    def forward(self, slopes):
        self.seen = {}
        return super().forward(slopes, self.seen) + sum(child(slopes, self.seen) for child in self.children())


def slopes(step, shapes=SHAPES):
    """The mean gradient over ranks and micro-batches. Few bits, so that half precision loses none."""
    return {
        name: torch.randint(-5, 8, shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{name}{step}".encode())))
        * (3 / 64 if step % 7 else 3 / 8)
        for name, shape in shapes.items()
    }


@dataclass(frozen=True)
class Setup:
    engine: str  # none, ddp, zero0 to zero3, fsdp2 and others; see ENGINES
    dtype: str = "float32"
    accelerate: bool = False
    accumulation: int = 1
    clip: float = 0.0
    zero: dict = field(default_factory=dict)  # further keys of zero_optimization
    config: dict = field(default_factory=dict)  # further keys of DeepSpeed's config
    fused: bool = True

    def __str__(self):
        options = {name: value for name, value in vars(self).items() if value != getattr(Setup("none"), name)}
        return "-".join([self.engine, *(f"{name}={value}" for name, value in options.items() if name != "engine")])

    @property
    def deepspeed(self):
        return self.engine.startswith("zero")


def two_groups(model):
    """Matrices, and the rest with other hyperparameters. Frozen weights are handed over too, as users do."""
    params = dict(model.named_parameters())
    first = {name for name in params if any(word in name for word in ("weight", "frozen", "_flat_param"))}
    return [
        {"params": [p for name, p in params.items() if name in first]},
        {"params": [p for name, p in params.items() if name not in first], "lr": 0.02, "weight_decay": 0.0},
    ]


@dataclass
class Run:
    setup: Setup
    module: Probe  # bare
    model: nn.Module  # as the engine returned it
    optimizer: object  # likewise
    shapes: dict
    accelerator: object = None
    bare: object = None
    data_ranks: object = None  # the group whose ranks get different data, if that is not all of them
    trained_at: dict = None  # the weights that the last gradient was taken at

    def step(self, step, gradients=None, after_backward=lambda: None):
        """One optimizer step whose mean gradient is `slopes(step)`. Each rank's and micro-batch's differs."""
        gradients, setup = gradients or slopes(step, self.shapes), self.setup
        group = self.data_ranks
        rank, ranks = (dist.get_rank(group), dist.get_world_size(group)) if setup.engine != "none" else (0, 1)
        for micro in range(setup.accumulation):
            tilt = (2 * rank - ranks + 1 + 2 * micro - setup.accumulation + 1) * 3 / 64
            with self.accelerator.accumulate(self.model) if self.accelerator else contextlib.nullcontext():
                loss = self.model({name: slope + tilt for name, slope in gradients.items()})
                self.trained_at = self.module.seen
                if self.accelerator:
                    self.accelerator.backward(loss)
                elif setup.deepspeed:
                    self.model.backward(loss)
                else:
                    (loss / setup.accumulation).backward()
                after_backward()
                if setup.deepspeed and not self.accelerator:
                    self.model.step()
                if not setup.deepspeed and micro == setup.accumulation - 1:
                    if setup.clip and not getattr(self.bare, "estimating", False):
                        getattr(self.model, "reshard", lambda: None)()  # after an evaluation, FSDP2's root is gathered
                        clip = getattr(self.model, "clip_grad_norm_", None)
                        clip(setup.clip) if clip else nn.utils.clip_grad_norm_(self.model.parameters(), setup.clip)
                    self.optimizer.step()
                    self.optimizer.zero_grad()

    def seen(self):
        """The weights that a forward pass computes with."""
        with torch.no_grad():
            self.model(slopes(0, self.shapes))
        return self.module.seen

    def validate(self):
        """The weights that an ordinary evaluation computes with."""
        self.model.eval()
        seen = self.seen()
        self.model.train()
        return seen


def start(
    setup,
    kind="RefinedSFAdamW",
    *,
    shapes=SHAPES,
    ties=TIES,
    seed=0,
    groups=two_groups,
    attach=True,
    **options,
):
    """`kind` is one of our optimizers by name, or any optimizer class. `options` go to its constructor."""
    ours = isinstance(kind, str)
    kind = getattr(sharded_sf, kind) if ours else kind
    module = Probe(shapes, ties, seed).to("cpu" if "offload" in setup.engine else DEVICE)

    def make_optimizer(model):
        return kind([group for group in groups(model) if group["params"]], **{"lr": 0.01, **options})

    run = Run(setup, module, None, None, shapes)
    ENGINES[setup.engine](run, make_optimizer)
    if attach and ours:
        run.bare = sharded_sf.attach(run.model, run.optimizer, fused_step=setup.fused)
    elif ours:
        run.bare = unwrap(run.optimizer)
        run.bare.attachment.fused_step = setup.fused
    return run


def _unsharded(run, make_optimizer):
    setup = run.setup
    run.model = run.module.to(getattr(torch, setup.dtype))
    run.optimizer = make_optimizer(run.model)
    if setup.accelerate:
        run.accelerator = fresh_accelerator(cpu=True, gradient_accumulation_steps=setup.accumulation)
        run.model, run.optimizer = run.accelerator.prepare(run.model, run.optimizer)
        assert isinstance(run.model, nn.parallel.DistributedDataParallel)
    elif setup.engine == "ddp":
        run.model = nn.parallel.DistributedDataParallel(run.model)


def _fsdp2(run, make_optimizer, **options):
    run.model = run.module.to(getattr(torch, run.setup.dtype))
    for module in [*run.model.children(), run.model]:
        fsdp.fully_shard(module, **options)
    run.optimizer = make_optimizer(run.model)


@functools.cache
def square_mesh():
    return init_device_mesh(DEVICE, (2, dist.get_world_size() // 2), mesh_dim_names=("outer", "inner"))


def _hsdp(run, make_optimizer):
    _fsdp2(run, make_optimizer, mesh=square_mesh())


def _fsdp2_with_tp(run, make_optimizer):
    """Weights cut by rows, cut by columns, and replicated; the rest live on the data-parallel mesh alone."""
    mesh = square_mesh()
    for name, placement in ("first.weight", Shard(0)), ("second.weight", Shard(2)), ("second.bias", Replicate()):
        owner, leaf = name.split(".")
        cut = distribute_tensor(run.module.get_parameter(name).data, mesh["inner"], [placement])
        run.module.get_submodule(owner).register_parameter(leaf, nn.Parameter(cut))
    run.data_ranks = mesh.get_group("outer")
    _fsdp2(run, make_optimizer, mesh=mesh["outer"])


def _fsdp1(run, make_optimizer, use_orig_params=True, **options):
    """Without the original parameters a unit is one tensor, so it has one group, and can hold nothing frozen."""
    module = run.module.to(getattr(torch, run.setup.dtype))
    run.model = fsdp.FullyShardedDataParallel(
        module,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Leaf]),
        device_id=torch.device("cpu") if DEVICE == "cpu" else torch.cuda.current_device(),
        use_orig_params=use_orig_params,
        ignored_states=None if use_orig_params else [p for p in module.parameters() if not p.requires_grad],
        **options,
    )
    run.optimizer = make_optimizer(run.model)


def _hsdp1(run, make_optimizer):
    groups = square_mesh().get_group("inner"), square_mesh().get_group("outer")
    _fsdp1(run, make_optimizer, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD, process_group=groups)


def deepspeed_config(setup):
    zero = {"stage": int(setup.engine[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if setup.engine == "zero3":
        zero |= {"stage3_param_persistence_threshold": 10, "stage3_gather_16bit_weights_on_model_save": True}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": setup.accumulation,
        "gradient_clipping": setup.clip,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero | setup.zero,
        "bf16": {"enabled": setup.dtype == "bfloat16"},
        "fp16": {"enabled": setup.dtype == "float16", "initial_scale_power": 4},
    } | setup.config


def ready_deepspeed():
    """Lets DeepSpeed use fp16 on a CPU, and forgets the process groups of earlier engines' settings."""
    import deepspeed
    from deepspeed.utils import groups

    deepspeed.utils.logger.setLevel(logging.ERROR)
    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    return deepspeed


def _deepspeed(run, make_optimizer):
    from accelerate import DeepSpeedPlugin

    deepspeed, config, optimizer = ready_deepspeed(), deepspeed_config(run.setup), make_optimizer(run.module)
    if run.setup.accelerate:
        plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
        run.accelerator = fresh_accelerator(deepspeed_plugin=plugin)
        run.model, run.optimizer = run.accelerator.prepare(run.module, optimizer)
    else:
        run.model, run.optimizer, *_ = deepspeed.initialize(model=run.module, optimizer=optimizer, config=config)


def fresh_accelerator(**options):
    from accelerate import Accelerator, InitProcessGroupKwargs

    reset_accelerate()
    accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")], **options)
    assert accelerator.num_processes == dist.get_world_size()
    return accelerator


ENGINES = {
    "none": _unsharded,
    "ddp": _unsharded,
    **{f"zero{stage}": _deepspeed for stage in range(4)},
    "fsdp1": _fsdp1,
    "fsdp1-flat": functools.partial(_fsdp1, use_orig_params=False),
    "fsdp1-grad-op": functools.partial(_fsdp1, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-no-shard": functools.partial(_fsdp1, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD),
    "fsdp2": _fsdp2,
    "fsdp2-offload": functools.partial(_fsdp2, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)),
    # These need an even number of ranks.
    "hsdp": _hsdp,
    "hsdp1": _hsdp1,
    "fsdp2-tp": _fsdp2_with_tp,
}


def clipped(gradients, limit):
    norm = math.sqrt(sum(g.double().square().sum() for name, g in gradients.items() if "frozen" not in name))
    return {name: g.double() / max(1, (norm + 1e-6) / limit) if limit else g for name, g in gradients.items()}
