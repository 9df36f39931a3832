"""Named heads in the place of a model's own, held to the same models and trainers without lossd."""

import copy
import gc
import weakref

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl

import lossd
import test_trl
import tiny
from test_trl import SETTINGS, dataset, train

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

make, saved = test_trl.make, test_trl.saved  # fixtures

UNTIED = {"tie_word_embeddings": False}
SCALED = UNTIED | {"logit_scale": 0.5}
CAPPED = UNTIED | {"final_logit_softcapping": 5.0, "head_dim": 16}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
MINICPM = UNTIED | {"dim_model_base": 16, "num_key_value_heads": 4, "kv_lora_rank": 8}


@pytest.fixture
def put(client):
    """Puts a model's head, and drops it after the test."""
    heads = []

    def head_of(model, **transform):
        layer = model.get_output_embeddings()
        heads.append(client.put_head(f"own-{len(heads)}", layer.weight, layer.bias, **transform))
        return heads[-1]

    yield head_of
    for head in heads:
        client.drop_head(head)


def frozen(kind="llama", device="cpu", **settings):
    model = tiny.model(kind, **settings).to(device)
    model.lm_head.requires_grad_(False)
    return model


def has_head(model):
    return any("lm_head" in name for name, _ in model.named_parameters(remove_duplicate=False))


def assert_same_step(model, plain, device="cpu"):
    inputs = tiny.batch(device=device)
    got, want = tiny.step(model, **inputs), tiny.step(plain, **inputs)
    assert got[0].loss.item() == pytest.approx(want[0].loss.item(), rel=1e-5)
    tiny.assert_same_gradients(got[1], want[1], 1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "transform"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("phi", {}, {}),
        ("cohere", SCALED, {}),
        ("cohere", SCALED, {"logit_scale": 0.5}),
        ("gemma2", CAPPED, {}),
        ("gemma2", CAPPED, {"softcap": 5.0}),
        ("minicpm3", MINICPM, {"logit_scale": 0.25}),  # the model scales its hidden states
    ],
)
def test_a_patched_model_sends_no_weight_and_transforms_once(
    kind, settings, transform, put, client, device
):
    model = frozen(kind, device, **settings)
    plain, head = copy.deepcopy(model), put(model, **transform)
    sent = client.traffic.sent
    lossd.hf.patch(model, head=head)
    assert has_head(model) == model.config.tie_word_embeddings
    assert_same_step(model, plain, device)
    assert client.traffic.sent - sent < plain.lm_head.weight.nbytes / 10


def test_an_offloaded_head_is_still_there_to_save_load_generate_and_unpatch(put, tmp_path, device):
    model = frozen("phi", device)
    plain, ids = copy.deepcopy(model), tiny.batch(device=device)["input_ids"]
    lossd.hf.patch(model, head=put(model))
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors", device=device)
    torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0)
    model.load_state_dict(state)
    twin = copy.deepcopy(model)
    assert not has_head(model)
    with torch.inference_mode():
        assert torch.equal(model(ids).logits, plain(ids).logits)
    assert_same_step(model, plain, device)
    assert_same_step(twin, plain, device)
    lossd.hf.unpatch(twin)
    assert [name for name, _ in twin.named_buffers() if "lm_head" in name] == []
    assert_same_step(twin, plain, device)


