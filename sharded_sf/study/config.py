"""A study's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

from sharded_sf.pretrain.config import TrainConfig, require_values
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.parsing import expand_home, parse_options
from sharded_sf.study.variants import Variant, check_rates, expand

MAX_RUNS = 10_000

# Options of the trainer that a study decides itself, and what to do instead.
_RESERVED = {
    "seed": "set seeds",
    "output_dir": "set output_dir at the top of the study",
    "optimizer.name": "name each optimizer under optimizers",
    "resume_from": "a study resumes by itself",
    "tokens": "set train.steps",
    "new_phase": "every run has one phase",
    "dry_run": "set dry_run at the top of the study",
}


@dataclass(kw_only=True)
class Study:
    """Train several optimizers from the same weights on the same batches. Run it again to resume it."""

    title: str = "Optimizer study"
    """The report's heading."""
    description: str = ""
    """Plain text for the top of the report."""
    output_dir: str = "runs/study"
    """Where the runs and the report go. Every rank must see it."""
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizers: list[dict] = field(default_factory=list)
    """What to compare. Each entry overrides train.optimizer, and may have a label, a grid, steps and learning_rates."""
    learning_rates: list[float] = field(default_factory=list)
    """The rates that every optimizer tries on the first seed. Its best goes on to the other seeds."""
    seeds: list[int] = field(default_factory=lambda: [0])
    """Each fixes the initial weights and the batches."""
    baseline: str | None = None
    """The label whose final loss the others try to reach. By default, the first AdamW, or else the first."""
    targets: list[str] = field(default_factory=list)
    """Further labels whose final losses the others try to reach."""
    statistics_every: int = 10
    """Measure the update after this many steps."""
    dry_run: bool = False
    """Check the study and list its runs, without training."""

    def __post_init__(self) -> None:
        require_values(self)
        expand_home(self, "output_dir")
        defaults = TrainConfig()
        for name, remedy in _RESERVED.items():
            if attrgetter(name)(self.train) != attrgetter(name)(defaults):
                raise ConfigError(f"a study takes no train.{name}: {remedy}")
        if self.train.steps is None:
            raise ConfigError("a study's runs must end: set train.steps")
        if self.learning_rates and self.train.optimizer.lr != defaults.optimizer.lr:
            raise ConfigError("give learning_rates or train.optimizer.lr, not both")
        if not self.seeds or min(self.seeds) < 0 or len(set(self.seeds)) < len(self.seeds):
            raise ConfigError(f"seeds must be different numbers from 0 up, and at least one, not {self.seeds}")
        check_rates(self.learning_rates)
        # A cosine needs two successive updates, so no checkpoint may fall between those two steps.
        if self.statistics_every < 2 or self.train.save_every % self.statistics_every:
            raise ConfigError(
                f"statistics_every must be at least 2 and divide train.save_every, {self.train.save_every}; "
                f"it is {self.statistics_every}"
            )
        if not self.variants:
            raise ConfigError("the study lists no optimizers")
        labels = [variant.label for variant in self.variants]
        if self.baseline not in (None, *labels):
            raise ConfigError(f"baseline {self.baseline!r} is none of the labels {labels}")
        if unknown := [target for target in self.targets if target not in labels]:
            raise ConfigError(f"the target {unknown[0]!r} is none of the labels {labels}")
        if self.run_count > MAX_RUNS:
            raise ConfigError("the study has too many runs: search fewer rates")

    @cached_property
    def variants(self) -> list[Variant]:
        return expand(
            self.optimizers,
            self.train.optimizer,
            searched=bool(self.learning_rates),
            limit=MAX_RUNS // (max(1, len(self.learning_rates)) + len(self.seeds) - 1),
        )

    @property
    def run_count(self) -> int:
        return sum(len(self.rates_of(variant)) + len(self.seeds) - 1 for variant in self.variants)

    @property
    def baseline_label(self) -> str:
        adamws = (each for each in self.variants if each.optimizer.name in ("AdamW", "torch.optim.AdamW"))
        return self.baseline or next(adamws, self.variants[0]).label

    def rates_of(self, variant: Variant) -> list[float]:
        return sorted(variant.learning_rates or self.learning_rates) or [variant.optimizer.lr]

    def run_config(self, variant: Variant, lr: float, seed: int) -> TrainConfig:
        optimizer, steps = replace(variant.optimizer, lr=lr), variant.steps or self.train.steps
        return replace(self.train, optimizer=optimizer, steps=steps, seed=seed, sample_tokens=0)


def parse_study(argv: Sequence[str]) -> Study:
    """Read the study's file, and then the dotted flags that override it."""
    if argv and not argv[0].startswith("-"):
        argv = ["--config", *argv]
    elif {"-h", "--help"} & set(argv):
        argv = ["--help"]
    else:
        raise ConfigError("name the study's file first: sharded-sf compare STUDY.yaml")
    return parse_options(Study, argv, prog="sharded-sf compare", usage="%(prog)s STUDY.yaml [--OPTION VALUE ...]")
