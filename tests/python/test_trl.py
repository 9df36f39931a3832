"""lossd.trl.attach on TRL's real trainers, held to the same trainers on full logits."""

import random
import types

import datasets
import peft
import pytest
import torch
import transformers
import trl
import trl.trainer.distillation_trainer
import trl.trainer.utils

import lossd
import reference
import tiny

HOOKS = (
    (trl.trainer.utils, "_ChunkedLogProbFunction"),
    (trl.trainer.distillation_trainer, "ChunkedDivergenceFunction"),
)
ONLINE = {"max_completion_length": 6, "temperature": 0.7}
POLICY_GRADIENT = ONLINE | {"num_generations": 4, "beta": 0.04, "num_iterations": 2}
SETTINGS = {
    "GRPO": POLICY_GRADIENT | {"entropy_coef": 0.05, "epsilon": 0.02},
    "RLOO": POLICY_GRADIENT,
    "DPO": {},
    "KTO": {},
    "SFT": {},
    "Distillation": ONLINE | {"beta": 0.3},
}


def full_logprobs(hidden, weight, bias, ids, temperature, _, softcap, scale, outputs, *rest):
    z = reference.logits(hidden, weight, bias, temperature, scale, softcap)
    logp, entropy = tiny.logp_and_entropy(z, ids)
    z = z.detach()
    squares = z.softmax(-1).square().sum(-1)
    results = logp, entropy, squares.log(), z.mean(-1), z.argmax(-1) == ids
    return (*results, None) if rest else results


def full_divergence(hidden, weight, bias, t_hidden, t_weight, t_bias, beta, temperature, *forms):
    q = reference.logits(hidden, weight, bias, temperature, *forms[:2]).log_softmax(-1)
    p = reference.logits(t_hidden, t_weight, t_bias, temperature, *forms[2:]).log_softmax(-1)
    p = p.detach()
    m = (beta * p.exp() + (1 - beta) * q.exp()).log()
    terms = beta * p.exp() * (p - m) + (1 - beta) * q.exp() * (q - m)
    return terms.sum(-1), -(q.exp() * q).sum(-1).detach()


def dataset(kind):
    draw = random.Random(0)

    def words():
        return "".join(f" w{draw.randrange(2, tiny.V)}" for _ in range(draw.randrange(2, 7)))

    columns = {"DPO": ("chosen", "rejected"), "KTO": ("completion",), "SFT": ("completion",)}
    rows = [{name: words() for name in ("prompt", *columns.get(kind, ()))} for _ in range(24)]
    if kind == "KTO":
        rows = [row | {"label": i % 2 == 0} for i, row in enumerate(rows)]
    return datasets.Dataset.from_list(rows)


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a model's folder. TRL loads the reference model from there."""

    def get(kind="llama", **settings):
        folder = tmp_path_factory.mktemp(kind)
        tiny.model(kind, **settings).save_pretrained(folder)
        return str(folder)

    return get


@pytest.fixture
def make(saved, tmp_path):
    def trainer(kind, model=None, device="cpu", peft_config=None, **settings):
        common = {
            "max_steps": 3,
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "optim": "sgd",
            "learning_rate": 0.02,
            "logging_steps": 1,
            "save_strategy": "no",
            "bf16": False,
            "use_cpu": device == "cpu",
            "disable_tqdm": True,
        }
        extra = {"reward_funcs": reward} if kind in ("GRPO", "RLOO") else {}
        if kind == "Distillation":
            extra["teacher_model"] = saved("cohere", seed=1, hidden_size=96, logit_scale=0.5)
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            model=model or saved(),
            args=getattr(trl, f"{kind}Config")(tmp_path, **common | SETTINGS[kind] | settings),
            train_dataset=dataset(kind),
            eval_dataset=dataset(kind).select(range(8)),
            processing_class=tiny.tokenizer(),
            peft_config=peft_config,
            **extra,
        )

    return trainer


def train(trainer):
    """Each step's gradients, and the log of the steps and of an evaluation."""
    steps = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            steps.append(tiny.gradients(model))

    trainer.add_callback(Recorder())
    transformers.set_seed(0)
    trainer.train()
    trainer.evaluate()
    timings = ("time", "per_second", "mfu", "memory")
    log = [
        {name: value for name, value in entry.items() if not any(t in name for t in timings)}
        for entry in trainer.state.log_history
    ]
    return steps, log


def assert_trains_as_on_full_logits(new_trainer, monkeypatch):
    def forbidden(*args):
        raise AssertionError("TRL's own kernel was called")

    with monkeypatch.context() as patch:
        for (module, name), full in zip(HOOKS, (full_logprobs, full_divergence), strict=True):
            patch.setattr(module, name, types.SimpleNamespace(apply=full))
        want_steps, want_log = train(new_trainer())
    for module, name in HOOKS:
        monkeypatch.setattr(getattr(module, name), "apply", forbidden)
    trainer = lossd.trl.attach(new_trainer())
    try:
        steps, log = train(trainer)
    finally:
        lossd.trl.detach(trainer)
    assert len(steps) == len(want_steps) == 3
    for got, want in zip(log, want_log, strict=True):
        assert got == pytest.approx(want, rel=1e-4, abs=1e-4, nan_ok=True)
    for got, want in zip(steps, want_steps, strict=True):
        tiny.assert_same_gradients(got, want, 1e-4)
    return log


