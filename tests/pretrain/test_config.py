import re

import pytest

from sharded_sf.pretrain.config import TrainConfig, parse_config
from sharded_sf.pretrain.dry_run import dry_run
from sharded_sf.pretrain.errors import ConfigError, DataError
from sharded_sf.pretrain.optimizers import learning_rate
from tests.pretrain.support import ROOT, flags, tiny_config


def test_the_defaults_are_the_demos():
    assert parse_config(["--config", str(ROOT / "configs/train/demo.yaml")]) == parse_config([]) == TrainConfig()


def test_flags_change_a_file_one_key_at_a_time(tmp_path):
    file = tmp_path / "run.yaml"
    lines = ["steps: 7", "optimizer:", "  lr: 2e-3", "  kwargs: {storage: lean, eps: 1e-6}", ""]
    file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    config = parse_config(["--config", str(file), "--optimizer.kwargs.decoupling_c", "50", "--steps", "9"])
    assert (config.steps, config.optimizer.lr) == (9, 0.002)
    assert config.optimizer.kwargs == {"storage": "lean", "eps": 1e-6, "decoupling_c": 50}


@pytest.mark.parametrize(
    ("yaml", "named"),
    [
        ("stepz: 3", "stepz"),
        ("optimizer: {learning_rate: 1}", "learning_rate"),
        ("data: {sources: [{path: a, wieght: 2}]}", "wieght"),
        ("steps: many", "steps"),
        ("steps: 0", "steps"),
        ("max_grad_norm: .nan", "max_grad_norm"),
        ("batch_tokens: 1000", "batch_tokens 1000 is no multiple of context"),
        ("keep_every: 150", "keep_every"),
        ("batch_tokens: 64000000000000", "batch_tokens .* is over the limit"),
        ("{steps: 5, tokens: 1000}", "steps or tokens"),
        ("batch_schedule: [[9, 64000000000000]]", "over the limit"),
        ("tokens: 1e30", "tokens is over the limit"),
        ("tokens: .inf", "tokens must be positive"),
        ("{steps: null, optimizer: {schedule: cosine}}", "needs to know the end"),
        ("export_dtype: bfloat16", "needs export_every"),
        ("skip_batches: [[9, 3]]", "skip_batches"),
        ("optimizer: {kwargs: {warmup_steps: 5}}", "optimizer.warmup_steps"),
        ("data: {text_column: body, sources: [{path: a}]}", "text_column"),
        ("data: {sources: [{path: a, weight: 0}]}", "weight"),
        ("data: {path: ''}", "path is empty"),
        ("model: {pretrained: true}", "model.name"),
        ("optimizer: {lr: 1}\nsteps: 3\noptimizer: {name: AdamW}", "optimizer is given twice, in lines 1 and 3"),
        ("data: {sources: [{path: a, path: b}]}", "path is given twice"),
        ('{\n\t"steps": 1,\n\t"steps": 2}', "steps is given twice"),
        ("optimizer.lr: 1\noptimizer: {lr: 2}", "optimizer.lr is given twice"),
        pytest.param("steps: " + "[" * 100_000, "nested more than 50 deep", id="nested"),
        ("batch_schedule: [[9, 128], [9, 256]]", r"batch_schedule .* not \[9, 256\]"),
        ("batch_schedule: [[1, 128]]", "batch_schedule"),
        ("batch_schedule: [[5, 100]]", "multiple of context"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, yaml, named):
    (tmp_path / "run.yaml").write_text(yaml)
    with pytest.raises(ConfigError, match=named):
        parse_config(["--config", str(tmp_path / "run.yaml")])


@pytest.mark.parametrize("order", [1, -1])
def test_dotted_keys_and_a_block_add_up(tmp_path, order):
    (tmp_path / "run.yaml").write_text("\n".join(["optimizer.lr: 1", "optimizer: {name: AdamW}"][::order]))
    optimizer = parse_config(["--config", str(tmp_path / "run.yaml")]).optimizer
    assert (optimizer.lr, optimizer.name) == (1, "AdamW")


@pytest.mark.parametrize("flag", ["--step", "--data.pth", "--optimizer.beta"])
def test_a_misspelt_flag_is_named(flag):
    with pytest.raises(ConfigError, match=flag[2:]):
        parse_config([flag, "1"])


@pytest.mark.parametrize(("ranks", "expected"), [(1, (4, 6)), (2, (2, 6)), (3, (2, 4)), (8, (1, 3)), (24, (1, 1))])
def test_accumulation_makes_up_the_batch(ranks, expected):
    assert TrainConfig(context=10, batch_tokens=240, micro_batch_size=7).micro_batches(ranks) == expected


def test_a_batch_that_does_not_divide_among_the_ranks_is_refused():
    with pytest.raises(ConfigError, match="multiple of 50"):
        TrainConfig(context=10, batch_tokens=240).micro_batches(5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("wsd", [0.5, 1, 1, 1, 2 / 3]),
    ],
)
def test_the_learning_rate(schedule, expected):
    options = {"steps": 5, "optimizer.lr": 1, "optimizer.warmup_steps": 2, "optimizer.schedule": schedule}
    config = parse_config(flags(options | {"optimizer.decay_share": 0.5}))
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx(expected)
    assert [learning_rate(config, step, 15, taken_over_at=10) for step in range(11, 16)] == pytest.approx(expected)


def llama_parameters(width, inner, layers, key_value_width, embeddings):
    block = 2 * width * width + 2 * width * key_value_width + 3 * width * inner + 2 * width
    return embeddings * 50304 * width + layers * block + width


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-124m", llama_parameters(768, 2048, 12, 768, embeddings=1)),
        ("llama-1b", llama_parameters(2048, 5632, 20, 512, embeddings=2)),
        ("llama-7b", llama_parameters(4096, 11008, 32, 4096, embeddings=2)),
    ],
)
def test_the_large_configs_pass_a_dry_run(name, parameters):
    report = dry_run(parse_config(["--config", str(ROOT / f"configs/train/{name}.yaml"), "--dry_run_ranks", "64"]))
    assert f"{parameters:,} parameters" in report
    state, total = map(float, re.search(r"ZeRO-3 +(\S+) +(\S+)", report).groups())
    assert state == pytest.approx(parameters * 8 / 64 / 2**30, abs=0.005)  # lean storage: d and v
    assert total == pytest.approx(parameters * (8 + 10) / 64 / 2**30, abs=0.005)
    gathered = float(re.search(r"FSDP2 without resharding +\S+ +(\S+)", report)[1])
    assert gathered == pytest.approx(parameters * (2 + (8 + 8) / 64) / 2**30, abs=0.005)


