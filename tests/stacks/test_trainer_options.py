"""Which rate, weight decay, schedule and warm-up Trainer ends up with."""

import dataclasses

import pytest
import torch
from transformers import MixtralConfig, MixtralForCausalLM, TrainerCallback, TrainingArguments

import sharded_sf
from tests.format.samples import assert_same_bits
from tests.stacks.language import OPTIONS, accelerate_state, assert_is_x, reference, saved_weights, tiny_model
from tests.stacks.trainers import arguments, trainer

CONSTANT = (0.01,) * 4


@pytest.fixture(autouse=True)
def alone():
    with accelerate_state("alone"):
        yield


def ready_made(folder, given, options, schedule=None):
    model = tiny_model()
    optimizer = sharded_sf.RefinedSFAdamW(model.parameters(), **OPTIONS | options)
    return trainer(
        arguments(folder, max_steps=4, **given), model=model, optimizers=(optimizer, schedule and schedule(optimizer))
    )


def trained(run):
    run.train()
    return run.model.state_dict()


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"learning_rate": 0.01, "weight_decay": 0.5}, {}),
        ({}, {"lr": 0.01, "weight_decay": 0.5}),
        ({"learning_rate": 0.01}, {"weight_decay": 0.5}),
        ({"learning_rate": 0.01, "weight_decay": 0.5}, {"lr": 0.01, "weight_decay": 0.5}),
    ],
)
def test_a_value_is_used_wherever_it_is_given(tmp_path, given, options):
    args = arguments(tmp_path, max_steps=4, **given)
    before = args.to_dict()
    assert_is_x(trained(trainer(args, options)), reference(CONSTANT, 0.5)[4])
    assert args.to_dict() == before, "the arguments may go on to a baseline"


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"learning_rate": 0.01}, {"lr": 2e-3}, "learning_rate=0.01, but the optimizer has lr=0.002"),
        ({"weight_decay": 0.1}, {"weight_decay": 0.2}, "weight_decay=0.1, but the optimizer has weight_decay=0.2"),
        ({"weight_decay": 0.1}, {"weight_decay": 0.0}, "weight_decay=0.1, but the optimizer has weight_decay=0.0"),
        ({"warmup_steps": 2}, {"warmup_steps": 3}, "warmup_steps=3 and TrainingArguments has warmup_steps=2"),
        ({"warmup_steps": 0.5}, {"warmup_steps": 3}, "warmup_steps=3 and TrainingArguments has warmup_steps=0.5"),
    ],
)
def test_two_values_are_refused(tmp_path, given, options, message):
    for run in trainer(arguments(tmp_path, **given), options), ready_made(tmp_path, given, options):
        with pytest.raises(ValueError, match=message):
            run.train()


@pytest.mark.parametrize(("given", "expected"), [({}, 0.06), ({"weight_decay": 0.5}, 0.5)])
def test_a_default_weight_decay_yields_to_trainers(tmp_path, given, expected):
    model = tiny_model()
    optimizer = sharded_sf.RefinedSFMuon(model.parameters())
    trainer(arguments(tmp_path, max_steps=1, **given), model=model, optimizers=(optimizer, None)).train()
    assert optimizer.param_groups[0]["weight_decay"] == expected


def test_the_groups_own_weight_decay_is_not_logged_as_trainers(tmp_path, caplog):
    model = tiny_model()
    optimizer = sharded_sf.RefinedSFMuon([{"params": model.parameters(), "weight_decay": 0.2}])
    trainer(arguments(tmp_path, max_steps=1), model=model, optimizers=(optimizer, None)).train()
    assert optimizer.param_groups[0]["weight_decay"] == 0.2 and "Trainer's weight_decay" not in caplog.text


def test_trainers_defaults_do_not_replace_the_optimizers_in_silence(tmp_path, caplog):
    run = trainer(arguments(tmp_path, max_steps=1), optimizer_cls_and_kwargs=(sharded_sf.RefinedSFMuon, {}))
    run.train()
    assert "Trainer's default, 5e-05" in caplog.text and "Trainer's weight_decay=0.0" in caplog.text


@pytest.mark.parametrize(
    ("given", "allow_decay", "rates"),
    [
        ({}, False, CONSTANT),
        ({}, True, (0.01, 0.0075, 0.005, 0.0025)),
        ({"lr_scheduler_type": "cosine"}, False, (0.01, 0.005 + 0.005 * 0.5**0.5, 0.005, 0.005 - 0.005 * 0.5**0.5)),
        (
            {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"lr_end": 0.001}},
            False,
            (0.01, 0.00775, 0.0055, 0.00325),
        ),
    ],
)
def test_only_the_default_decay_is_dropped(tmp_path, caplog, given, allow_decay, rates):
    args = arguments(tmp_path, max_steps=4, learning_rate=0.01, **given)
    run = trainer(args, {}, callbacks=[sharded_sf.hf.ScheduleFreeCallback(allow_decay=allow_decay)])
    assert_is_x(trained(run), reference(rates)[4])
    assert ("now a constant rate" in caplog.text) == (rates == CONSTANT)