REPORTED = {
    "GRPO": {
        "kl": "kl",
        "clip_ratio": "clip_ratio/region_mean",
        "clip_ratio_low": "clip_ratio/low_mean",
        "clip_ratio_high": "clip_ratio/high_mean",
    },
    "RLOO": {"kl": "kl", "clip_ratio": "clip_ratio/region_mean"},
    "DPO": {"margin": "rewards/margins", "accuracy": "rewards/accuracies"},
    "KTO": {"margin": "rewards/margins", "kl": "kl"},
    "SFT": {"accuracy": "mean_token_accuracy"},
    "Distillation": {},
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_three_steps_through_a_server_match_full_logits(kind, make, client, device, monkeypatch):
    log = assert_trains_as_on_full_logits(lambda: make(kind, device=device), monkeypatch)
    if kind == "GRPO":
        assert log[1]["kl"] > 0
        assert log[1]["clip_ratio/region_mean"] > 0


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_server_gets_what_trl_logs(kind, make, shared_server):
    with lossd.connect(shared_server("cpu").address, run=f"trl-{kind}") as client:
        trainer = lossd.trl.attach(make(kind, max_steps=2))
        trainer.train()
        lossd.trl.detach(trainer)
        (run,) = (run for run in client.status()["runs"] if run["name"] == f"trl-{kind}")
    logged = trainer.state.log_history[0] | trainer.state.log_history[1]
    assert run["steps"] == 2
    assert 16 <= run["tokens"] <= 16 * 2 * 7
    for ours, theirs in (REPORTED[kind] | {"loss": "loss", "entropy": "entropy"}).items():
        assert run["latest"][ours] == pytest.approx(logged[theirs], rel=1e-6, abs=1e-7), ours


@pytest.mark.parametrize(
    ("kind", "family", "form"),
    [
        ("GRPO", "gemma2", {"final_logit_softcapping": 5.0, "head_dim": 16}),
        ("DPO", "granite", {"logits_scaling": 2.0}),
        ("Distillation", "phi", {}),
    ],
)
def test_softcap_scale_and_bias_in_process(kind, family, form, make, saved, monkeypatch):
    folder = saved(family, **form)
    assert_trains_as_on_full_logits(lambda: make(kind, folder), monkeypatch)


def test_lora_with_a_saved_head_and_forked_loaders(make, client, monkeypatch):
    def new_trainer():
        config = peft.LoraConfig(modules_to_save=["lm_head"], init_lora_weights=False)
        return make("SFT", peft_config=config, dataloader_num_workers=2)

    assert_trains_as_on_full_logits(new_trainer, monkeypatch)


def test_no_live_token_gives_zero_gradients_when_trl_drops_masked_rows(make, route, monkeypatch):
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda device: True)  # as on a GPU
    trainer, inputs = lossd.trl.attach(make("SFT")), tiny.batch()
    inputs["labels"][:] = -100
    loss = trainer.compute_loss(trainer.model, inputs)
    lossd.trl.detach(trainer)
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in trainer.model.parameters())


def calls_of(trainer):
    with lossd.torch.execution() as trace:
        loss = trainer.evaluate()["eval_loss"]
    return len(trace.forward), loss


@pytest.mark.parametrize("kind", ["SFT", "Distillation"])
def test_attach_is_for_one_trainer_and_can_be_undone(kind, make):
    originals = [getattr(*hook) for hook in HOOKS]
    first = make(kind)
    second, third = make(kind, first.model), make(kind)
    attributes = set(vars(first))
    lossd.trl.attach(lossd.trl.attach(first))
    lossd.trl.attach(third)
    lossd.trl.detach(third)
    assert set(vars(lossd.trl.detach(third))) == attributes
    torch.manual_seed(0)
    calls, loss = calls_of(first)
    assert calls == 1
    for trainer in (second, third, lossd.trl.detach(first)):
        torch.manual_seed(0)
        assert calls_of(trainer) == (0, pytest.approx(loss, rel=1e-5))
    assert [getattr(*hook) for hook in HOOKS] == originals


def test_a_second_trainer_on_the_same_model_keeps_trls_kernel(make):
    first = lossd.trl.attach(make("SFT"))
    assert calls_of(make("SFT", first.model))[0] == 0
    lossd.trl.detach(first)


def test_an_unknown_release_is_refused(make, monkeypatch):
    trainer = make("SFT")
    monkeypatch.setattr(getattr(*HOOKS[0]), "forward", lambda ctx, weight, hidden: None)
    with pytest.raises(lossd.InvalidArgumentError, match=r"trl 1\..*weight, hidden.*pip install"):
        lossd.trl.attach(trainer)
    monkeypatch.delattr(*HOOKS[0])
    with pytest.raises(lossd.InvalidArgumentError, match=r"trl 1\..*got no.*pip install"):
        lossd.trl.attach(trainer)


def test_unusable_trainers_and_heads_are_refused_and_left_alone(make):
    original = getattr(*HOOKS[0])
    with pytest.raises(lossd.InvalidArgumentError, match=r"got Trainer.*lossd\.hf\.patch"):
        lossd.trl.attach(transformers.Trainer(tiny.model()))
    trainer = make("SFT")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"]), trainer.model)
    with pytest.raises(lossd.InvalidArgumentError, match="modules_to_save"):
        lossd.trl.attach(trainer)
    trainer = make("DPO")
    trainer.ref_model.lm_head.weight.data = torch.empty(0)
    with pytest.raises(lossd.InvalidArgumentError, match="ZeRO-3"):
        lossd.trl.attach(trainer)
    assert "compute_loss" not in vars(trainer)
    assert getattr(*HOOKS[0]) is original


def test_log_probabilities_over_a_samplers_support_are_refused(make):
    trainer = lossd.trl.attach(make("GRPO"))
    ids = tiny.batch()["input_ids"]
    with pytest.raises(lossd.InvalidArgumentError, match="top_p=1"):
        trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, torch.ones_like(ids), 3, sampling_mask=ids[:, -3:, None]
        )
    lossd.trl.detach(trainer)
