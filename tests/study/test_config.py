"""Reading a study, and the ones that ship."""

import pytest

from sharded_sf.cli import main
from sharded_sf.pretrain.data.tokenizer import Tokenizer
from sharded_sf.pretrain.errors import ConfigError
from sharded_sf.pretrain.model import describe_model, model_on_meta
from sharded_sf.study.config import parse_study
from sharded_sf.study.runner import compare
from tests.pretrain.support import ROOT
from tests.study.support import ADAMW, SCHEDULE_FREE, tiny_study

SHIPPED = ROOT / "configs/studies"


def test_an_entry_overrides_the_shared_options_and_its_grid_multiplies(tmp_path):
    (tmp_path / "study.yaml").write_text(
        """
        train:
          optimizer: {lr: 1e-2, weight_decay: 0.3, kwargs: {eps: 1e-6}}
        optimizers:
          - {name: AdamW, label: "a: 1", lr: 2e-3}
          - name: RefinedSFAdamW
            betas: [0.1, 0.99]
            kwargs: {storage: lean}
            grid: {beta1: [0.5, 0.9], warmup_steps: [7], decoupling_c: [null, 1e2]}
        """
    )
    study = parse_study([str(tmp_path / "study.yaml")])
    adamw, *grid = (variant.optimizer for variant in study.variants)
    assert (adamw.lr, adamw.weight_decay, adamw.kwargs, study.baseline_label) == (2e-3, 0.3, {"eps": 1e-6}, "a: 1")
    assert [(each.lr, each.warmup_steps, each.betas, each.kwargs) for each in grid] == [
        (1e-2, 7, (beta1, 0.99), {"eps": 1e-6, "storage": "lean", "decoupling_c": c})
        for beta1 in (0.5, 0.9)
        for c in (None, 100)
    ]
    assert study.variants[1].label == "RefinedSFAdamW beta1=0.5 warmup_steps=7 decoupling_c=original"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": []}, "lists no optimizers"),
        ({"optimizers": [ADAMW, ADAMW]}, "2 optimizers are called 'AdamW'"),
        ({"optimizers": [{"lr": 0.1}]}, "optimizer 1 of the study: it needs a name"),
        ({"optimizers": [ADAMW, SCHEDULE_FREE | {"wieght_decay": 0}]}, "optimizer 2 .*wieght_decay"),
        ({"optimizers": [ADAMW, SCHEDULE_FREE | {"grid": {"decoupling": [1]}}]}, "decoupling=1: cannot build"),
        ({"optimizers": [ADAMW | {"label": "two\nlines"}]}, "one line of text"),
        ({"optimizers": [ADAMW | {"grid": {"eps": 0.1}}]}, "a list of values"),
        ({"optimizers": [ADAMW | {"grid": {"beta1": [0.5]}}]}, "needs betas"),
        ({"optimizers": [ADAMW | {"grid": {"eps": [1]}, "kwargs": {"eps": 2}}]}, "eps both in its grid and beside"),
        ({"optimizers": [ADAMW | {"grid": {name: list(range(30)) for name in "abcdef"}}]}, "too many runs"),
        ({"optimizers": [ADAMW | {"lr": 0.1}], "learning_rates": [0.2]}, "has its rate searched"),
        ({"train": {"optimizer.lr": 0.1}, "learning_rates": [0.2]}, "not both"),
        ({"train": {"seed": 3}}, "set seeds"),
        ({"title": None}, "title needs a value"),
        ({"optimizers": [ADAMW | {"schedule": None}]}, "schedule needs a value"),
        ({"seeds": [1, 1]}, "seeds must be different"),
        ({"statistics_every": 4}, "divide train.save_every"),
        ({"baseline": "Adam"}, "none of the labels"),
    ],
)
def test_a_wrong_study_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        compare(tiny_study(tmp_path, **options))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.yaml")), ids=lambda file: file.stem)
def test_the_shipped_studies_can_start(file, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command keeps its handlers for good
    assert main(["compare", str(file), "--dry_run", "true"]) == 0
    assert "tokens in all" in capsys.readouterr().out


def test_the_sophia_study_has_the_size_of_its_paper():
    train = parse_study([str(SHIPPED / "sophia.yaml")]).train
    model = model_on_meta(describe_model(train, Tokenizer("bytes")))
    assert round(model.num_parameters() / 1e6) == 134
    assert (train.steps, train.batch_sequences, train.context) == (640, 512, 8192)