def test_the_default_rate_of_a_subclass_yields_too(tmp_path):
    @dataclasses.dataclass
    class FineTuningArguments(TrainingArguments):
        learning_rate: float = 2e-5

    args = arguments(tmp_path, FineTuningArguments, max_steps=4)
    assert_is_x(trained(trainer(args, {"lr": 0.01})), reference(CONSTANT)[4])


def test_the_optimizers_own_warm_up(tmp_path):
    run = trainer(arguments(tmp_path, max_steps=4), {"lr": 0.01, "warmup_steps": 2})
    assert_is_x(trained(run), reference((0.005, 0.01, 0.01, 0.01))[4])


def test_the_users_own_scheduler(tmp_path, caplog):
    def rising(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 4)

    run = ready_made(tmp_path, {"learning_rate": 0.02}, {"lr": 0.02}, rising)
    assert_is_x(trained(run), reference((0.005, 0.01, 0.015, 0.02))[4])
    assert "constant rate" not in caplog.text
    with pytest.raises(ValueError, match="warmup_steps=2 and the scheduler starts below the full rate"):
        ready_made(tmp_path, {}, {"warmup_steps": 2}, rising).train()


def test_adams_arguments_are_not_dropped_in_silence(tmp_path, caplog):
    trainer(arguments(tmp_path, max_steps=1, adam_beta2=0.95), {}).train()
    assert "adam_beta2=0.95 is for AdamW" in caplog.text and "adam_beta1" not in caplog.text


def test_without_the_callback_the_decay_is_mentioned_once(tmp_path, caplog):
    run = trainer(arguments(tmp_path, max_steps=4), {"lr": 0.01}, callbacks=[])
    assert_is_x(trained(run), reference((0.01, 0.0075, 0.005, 0.0025))[4])
    assert caplog.text.count("lowering RefinedSFAdamW's rate, which was 0.01") == 1


def test_the_callback_says_which_rate_is_used_and_may_come_late(tmp_path, caplog):
    run = trainer(arguments(tmp_path, max_steps=4, learning_rate=5e-5), {"lr": 0.01}, callbacks=[])
    run.add_callback(sharded_sf.hf.ScheduleFreeCallback())
    assert_is_x(trained(run), reference(CONSTANT)[4])
    assert "the optimizer's lr=0.01, not learning_rate=5e-05: that is Trainer's default" in caplog.text
    with pytest.raises(TypeError, match="would train with AdamW"):
        trainer(arguments(tmp_path)).train()


def renamed_on_disk():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=31, num_key_value_heads=2, num_local_experts=2, **sizes))


def test_a_model_that_trainer_loads_only_in_part_is_refused_with_the_cause(tmp_path):
    def run(folder, model, **given):
        args = arguments(tmp_path / folder, max_steps=4, save_strategy="steps", save_steps=2, **given)
        return trainer(args, {"lr": 0.01}, model=model)

    unbroken, checkpoint = trained(run("a", renamed_on_disk())), tmp_path / "a/checkpoint-2"
    with pytest.raises(RuntimeError, match=r"loaded only in part.*from_pretrained\(checkpoint\)"):
        run("b", renamed_on_disk()).train(str(checkpoint))
    resumed = run("b", MixtralForCausalLM.from_pretrained(checkpoint))
    resumed.train(str(checkpoint))
    assert_same_bits(resumed.model.state_dict(), unbroken)
    with pytest.raises(RuntimeError, match=r"loaded only in part.*other names on disk"):
        run("c", renamed_on_disk(), load_best_model_at_end=True, eval_strategy="steps", eval_steps=2).train()


def test_saves_that_other_callbacks_ask_for_hold_x(tmp_path):
    class Meddler(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 2

        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 3:
                run.save_model(tmp_path / "between")

    callbacks = [sharded_sf.hf.ScheduleFreeCallback(), Meddler()]
    run = trainer(arguments(tmp_path, max_steps=4), {"lr": 0.01, "storage": "lean"}, callbacks=callbacks)
    run.save_model(tmp_path / "untrained")
    assert_is_x(trained(run), reference(CONSTANT)[4])
    assert_is_x(saved_weights(tmp_path / "checkpoint-2"), reference(CONSTANT)[2])
    assert_is_x(saved_weights(tmp_path / "between"), reference(CONSTANT)[3])


def test_epochs_and_a_resume_at_the_very_end(tmp_path):
    def run(folder):
        args = arguments(folder, max_steps=-1, num_train_epochs=2, save_strategy="epoch")
        return trainer(args, {"lr": 0.01, "storage": "compact"})

    unbroken = trained(run(tmp_path / "a"))
    for step in 6, 12:
        resumed = run(tmp_path / "b")
        resumed.train(str(tmp_path / f"a/checkpoint-{step}"))
        assert_same_bits(resumed.model.state_dict(), unbroken)


def test_a_checkpoint_with_only_the_model_says_so(tmp_path, caplog):
    trainer(arguments(tmp_path, max_steps=2, save_strategy="steps", save_only_model=True), {}).train()
    trainer(arguments(tmp_path, max_steps=3), {}).train(resume_from_checkpoint=True)
    assert "the average starts afresh" in caplog.text
