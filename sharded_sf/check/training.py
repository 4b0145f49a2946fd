"""Checks that need the job's engine or its folder: what evaluation sees, and a save and a load."""

import secrets
import shutil
from contextlib import ExitStack, nullcontext
from operator import or_
from pathlib import Path
from typing import Any

import torch

import sharded_sf
from sharded_sf.check.findings import CheckFailed
from sharded_sf.checkpoint.together import together
from sharded_sf.format.errors import some_of
from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import ModelConfig, OptimizerConfig, TrainConfig
from sharded_sf.pretrain.data.tokenizer import BYTES, Tokenizer
from sharded_sf.pretrain.errors import writing_to
from sharded_sf.pretrain.model import describe_model
from sharded_sf.pretrain.parallel import Parallel, accelerator_for, place_model
from sharded_sf.ranks import Ranks

FOLDER_REMEDY = "Put --output_dir on a file system that every node mounts at the same path, and may write to."
EVALUATION_REMEDY = "Start from a config in configs/accelerate/, and from the versions that sharded_sf declares."
RESUME_REMEDY = "Mend the failures above first. Then look at the folder's room and quota, or try another file system."

OPTIMIZERS = ("RefinedSFAdamW", "RefinedSFMuon")
_STEPS, _CONTEXT, _BETA1 = 4, 16, 0.5
_SMALL_MODEL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}

Weights = dict[str, torch.Tensor]


class ScratchFolder(ExitStack):
    """A new folder inside `output_dir`, which is deleted at the end. Nothing else there is touched."""

    def __init__(self, output_dir: Path) -> None:
        super().__init__()
        self.path = output_dir / f".check-{secrets.token_hex(8)}"  # `check` makes rank 0's name everyone's

    def check(self) -> str:
        ranks, output_dir = Ranks(), self.path.parent
        self.path = output_dir / ranks.broadcast(self.path.name)
        ranks.on_main(self._make)
        if blind := ranks.all_reduce(set() if self.path.is_dir() else {ranks.rank}, or_):
            raise CheckFailed(f"rank {some_of(sorted(blind))} does not see what rank 0 wrote in {output_dir}")
        with together(ranks):
            (self.path / str(ranks.rank)).touch()
        written = range(ranks.size)
        if unseen := ranks.on_main(lambda: [rank for rank in written if not (self.path / str(rank)).exists()]):
            raise CheckFailed(f"rank 0 does not see what rank {some_of(unseen)} wrote in {output_dir}")
        free_gib = shutil.disk_usage(self.path).free >> 30
        return f"every rank reads and writes {output_dir.absolute()}; {free_gib} GiB are free"

    def _make(self) -> None:
        with writing_to(self.path.parent):
            self.path.mkdir(parents=True)
        self.callback(shutil.rmtree, self.path, ignore_errors=True)


class ShortRun(ExitStack):
    """A few steps of a small Llama under the launch's engine. Every rank calls each method."""

    def __init__(self, optimizer: str, timeout_seconds: float) -> None:
        super().__init__()
        # The original averaging gives step t the weight c = 1/t, and with a high rate x soon lies far from y.
        options = OptimizerConfig(name=optimizer, lr=0.1, betas=(_BETA1, 0.99), kwargs={"decoupling_c": None})
        self._config = TrainConfig(
            model=ModelConfig(config=_SMALL_MODEL),
            optimizer=options,
            context=_CONTEXT,
            batch_tokens=2 * _CONTEXT * cluster.size(),
            micro_batch_size=1,
            timeout_seconds=timeout_seconds,
        )
        self._parallel: Parallel | None = None
        self._seen: Weights = {}
        self._random = torch.Generator().manual_seed(cluster.rank())

    def check_evaluation(self) -> str:
        """Work x out from the y of each step, and compare it with what a forward pass in eval mode computes with."""
        parallel = self._start()
        x = y = self._weights(parallel, evaluating=False)
        for step in range(1, _STEPS + 1):
            self._step(parallel)
            y, c = self._weights(parallel, evaluating=False), 1 / step
            # From x ← (1−c)·x + c·z and y = (1−β1)·z + β1·x.
            x = {name: torch.lerp(x[name], y[name], c / (1 - _BETA1 + c * _BETA1)) for name in x}
        evaluated = self._weights(parallel, evaluating=True)
        errors = {name: float((evaluated[name] - x[name]).norm() / (y[name] - x[name]).norm()) for name in x}
        if wrong := [name for name, error in errors.items() if not error < 0.25]:  # bf16 takes up to about 0.1
            raise CheckFailed(f"{parallel}: evaluation does not see x in {some_of(wrong)}")
        return f"{parallel}: evaluation is off x by {max(errors.values()):.0e} of the way to y"

    def check_resume(self, folder: Path) -> str:
        parallel, path = self._parallel, folder / self._config.optimizer.name
        if parallel is None:
            raise CheckFailed("the engine did not start")
        saved = [self._weights(parallel, evaluating=evaluating) for evaluating in (True, False)]
        sharded_sf.save_checkpoint(path, parallel.model, parallel.optimizer, blocking=False).wait()
        self._step(parallel)
        sharded_sf.load_checkpoint(path, parallel.model, parallel.optimizer)
        loaded = [self._weights(parallel, evaluating=evaluating) for evaluating in (True, False)]
        files = cluster.on_main(lambda: len(sharded_sf.verify_checkpoint(path).files))
        for point, before, after in zip("xy", saved, loaded, strict=True):
            if wrong := [name for name in before if not before[name].equal(after[name])]:
                raise CheckFailed(f"{point} has changed in {some_of(wrong)}")
        return f"x and y come back bit for bit from {files} file{'s' * (files > 1)}"

    def _start(self) -> Parallel:
        accelerator = self.enter_context(accelerator_for(self._config))
        parallel = place_model(accelerator, self._config, describe_model(self._config, Tokenizer(BYTES)))
        sharded_sf.attach(parallel.model, parallel.optimizer)
        for name, module in parallel.model.named_modules():
            if "weight" in dict(module.named_parameters(recurse=False)):
                # Ahead of ZeRO-3's hook, which lets go of the gathered weight.
                module.register_forward_hook(lambda module, *_, name=name: self._note(name, module), prepend=True)
        self._parallel = parallel
        return parallel

    def _note(self, name: str, module: Any) -> None:
        self._seen[name.removeprefix("module.")] = module.weight.detach().to("cpu", torch.float64, copy=True)

    def _tokens(self, parallel: Parallel, rows: int) -> torch.Tensor:
        return torch.randint(256, (rows, _CONTEXT), generator=self._random).to(parallel.device)

    def _step(self, parallel: Parallel) -> None:
        loss = parallel.accumulate(self._tokens(parallel, 2), lambda rows: parallel.forward(rows, labels=rows).loss)
        parallel.step(loss).read()

    def _weights(self, parallel: Parallel, *, evaluating: bool) -> Weights:
        """Return the weights that a forward pass computes with: in eval mode as a user would run it, or else at y."""
        self._seen = {}
        parallel.model.eval()
        with torch.no_grad(), nullcontext() if evaluating else sharded_sf.unaveraged(parallel.optimizer):
            parallel.forward(self._tokens(parallel, 1))
        parallel.model.train()
        seen, self._seen = self._seen, {}
        return seen
