"""Running a study: each variant's search, the repeats of its best rate, and then the report."""

import gc
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch

from sharded_sf.pretrain import cluster
from sharded_sf.pretrain.config import TrainConfig
from sharded_sf.pretrain.errors import ConfigError, DivergedError, TrainingError
from sharded_sf.pretrain.loop import train
from sharded_sf.pretrain.optimizers import build_optimizer
from sharded_sf.pretrain.output import METRICS, OutputFolder
from sharded_sf.pretrain.parallel import accelerator_for
from sharded_sf.pretrain.report import read_metrics
from sharded_sf.study import identity
from sharded_sf.study.config import Study
from sharded_sf.study.recorder import Recorder
from sharded_sf.study.report import write_report
from sharded_sf.study.results import RESULT, RunResult, VariantOutcome, best_of, divergence_in
from sharded_sf.study.variants import Variant


def compare(study: Study) -> None:
    """Train what is not yet done, and write the report. Every rank calls this.

    A signal or the time limit raises `Interrupted`, with the run in progress saved.
    """
    cluster.join(study.train.timeout_seconds)
    for variant in study.variants:
        _check_optimizer(study, variant)
    if study.dry_run:
        _say(_plan(study))
        return
    started, folder = time.monotonic(), Path(study.output_dir)
    with OutputFolder(replace(study.train, output_dir=study.output_dir)).claimed():
        conditions = identity.conditions_of(study)
        cluster.on_main(lambda: identity.require_conditions(folder, conditions))
        runner = _Runner(study, started, identity.vocabulary_size(conditions))
        outcomes = [runner.outcome(variant) for variant in study.variants]
        report = cluster.on_main(lambda: write_report(study, outcomes, conditions))
    _say(f"The report is in {report}")


def _check_optimizer(study: Study, variant: Variant) -> None:
    """Build a variant's optimizer once, before anything trains.

    A misspelt setting of the last optimizer must not wait for the others to train.
    """
    config = study.run_config(variant, study.rates_of(variant)[0], seed=0)
    try:
        build_optimizer(torch.nn.Linear(2, 2).named_parameters(), config)
        with accelerator_for(config):
            pass  # it refuses an optimizer that the engine would turn into another
    except ConfigError as error:
        raise ConfigError(f"{variant.label}: {error}") from None


def _plan(study: Study) -> str:
    assert study.train.steps is not None
    lines, tokens = [], 0
    for variant in study.variants:
        rates, steps = study.rates_of(variant), variant.steps or study.train.steps
        lines.append(f"{variant.label}: lr {', '.join(f'{lr:g}' for lr in rates)}")
        tokens += (len(rates) + len(study.seeds) - 1) * study.train.tokens_in_steps(steps)
    most = max(variant.steps or study.train.steps for variant in study.variants)
    length = f"{'up to ' if any(variant.steps for variant in study.variants) else ''}{most:,} steps"
    return "\n".join([*lines, f"{study.run_count:,} runs of {length}, {tokens:,} tokens in all"])


class _Runner:
    def __init__(self, study: Study, started: float, vocabulary_size: int) -> None:
        self._study, self._started, self._vocabulary_size = study, started, vocabulary_size

    def outcome(self, variant: Variant) -> VariantOutcome:
        study = self._study
        first_seed, *other_seeds = study.seeds
        search = [self._result(variant, lr, first_seed) for lr in study.rates_of(variant)]
        best = best_of(search)
        return VariantOutcome(
            variant, search, [self._result(variant, best.lr, seed) for seed in other_seeds] if best else []
        )

    def _result(self, variant: Variant, lr: float, seed: int) -> RunResult:
        config = self._study.run_config(variant, lr, seed)
        folder = Path(
            self._study.output_dir, identity.RUNS, cluster.on_main(lambda: identity.run_name(config, variant.steps))
        )
        title = f"{variant.label}, lr {lr:g}, seed {seed}"
        was_done = cluster.on_main(lambda: _is_done(folder))
        if not was_done:
            _say(f"{title}: training in {folder}")
            divergence = self._train(replace(config, output_dir=str(folder), time_limit_minutes=self._minutes_left()))
            cluster.on_main(lambda: _conclude(folder, config, divergence, self._vocabulary_size))
            gc.collect()  # an engine is full of cycles, which would keep its memory from the next run
        result = cluster.on_main(lambda: RunResult.read(folder, self._vocabulary_size))
        ending = result.divergence or f"validation loss {result.val_loss:.4f}"
        _say(f"{title}: {ending}{' (done earlier)' if was_done else ''}")
        return result

    def _train(self, config: TrainConfig) -> str | None:
        """Train one run, and return how it diverged, if it did."""
        if config.model.compile:
            torch.compiler.reset()  # after a few models, Dynamo would reach its limit and stop compiling
        try:
            train(config, Recorder(self._study.statistics_every))
        except DivergedError as error:
            return str(error)
        return None

    def _minutes_left(self) -> float | None:
        """Return what is left of the study's time limit.

        The time limit is the whole study's. Once it has passed, a run stops at its first chance.
        """
        limit = self._study.train.time_limit_minutes
        return limit and max(limit - (time.monotonic() - self._started) / 60, 1e-9)


def _is_done(folder: Path) -> bool:
    is_done = (folder / RESULT).exists()
    if is_done and not (folder / METRICS).exists():
        raise TrainingError(f"{folder} has lost its {METRICS}: delete the folder, and the run is made again")
    return is_done


def _conclude(folder: Path, config: TrainConfig, divergence: str | None, vocabulary_size: int) -> None:
    records = read_metrics(folder)
    divergence = divergence or divergence_in(records, vocabulary_size)
    result = {"val_loss": None if divergence else records[-1]["val_loss"], "divergence": divergence}
    identity.write_json(folder / RESULT, {"optimizer": asdict(config.optimizer), "seed": config.seed, **result})


def _say(message: str) -> None:
    if cluster.rank() == 0:
        print(message, flush=True)
