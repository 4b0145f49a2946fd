"""Opening the sources that the options name."""

import logging
import sysconfig
from pathlib import Path

import numpy as np

from sharded_sf.pretrain.config import DataConfig, SourceConfig, TrainConfig
from sharded_sf.pretrain.data import fingerprint, locate, shards
from sharded_sf.pretrain.data.corpus import Corpus
from sharded_sf.pretrain.data.holdout import HOLD_OUT_ONE_IN
from sharded_sf.pretrain.data.source import SequenceOrder, Source
from sharded_sf.pretrain.data.stream import Stream
from sharded_sf.pretrain.data.token_formats import TokenFileLayout, layouts_of
from sharded_sf.pretrain.data.tokenizer import BYTES, Tokenizer
from sharded_sf.pretrain.data.tokens import TokenArray, TokenFiles, Tokens, TokenWindows
from sharded_sf.pretrain.errors import ConfigError, DataError

log = logging.getLogger(__name__)

_SEARCHED_FOR_ENDS = 1 << 20


def load_tokenizer(data: DataConfig) -> Tokenizer:
    saved = (
        str(Path(source.path).expanduser() / shards.TOKENIZER)
        for source in data.mix
        if source.path and shards.is_shard_folder(source.path)
    )
    copy = next(saved, None)
    try:
        return Tokenizer(data.tokenizer or copy or BYTES)
    except ConfigError as error:
        if data.tokenizer and copy:  # as on a node that cannot reach the hub
            raise ConfigError(f"{error}\nPass --data.tokenizer null to use the shards' own, {copy}") from None
        raise


def open_sources(config: TrainConfig, tokenizer: Tokenizer) -> list[Source]:
    names = [source.name or source.path or "Python's standard library" for source in config.data.mix]
    if len(set(names)) < len(names):
        raise ConfigError(f"each source needs a name of its own, but they are called {names}")
    order = SequenceOrder(length=config.context + 1, seed=config.seed, repeat=config.data.repeat)
    budget = config.data.validation_tokens
    corpora = {
        name: Corpus(source, tokenizer, budget)
        for name, source in zip(names, config.data.mix, strict=True)
        if _holds_text(source)
    }
    # Sources overlap, so one source's validation text is kept out of all of them.
    held_out = dict(sorted(item for corpus in corpora.values() for item in corpus.held_out.items()))

    sources: list[Source] = []
    for name, source in zip(names, config.data.mix, strict=True):
        if corpus := corpora.get(name):
            corpus.held_out = held_out
            sources.append(
                Stream(
                    name=name,
                    order=order,
                    fingerprint=corpus.fingerprint(),
                    origin=_origin(corpus.path, corpus.files, corpus.remarks),
                    validation=corpus.validation,
                    corpus=corpus,
                    tokenizer=tokenizer,
                )
            )
        else:
            sources.append(windows := _open_tokens(name, source, tokenizer, order, budget))
            if config.mask_documents:
                _require_document_ends(windows, tokenizer)
    return sources


def _holds_text(source: SourceConfig) -> bool:
    if source.path is None or shards.is_shard_folder(source.path):
        return False
    return locate.is_dataset(source.path) or not locate.holds_tokens(source.path)