def test_absent_shards_are_named_and_a_longer_name_does_not_stand_in_for_them(tmp_path):
    (tmp_path / "shards-old").mkdir()
    assert "is not on this machine" in dry_run(tiny_config(tmp_path / "run", tmp_path / "shards", dry_run_ranks=2))
    with pytest.raises(DataError, match=r"no such path exists.*tokenize"):
        dry_run(tiny_config(tmp_path / "run", tmp_path / "shards"))


def test_a_tokenizer_that_cannot_be_loaded_points_to_the_copy_in_the_shards(shards, tmp_path):
    with pytest.raises(ConfigError, match=r"--data\.tokenizer null"):
        dry_run(tiny_config(tmp_path, shards, data__tokenizer=tmp_path / "absent"))
    assert "the first batch was read" in dry_run(tiny_config(tmp_path, shards, data__tokenizer=None))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.config": {"hiden_size": 8}}, "hiden_size"),
        ({"model.config": {"vocab_size": 100}}, "100 tokens"),
        ({"model.config": {"max_position_embeddings": 8}}, "context 16"),
        ({"model.config": {"hidden_size": 10, "num_attention_heads": 4}}, "does not suit"),
        ({"model.name": "t5", "model.config": {}}, "not a causal language model"),
        ({"model.config": {"num_key_value_heads": 3}}, "num_key_value_heads 3"),
        ({"trackers": ["tensorbord"]}, "tensorbord"),
        ({"resume_from": "no-such-step"}, "no-such-step"),
        ({"optimizer.name": "Adamm"}, "Adamm"),
        ({"optimizer.name": "torch.nn.Linear"}, "not a subclass"),
        ({"optimizer.name": "schedulefree.AdamWScheduleFree"}, "decoupling_c"),
        ({"optimizer.kwargs": {"decoupling": 3}}, "decoupling"),
        ({"optimizer.kwargs": {"decoupling_c": 0}}, "decoupling_c"),
    ],
)
def test_a_dry_run_finds_a_wrong_model_or_optimizer(tmp_path, changes, named):
    with pytest.raises(ConfigError, match=named):
        dry_run(tiny_config(tmp_path, **changes))


def test_a_dry_run_reads_local_data_and_writes_nothing(tmp_path, text):
    assert "the first batch was read" in dry_run(tiny_config(tmp_path / "run", text))
    with pytest.raises(DataError, match="no column 'body'"):
        dry_run(tiny_config(tmp_path / "run", text, data__text_column="body"))
    assert not list(tmp_path.iterdir())


def test_a_second_file_changes_dictionaries_key_by_key(tmp_path):
    first, second, third = (tmp_path / name for name in ("1.yaml", "2.yaml", "3.yaml"))
    first.write_text("model: {config: {a: 1, b: {c: 2, d: 3}}}\noptimizer: {kwargs: {storage: lean, eps: 1}}")
    second.write_text("model: {config: {b: {d: 4}}}\noptimizer: {kwargs: {eps: null}}")
    third.write_text("optimizer: {kwargs: {}}")
    argv = [f"--config={first}", "--model.config.e=5", f"--config={second}"]
    config, emptied = parse_config(argv), parse_config([*argv, f"--config={third}"])
    assert config.model.config == emptied.model.config == {"a": 1, "b": {"c": 2, "d": 4}, "e": 5}
    assert (config.optimizer.kwargs, emptied.optimizer.kwargs) == ({"storage": "lean", "eps": None}, {})


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = parse_config(flags(dict.fromkeys(["output_dir", "resume_from", "model.name", "data.tokenizer"], "~/x")))
    assert {config.output_dir, config.resume_from, config.model.name, config.data.tokenizer} == {"/home/me/x"}
