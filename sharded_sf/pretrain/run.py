"""A model, its optimizer and its data, and what the loop does with them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator

import sharded_sf
from sharded_sf.optim import ScheduleFree, Sophia
from sharded_sf.optim.attach import engine_of
from sharded_sf.optim.base import KernelOptimizer
from sharded_sf.pretrain import cluster, masking
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.data.sources import load_tokenizer, open_sources
from sharded_sf.pretrain.model import describe_model, whole_shape
from sharded_sf.pretrain.optimizers import learning_rate
from sharded_sf.pretrain.parallel import place_model

HESSIAN_EVERY = 10
_NO_LABEL = -100


def summed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    # Compiled, the cast fuses with the reduction, and no fp32 copy of the logits is made.
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


class Run:
    """Every rank must call each method."""

    def __init__(self, config: TrainConfig, accelerator: Accelerator) -> None:
        self.config = config
        self.last_step = config.steps  # under a budget in tokens, it is known only after the resume
        self.optimizer_since = 0  # the step after which this optimizer took the run over
        config.micro_batches(cluster.size())  # refuse a batch that does not divide before any slow work
        self.tokenizer = cluster.on_main(lambda: load_tokenizer(config.data))
        self.description = describe_model(config, self.tokenizer)
        self.data = Mixture(config, cluster.on_main(lambda: open_sources(config, self.tokenizer)))
        self.parallel = place_model(accelerator, config, self.description)
        self.engine = engine_of(self.parallel.model, self.parallel.optimizer)
        self.optimizer: Any = self.engine.optimizer
        if isinstance(self.optimizer, KernelOptimizer):
            sharded_sf.attach(self.parallel.model, self.parallel.optimizer)
        self._cross_entropy = summed_cross_entropy
        if config.model.compile:
            self._cross_entropy = torch.compile(summed_cross_entropy, dynamic=False)
        if config.mask_documents:
            with self._evaluating(averaged=False), self._uncompiled():
                masking.require_separate_documents(self._forward, self.parallel, self.description, self.tokenizer)

    def __str__(self) -> str:
        parameters = sum(math.prod(whole_shape(weight)) for weight in self.engine.module.parameters())
        return (
            f"{self.description.model_type} ({parameters:,} parameters) with {self.config.optimizer.name} on "
            f"{', '.join(source.name for source in self.data.sources)}; ranks: {cluster.size()}"
        )

    def step(self, step: int, tokens: np.ndarray, flags: list[bool]) -> tuple[dict[str, Any], list[bool]]:
        """Train on this rank's rows of a batch. Returns the metrics, and which flags any rank raised."""
        self._seed(step, cluster.rank())
        lr = learning_rate(self.config, step, self.last_step, self.optimizer_since)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        batch = self._to_device(tokens)
        self.parallel.set_batch_tokens(len(tokens) * cluster.size() * self.config.context)
        if isinstance(self.optimizer, Sophia) and step % HESSIAN_EVERY == 1:
            with sharded_sf.estimating_hessian(self.optimizer):
                self.parallel.accumulate(batch, self._loss_on_sampled_labels)
                self.parallel.step([], clip=False)
        loss = self.parallel.accumulate(batch, self._loss)
        grad_norm, (losses, *raised) = self.parallel.step([loss, *self._to_device(np.array(flags))])

        metrics = {"step": step, "loss": losses / cluster.size(), "grad_norm": grad_norm, "lr": lr}
        if not math.isfinite(grad_norm):
            metrics["skipped"] = True
        elif isinstance(self.optimizer, ScheduleFree):
            metrics["c"] = self.optimizer.averaging_weight
        return metrics, [count > 0 for count in raised]

    def _forward(self, tokens: torch.Tensor) -> Any:
        if not self.config.mask_documents:
            return self.parallel.forward(tokens)
        return self.parallel.forward(tokens, position_ids=masking.packed_positions(tokens, self.tokenizer.end_of_text))

    def _loss(self, rows: torch.Tensor) -> torch.Tensor:
        output, labels = self._forward(rows[:, :-1]), rows[:, 1:]
        loss = self._cross_entropy(output.logits, labels) / labels.numel()
        if output.get("aux_loss") is not None:  # a mixture of experts that reports its balance
            loss = loss + self.description.get_text_config().router_aux_loss_coef * output.aux_loss
        return loss

    def _loss_on_sampled_labels(self, rows: torch.Tensor) -> torch.Tensor:
        logits = self._forward(rows[:, :-1]).logits
        labels = torch.stack([_draw_tokens(sequence.detach())[:, 0] for sequence in logits])
        # The gradient's square falls as 1 / batch, and Sophia multiplies it by the first batch's size throughout.
        growth = self.parallel.micro_batches * labels.numel() * cluster.size() / self.config.batch_tokens
        return self._cross_entropy(logits, labels) / labels.numel() * math.sqrt(growth)

    def validate(self, *, averaged: bool = True) -> dict[str, float]:
        """The validation loss at x, or at y if not `averaged`. Sources count by their share of the mix."""
        with self._evaluating(averaged):
            losses = {source.name: self._mean_loss(source.validation) for source in self.data.sources}
        loss = float(np.dot(self.data.shares, list(losses.values())))
        metrics = {"val_loss": loss, "val_perplexity": torch.tensor(loss, dtype=torch.float64).exp().item()}
        if len(losses) > 1:
            metrics |= {f"val_loss/{name}": value for name, value in losses.items()}
        return metrics

    def _mean_loss(self, tokens: np.ndarray) -> float:
        # Padded so that every rank runs as many passes, which sharded engines need, all of one shape.
        shape = (cluster.size(), self.parallel.micro_batch_size, self.config.context + 1)
        padded = np.pad(tokens.astype(np.int64), (0, -len(tokens) % math.prod(shape)), constant_values=_NO_LABEL)
        passes = padded.reshape(-1, *shape)
        total = torch.zeros(1, dtype=torch.float64, device=self.parallel.device)
        for rows in self._to_device(passes[:, cluster.rank()]):
            total += self._cross_entropy(self._forward(rows[:, :-1].clamp(min=0)).logits, rows[:, 1:])
        return cluster.summed(total)[0] / int(np.count_nonzero(passes[..., 1:] != _NO_LABEL))

    def sample(self) -> str:
        """Text drawn from the model at x, from the start of a document."""
        self._seed(0, 0)
        tokens = self._to_device(np.array([[self.tokenizer.end_of_text]]))
        with self._evaluating(averaged=True), self._uncompiled():
            for _ in range(self.config.sample_tokens):
                logits = self._forward(tokens[:, -self.config.context :]).logits
                tokens = torch.cat([tokens, _draw_tokens(logits[:, -1, : self.tokenizer.size] / 0.7)], dim=1)
        return self.tokenizer.pretrained.decode(tokens[0, 1:].tolist())

    def _uncompiled(self) -> contextlib.AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager" if self.config.model.compile else "default")

    @contextlib.contextmanager
    def _evaluating(self, averaged: bool) -> Iterator[None]:
        self.parallel.model.eval()
        with torch.no_grad(), (sharded_sf.averaged if averaged else sharded_sf.unaveraged)(self.optimizer):
            yield
        self.parallel.model.train()

    def _seed(self, step: int, rank: int) -> None:
        """Dropout follows from the step, so a checkpoint needs no generator's state."""
        seed = int(np.random.SeedSequence([self.config.seed, step, rank]).generate_state(1, np.uint64)[0])
        torch.default_generator.manual_seed(seed)
        if self.parallel.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _to_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array).long()
        if self.parallel.device.type == "cuda":
            tensor = tensor.pin_memory()  # a copy from pageable memory would wait for the device
        return tensor.to(self.parallel.device, non_blocking=True)


def _draw_tokens(logits: torch.Tensor) -> torch.Tensor:
    """One token from each row's distribution. Unlike `multinomial`, it does not raise on a NaN."""
    weights = logits.float().softmax(-1)
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
