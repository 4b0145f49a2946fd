"""The report's arithmetic and its text, on results that are small enough to check by hand."""

import json
import random
import string
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from sharded_sf.study.report import as_text, write_report
from sharded_sf.study.results import RunResult, VariantOutcome
from tests.study.support import ADAMW, SCHEDULE_FREE, report_of, table, tiny_study

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
CONDITIONS = {"model.model_type": "llama"} | {f"launch.{key}": 1 for key in ("ranks", "device", "engine", "precision")}


def result(folder, losses, lr=0.1, seed=0, seconds=None):
    """A run of 100 tokens a step that starts at a loss of 5. It diverged if its last loss is None."""
    folder = Path(folder, f"run{len(list(Path(folder).iterdir()))}")
    folder.mkdir()
    shared = {"initial_val_loss": 5.0, "parameters": 10, "state_bytes": 80, "update_rms": 0.1, "update_rms/$_^$": 0.1}
    records = [
        {"step": n, "tokens": 100 * n, "loss": loss, "val_loss": loss, "tokens_per_second": 100 / time, **shared}
        for n, (loss, time) in enumerate(zip(losses, seconds or [1] * len(losses), strict=True), 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return RunResult(folder, lr, seed, losses[-1], None if losses[-1] else "the run diverged")


def reported(study, runs):
    Path(study.output_dir).mkdir()
    outcomes = [VariantOutcome(variant, *each) for variant, each in zip(study.variants, runs, strict=True)]
    write_report(study, outcomes, CONDITIONS)
    return report_of(study)


def test_means_spreads_targets_edges_and_divergence(tmp_path):
    def runs(search, repeat=None, lr=None):
        tried = [result(tmp_path, losses, rate) for rate, losses in zip((0.1, 0.2, 0.4), search, strict=True)]
        return tried, [result(tmp_path, repeat, lr, seed=1)] if repeat else []

    grid = SCHEDULE_FREE | {"label": "SF", "grid": {"storage": ["full"], "decoupling_c": [1, 2, 3, 4]}}
    study = tiny_study(tmp_path, optimizers=[ADAMW, grid], learning_rates=[0.1, 0.2, 0.4], seeds=[0, 1])
    report = reported(
        study,
        [
            runs([[4, 3.5], [4, 2.5], [4, 3]], [4, 3.5], 0.2),
            runs([[4, 3.75], [4, 4], [None]], [4, 3.75], 0.1),
            runs([[None], [None], [None]]),
            runs([[4, 3], [2, 1], [4, 3]], [None], 0.2),
            runs([[4, 4], [4, 3], [3, 1.5]], [4, 1.5], 0.4),
        ],
    )
    columns = ("lr", "lr_at_edge", "seeds", "seeds_diverged", "val_loss_mean", "tokens_to_baseline")
    assert [tuple(row[column] for column in columns) for row in table(study, "summary")] == [
        ("0.2", "", "2", "0", "3.0", "200"),
        ("0.1", "lowest", "2", "0", "3.75", ""),
        ("", "", "0", "1", "", ""),
        ("0.2", "", "1", "1", "1.0", "67"),  # from 5 to 2 in 100 tokens
        ("0.4", "highest", "2", "0", "1.5", "125"),  # the mean falls from 3.5 to 1.5 in the second 100
    ]
    assert "| AdamW | 0.2 | 3.0000 ± 0.7071 | 2.5000 to 3.5000 | 200 | 1,000.0 | 80 (8) |" in report
    assert "| 0.1 † | 3.7500 ± 0.0000 | 3.7500 to 3.7500 | not reached |" in report
    assert "| 3.7500 ± 0.0000 | diverged | 1.0000 (1 of 2 diverged) | **1.5000 ± 0.0000** † |" in report
    assert report.count(": the run diverged") == 5


def test_step_time_counts_regular_work_but_not_the_start(tmp_path):
    seconds = [500, *[1] * 9, *[11, *[1] * 9] * 2]
    assert result(tmp_path, [1] * 30, seconds=seconds).step_seconds == pytest.approx(2)


def test_names_stay_text(tmp_path):
    label, title = r"=SUM(A1) | <b>*x*</b> [a](b) $\oops$", "# 1 & `2`"
    study = tiny_study(tmp_path, title=title, optimizers=[ADAMW | {"label": label}])
    tokens = MARKDOWN.parse(reported(study, [([result(tmp_path, [4, 3])], [])]))
    shown = [child.content for token in tokens for child in token.children or () if child.type == "text"]
    assert shown[0] == title
    assert shown.count(label) == 2  # a whole cell in each table
    for name in ("summary", "runs", "curves", "updates"):
        assert {row["label"] for row in table(study, name)} == {f"'{label}"}


def test_any_text_renders_as_itself():
    generator = random.Random(0)
    for _ in range(2000):
        text = "".join(generator.choices(string.punctuation + "ab1 " * 4, k=generator.randint(1, 7))).strip()
        if text:
            _, inline, _ = tokens = MARKDOWN.parse(as_text(text))
            assert tokens[0].type == "paragraph_open"
            assert [(child.type, child.content) for child in inline.children] == [("text", text)]


def test_a_study_in_which_everything_diverged_still_has_a_report(tmp_path):
    study = tiny_study(tmp_path)
    assert "| AdamW | – | diverged |" in reported(study, [([result(tmp_path, [None])], [])])


@pytest.mark.parametrize(
    ("final", "skipped", "cause"),
    [(4.85203, [], "uniform guess"), (3.0, [2, 3], "last steps"), (3.0, [1, 3], None), (4.9, [], None)],
)
def test_a_run_that_blew_up_below_its_initial_loss_has_diverged(tmp_path, final, skipped, cause):
    records = [{"step": n, "initial_val_loss": 5.0, "val_loss": final, "skipped": n in skipped} for n in (1, 2, 3)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    saved = {"optimizer": {"lr": 1}, "seed": 0, "val_loss": final, "divergence": None}
    (tmp_path / "result.json").write_text(json.dumps(saved))
    found = RunResult.read(tmp_path, vocabulary_size=128)
    assert found.val_loss == (None if cause else final)
    assert cause in found.divergence if cause else found.divergence is None
