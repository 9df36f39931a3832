"""lossd.trl.attach on TRL's real trainers, held to the same trainers on full logits."""

import functools
import importlib
import pkgutil
import random
import tempfile
import types
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
import trl.experimental
import trl.trainer.distillation_trainer
import trl.trainer.utils

import lossd
import reference
import tiny
from lossd._trainers import trl_hooks
from scrapes import Watched

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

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
EXPERIMENTAL = {
    "GMPO": ONLINE | {"num_generations": 4},
    "GKD": {"max_new_tokens": 4, "beta": 0.3},
    "GOLD": ONLINE | {"beta": 0.3},
    "ORPO": {},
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

    if kind in ("GKD", "GOLD"):
        turns = [
            [{"role": r, "content": words()} for r in ("user", "assistant")] for _ in range(24)
        ]
        return datasets.Dataset.from_dict({"messages": turns})
    kind = "DPO" if kind == "ORPO" else kind
    columns = {"DPO": ("chosen", "rejected"), "KTO": ("completion",), "SFT": ("completion",)}
    rows = [{name: words() for name in ("prompt", *columns.get(kind, ()))} for _ in range(24)]
    if kind == "KTO":
        rows = [row | {"label": i % 2 == 0} for i, row in enumerate(rows)]
    return datasets.Dataset.from_list(rows)


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def saver(parent):
    """Gives a model's folder. TRL loads the reference model from there."""

    @functools.cache
    def get(kind="llama", **settings):
        folder = tempfile.mkdtemp(prefix=kind, dir=parent)
        tiny.model(kind, **settings).save_pretrained(folder)
        return folder

    return get


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saver(tmp_path_factory.mktemp("models"))


def build(saved, folder, kind, model=None, device="cpu", peft_config=None, **settings):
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
    extra = {"reward_funcs": reward} if kind in ("GRPO", "RLOO", "GMPO") else {}
    if kind == "Distillation":
        extra["teacher_model"] = saved("cohere", seed=1, hidden_size=96, logit_scale=0.5)
    if kind in ("GKD", "GOLD"):
        extra["teacher_model"] = tiny.model("cohere", seed=1, hidden_size=96, logit_scale=0.5)
    package = trl
    if kind in EXPERIMENTAL:
        package = importlib.import_module(f"trl.experimental.{kind.lower()}")
    settings = common | (SETTINGS | EXPERIMENTAL)[kind] | settings
    torch.manual_seed(0)
    return getattr(package, f"{kind}Trainer")(
        model=model or saved(),
        args=getattr(package, f"{kind}Config")(folder, **settings),
        train_dataset=dataset(kind),
        eval_dataset=dataset(kind).select(range(8)),
        processing_class=tiny.byte_tokenizer() if kind == "GOLD" else tiny.tokenizer(),
        peft_config=peft_config,
        **extra,
    )


@pytest.fixture
def make(saved, tmp_path):
    return functools.partial(build, saved, tmp_path)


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
    return steps, log_of(trainer)


def log_of(trainer):
    timings = ("time", "per_second", "mfu", "memory")
    return [
        {name: value for name, value in entry.items() if not any(t in name for t in timings)}
        for entry in trainer.state.log_history
    ]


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
def test_three_steps_match_full_logits_and_the_server_gets_what_trl_logs(
    kind, make, device, monkeypatch
):
    with Watched(device=device) as server, lossd.connect(server.address, run="trl") as client:
        log = assert_trains_as_on_full_logits(lambda: make(kind, device=device), monkeypatch)
        (run,) = client.status()["runs"]
        scrape = server.scrape()
    weight = scrape.total("loss_weight_total", run="trl")
    if kind in ("GRPO", "RLOO"):
        assert scrape.total("importance_ratio_count") == run["tokens"]
        assert scrape.total("importance_ratio_min") < 1 < scrape.total("importance_ratio_max")
        assert scrape.total("trainer_value", name="reward") == pytest.approx(log[2]["reward"])
    if kind == "GRPO":
        assert log[1]["kl"] > 0
        assert log[1]["clip_ratio/region_mean"] > 0
    logged = log[0] | log[1] | log[2]
    assert run["steps"] == 3
    assert 24 <= run["tokens"] <= 24 * 2 * 7
    for ours, theirs in (REPORTED[kind] | {"loss": "loss", "entropy": "entropy"}).items():
        assert run["latest"][ours] == pytest.approx(logged[theirs], rel=1e-6, abs=1e-7), ours
    assert weight == (24 if kind in ("DPO", "KTO") else run["tokens"])  # pairs or sequences


@pytest.mark.parametrize(
    ("kind", "family"), [("GMPO", "llama"), ("GKD", "gemma2"), ("GOLD", "phi")]
)
def test_an_experimental_trainer_matches_full_logits(kind, family, make, monkeypatch):
    form = {"final_logit_softcapping": 5.0, "head_dim": 16} if family == "gemma2" else {}
    with lossd.torch.execution() as trace:
        assert_trains_as_on_full_logits(lambda: make(kind, tiny.model(family, **form)), monkeypatch)
    assert len(trace.backward) == 3 * 2


def test_gkd_under_ddp_that_looks_for_unused_parameters(make, tmp_path):
    trainer, inputs = make("GKD", tiny.model("phi")), tiny.batch()
    trainer.compute_loss(trainer.model, inputs).backward()
    want = tiny.gradients(trainer.model)
    lossd.trl.attach(trainer)
    assert trainer.compute_loss(trainer.model, inputs, True)[1].logits.shape[-1] == tiny.V
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(
            trainer.model, find_unused_parameters=True
        )
        for _ in range(2):
            model.zero_grad()
            trainer.compute_loss(model, inputs).backward()
            tiny.assert_same_gradients(tiny.gradients(trainer.model), want, 1e-4)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("use_uld_loss", True, "ULD"),
        ("is_fsdp_enabled", True, "FSDP.*DistillationTrainer"),
        ("generalized_jsd_loss", lambda *args: 0, "its own `generalized_jsd_loss`"),
    ],
)
def test_gold_is_refused_where_deferred_logits_would_be_wrong(name, value, cause, make):
    trainer = make("GOLD")
    setattr(trainer, name, value)
    with pytest.raises(lossd.InvalidArgumentError, match=cause):
        lossd.trl.attach(trainer)


