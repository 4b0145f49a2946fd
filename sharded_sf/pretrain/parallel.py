"""Placing the model on the ranks, and taking a step that means the same under every engine."""

import contextlib
import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env, patch_environment
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from sharded_sf.optim.base import KernelOptimizer
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import apply_options, blocks_of, build_model
from sharded_sf.pretrain.optimizers import build_optimizer, require_elementwise
from sharded_sf.pretrain.outcome import StepOutcome

_GRAPHS_FOR_A_SIZE = 8  # torch's own limit
_REFUSED_SETTINGS = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM is not supported",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params is not supported: offload with DeepSpeed",
    "FSDP_ACTIVATION_CHECKPOINTING": "set model.activation_checkpointing, not fsdp_activation_checkpointing",
}


class Parallel(ABC):
    """The model and its optimizer, as one engine spreads them over the ranks."""

    engine_name: str
    model: Any
    optimizer: Any  # as the engine wraps it

    def __init__(self, accelerator: Accelerator, config: TrainConfig, description: Any) -> None:
        self.accelerator, self.config = accelerator, config
        self.device: torch.device = accelerator.device
        self.in_bf16 = accelerator.mixed_precision == "bf16"
        self.micro_batches, self.micro_batch_size = config.micro_batches(cluster.size())
        if config.model.compile:
            # Each size of micro-batch is compiled apart, and past this limit torch would stop compiling.
            needed = _GRAPHS_FOR_A_SIZE * len({config.divide_batch(n, cluster.size())[1] for n in config.batch_sizes})
            torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, needed)
        torch.manual_seed(config.seed)
        self._build(description)

    def __str__(self) -> str:
        return f"{self.engine_name} in {'bf16' if self.in_bf16 else 'fp32'}"

    @abstractmethod
    def _build(self, description: Any) -> None:
        """Set `engine_name`, `model` and `optimizer`."""

    @abstractmethod
    def _micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Tell the engine whether the gradient is complete after the forward and backward pass in this block."""

    def forward(self, tokens: torch.Tensor, **inputs: torch.Tensor) -> Any:
        return self.model(input_ids=tokens, use_cache=False, **inputs)

    def set_batch_tokens(self, tokens: int) -> None:
        """Prepare for steps that take this many tokens over all ranks."""
        self.micro_batches, self.micro_batch_size = self.config.divide_batch(tokens, cluster.size())

    def accumulate(self, batch: torch.Tensor, loss_of: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Take the gradient of the mean loss over all ranks' rows. Returns this rank's mean loss."""
        losses = []
        for number, rows in enumerate(batch.split(self.micro_batch_size), 1):
            with self._micro_batch(is_last=number == self.micro_batches):
                loss = loss_of(rows)
                self._backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def step(self, loss: torch.Tensor, *, clip: bool = True) -> StepOutcome:
        """Clip and step, unless the gradient is not finite."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if clip and self.config.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.config.max_grad_norm, norm)
        means, take_back = self._means_over_ranks(norm, loss), None
        is_finite = means[0].isfinite()
        if isinstance(self.optimizer, KernelOptimizer):
            with self.optimizer.stepping_only_if(is_finite) as take_back:
                self._update()
        elif is_finite:  # this waits for the device
            self._update()
        self.model.zero_grad()
        return StepOutcome(means, take_back)

    def _means_over_ranks(self, *scalars: torch.Tensor | float) -> torch.Tensor:
        values = torch.stack([torch.as_tensor(value).to(self.device, torch.float32) for value in scalars])
        if cluster.size() > 1:
            dist.all_reduce(values)
        return values.double() / cluster.size()

    def _set_timeouts(self, groups: Iterable[dist.ProcessGroup]) -> None:
        """Give an engine's process groups the run's time-out.

        An engine makes its process groups with torch's default time-out, at which NCCL would end the job.
        """
        for group in groups:
            group.set_timeout(timedelta(seconds=self.config.timeout_seconds))

    def _backward(self, loss: torch.Tensor) -> None:
        (loss / self.micro_batches).backward()

    def _update(self) -> None:
        self.optimizer.step()


class ReplicatedParallel(Parallel):
    """One process, or DDP. The weights are fp32, and bf16 means autocast."""

    def _build(self, description: Any) -> None:
        self.engine_name = "DDP" if cluster.size() > 1 else "no engine"
        self.model = build_model(self.config.model, description).to(self.device)
        apply_options(self.model, self.config.model)
        if self.in_bf16:  # autocast leaves an embedding, and so the whole residual stream, in fp32
            self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.bfloat16())
        self.optimizer = build_optimizer(self.model.named_parameters(), self.config)
        if cluster.size() > 1:
            self._wrap_in_ddp()

    def _wrap_in_ddp(self) -> None:
        model, saved = self.model, self.model.state_dict().keys()
        if self.config.model.compile:  # Dynamo would cut each block at the edges of DDP's buckets
            torch._dynamo.config.optimize_ddp = False
        # A buffer that is not saved, such as RoPE's, is the same on every rank.
        has_state = any(name in saved for name, _ in model.named_buffers())
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # its successor needs torch 2.13
        self.model = DistributedDataParallel(model, broadcast_buffers=has_state, gradient_as_bucket_view=True)
        # DDP rearranges its buckets after one pass, and with them the order of its sums. A pass now makes the first
        # step after a resume round as it does in an unbroken run. One position's logits are enough for it.
        tokens = torch.zeros(self.micro_batch_size, self.config.context, dtype=torch.int64, device=self.device)
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1]):
            self.forward(tokens).logits.mean().backward()
        self.optimizer.zero_grad()

    def forward(self, tokens: torch.Tensor, **inputs: torch.Tensor) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16):
            return super().forward(tokens, **inputs)

    def _micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if is_last or cluster.size() == 1 else self.model.no_sync()


class FSDP2Parallel(Parallel):
    """FSDP2 and HSDP. Accelerate would build the whole model first, and on CPUs would not shard it at all."""

    def _build(self, description: Any) -> None:
        self.model = build_model(self.config.model, description, weightless=True)
        apply_options(self.model, self.config.model)
        mesh = self._mesh()
        self.engine_name = "FSDP2" if mesh.ndim == 1 else "HSDP"
        self._set_timeouts(mesh.get_all_groups())
        policy = MixedPrecisionPolicy(torch.bfloat16 if self.in_bf16 else None, reduce_dtype=torch.float32)
        reshard = parse_flag_from_env("FSDP_RESHARD_AFTER_FORWARD", default=True)
        for block in reversed(blocks_of(self.model)):  # inner ones first
            fully_shard(block.float(), mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        fully_shard(self.model.float(), mesh=mesh, mp_policy=policy)
        if not self.config.model.pretrained:
            # On a GPU, DTensor gives each shard its own random numbers. On a CPU the seed must.
            torch.default_generator.manual_seed(self.config.seed + (mesh.get_local_rank("shard") << 20))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "DTensor random operators")
                self.model.to_empty(device=self.device).initialize_weights()
        self.optimizer = build_optimizer(self.model.named_parameters(), self.config)

    def _mesh(self) -> DeviceMesh:
        if os.environ.get("FSDP_VERSION", "2") != "2" or "WORLD_SIZE" not in os.environ:
            raise ConfigError("FSDP needs `accelerate launch` with fsdp_version 2")
        replicas, shards, *others = (
            int(os.environ.get(f"PARALLELISM_CONFIG_{name}_SIZE", 1))
            for name in ("DP_REPLICATE", "DP_SHARD", "TP", "CP", "SP")
        )
        if max(others) > 1:
            raise ConfigError("tensor, context and sequence parallelism are not supported")
        # Either size may be left at 1, and then follows from the number of ranks.
        shards = shards if shards > 1 else max(1, cluster.size() // replicas)
        replicas = replicas if replicas > 1 else cluster.size() // shards
        if replicas * shards != cluster.size():
            raise ConfigError(f"{replicas} replicas of {shards} shards do not make {cluster.size()} ranks")
        if replicas == 1:
            return init_device_mesh(self.device.type, (shards,), mesh_dim_names=("shard",))
        return init_device_mesh(self.device.type, (replicas, shards), mesh_dim_names=("replicate", "shard"))

    def _micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        # Every micro-batch is scattered, so that no rank holds the whole gradient. Replicas meet only once.
        self.model.set_requires_all_reduce(is_last)
        return contextlib.nullcontext()


class ZeROParallel(Parallel):
    """DeepSpeed. From stage 1 on, it clips and skips by itself."""

    def _build(self, description: Any) -> None:
        plugin = self.accelerator.state.deepspeed_plugin
        self.engine_name = f"ZeRO-{plugin.zero_stage}"
        self._partitioned = plugin.zero_stage > 0
        settings = plugin.deepspeed_config
        if settings.get("gradient_clipping", "auto") not in ("auto", self.config.max_grad_norm or 0):
            raise ConfigError('set max_grad_norm, and leave DeepSpeed\'s gradient_clipping at "auto"')
        if "optimizer" in settings or "scheduler" in settings:
            raise ConfigError("the trainer's options set the optimizer and its schedule, not DeepSpeed's")
        settings.update(
            train_batch_size=self.config.batch_sequences,
            train_micro_batch_size_per_gpu=self.micro_batch_size,
            gradient_accumulation_steps=self.micro_batches,
            gradient_clipping=(self.config.max_grad_norm or 0.0) if self._partitioned else 0.0,
            zero_force_ds_cpu_optimizer=False,  # or else offloading replaces the optimizer with Adam
        )
        settings["bf16"]["check_grad_overflow"] = True
        self.accelerator.gradient_accumulation_steps = self.micro_batches
        model = build_model(self.config.model, description)
        apply_options(model, self.config.model)
        optimizer = build_optimizer(model.named_parameters(), self.config)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        self._set_timeouts([self.model.data_parallel_group, self.model.seq_data_parallel_group])
        if self.model.zero_use_cpu_optimizer() and torch.get_num_threads() == 1:
            torch.set_num_threads(cluster.cores_for_a_rank())  # the step runs on these, and launchers allow only one

    def set_batch_tokens(self, tokens: int) -> None:
        super().set_batch_tokens(tokens)
        # DeepSpeed divides the gradient by the number of micro-batches that follows from these.
        self.model.set_train_micro_batch_size(self.micro_batch_size)
        self.model.set_train_batch_size(tokens // self.config.context)

    def step(self, loss: torch.Tensor, *, clip: bool = True) -> StepOutcome:
        if not self._partitioned:
            return super().step(loss, clip=clip)
        self._update()
        norm = self.model.get_global_grad_norm() if self.model.was_step_applied() else math.nan
        return StepOutcome(self._means_over_ranks(norm, loss))

    def _micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        self.model.set_gradient_accumulation_boundary(is_last)
        return contextlib.nullcontext()

    def _backward(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)

    def _update(self) -> None:
        self.model.step()


def require_trackers(config: TrainConfig) -> None:
    """Refuse a tracker whose package is missing, which Accelerate would pass over."""
    installed = [str(tracker) for tracker in get_available_trackers()]
    for name in config.trackers:
        if name not in ("all", *installed):
            raise ConfigError(f"the tracker {name} is misspelt or not installed; the installed ones are {installed}")


@contextlib.contextmanager
def accelerator_for(config: TrainConfig) -> Iterator[Accelerator]:
    """An Accelerator for one run. It leaves nothing behind, so that another run can follow."""
    for variable, message in _REFUSED_SETTINGS.items():
        if parse_flag_from_env(variable):
            raise ConfigError(message)
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO").upper() != "NO":
        raise ConfigError("set model.compile, not Accelerate's dynamo_backend")
    require_trackers(config)
    on_cpu, deepspeed = not cluster.uses_gpu(), parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    # On CPUs, Accelerate joins the ranks only if told `cpu`, or under DeepSpeed only if told the backend.
    handlers = [InitProcessGroupKwargs(backend="gloo")] if on_cpu and deepspeed else []
    with patch_environment(ACCELERATE_USE_FSDP="false", ACCELERATE_USE_PARALLELISM_CONFIG="false"):
        try:
            accelerator = Accelerator(
                cpu=on_cpu and not deepspeed,
                log_with=config.trackers or None,
                project_dir=config.output_dir,
                kwargs_handlers=handlers,
            )
        except ValueError as error:
            AcceleratorState._reset_state(reset_partial_state=True)
            raise ConfigError(str(error)) from None
    try:
        if accelerator.num_processes != cluster.size():
            raise ConfigError(
                f"Accelerate sees {accelerator.num_processes} of the {cluster.size()} ranks, "
                "so they would not synchronise"
            )
        if accelerator.mixed_precision not in ("no", "bf16"):
            raise ConfigError(f"mixed_precision must be bf16 or no, not {accelerator.mixed_precision}")
        if deepspeed and accelerator.state.deepspeed_plugin.zero_stage > 0:
            require_elementwise(config)
        yield accelerator
    finally:
        accelerator.free_memory()
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)


def place_model(accelerator: Accelerator, config: TrainConfig, description: Any) -> Parallel:
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return ZeROParallel(accelerator, config, description)
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return FSDP2Parallel(accelerator, config, description)
    return ReplicatedParallel(accelerator, config, description)
