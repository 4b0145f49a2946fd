"""A model, its optimizer and its data, and what the loop does with them."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

import sharded_sf
from sharded_sf.optim import ScheduleFree, Sophia
from sharded_sf.optim.attach import engine_of
from sharded_sf.optim.base import KernelOptimizer
from sharded_sf.pretrain import cluster, masking
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.data.batches import Mixture
from sharded_sf.pretrain.data.sources import load_tokenizer, open_sources
from sharded_sf.pretrain.loss import NO_LABEL, Loss, draw_tokens, rows_in_a_chunk
from sharded_sf.pretrain.model import describe_model, whole_shape
from sharded_sf.pretrain.optimizers import learning_rate
from sharded_sf.pretrain.outcome import StepOutcome
from sharded_sf.pretrain.parallel import place_model

HESSIAN_EVERY = 10

log = logging.getLogger(__name__)


class TrainingRun:
    """A model with its optimizer and data. Every rank must call each method."""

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
        self._summed_loss = Loss(self.engine.module, self._forward, self.parallel.device, compiled=config.model.compile)
        with self._evaluating(averaged=False), self._uncompiled():
            self._choose_how_to_take_the_loss()
            if config.mask_documents:
                masking.require_separate_documents(self._forward, self.parallel, self.description, self.tokenizer)

    def _choose_how_to_take_the_loss(self) -> None:
        most_rows = self.config.micro_batch_size * self.config.context
        chunk_rows = rows_in_a_chunk(self.description.get_text_config().vocab_size, self.parallel.device)
        if most_rows > chunk_rows and not self._summed_loss.enable_chunks():
            log.info("This model's logits are more than a linear layer's result, so the loss holds all of them")

    def __str__(self) -> str:
        parameters = sum(math.prod(whole_shape(weight)) for weight in self.engine.module.parameters())
        return (
            f"{self.description.model_type} ({parameters:,} parameters) with {self.config.optimizer.name} on "
            f"{', '.join(source.name for source in self.data.sources)}; ranks: {cluster.size()}"
        )

    def take_gradient(self, step: int, tokens: np.ndarray) -> torch.Tensor:
        """Queue the forward and backward passes on this rank's rows of a batch, and return their mean loss."""
        self._seed(step, cluster.rank())
        batch = self._to_device(tokens)
        self.parallel.set_batch_tokens(len(tokens) * cluster.size() * self.config.context)
        if self.estimates_hessian_before(step):
            with sharded_sf.estimating_hessian(self.optimizer):
                self.parallel.step(self.parallel.accumulate(batch, self._loss_on_sampled_labels), clip=False)
        return self.parallel.accumulate(batch, self._loss)

    def estimates_hessian_before(self, step: int) -> bool:
        return isinstance(self.optimizer, Sophia) and step % HESSIAN_EVERY == 1

    def update(self, step: int, loss: torch.Tensor) -> tuple[StepOutcome, dict[str, float]]:
        """Queue the optimizer's step. Return its outcome, and the metrics that the host knows already."""
        metrics = {"lr": learning_rate(self.config, step, self.last_step, self.optimizer_since)}
        for group in self.optimizer.param_groups:
            group["lr"] = metrics["lr"]
        outcome = self.parallel.step(loss)
        if isinstance(self.optimizer, ScheduleFree):
            metrics["c"] = self.optimizer.averaging_weight
        return outcome, metrics

    def _forward(self, tokens: torch.Tensor) -> Any:
        if not self.config.mask_documents:
            return self.parallel.forward(tokens)
        return self.parallel.forward(tokens, position_ids=masking.packed_positions(tokens, self.tokenizer.end_of_text))

    def _loss(self, rows: torch.Tensor) -> torch.Tensor:
        summed, output = self._summed_loss(rows[:, :-1], rows[:, 1:])
        loss = summed / rows[:, 1:].numel()
        if output.get("aux_loss") is not None:  # a mixture of experts that reports its balance
            loss = loss + self.description.get_text_config().router_aux_loss_coef * output.aux_loss
        return loss

    def _loss_on_sampled_labels(self, rows: torch.Tensor) -> torch.Tensor:
        tokens = rows[:, :-1]
        # The gradient's square falls as 1 / batch, and Sophia multiplies it by the first batch's size throughout.
        growth = self.parallel.micro_batches * tokens.numel() * cluster.size() / self.config.batch_tokens
        return self._summed_loss(tokens, None)[0] / tokens.numel() * math.sqrt(growth)

    def validate(self, *, averaged: bool = True) -> dict[str, float]:
        """Return the validation loss at x, or at y if not `averaged`. Sources count by their share of the mix."""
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
        padded = np.pad(tokens.astype(np.int64), (0, -len(tokens) % math.prod(shape)), constant_values=NO_LABEL)
        passes = padded.reshape(-1, *shape)
        total = torch.zeros(1, dtype=torch.float64, device=self.parallel.device)
        for rows in self._to_device(passes[:, cluster.rank()]):
            total += self._summed_loss(rows[:, :-1].clamp(min=0), rows[:, 1:])[0]
        return cluster.sum_over_ranks(total)[0] / int(np.count_nonzero(passes[..., 1:] != NO_LABEL))

    def sample(self) -> str:
        """Text drawn from the model at x, from the start of a document."""
        self._seed(0, 0)
        tokens = self._to_device(np.array([[self.tokenizer.end_of_text]]))
        with self._evaluating(averaged=True), self._uncompiled():
            for _ in range(self.config.sample_tokens):
                logits = self._forward(tokens[:, -self.config.context :]).logits
                tokens = torch.cat([tokens, draw_tokens(logits[:, -1:, : self.tokenizer.size] / 0.7)], dim=1)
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
        """Seed torch from the step. Dropout follows from the step, so a checkpoint needs no generator's state."""
        seed = int(np.random.SeedSequence([self.config.seed, step, rank]).generate_state(1, np.uint64)[0])
        torch.default_generator.manual_seed(seed)
        if self.parallel.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _to_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array).long()
        if self.parallel.device.type == "cuda":
            tensor = tensor.pin_memory()  # a copy from pageable memory would wait for the device
        return tensor.to(self.parallel.device, non_blocking=True)