def exported_trainers():
    packages = [trl] + [
        importlib.import_module(f"trl.experimental.{each.name}")
        for each in pkgutil.iter_modules(trl.experimental.__path__)
        if each.ispkg
    ]
    return {getattr(p, name) for p in packages for name in dir(p) if name.endswith("Trainer")}


def test_the_manual_says_of_every_trainer_whether_it_is_served():
    page = (Path(__file__).resolve().parents[2] / "docs/trl.md").read_text()
    served, refused = page.split("## Trainers")[1].split("| Refused |")
    trainers = exported_trainers()
    assert len(trainers) >= 18
    for kind in trainers:
        listed = f"`{kind.__name__}`"
        if listed in served:
            assert lossd.trl._kind_of(object.__new__(kind))
        else:
            assert listed in refused
            with pytest.raises(lossd.InvalidArgumentError, match=r"hook|no language") as raised:
                lossd.trl.attach(object.__new__(kind))
            assert "hf.patch" not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "lora", "patch_first"),
    [("SFT", False, True), ("SFT", True, True), ("SFT", False, False), ("GRPO", False, True)],
)
def test_a_patched_model_attaches_its_trainer(kind, lora, patch_first, make, saved, shared_server):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved())
    if patch_first:
        lossd.hf.patch(model)
    trainer = make(kind, model, peft_config=peft.LoraConfig() if lora else None, max_steps=1)
    if not patch_first:
        lossd.hf.patch(trainer.model)
    name = f"patched-{kind}-{lora}-{patch_first}"
    with lossd.connect(shared_server("cpu").address, run=name) as client:
        with lossd.torch.execution() as trace:
            loss = trainer.train().training_loss
        (run,) = (run for run in client.status()["runs"] if run["name"] == name)
    assert len(trace.backward) == 2
    assert run["latest"]["loss"] == pytest.approx(loss, abs=1e-6)
    lossd.hf.unpatch(trainer.model)
    assert calls_of(trainer)[0] == 0


