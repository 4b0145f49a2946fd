"""Opening the sources that the options name."""

import sysconfig
from pathlib import Path

import numpy as np

from sharded_sf.pretrain.config import DataConfig, SourceConfig, TrainConfig
from sharded_sf.pretrain.data import fingerprint, locate, shards
from sharded_sf.pretrain.data.corpus import HOLD_OUT_ONE_IN, Corpus
from sharded_sf.pretrain.data.source import Order, Source
from sharded_sf.pretrain.data.stream import Stream
from sharded_sf.pretrain.data.tokenizer import BYTES, Tokenizer
from sharded_sf.pretrain.data.tokens import TokenArray, TokenFiles, Tokens, Windows
from sharded_sf.pretrain.errors import ConfigError, DataError


def load_tokenizer(data: DataConfig) -> Tokenizer:
    saved = (
        str(Path(source.path).expanduser() / shards.TOKENIZER)
        for source in data.mix
        if source.path and shards.is_shard_folder(source.path)
    )
    return Tokenizer(data.tokenizer or next(saved, BYTES))


def open_sources(config: TrainConfig, tokenizer: Tokenizer) -> list[Source]:
    names = [source.name or source.path or "Python's standard library" for source in config.data.mix]
    if len(set(names)) < len(names):
        raise ConfigError(f"each source needs a name of its own, but they are called {names}")
    order = Order(length=config.context + 1, seed=config.seed, repeat=config.data.repeat)
    budget = config.data.validation_tokens
    corpora = {
        name: Corpus(source, tokenizer, budget)
        for name, source in zip(names, config.data.mix, strict=True)
        if _holds_text(source)
    }
    # Sources overlap, so one source's validation text is kept out of all of them.
    held_out = set().union(*(corpus.held_out for corpus in corpora.values()))

    sources: list[Source] = []
    for name, source in zip(names, config.data.mix, strict=True):
        if corpus := corpora.get(name):
            corpus.held_out = held_out
            sources.append(
                Stream(
                    name=name,
                    order=order,
                    fingerprint=corpus.fingerprint(),
                    origin=_origin(corpus.path, corpus.files),
                    validation=corpus.validation,
                    corpus=corpus,
                    tokenizer=tokenizer,
                )
            )
        else:
            sources.append(_open_tokens(name, source, tokenizer, order, budget))
    return sources


def _holds_text(source: SourceConfig) -> bool:
    if source.path is None or shards.is_shard_folder(source.path):
        return False
    return locate.is_dataset(source.path) or not locate.holds_tokens(source.path)


def _open_tokens(name: str, source: SourceConfig, tokenizer: Tokenizer, order: Order, budget: int) -> Windows:
    tokens: Tokens
    validation: Tokens
    paths: list[Path] = []
    if source.path is None:
        modules, held_out = _standard_library(tokenizer)
        tokens, validation, content = TokenArray(modules), TokenArray(held_out), fingerprint.of_array(modules)
    else:
        paths, validation_paths, dtype = _token_paths(source, tokenizer)
        tokens = TokenFiles(paths, dtype, tokenizer.size)
        validation = TokenFiles(validation_paths, dtype, tokenizer.size)
        content = f"{fingerprint.of_files(paths)} {dtype}"
    training_tokens = len(tokens)
    if not len(validation) and not source.validation_path:
        training_tokens -= min(budget, len(tokens) // HOLD_OUT_ONE_IN)
        validation = TokenArray(tokens.rows([training_tokens], len(tokens) - training_tokens)[0])
    if len(validation) < 2:
        raise DataError(f"{source.validation_path or source.path} holds too few tokens to validate on")
    return Windows(
        name=name,
        order=order,
        fingerprint=fingerprint.of_value([content, training_tokens]),
        origin=_origin(source.path or name, paths),
        validation=_spread_sample(validation, budget, order.length),
        tokens=tokens,
        training_tokens=training_tokens,
    )


def _origin(path: str, files: list[Path]) -> str:
    size = sum(file.stat().st_size for file in files)
    return f"{path} (files: {len(files):,}, bytes: {size:,})" if files else path


def _token_paths(source: SourceConfig, tokenizer: Tokenizer) -> tuple[list[Path], list[Path], np.dtype]:
    """The training files, the validation files, and the type of their tokens."""
    assert source.path is not None
    if not shards.is_shard_folder(source.path):
        training, validation = locate.find_split(source)
        if validation and locate.format_of(validation[0]) not in locate.TOKEN_FORMATS:
            raise DataError(f"{validation[0]} holds text, but {source.path} holds tokens")
        return training, validation, np.dtype(source.token_dtype or tokenizer.dtype)
    folder = Path(source.path).expanduser()
    index = shards.ShardIndex.read(folder)
    if index.tokenizer != tokenizer.fingerprint:
        raise DataError(f"{folder} was written with another tokenizer than {tokenizer.name}")
    if source.validation_path:
        raise ConfigError(f"{folder} has its own validation tokens: give validation_path to `tokenize`")
    training = [folder / name for name in index.tokens if name != shards.VALIDATION]
    return training, [folder / shards.VALIDATION], np.dtype(index.dtype)


def _standard_library(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The public top-level modules of the running Python, with every tenth held out."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [path.read_text(encoding="utf-8") for path in paths if path.name != "sitecustomize.py"]
    validation = texts[::HOLD_OUT_ONE_IN]
    del texts[::HOLD_OUT_ONE_IN]
    return tokenizer.pack(texts), tokenizer.pack(validation)


def _spread_sample(tokens: Tokens, budget: int, length: int) -> np.ndarray:
    """All of the tokens if they fit the budget, or else evenly spaced sequences."""
    if len(tokens) <= max(budget, length):
        return tokens.rows([0], len(tokens))[0]
    starts = np.linspace(0, len(tokens) - length, max(1, budget // length), dtype=np.int64)
    return tokens.rows(starts.tolist(), length).ravel()