def without_head(model, how, folder):
    model = copy.deepcopy(model)
    if how == "checkpoint":
        state = {name: x for name, x in model.state_dict().items() if "lm_head" not in name}
        model.save_pretrained(folder, state_dict=state)
        return type(model).from_pretrained(folder).train()
    if how == "deleted":
        del model.lm_head
    else:
        absent = {"none": None, "identity": torch.nn.Identity()}
        model.lm_head = model.lm_head.to("meta") if how == "meta" else absent[how]
    return model


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("how", ["none", "deleted", "identity", "meta", "checkpoint"])
def test_a_model_without_its_head_trains_and_says_why_it_cannot_generate(how, put, tmp_path):
    plain = frozen("cohere", **SCALED)
    model = lossd.hf.patch(without_head(plain, how, tmp_path), head=put(plain))
    assert_same_step(model.to("cpu"), plain)
    with pytest.raises(lossd.InvalidArgumentError, match="needs logits, as generation does"):
        model.generate(tiny.batch()["input_ids"], max_new_tokens=1)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_handle_that_is_not_the_models_head_is_refused_and_the_model_left_alone(put, saved):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved("phi")).requires_grad_(False)
    one_value, other_bias, no_bias = (copy.deepcopy(model) for _ in range(3))
    one_value.lm_head.weight[7, 3] += 1e-3
    other_bias.lm_head.bias[0] += 1
    no_bias.lm_head.bias = None
    for head, cause in (
        (put(one_value), "values differ"),
        (put(other_bias), "values differ"),
        (put(no_bias), "has a bias"),
        (put(tiny.model("phi", hidden_size=32)), r"\[1003, 64\].*\[1003, 32\]"),
        (put(model, logit_scale=0.5), "logit scale of 0.5"),
        (put(model, softcap=30.0), "softcap of 30"),
        (model.lm_head.weight, "want a lossd.Head"),
    ):
        with pytest.raises(lossd.InvalidArgumentError, match=f"^head: .*{cause}"):
            lossd.hf.patch(model, head=head)
        assert has_head(model)
        assert "forward" not in vars(model)
    # A head that the user has replaced is not one that the checkpoint lacked.
    head, model.lm_head = put(model), torch.nn.Linear(tiny.H, tiny.V).requires_grad_(False)
    with pytest.raises(lossd.InvalidArgumentError, match="values differ"):
        lossd.hf.patch(model, head=head)


def test_a_model_may_be_loaded_in_a_wider_type_than_its_head(put, device):
    narrow = frozen("phi", device).bfloat16()
    model, plain = (copy.deepcopy(narrow).float() for _ in range(2))
    assert_same_step(lossd.hf.patch(model, head=put(narrow)), plain, device)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_head_that_would_be_trained_is_refused_whenever_that_shows(put):
    model, inputs = tiny.model(tie_word_embeddings=True), tiny.batch()
    with pytest.raises(lossd.InvalidArgumentError, match="requires a gradient"):
        lossd.hf.patch(model, head=put(model))
    lossd.hf.patch(model.requires_grad_(False), head=put(model)).requires_grad_(True)
    with pytest.raises(lossd.InvalidArgumentError, match="requires a gradient"):
        model(**inputs)
    model = frozen()
    lossd.hf.patch(model, head=put(model))
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA, modules_to_save=["lm_head"]))
    with pytest.raises(lossd.InvalidArgumentError, match="modules_to_save"):
        model(**inputs)


def assert_trains_as_unattached(new_trainer, handles_of, client, trained_heads=0):
    """Returns the attached trainer. A head that is trained travels once in each version."""
    plain, trainer = new_trainer(), new_trainer()
    want_steps, want_log = train(plain)
    handles = handles_of(trainer)
    before = client.traffic
    lossd.trl.attach(trainer, **handles)
    with lossd.torch.execution() as trace:
        steps, log = train(trainer)
    lossd.trl.detach(trainer)
    assert trace.backward
    for got, want in zip(log, want_log, strict=True):
        want.pop("total_flos", None)  # counts the parameters that the trainer holds
        assert {name: got[name] for name in want} == pytest.approx(
            want, rel=1e-4, abs=1e-4, nan_ok=True
        )
    for got, want in zip(steps, want_steps, strict=True):
        tiny.assert_same_gradients(got, want, 1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())
    assert int((client.traffic.sent - before.sent) / (4 * tiny.H * tiny.V)) == trained_heads
    return trainer


SHORT = {"max_steps": 2, "per_device_train_batch_size": 2}


@pytest.mark.parametrize(
    ("kind", "family", "form", "transform", "field"),
    [
        ("GRPO", "cohere", SCALED, {"logit_scale": 0.5}, "head"),
        ("DPO", "gemma2", CAPPED, {"softcap": 5.0}, "head"),
        ("DPO", "phi", {}, {}, "ref_head"),
    ],
)
def test_lora_needs_only_a_named_head(
    kind, family, form, transform, field, make, saved, put, client, device
):
    lora = peft.LoraConfig(**LORA, task_type="CAUSAL_LM")
    settings = SHORT | ({"num_generations": 2} if kind == "GRPO" else {})
    assert_trains_as_unattached(
        lambda: make(kind, saved(family, **form), device, copy.deepcopy(lora), **settings),
        lambda trainer: {field: put(trainer.model, **transform)},
        client,
    )