def _open_tokens(
    name: str, source: SourceConfig, tokenizer: Tokenizer, order: SequenceOrder, budget: int
) -> TokenWindows:
    tokens: Tokens
    validation: Tokens
    paths: list[Path] = []
    remarks: list[str] = []
    if source.path is None:
        modules, held_out = _standard_library(tokenizer)
        tokens, validation, content = TokenArray(modules), TokenArray(held_out), fingerprint.of_array(modules)
        is_held_apart = True
    else:
        (paths, validation_paths, remarks), dtype = _token_paths(source, tokenizer)
        if shards.is_shard_folder(source.path):
            layouts = [
                TokenFileLayout(path, dtype, path.stat().st_size // dtype.itemsize) for path in paths + validation_paths
            ]
        else:
            layouts = layouts_of(paths + validation_paths, dtype, source.token_dtype)
            remarks.append(f"read as {', '.join(sorted({layout.dtype.name for layout in layouts}))}")
        tokens = TokenFiles(layouts[: len(paths)], tokenizer.size)
        validation = TokenFiles(layouts[len(paths) :], tokenizer.size)
        content, is_held_apart = f"{fingerprint.of_files(paths)} {dtype}", bool(validation_paths)
    training_tokens = len(tokens)
    if not is_held_apart:
        training_tokens -= min(budget, len(tokens) // HOLD_OUT_ONE_IN)
        validation = TokenArray(tokens.rows([training_tokens], len(tokens) - training_tokens)[0])
    if len(validation) < 2:
        raise DataError(f"{source.validation_path or source.path} holds too few tokens to validate on")
    message = "%s: %d tokens are for training and %d for validation; %d that fill no sequence are dropped"
    log.info(message, name, training_tokens, len(validation), training_tokens % order.length)
    return TokenWindows(
        name=name,
        order=order,
        fingerprint=fingerprint.of_value([content, training_tokens]),
        origin=_origin(source.path or name, paths, remarks),
        validation=_spread_sample(validation, budget, order.length),
        tokens=tokens,
        training_tokens=training_tokens,
    )


def _require_document_ends(source: TokenWindows, tokenizer: Tokenizer) -> None:
    length = min(len(source.tokens), _SEARCHED_FOR_ENDS)
    if tokenizer.end_of_text not in source.tokens.rows([0, len(source.tokens) - length], length):
        raise DataError(
            f"mask_documents would mask nothing: the first and last {length:,} tokens of {source.name} hold no "
            f"end-of-text token, which is {tokenizer.end_of_text} for the tokenizer {tokenizer.name}"
        )


def _origin(path: str, files: list[Path], remarks: list[str]) -> str:
    size = sum(file.stat().st_size for file in files)
    facts = [f"files: {len(files):,}, bytes: {size:,}", *remarks] if files else remarks
    return f"{path} ({', '.join(facts)})" if facts else path


def _token_paths(source: SourceConfig, tokenizer: Tokenizer) -> tuple[locate.Split, np.dtype]:
    """Return the training and validation files, and the type that their tokens are expected to have."""
    assert source.path is not None
    if not shards.is_shard_folder(source.path):
        split = locate.find_split(source)
        if split.validation and locate.format_of(split.validation[0]) not in locate.TOKEN_FORMATS:
            raise DataError(f"{split.validation[0]} holds text, but {source.path} holds tokens")
        return split, np.dtype(source.token_dtype or tokenizer.dtype)
    folder = Path(source.path).expanduser()
    index = shards.ShardIndex.read(folder)
    if index.tokenizer != tokenizer.fingerprint:
        raise DataError(f"{folder} was written with another tokenizer than {tokenizer.name}")
    if source.validation_path:
        raise ConfigError(f"{folder} has its own validation tokens: give validation_path to `tokenize`")
    training = [folder / name for name in index.tokens if name != shards.VALIDATION]
    return locate.Split(training, [folder / shards.VALIDATION], []), np.dtype(index.dtype)


def _standard_library(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Return the public top-level modules of the running Python, with every tenth held out."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [path.read_text(encoding="utf-8") for path in paths if path.name != "sitecustomize.py"]
    validation = texts[::HOLD_OUT_ONE_IN]
    del texts[::HOLD_OUT_ONE_IN]
    return tokenizer.pack(texts), tokenizer.pack(validation)


def _spread_sample(tokens: Tokens, budget: int, length: int) -> np.ndarray:
    """Return all of the tokens if they fit the budget, or else evenly spaced sequences."""
    if len(tokens) <= max(budget, length):
        return tokens.rows([0], len(tokens))[0]
    starts = np.linspace(0, len(tokens) - length, max(1, budget // length), dtype=np.int64)
    return tokens.rows(starts.tolist(), length).ravel()
