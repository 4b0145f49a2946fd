"""The trainer's options. The defaults are the demo's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, Literal, get_args

from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.parsing import expand_home, parse_options

MAX_BATCH_TOKENS = 1 << 28
MAX_TOKENS = 10**18


def require_values(options: Any) -> None:
    """Refuse options that are None but may not be.

    A key with nothing after it is null in YAML, which the parser lets through whatever the type.
    """
    for each in fields(options):
        if getattr(options, each.name) is None and type(None) not in get_args(each.type):
            raise ConfigError(f"{each.name} needs a value")


def _require_at_least(minimum: int, options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not value >= minimum:
            raise ConfigError(f"{name} must be at least {minimum}, not {value}")


def _require_positive(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not 0 < value < float("inf"):
            raise ConfigError(f"{name} must be positive, not {value}")


@dataclass(kw_only=True)
class ModelConfig:
    """The model."""

    name: str | None = None
    """A `transformers` model type such as llama, a hub name or a folder. Without one, a small Llama."""
    pretrained: bool = False
    """Start from the weights at `name`, and not from random ones."""
    config: dict[str, Any] = field(default_factory=dict)
    """Settings of the `transformers` config to change, such as hidden_size."""
    activation_checkpointing: bool = False
    """Recompute each block's activations in the backward pass."""
    compile: bool = False
    """Run the blocks and the loss through torch.compile."""

    def __post_init__(self) -> None:
        require_values(self)
        expand_home(self, "name")
        if self.pretrained and self.name is None:
            raise ConfigError("model.pretrained needs model.name: a hub name or a folder")


@dataclass(kw_only=True)
class SourceConfig:
    """One source of training data."""

    path: str | None = None
    """A file, a glob, a folder or a hub name. Without one, the source of Python's standard library."""
    name: str | None = None
    """What the logs call this source."""
    weight: float = 1.0
    """The source's share of the sequences, relative to the other sources."""
    text_column: str = "text"
    """The column or JSON key that holds the text."""
    sample_by: Literal["line", "paragraph", "file"] = "file"
    """What makes one document in a plain text file."""
    subset: str | None = None
    """The configuration of a hub dataset, such as sample-10BT."""
    split: str = "train"
    """The split to train on, of a dataset or of files named by split. With all, every local file."""
    validation_split: str | None = None
    """The split to validate on. Files named as a validation split are used without it."""
    validation_path: str | None = None
    """Files to validate on. Without them or a split, some of the source is held out."""
    token_dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    """The type in flat token files. By default, the narrowest that holds the vocabulary, unless they are wider."""

    def __post_init__(self) -> None:
        require_values(self)
        _require_positive(self, "weight")
        if "" in (self.path, self.validation_path):
            raise ConfigError("a data path is empty")
        if self.validation_path and self.validation_split:
            raise ConfigError("give validation_path or validation_split, not both")
        if self.path is None and self.validation_path:
            raise ConfigError("validation_path needs a path to train on")


@dataclass(kw_only=True)
class DataConfig(SourceConfig):
    """The data: one source, or a list of them under `sources`."""

    sources: list[SourceConfig] = field(default_factory=list)
    """Several sources to mix by weight."""
    tokenizer: str | None = None
    """A hub name, a folder, or bytes. By default, the one saved with the token shards, or else bytes."""
    validation_tokens: int = 32_768
    """About how many tokens of each source a validation reads."""
    repeat: bool = True
    """Start a source again when it runs out. If false, the run finishes there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        expand_home(self, "tokenizer")
        _require_at_least(2, self, "validation_tokens")
        stray = [each.name for each in fields(SourceConfig) if getattr(self, each.name) != each.default]
        if self.sources and stray:
            raise ConfigError(f"with data.sources, set {stray[0]} in each source, not as data.{stray[0]}")

    @property
    def mix(self) -> Sequence[SourceConfig]:
        return self.sources or [self]


@dataclass(kw_only=True)
class OptimizerConfig:
    """The optimizer and its learning rate."""

    name: str = "RefinedSFAdamW"
    """RefinedSFAdamW, RefinedSFMuon, AdamW, Muon, Sophia, SophiaGPlus, StableAdamW, or an import path."""
    lr: float = 3e-3
    """The peak learning rate."""
    betas: tuple[float, ...] | None = None
    """By default, the optimizer's own."""
    weight_decay: float = 0.1
    """Applies to matrices. Norms and biases get none."""
    warmup_steps: int = 20
    """The length of the linear warm-up."""
    schedule: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    """What follows the warm-up. Schedule-Free wants constant; the others fall to zero after the last step."""
    decay_share: float = 0.2
    """For wsd (warm-up, stable, decay): the share of the steps after the warm-up over which the rate falls linearly."""
    elementwise: bool = False
    """Declares that an outside optimizer treats each element by itself, so that it may step ZeRO's flat partitions."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """The optimizer's other arguments, such as decoupling_c and storage."""

    def __post_init__(self) -> None:
        require_values(self)
        _require_at_least(0, self, "lr", "weight_decay", "warmup_steps")
        if not 0 < self.decay_share <= 1:
            raise ConfigError(f"optimizer.decay_share must be above 0 and at most 1, not {self.decay_share}")
        for name in ("lr", "betas", "weight_decay", "warmup_steps"):
            if name in self.kwargs:
                raise ConfigError(f"set optimizer.{name}, not optimizer.kwargs.{name}")