def test_a_patched_model_warns_under_a_trainer_that_has_no_hook(make):
    trainer = make("ORPO", lossd.hf.patch(tiny.model()), max_steps=1)
    with pytest.warns(lossd.LossdWarning, match="no effect.*ORPOTrainer.*full logits"):
        trainer.train()


def test_an_attached_trainer_warns_if_only_its_metrics_come_from_lossd(make):
    trainer = lossd.trl.attach(make("SFT", max_steps=1, label_smoothing_factor=0.1))
    with pytest.warns(lossd.LossdWarning, match="without lossd.*label_smoothing_factor"):
        trainer.train()
    lossd.trl.detach(trainer)


def test_each_output_of_a_hook_has_a_gradient_just_where_trls_own_has():
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    logprobs = hidden, weight, None, torch.arange(5), 0.7, 4
    outputs = None, 1.0, ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"), None, None
    sets = torch.arange(5).expand(5, 5), torch.tensor([[1, 2, -1]] * 5)
    divergence = hidden, weight, None, hidden + 1, weight, None, 0.3, 0.7, 1.0, None, 1.0, None
    for ours, theirs, arguments in (
        (trl_hooks.LOGPROBS, getattr(*HOOKS[0]), logprobs + outputs),
        (trl_hooks.LOGPROBS, getattr(*HOOKS[0]), logprobs + outputs[:3] + sets),
        (trl_hooks.DIVERGENCE, getattr(*HOOKS[1]), divergence),
    ):
        got, want = ours._compute(*arguments), theirs.apply(*arguments)
        assert [x is not None and x.requires_grad for x in got] == [
            x is not None and x.requires_grad for x in want
        ]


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
    with pytest.raises(lossd.InvalidArgumentError, match="an empty weight"):
        lossd.trl.attach(trainer)
    assert "compute_loss" not in vars(trainer)
    assert getattr(*HOOKS[0]) is original


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("kind", "tied"), [("SFT", True), ("GRPO", False)])
def test_trainable_tokens_need_no_gradient_of_the_weight(kind, tied, make, saved, monkeypatch):
    tokens = {"embed_tokens" if tied else "lm_head": [*range(2, 300, 7)]}
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=tokens)
    real, trained = trl_hooks.logprobs, []

    def watched(hidden, weight, *args, **kwargs):
        if torch.is_grad_enabled():
            trained.append(weight.weight.requires_grad)
        return real(hidden, weight, *args, **kwargs)

    def weight(wrapper, *args):
        layer = wrapper.token_adapter
        return layer.get_merged_weights([] if layer.disable_adapters else layer.active_adapters)

    monkeypatch.setattr(trl_hooks, "logprobs", watched)
    # What TRL's own head needs: a bias, and a reference without the trained tokens.
    monkeypatch.setattr(peft.utils.other.TrainableTokensWrapper, "bias", None, raising=False)
    monkeypatch.setattr(peft.utils.other.TrainableTokensWrapper, "_getattr_wrapped", weight)
    model = saved(tie_word_embeddings=tied)
    assert_trains_as_on_full_logits(lambda: make(kind, model, peft_config=config), monkeypatch)
    assert set(trained) == {False}
    monkeypatch.undo()
    trainer = lossd.trl.attach(make(kind, model, peft_config=config, max_steps=1))
    assert trainer.train().global_step == 1
    lossd.trl.detach(trainer)
