"""Muon on real models, beside the float64 equations and torch's own Muon."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import sharded_sf
from tests import reference
from tests.engines import Setup, deepspeed_config, ready_deepspeed
from tests.optim.helpers import each_storage
from tests.stacks.language import accelerate_state, batch, tiny_model
from tests.stacks.trainers import arguments, trainer
from tests.test_contract import in_fp32

OPTIONS = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1, "decoupling_c": 2.5}
SIZES = {"vocab_size": 31, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
MIXTRAL = {"hidden_size": 16, "intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 3}
MODELS = {
    "llama": transformers.LlamaConfig(hidden_size=16, intermediate_size=24, **SIZES),
    # Its layers are transposed, its output is tied, and its table of positions is as long as a layer is wide.
    "gpt2": transformers.GPT2Config(n_embd=16, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **SIZES),
    "mixtral": transformers.MixtralConfig(**MIXTRAL, **SIZES),
}
AT_THE_ENDS = ("embed_tokens", "lm_head", "wte", "wpe")
STEPS = 4


def build(name):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(MODELS[name], experts_implementation="eager")


def is_matrix(name, weight):
    return weight.dim() > 1 and not any(end in name for end in AT_THE_ENDS)


def expected_x(name):
    model = build(name).double()
    defaults = sharded_sf.RefinedSFMuon([torch.zeros(1)], **OPTIONS).defaults
    points = {
        key: reference.ScheduleFree(weight, is_matrix(key, weight) and weight.shape)
        for key, weight in model.named_parameters()
    }
    for step in range(1, STEPS + 1):
        model.zero_grad()
        model(batch(step), labels=batch(step)).loss.backward()
        for key, weight in model.named_parameters():
            points[key].step(weight.grad, **defaults)
            weight.data = points[key].y
    return {key: point.x for key, point in points.items()}


def trains(name, engine):
    model = module = build(name)
    if engine == "fsdp2":
        fully_shard(model)
    optimizer = sharded_sf.RefinedSFMuon(model.parameters(), **OPTIONS)
    if engine.startswith("zero"):
        model, *_ = ready_deepspeed().initialize(
            model=model, optimizer=optimizer, config=deepspeed_config(Setup(engine))
        )
    for step in range(1, STEPS + 1):
        tokens = batch(step) if engine == "none" else batch(step).chunk(2)[dist.get_rank()]
        loss = model(tokens, labels=tokens).loss
        if engine.startswith("zero"):
            model.backward(loss), model.step()
        else:
            loss.backward(), optimizer.step(), optimizer.zero_grad()
    if engine == "fsdp2":
        return {key: weight.full_tensor() for key, weight in module.state_dict().items()}, optimizer.roles()
    with ready_deepspeed().zero.GatheredParameters(list(module.parameters())):
        return {key: weight.clone() for key, weight in module.state_dict().items()}, optimizer.roles()


def worst_error(weights, name):
    """As a share of the distance that each weight has travelled."""
    start, expected = dict(build(name).named_parameters()), expected_x(name)
    moved = {key: (x - start[key]).norm() for key, x in expected.items()}
    return max((weights[key] - x).norm() / moved[key] for key, x in expected.items() if moved[key] > 1e-3)


@pytest.mark.parametrize(("name", "engine"), [("llama", "zero2"), ("gpt2", "zero3"), ("mixtral", "fsdp2")])
def test_one_process_and_two_ranks_follow_the_equations(ranks, name, engine):
    runs = in_fp32(trains, name, "none"), ranks(2).run(in_fp32, trains, name, engine)[0]
    roles = {key: "matrix" if is_matrix(key, weight) else "adam" for key, weight in build(name).named_parameters()}
    for weights, found in runs:
        assert found == roles
        assert worst_error(weights, name) < 2e-3


@pytest.mark.parametrize(("name", "engine"), [("llama", "fsdp2"), ("gpt2", "zero2")])
def test_bf16_stays_near_them(ranks, name, engine):
    """Not the experts: their gradients lack full rank, and any bf16 Newton–Schulz fills the rest with noise."""
    assert worst_error(ranks(2).run(trains, name, engine)[0][0], name) < 0.15


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_the_matrices_move_as_under_torchs_muon(shape):
    start = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = (nn.Parameter(start.clone()) for _ in range(2))
    optimizers = {
        ours: sharded_sf.Muon([ours], 0.01, weight_decay=0.1, momentum=0.9),
        theirs: torch.optim.Muon([theirs], 0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    }
    for step in range(10):
        for weight, optimizer in optimizers.items():
            weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(step))
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(9, 4), nn.Parameter(torch.zeros(1, 5, 4))
        self.line, self.image = nn.Conv1d(4, 6, 3), nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)
        self.wide, self.experts = nn.Linear(4, 9), nn.Parameter(torch.ones(3, 4, 5))
        self.score, self.output = nn.Linear(4, 1), nn.Linear(4, 9)


@each_storage
def test_roles_come_from_the_structure_and_can_be_overridden(storage):
    model = Mixed()
    rest = [weight for weight in model.parameters() if weight is not model.words.weight]
    optimizer = sharded_sf.RefinedSFMuon(
        [{"params": rest}, {"params": [model.words.weight], "matrix": True}], storage=storage
    )
    with pytest.raises(RuntimeError, match="come from the model"):
        optimizer.roles()
    sharded_sf.attach(model, optimizer)
    stacks = {
        "words.weight": (9, 4),
        "line.weight": (6, 12),
        "image.weight": (6, 36),
        "wide.weight": (9, 4),
        "experts": (3, 4, 5),
    }
    assert {name for name, role in optimizer.roles().items() if role == "matrix"} == stacks.keys()

    points = {name: reference.ScheduleFree(weight, stacks.get(name)) for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():
        weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
        points[name].step(weight.grad, **optimizer.defaults)
    in_fp32(optimizer.step)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight.double(), points[name].y, rtol=0, atol=1e-6)
        assert (optimizer.state[weight]["m"] is None) == (name in stacks), "inner momentum costs a matrix nothing"


def step_with_a_fused_loss(model, optimizer, step):
    """The output layer is never called."""
    tokens = batch(step)
    logits = model.model(tokens).last_hidden_state @ model.lm_head.weight.T
    nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()


each_muon = pytest.mark.parametrize("kind", [sharded_sf.RefinedSFMuon, sharded_sf.Muon])


@each_muon
def test_a_matrix_whose_module_is_never_called_needs_attach(kind):
    model = transformers.AutoModelForCausalLM.from_config(MODELS["llama"])
    optimizer, before = kind(model.parameters()), model.lm_head.weight.clone()
    with pytest.raises(RuntimeError, match=r"shape \(31, 16\).*attach"):
        step_with_a_fused_loss(model, optimizer, 1)
    assert model.lm_head.weight.equal(before)
    sharded_sf.attach(model, optimizer)
    step_with_a_fused_loss(model, optimizer, 1)
    assert optimizer.roles()["lm_head.weight"] == "adam"


def step_by_hand(optimizer, model, step):
    for weight in model.parameters():
        weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
    optimizer.step()


@each_muon
def test_a_save_that_reveals_the_model_changes_no_role(kind, tmp_path):
    def run(saves):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
        optimizer = kind(model.parameters())
        for step in range(4):
            if saves and step == 2:
                sharded_sf.save_checkpoint(tmp_path, model, optimizer)
            step_by_hand(optimizer, model, step)
        return nn.utils.parameters_to_vector(model.parameters())

    assert run(saves=True).equal(run(saves=False))


@each_muon
def test_a_role_cannot_change_after_a_step(kind):
    model = nn.Linear(4, 9)
    optimizer = kind(model.parameters())
    step_by_hand(optimizer, model, 1)
    optimizer.param_groups[0]["matrix"] = False
    with pytest.raises(RuntimeError, match="was trained as a matrix"):
        step_by_hand(optimizer, model, 2)
    del optimizer.param_groups[0]["matrix"]
    step_by_hand(optimizer, model, 2)
    assert model.weight.isfinite().all()
    with pytest.raises(ValueError, match="use_muon"):
        kind([{"params": model.parameters(), "use_muon": False}])


@pytest.mark.parametrize(
    ("kind", "options", "attached_at_first"),
    [
        *((kind, {}, attached) for kind in (sharded_sf.RefinedSFMuon, sharded_sf.Muon) for attached in (False, True)),
        (sharded_sf.RefinedSFMuon, {"storage": "compact"}, False),
        (sharded_sf.RefinedSFMuon, {"storage": "compact"}, True),
        (sharded_sf.RefinedSFMuon, {"inner_momentum": 0.0}, False),
    ],
)
def test_a_state_dict_resumes_only_in_the_roles_that_it_was_trained_in(kind, options, attached_at_first, tmp_path):
    """Unless the model is attached, its embedding counts as a matrix, because no module is ever called."""

    def start(attached, *saved):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
        optimizer = kind(model.parameters(), **options)
        if attached:
            sharded_sf.attach(model, optimizer)
        for each, state in zip((model, optimizer), copy.deepcopy(saved), strict=False):
            each.load_state_dict(state)
        return model, optimizer

    model, optimizer = start(attached_at_first)
    step_by_hand(optimizer, model, 1)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    other_model, other = start(not attached_at_first, *saved)
    with pytest.raises(RuntimeError, match=f"was {'not ' * attached_at_first}trained as a matrix"):
        step_by_hand(other, other_model, 2)
    if not attached_at_first:
        with pytest.raises((RuntimeError, sharded_sf.CheckpointError), match="was trained as a matrix"):
            sharded_sf.save_checkpoint(tmp_path / "saved", other_model, other)

    same_model, same = start(attached_at_first, *saved)
    step_by_hand(same, same_model, 2)
    assert all(weight.isfinite().all() for weight in same_model.parameters())


def test_a_vector_cannot_be_a_matrix():
    bias = nn.Parameter(torch.ones(3))
    bias.grad = torch.ones(3)
    with pytest.raises(ValueError, match=r'bias has the shape \(3,\), so its group cannot say "matrix": True'):
        sharded_sf.RefinedSFMuon([{"params": [("bias", bias)], "matrix": True}]).step()


def test_a_zero_gradient_moves_nothing_and_a_nan_shows():
    weights = [nn.Parameter(torch.ones(4, 6)) for _ in range(2)]
    weights[0].grad, weights[1].grad = torch.zeros(4, 6), torch.zeros(4, 6).fill_diagonal_(torch.nan)
    sharded_sf.RefinedSFMuon(weights, weight_decay=0.0).step()
    assert torch.equal(weights[0], torch.ones(4, 6)) and weights[1].isnan().all()


@each_muon
def test_a_matrix_that_falls_idle_comes_to_rest(kind):
    """An expert that gets no tokens has zero gradients, and its momentum shrinks through every magnitude."""
    weight = nn.Parameter(torch.ones(8, 16))
    optimizer, seen = kind([weight], momentum=0.8, weight_decay=0.0), []
    for step in range(500):
        weight.grad = torch.randn(8, 16, generator=torch.Generator().manual_seed(step)) * (step < 5)
        optimizer.step()
        seen.append(optimizer.state[weight].get("z", weight).detach().clone())
    torch.testing.assert_close(seen[-1], seen[150], rtol=0, atol=1e-5)


def through_trainer(folder, route, resume):
    with accelerate_state(route):
        sharded_sf.register_with_deepspeed()
        named = {"optimizer": {"type": "RefinedSFMuon", "params": {"lr": "auto", "storage": "lean"}}}
        config = (
            deepspeed_config(Setup("zero3"))
            | named
            | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": 1.0}
        )
        engine = {
            "zero3": {"deepspeed": config},
            "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2, "sync_module_states": False}},
        }
        args = arguments(folder, learning_rate=0.01, save_strategy="steps", save_steps=3, **engine.get(route, {}))
        given = (
            {} if route == "zero3" else {"optimizer_cls_and_kwargs": (sharded_sf.RefinedSFMuon, {"storage": "compact"})}
        )
        run = trainer(args, model=tiny_model(bool(resume)), **given)
        run.train(resume and str(resume))
        return run.evaluate()["eval_loss"]


@pytest.mark.parametrize("route", ["ddp", "zero3", "fsdp2"])
def test_trainer_and_a_deepspeed_config_resume_it_exactly(ranks, tmp_path, route):
    unbroken = ranks(2).run(through_trainer, tmp_path / "a", route, None)
    assert ranks(2).run(through_trainer, tmp_path / "b", route, tmp_path / "a/checkpoint-3") == unbroken