@dataclass(kw_only=True)
class TrainConfig:
    """Pretrain a causal language model. Run the same command again to resume it."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)

    output_dir: str = "runs/demo"
    """Where the logs, the checkpoints and the model go. Every rank must see it."""
    steps: int | None = 200
    """The step to stop at. A larger number extends a finished run. With null, it goes on until it is stopped."""
    tokens: int | float | None = None
    """Stop at the first step that reaches this many tokens, such as 2e10. It takes the place of steps."""
    seed: int = 0
    """Fixes the initial weights, the order of the data and dropout."""
    context: int = 64
    """The tokens in a sequence."""
    batch_tokens: int = 3072
    """The tokens in a step, over all ranks."""
    batch_schedule: list[tuple[int, int]] = field(default_factory=list)
    """Later values of batch_tokens, each with its first batch: [[1000, 6144], [5000, 12288]]."""
    mask_documents: bool = False
    """Let a token attend only to its own document, and count positions from that document's start."""
    micro_batch_size: int = 24
    """The most sequences that a rank takes in one forward pass. Accumulation makes up the rest."""
    max_grad_norm: float | None = 1.0
    """Clip the whole gradient to this norm. With null, nothing is clipped."""

    validate_every: int = 50
    """Validate after this many steps, and after the last."""
    save_every: int = 100
    """Save a checkpoint after this many steps, and after the last."""
    save_every_minutes: float | None = None
    """Also save a checkpoint when this long has passed since the one before."""
    keep_last: int = 3
    """How many of the newest checkpoints to keep."""
    keep_every: int | None = None
    """Also keep for good the checkpoints whose step is a multiple of this, itself a multiple of save_every."""
    export_every: int | None = None
    """Write x alone to exports/ after this many steps, for evaluation jobs. Exports are never deleted."""
    export_dtype: Literal["float32", "bfloat16"] | None = None
    """The type of the weights in exports/. By default they are not rounded."""
    trackers: list[str] = field(default_factory=list)
    """Accelerate's trackers to log to, such as tensorboard and wandb."""
    peak_tflops: float | None = None
    """One device's peak, for model FLOPs utilisation. Known for the common data-centre GPUs."""
    sample_tokens: int = 200
    """The length of the sample printed at the end."""

    resume_from: str | None = None
    """Go back to this checkpoint. Later ones are set aside."""
    skip_batches: list[tuple[int, int]] = field(default_factory=list)
    """Ranges of batches to leave out, both ends included: [[1200, 1250]]."""
    new_phase: bool = False
    """Accept other data than the checkpoint's, and restart the average."""
    time_limit_minutes: float | None = None
    """Save and exit after this long."""
    timeout_seconds: float = 900.0
    """End the job when a step, with its validation, or a wait for another rank takes this long."""
    max_skipped_steps: int = 10
    """Stop after this many steps in a row with a gradient that is not finite."""

    dry_run: bool = False
    """Check the options and print the model's size and memory, without training."""
    dry_run_ranks: int = 1
    """The number of ranks that the dry run plans for."""

    def __post_init__(self) -> None:
        require_values(self)
        expand_home(self, "output_dir", "resume_from")
        _require_at_least(0, self, "seed", "sample_tokens")
        _require_at_least(1, self, "steps", "context", "batch_tokens", "micro_batch_size", "dry_run_ranks")
        _require_at_least(1, self, "validate_every", "save_every", "keep_last", "keep_every")
        _require_at_least(1, self, "max_skipped_steps")
        _require_positive(self, "max_grad_norm", "peak_tflops", "time_limit_minutes", "timeout_seconds")
        if self.batch_tokens % self.context:
            raise ConfigError(f"batch_tokens {self.batch_tokens} is no multiple of context {self.context}")
        if self.keep_every and self.keep_every % self.save_every:
            raise ConfigError(f"keep_every {self.keep_every} is no multiple of save_every {self.save_every}")
        for (earlier, _), (first, tokens) in pairwise([(1, self.batch_tokens), *self.batch_schedule]):
            if first <= earlier or tokens < 1 or tokens % self.context:
                raise ConfigError(
                    f"batch_schedule needs rising batch numbers from 2 on, each with a multiple of context "
                    f"{self.context}, not [{first}, {tokens}]"
                )
        for first, last in self.skip_batches:
            if not 1 <= first <= last:
                raise ConfigError(f"skip_batches needs 1 <= first <= last, not [{first}, {last}]")
        self._check_length()

    def _check_length(self) -> None:
        _require_at_least(1, self, "export_every")
        _require_positive(self, "tokens", "save_every_minutes")
        if (largest := max(self.batch_sizes)) > MAX_BATCH_TOKENS:
            raise ConfigError(f"batch_tokens {largest:,} is over the limit of {MAX_BATCH_TOKENS:,}")
        if self.tokens is not None and self.tokens > MAX_TOKENS:
            raise ConfigError(f"tokens is over the limit of {MAX_TOKENS:.0e}: for no budget, pass only --steps null")
        if self.tokens is not None and self.steps not in (None, TrainConfig.steps):
            raise ConfigError("give steps or tokens, not both: pass --steps null or --tokens null")
        if self.is_endless and self.optimizer.schedule != "constant":
            raise ConfigError(f"a {self.optimizer.schedule} schedule needs to know the end: set steps or tokens")
        if self.export_dtype and not self.export_every:
            raise ConfigError("export_dtype needs export_every; `sharded-sf export --dtype` casts any checkpoint")

    @property
    def is_endless(self) -> bool:
        return self.steps is None and self.tokens is None

    @property
    def batch_sequences(self) -> int:
        return self.batch_tokens // self.context

    @property
    def batch_sizes(self) -> list[int]:
        """The tokens in a batch, at each stage of the schedule."""
        return [self.batch_tokens, *(tokens for _, tokens in self.batch_schedule)]

    def batch_tokens_at(self, batch: int) -> int:
        """Return the tokens in a batch. Its number counts from 1, and counts skipped batches too."""
        return next((tokens for first, tokens in reversed(self.batch_schedule) if first <= batch), self.batch_tokens)

    def tokens_in_steps(self, steps: int, after_batch: int = 0) -> int:
        """Return the tokens that `steps` steps train on, from the start or after a batch."""
        # Between two of these batches, the size stays the same, and all batches or none are skipped.
        edges = {1, *(first for first, _ in self.batch_schedule)}
        edges.update(edge for first, last in self.skip_batches for edge in (first, last + 1))
        edges = {max(edge, after_batch + 1) for edge in edges}
        tokens = 0
        for start, end in pairwise([*sorted(edges), max(edges) + steps]):
            if not any(first <= start <= last for first, last in self.skip_batches):
                taken = min(steps, end - start)
                tokens, steps = tokens + taken * self.batch_tokens_at(start), steps - taken
        return tokens

    def micro_batches(self, ranks: int) -> tuple[int, int]:
        """Return how many micro-batches a rank runs in the first step, and the sequences in each.

        A later batch that would not divide among the ranks is refused too.
        """
        first, *_ = (self.divide_batch(tokens, ranks) for tokens in self.batch_sizes)
        return first

    def divide_batch(self, tokens: int, ranks: int) -> tuple[int, int]:
        """Return how many micro-batches a rank runs for a batch of `tokens`, and the sequences in each."""
        share, left_over = divmod(tokens // self.context, ranks)
        if left_over:
            raise ConfigError(
                f"a batch of {tokens // self.context} sequences does not divide among {ranks} ranks: make "
                f"{'batch_tokens' if tokens == self.batch_tokens else 'each size in batch_schedule'} "
                f"a multiple of {self.context * ranks}"
            )
        size = max(size for size in range(1, min(share, self.micro_batch_size) + 1) if share % size == 0)
        return share // size, size


def parse_config(argv: Sequence[str] | None = None) -> TrainConfig:
    """Read the options from `--config FILE` and dotted flags. Later ones win."""
    return parse_options(TrainConfig, argv, prog="sharded_sf.pretrain")