def test_a_reference_models_head_is_freed(make, put, client, device):
    own = []

    def handles_of(trainer):
        own.append(weakref.ref(trainer.ref_model.lm_head.weight))
        return {"ref_head": put(trainer.ref_model)}

    trainer = assert_trains_as_unattached(
        lambda: make("DPO", device=device, **SHORT), handles_of, client, trained_heads=3
    )
    gc.collect()
    assert own[0]() is None
    assert has_head(trainer.model)


def test_a_saved_head_is_trained_while_the_reference_uses_the_named_one(make, put, client, device):
    lora = peft.LoraConfig(**LORA, task_type="CAUSAL_LM", modules_to_save=["lm_head"])

    def handles_of(trainer):
        head = put(trainer.model)
        with pytest.raises(lossd.InvalidArgumentError, match="requires a gradient"):
            lossd.trl.attach(trainer, head=head)
        return {"ref_head": head}

    assert_trains_as_unattached(
        lambda: make("DPO", None, device, copy.deepcopy(lora), **SHORT), handles_of, client, 3
    )


@pytest.mark.parametrize("kind", ["Distillation", "GKD"])
def test_distillation_needs_only_named_heads(kind, make, put, client, device):
    def handles_of(trainer):
        teacher = trainer.teacher_model if kind == "GKD" else trainer.teacher_models[None]
        return {"head": put(trainer.model), "teacher_head": put(teacher, logit_scale=0.5)}

    assert_trains_as_unattached(lambda: make(kind, frozen(), device, **SHORT), handles_of, client)


@pytest.mark.parametrize("device", ["cpu"])
def test_several_teachers_of_which_one_was_loaded_without_its_head(put, client, tmp_path):
    whole = {"a": tiny.model("cohere", 1, **SCALED), "b": tiny.model("phi", 2, hidden_size=32)}
    heads = {"a": put(whole["a"], logit_scale=0.5), "b": put(whole["b"])}
    rows = dataset("Distillation").to_list()
    rows = datasets.Dataset.from_list([r | {"teacher_id": "ab"[i % 2]} for i, r in enumerate(rows)])
    teachers = iter([whole, {"a": copy.deepcopy(whole["a"]), "b": copy.deepcopy(whole["b"].model)}])
    common = {"optim": "sgd", "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    settings = SETTINGS["Distillation"] | SHORT | common | {"gradient_accumulation_steps": 2}

    def new_trainer():
        return trl.DistillationTrainer(
            model=tiny.model(),
            teacher_model=next(teachers),
            args=trl.DistillationConfig(tmp_path, use_cpu=True, bf16=False, **settings),
            train_dataset=rows,
            eval_dataset=rows.select(range(4)),
            processing_class=tiny.tokenizer(),
        )

    def handles_of(trainer):
        for wrong, cause in (
            (heads["a"], r"want a dict with keys among \['a', 'b'\]"),
            ({"c": heads["a"]}, r"keys \['c'\]"),
            ({"b": heads["b"], "a": heads["b"]}, r"teacher_head\['a'\]: got head"),
        ):
            with pytest.raises(lossd.InvalidArgumentError, match=cause):
                lossd.trl.attach(trainer, teacher_head=wrong)
            assert [*map(has_head, trainer.teacher_models.values())] == [True, False]
        return {"teacher_head": heads}

    trainer = assert_trains_as_unattached(new_trainer, handles_of, client, trained_heads=3)
    assert not any(map(has_head, trainer.teacher_models.values()))


@pytest.mark.parametrize("device", ["cpu"])
def test_a_handle_for_a_model_that_the_trainer_lacks_or_changes_is_refused(make, put):
    sft, dpo = make("SFT"), make("DPO", sync_ref_model=True)
    head = put(sft.model)
    for trainer, field, cause in (
        (sft, "ref_head", "without a reference"),
        (sft, "teacher_head", "without a teacher"),
        (dpo, "ref_head", "sync_ref_model"),
    ):
        with pytest.raises(lossd.InvalidArgumentError, match=f"{field}: .*{cause}"):
            lossd.trl.attach(trainer, **{field: head})
        assert "compute_loss" not in vars(trainer)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_patched_model_brings_its_named_head_to_trl(make, put, client):
    lora = peft.LoraConfig(**LORA, task_type="CAUSAL_LM")
    models = iter([frozen(), lossd.hf.patch(frozen(), head=put(frozen()))])
    assert_trains_as_unattached(
        lambda: make("SFT", next(models), "cpu", copy.deepcopy(lora), **SHORT), lambda _: {}, client
    )
