"""A folder goes through random runs, resumes, changes of options, kills and strangers' files, and loses nothing.

Each start is a forked process, which kills itself at a random change to the file system, in whichever thread.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys

import pytest

import sharded_sf
from sharded_sf.pretrain.errors import ConfigError, Interrupted
from sharded_sf.pretrain.loop import train
from tests.pretrain.support import Faults, checkpoint, checkpoint_steps, contents_of, metrics_of, tiny_config

SEEDS = range(int(os.environ.get("SHARDED_SF_TEST_SEEDS", 2)))
STARTS = 8
LAST_STEP = 26
SMALL = {"batch_tokens": 16, "model.config.num_hidden_layers": 1, "validate_every": LAST_STEP}
REFUSED = 3

pytestmark = [pytest.mark.usefixtures("unplotted"), pytest.mark.filterwarnings("ignore:.*use of fork")]


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory, shards):
    """An unbroken run with every checkpoint: the right history, and a source of strangers that would fit."""
    folder = tmp_path_factory.mktemp("elsewhere")
    train(tiny_config(folder, shards, **SMALL, steps=LAST_STEP, save_every=1, keep_every=1))
    return folder


def start(config, kill_at, signal_after):
    changes = itertools.count(1)

    def kill(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if (is_change or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))) and next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill)
    try:
        with contextlib.suppress(Interrupted):
            train(config, Faults(signal_after=signal_after))
    except ConfigError:
        sys.exit(REFUSED)


class History:
    """Acts on a folder at random, and remembers what must never disappear from it."""

    def __init__(self, folder, elsewhere, shards, seed):
        self.folder, self.elsewhere, self.shards, self.random = folder, elsewhere, shards, random.Random(seed)
        self.precious, self.strangers = {}, set()
        self.steps = 0

    def treasure(self, path):
        files = contents_of(path) if path.is_dir() else {"": path.read_bytes()}
        self.precious |= {content: f"{path}/{name}" for name, content in files.items()}

    def own_steps(self):
        paths = {step: checkpoint(self.folder, step) for step in checkpoint_steps(self.folder)}
        whole = {step: path / "manifest.json" for step, path in paths.items() if (path / "manifest.json").exists()}
        return [step for step, manifest in whole.items() if manifest.read_bytes() not in self.strangers]

    def intrude(self):
        step, note = self.random.randint(1, min(LAST_STEP, self.steps + 4)), f"note {self.random.random()}"
        place, source = checkpoint(self.folder, step), checkpoint(self.elsewhere, step)
        kind = self.random.choice(["link", "copy", "half a copy", "note", "note in model", "line"])
        place.parent.mkdir(parents=True, exist_ok=True)
        if kind == "line":
            with (self.folder / "metrics.jsonl").open("a") as file:
                file.write(f"\n{note}\n")
        elif kind == "note in model" and (self.folder / "model").exists():
            (self.folder / "model" / note).write_text(note)
            self.treasure(self.folder / "model" / note)
        elif os.path.lexists(place) or kind.startswith("note"):
            if not place.is_symlink() and self.own_steps():
                place.mkdir(exist_ok=True)
                (place / note).write_text(note)
                self.treasure(place / note)
        elif self.own_steps():
            self.strangers.add((source / "manifest.json").read_bytes())
            if kind == "link":
                place.symlink_to(source)
            else:
                shutil.copytree(source, place, ignore=shutil.ignore_patterns("" if kind == "copy" else "manifest.*"))
                self.treasure(place)

    def run(self, *, to_the_end=False):
        choose, before = self.random.choice, self.own_steps()
        self.steps = LAST_STEP if to_the_end else self.steps + self.random.randint(1, 3)
        options = {"steps": self.steps, "save_every": choose([1, 1, 2]), "keep_last": choose([1, 1, 2])}
        options |= {"keep_every": choose([None, None, 4, 6]), "export_every": choose([None, 2, 3])}
        if before and not to_the_end and self.random.random() < 0.25:
            options["resume_from"] = checkpoint(self.folder, choose(before))
        kill_at = None if to_the_end else self.random.randint(30, 200)  # some starts make fewer changes than that
        signal_after = None if to_the_end else choose([None, self.steps - 2])
        config = tiny_config(self.folder, self.shards, **SMALL, **options)
        lines = self.lines()
        process = multiprocessing.get_context("fork").Process(target=start, args=(config, kill_at, signal_after))
        process.start()
        process.join()

        assert process.exitcode in (0, REFUSED, -signal.SIGKILL)
        assert lines <= self.lines()
        if before:
            sharded_sf.verify_checkpoint(checkpoint(self.folder, self.own_steps()[-1]))
            assert "resume_from" in options or self.own_steps()[-1] >= before[-1]
        for step in self.own_steps():
            manifest = sharded_sf.read_manifest(checkpoint(self.folder, step))
            is_milestone = (every := manifest.extra["options"]["keep_every"]) and step % every == 0
            if is_milestone or (process.exitcode == 0 and checkpoint(self.folder, step) == options.get("resume_from")):
                self.treasure(checkpoint(self.folder, step))
        for model in [*self.folder.glob("exports/step-*"), *self.folder.glob("model")]:
            assert (model / "tokenizer.json").exists() and (model / "config.json").exists()
            self.treasure(model / "model.safetensors")
        kept = set(contents_of(self.folder).values())
        assert [place for content, place in self.precious.items() if content not in kept] == []
        if process.exitcode == REFUSED:
            self.do_as_the_refusal_says()
        return process.exitcode

    def do_as_the_refusal_says(self):
        in_the_way = [step for step in checkpoint_steps(self.folder) if step > max(self.own_steps(), default=0)]
        assert in_the_way, "the run was refused for no reason"
        for step in in_the_way:
            checkpoint(self.folder, step).rename(self.folder / f"moved {self.random.random()}")

    def lines(self):
        files = self.folder.rglob("metrics.jsonl")
        return {line for file in files for line in file.read_bytes().splitlines()}


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_lost(seed, elsewhere, shards, tmp_path):
    untouched, history = contents_of(elsewhere), History(tmp_path, elsewhere, shards, seed)
    for _ in range(STARTS):
        history.run()
        history.intrude()
    assert history.run(to_the_end=True) == 0 or history.run(to_the_end=True) == 0

    assert contents_of(elsewhere) == untouched
    assert [record["loss"] for record in metrics_of(tmp_path)] == [record["loss"] for record in metrics_of(elsewhere)]
    assert not list(tmp_path.glob(".scratch-*"))
    assert all(list(mark.parent.glob("note *")) for mark in tmp_path.glob("checkpoints/*/*unfinished"))
    assert len(json.loads((tmp_path / ".ledger.json").read_text())["saves"]) <= 2, "routine checkpoints pile up"
