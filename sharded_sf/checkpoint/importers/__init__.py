"""Checkpoints of DeepSpeed and torch, converted without either library and without running their pickles."""

from pathlib import Path

from sharded_sf.checkpoint.importers.adapter import find_adapter
from sharded_sf.checkpoint.importers.dcp import read_dcp
from sharded_sf.checkpoint.importers.folders import read_folder, weights_alone
from sharded_sf.checkpoint.importers.pickles import TorchFiles
from sharded_sf.checkpoint.importers.run import ImportedRun
from sharded_sf.checkpoint.importers.state_dicts import run_from
from sharded_sf.checkpoint.importers.translate import translate
from sharded_sf.checkpoint.importers.zero import find_zero_folder, read_zero
from sharded_sf.format.convert import DEFAULT_SHARD_SIZE, write_consolidated
from sharded_sf.format.disk import check_destination
from sharded_sf.format.errors import CheckpointError, naming_errors
from sharded_sf.format.layouts import parse_size
from sharded_sf.format.manifest import MANIFEST, StrPath

_CONFIGS = ("config.json", "generation_config.json")


def import_checkpoint(
    src: StrPath,
    dst: StrPath,
    *,
    names: StrPath | list[str] | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Convert another tool's checkpoint into a consolidated one of ours.

    Its optimizer may have been ours, `schedulefree`'s AdamW, or AdamW. A model with no optimizer state becomes a
    checkpoint of the weights alone.

    Args:
        src: a save of ZeRO, DCP, Trainer or Accelerate; state dicts from `torch.save`; or a model's folder.
        dst: the folder to write. It appears whole or not at all.
        names: the optimizer's parameters in order, as a list or a file with one on each line. It is needed only where
            the saved state leaves them in doubt.
        max_shard_size: the most bytes in a file, as a number or as text such as "5GB".
        overwrite: allow `dst` and all that it holds to be replaced.
    """
    source = Path(src)
    if not source.exists():
        raise CheckpointError(f"{src} does not exist")
    max_bytes, folder = parse_size(max_shard_size), check_destination(dst, [src], overwrite)
    if not (names is None or isinstance(names, list)):
        names = _read_names(Path(names))
    try:
        run = _read_run(source, names)
        contents = translate(run) if run.groups else weights_alone(run)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        # A pickle can hold anything in any place, and these are the ways in which that shows.
        raise CheckpointError(f"{src} is not laid out as its format requires: {error!r}") from error
    contents.companions.update({name: (source / name).read_bytes() for name in _CONFIGS if (source / name).is_file()})
    contents.companions.update(run.companions)
    write_consolidated(contents, folder, max_bytes, "import")


def _read_run(source: Path, names: list[str] | None) -> ImportedRun:
    if (source / MANIFEST).exists():
        raise CheckpointError(f"{source} is a sharded_sf checkpoint already")
    if (source / ".metadata").exists() or any(source.glob("*.distcp")):
        return read_dcp(source, names)
    if zero_folder := find_zero_folder(source):
        # Trainer saves an adapter beside the folder of the tag.
        beside = zero_folder.absolute().parent
        is_trainers = zero_folder != source or (beside / "trainer_state.json").exists()
        return read_zero(zero_folder, find_adapter(beside) if is_trainers else None)
    if source.is_dir():
        return read_folder(source, names)
    files = TorchFiles()
    tree = files.load(source)
    files.check()
    return run_from(tree, source, names)


def _read_names(path: Path) -> list[str]:
    with naming_errors(path):
        try:
            return path.read_text("utf-8-sig").split()
        except UnicodeDecodeError:
            raise CheckpointError("is not UTF-8 text") from None
