"""lossd.hf.patch on real Transformers models, each held to its own unpatched forward pass."""

import copy
import inspect
import pickle
import types

import accelerate
import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, parametrize

import lossd
import tiny
from cases import relative_error

MOE = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "phi": {},
    "gemma2": {"final_logit_softcapping": 5.0, "head_dim": 16},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 8.0},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {},
    "gemma3_text": {"final_logit_softcapping": 49.0, "head_dim": 16},
    "phi3": {},
    "olmo2": {},
    "glm4": {"head_dim": 16},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "dropout": 0.0},
    "mixtral": MOE | {"router_aux_loss_coef": 0.5},
    "hyperclovax": {"logits_scaling": 0.4},  # Granite's name, but it multiplies
    "nanochat": {"final_logit_softcapping": 7.0},
}


def assert_patch_changes_nothing(model, inputs):
    want, want_gradients = tiny.step(model, **inputs)
    with lossd.torch.execution() as trace:
        got, got_gradients = tiny.step(lossd.hf.patch(model), **inputs)
    assert len(trace.forward) == len(trace.backward) == 1
    assert got.logits is None
    assert type(got) is type(want)
    assert got.loss.item() == pytest.approx(want.loss.item(), rel=1e-5)
    tiny.assert_same_gradients(got_gradients, want_gradients, 1e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_matches_its_own_loss_and_gradients(kind, device, route):
    model = tiny.model(kind, **FAMILIES[kind]).to(device)
    assert_patch_changes_nothing(model, tiny.batch(device=device))


def test_qwen2_5_vl_with_an_image(device):
    model = tiny.qwen2_5_vl()
    inputs = tiny.batch(rows=1, length=14)
    inputs["input_ids"][0, :5] = torch.tensor([1002, 1000, 1000, 1000, 1000])
    inputs["labels"][0, :5] = -100
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 1000).int()
    inputs["pixel_values"] = torch.randn(16, 3 * 2 * 14 * 14)
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    assert_patch_changes_nothing(model.to(device), {k: v.to(device) for k, v in inputs.items()})
    assert model.model.visual.patch_embed.proj.weight.grad.any()


def test_a_softcap_in_the_config_that_the_model_ignores_is_ignored():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.TEXT | FAMILIES["gemma2"],
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16},
        mm_tokens_per_image=4,
    )
    inputs = tiny.batch()
    assert_patch_changes_nothing(
        tiny.sharpened(transformers.Gemma3ForConditionalGeneration(config)),
        inputs | {"token_type_ids": torch.zeros_like(inputs["labels"])},
    )


@pytest.mark.parametrize("kind", ["llama", "granite"])
@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": tiny.batch(seed=5)["labels"]},
    ],
    ids=["count", "count tensor", "shifted"],
)
def test_the_loss_arguments_of_trainer(kind, extra):
    assert_patch_changes_nothing(tiny.model(kind, **FAMILIES[kind]), tiny.batch() | extra)


def test_labels_by_position_shifted_labels_alone_and_tuples():
    model, inputs = tiny.model(), tiny.batch()
    want = model(**inputs).loss.item()
    shifted = inputs["labels"].roll(-1, -1)
    names = list(inspect.signature(model.forward).parameters)
    arguments = [inputs.get(name) for name in names[: names.index("labels") + 1]]
    lossd.hf.patch(model)
    for loss, logits in (
        model(*arguments, return_dict=False)[:2],
        (model(*arguments[:-1], shift_labels=shifted).loss, None),
    ):
        assert loss.item() == pytest.approx(want, rel=1e-5)
        assert logits is None


@pytest.mark.parametrize("kind", ["llama", "granite"])
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_without_a_label_the_loss_is_zero_and_every_parameter_has_a_gradient(kind, count):
    model, inputs = lossd.hf.patch(tiny.model(kind, **FAMILIES[kind])), tiny.batch()
    inputs["labels"][:] = -100
    output, gradients = tiny.step(model, **inputs, num_items_in_batch=count)
    assert output.loss == 0
    assert len(gradients) == len(list(model.parameters()))
    assert not any(gradient.any() for gradient in gradients.values())


def test_generate_and_calls_without_labels_are_unchanged():
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    signature = inspect.signature(model.forward)
    logits, text = model(ids).logits, model.generate(ids, max_new_tokens=5)
    lossd.hf.patch(model)(ids, labels=ids)
    assert inspect.signature(model.forward) == signature
    assert torch.equal(model(ids).logits, logits)
    assert torch.equal(model.generate(ids, max_new_tokens=5), text)


def test_a_patch_is_for_one_model_survives_a_copy_and_can_be_undone():
    model, other, inputs = tiny.model(), tiny.model(), tiny.batch()
    attributes = set(vars(model)) | set(vars(model.lm_head))
    twin = copy.deepcopy(lossd.hf.patch(lossd.hf.patch(model)))
    assert other(**inputs).logits is not None
    output, gradients = tiny.step(twin, **inputs)
    assert output.logits is None
    assert gradients
    assert not tiny.gradients(model)
    assert lossd.hf.unpatch(model)(**inputs).logits is not None
    assert set(vars(model)) | set(vars(model.lm_head)) == attributes
    assert lossd.hf.unpatch(twin)(**inputs).logits is not None


def test_unpatch_reaches_beneath_a_later_wrapper():
    model, inputs = lossd.hf.patch(tiny.model()), tiny.batch()
    model.forward = torch.autocast("cpu")(model.forward)
    assert lossd.hf.unpatch(model)(**inputs).logits.dtype == torch.bfloat16
    assert lossd.hf.patch(model)(**inputs).logits is None


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def under_mixed_precision(model):
    """Accelerate binds a wrapper of `forward`, which pickle leaves out."""
    model.forward = types.MethodType(torch.autocast("cpu")(model.forward.__func__), model)
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m,
        with_lora,
        under_mixed_precision,
        lambda m: lossd.hf.patch(under_mixed_precision(m)),
    ],
    ids=["plain", "peft", "wrapped", "wrapped and patched again"],
)
def test_a_pickled_model_stays_patched_and_can_be_unpatched(change):
    original, inputs = change(lossd.hf.patch(tiny.model())), tiny.batch()
    model = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(original))))
    got, got_gradients = tiny.step(model.train(), **inputs)
    assert got.logits is None
    assert not tiny.gradients(original)
    want, want_gradients = tiny.step(lossd.hf.unpatch(model), **inputs)
    assert want.logits is not None
    tiny.assert_same_gradients(got_gradients, want_gradients, 1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_an_offloaded_head_is_loaded_for_the_loss_alone(tied):
    model, inputs = tiny.model("phi", tie_word_embeddings=tied), tiny.batch()
    want = model(**inputs)
    accelerate.cpu_offload(model, torch.device("cpu"))
    inputs["inputs_embeds"] = model.model.embed_tokens(inputs.pop("input_ids")).detach()
    embeddings = inputs["inputs_embeds"].requires_grad_()
    (want_gradient,) = torch.autograd.grad(model(**inputs).loss, embeddings)
    got = lossd.hf.patch(model)(**inputs)
    assert got.logits is None
    assert model.lm_head.weight.is_meta
    assert got.loss.item() == pytest.approx(want.loss.item(), rel=1e-5)
    assert relative_error(torch.autograd.grad(got.loss, embeddings)[0], want_gradient) < 1e-4


def test_a_head_whose_accelerate_hook_was_removed_is_plain_and_a_replaced_one_is_not():
    model = tiny.model()
    accelerate.hooks.add_hook_to_module(model.lm_head, accelerate.hooks.ModelHook())
    accelerate.hooks.remove_hook_from_module(model.lm_head)
    assert_patch_changes_nothing(model, tiny.batch())
    model.lm_head.forward = torch.nn.Linear(tiny.H, tiny.V).__call__
    accelerate.hooks.add_hook_to_module(model.lm_head, accelerate.hooks.ModelHook())
    with pytest.raises(lossd.InvalidArgumentError, match="replaced `forward`"):
        model(**tiny.batch())


@pytest.mark.parametrize("patch_first", [False, True])
def test_regional_compilation(patch_first):
    model, inputs = tiny.model(num_hidden_layers=1), tiny.batch()
    want, want_gradients = tiny.step(model, **inputs)
    model = lossd.hf.patch(model) if patch_first else model
    compiled = accelerate.utils.compile_regions(model, backend="eager")
    compiled = compiled if patch_first else lossd.hf.patch(compiled)
    for _ in range(2):  # the head's graph from a call without labels must not serve the next
        assert torch.allclose(compiled(inputs["input_ids"]).logits[0], want.logits[0], atol=1e-4)
        got, _ = tiny.step(compiled, **inputs)
        assert got.logits is None
        tiny.assert_same_gradients(tiny.gradients(model), want_gradients, 1e-4)


def test_a_head_that_was_compiled_in_place():
    model = tiny.model()
    model.lm_head.compile(backend="eager", fullgraph=True)
    assert_patch_changes_nothing(model, tiny.batch())


PARAMETRISATIONS = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": lambda head: parametrizations.spectral_norm(head, n_power_iterations=1),
    "spectral norm by a hook": torch.nn.utils.spectral_norm,
    "dropout": lambda head: parametrize.register_parametrization(
        head, "weight", torch.nn.Dropout()
    ),
    "bias": lambda head: parametrize.register_parametrization(head, "bias", torch.nn.Tanh()),
}


@pytest.mark.parametrize("name", PARAMETRISATIONS)
def test_a_parametrised_head_is_computed_once_a_call(name):
    def two_steps(change):
        model = tiny.model("phi")
        PARAMETRISATIONS[name](model.lm_head)
        change(model)
        return [tiny.step(model, **tiny.batch()) for _ in range(2)][-1]

    (want, want_gradients), (got, got_gradients) = two_steps(id), two_steps(lossd.hf.patch)
    assert got.logits is None
    assert got.loss.item() == pytest.approx(want.loss.item(), rel=1e-5)
    tiny.assert_same_gradients(got_gradients, want_gradients, 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny.model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_patch_changes_nothing(model, tiny.batch())


@pytest.mark.parametrize("kind", ["llama", "cohere"])
def test_autocast_is_as_close_to_float32_as_without_the_patch(kind, device):
    model, inputs = tiny.model(kind, **FAMILIES[kind]).to(device), tiny.batch(device=device)

    def head_gradient(autocast):
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        return model.lm_head.weight.grad

    exact, theirs = head_gradient(False), head_gradient(True)
    lossd.hf.patch(model)
    assert 1e-4 < relative_error(head_gradient(True), exact) <= 1.2 * relative_error(theirs, exact)


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_peft(saved):
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=saved, init_lora_weights=False)
    assert_patch_changes_nothing(peft.get_peft_model(tiny.model(), config), tiny.batch())


def test_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert_patch_changes_nothing(peft.get_peft_model(tiny.model(), config), tiny.batch())


def test_the_head_follows_the_active_adapter():
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    model, inputs = peft.get_peft_model(lossd.hf.patch(tiny.model()), config), tiny.batch()
    model.add_adapter("other", config)
    for seed, head in enumerate(model.lm_head.modules_to_save.values()):
        head.weight.data.normal_(generator=torch.Generator().manual_seed(seed))

    def losses():
        found = []
        for name in ("default", "other"):
            model.set_adapter(name)
            found.append(model(**inputs).loss.item())
        with model.disable_adapter():
            return [*found, model(**inputs).loss.item()]

    got = losses()
    lossd.hf.unpatch(model)
    assert got == pytest.approx(losses(), rel=1e-5)
    assert len(set(got)) == 3


def test_trainer_trains_evaluates_and_predicts_as_before(tmp_path):
    rows = [{name: value[-1] for name, value in tiny.batch(seed).items()} for seed in range(12)]

    def run(change):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.01,
            save_strategy="no",
            use_cpu=True,
        )
        model = change(tiny.model())
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
        with lossd.torch.execution() as trace:
            results = [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]
            trainer.compute_metrics = lambda batch: {"top": batch.predictions.max()}
            results += [trainer.evaluate()["eval_top"], trainer.predict(rows).predictions.std()]
        return results, len(trace.forward)

    want, _ = run(lambda model: model)
    got, calls = run(lossd.hf.patch)
    assert got == pytest.approx(want, rel=1e-5)
    assert calls == 3 * 2 + 1


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return model(inputs["input_ids"]).logits.square().mean()


@pytest.mark.parametrize(
    ("kind", "settings", "options", "cause"),
    [
        (transformers.Trainer, {"label_smoothing_factor": 0.1}, {}, "label_smoothing_factor"),
        (
            transformers.Trainer,
            {},
            {"compute_loss_func": lambda output, labels, **_: output.logits.mean()},
            "compute_loss_func",
        ),
        (OwnLoss, {}, {}, "code of its own"),
    ],
)
def test_a_trainer_that_takes_the_logits_is_warned_once(kind, settings, options, cause, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_strategy="no", use_cpu=True, **settings
    )
    rows = [{name: value[0] for name, value in tiny.batch().items()}]
    trainer = kind(lossd.hf.patch(tiny.model()), arguments, train_dataset=rows, **options)
    with pytest.warns(lossd.LossdWarning, match=f"without lossd.*{cause}") as seen:
        trainer.train()
    assert sum(each.category is lossd.LossdWarning for each in seen) == 1


def test_a_compiled_model():
    model, inputs = tiny.model("gemma2", **FAMILIES["gemma2"], num_hidden_layers=1), tiny.batch()
    want, want_gradients = tiny.step(model, **inputs)
    compiled = lossd.hf.patch(torch.compile(model, backend="aot_eager"))
    for _ in range(2):
        got, _ = tiny.step(compiled, **inputs)
        assert got.logits is None
        assert got.loss.item() == pytest.approx(want.loss.item(), rel=1e-5)
        tiny.assert_same_gradients(tiny.gradients(model), want_gradients, 1e-4)


def with_loss(formula):
    """A Llama whose loss is `formula(logits, labels)`, as a model's own code might have it."""

    class Custom(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            logits = self.lm_head(self.model(input_ids, attention_mask)[0])
            loss = formula(logits, labels)
            return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    torch.manual_seed(0)
    return tiny.sharpened(Custom(transformers.LlamaConfig(**tiny.TEXT)))


def flat(logits, labels, **options):
    return cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


REPRODUCED = {
    "shifted by slices": lambda z, y: torch.nn.CrossEntropyLoss()(
        z.float()[..., :-1, :].contiguous().view(-1, z.size(-1)), y[..., 1:].reshape(-1)
    ),
    "rows picked by a mask": lambda z, y: cross_entropy(z[y > 500], y[y > 500]),
    "padding columns cut": lambda z, y: flat(z[:, :, :-5], y),
    "scale, cap, scale": lambda z, y: flat(3 * torch.tanh(torch.tensor(0.25) * z) / 0.7, y),
    "smoothing": lambda z, y: flat(z, y, label_smoothing=0.1, weight=torch.linspace(1, 2, tiny.V)),
    "unreduced": lambda z, y: flat(z * 0.5, y.clamp(min=7), reduction="none", ignore_index=7).std(),
}
REFUSED = {
    "arithmetic": lambda z, y: flat(z + torch.randn(tiny.V), y),
    "clamp": lambda z, y: flat(z.clamp(max=5), y),
    "logsumexp": lambda z, y: flat(z, y) + torch.logsumexp(z, -1).mean(),
    "positive constant": lambda z, y: flat(z * torch.ones((), requires_grad=True), y),
    "choice of columns": lambda z, y: flat(z[..., 1:], y),
    "tanh_": lambda z, y: (torch.tanh_(z), flat(z, y))[1],
    "second softcap": lambda z, y: flat(z.tanh().tanh(), y),
    "label smoothing": lambda z, y: flat(z * 2, y, label_smoothing=0.1),
    "no cross-entropy": lambda z, y: y.float().mean(),
}


@pytest.mark.parametrize("name", REPRODUCED)
def test_a_model_with_code_of_its_own(name):
    assert_patch_changes_nothing(with_loss(REPRODUCED[name]), tiny.batch())


@pytest.mark.parametrize("cause", REFUSED)
def test_a_head_that_cannot_be_reproduced_is_refused_and_left_alone(cause):
    model = with_loss(REFUSED[cause])
    with pytest.raises(lossd.InvalidArgumentError, match=f"Custom.*{cause}"):
        lossd.hf.patch(model)
    assert model(**tiny.batch()).logits is not None


def test_a_head_that_was_given_more_rows_uses_them_all():
    model = with_loss(flat)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().repeat(2, 1))
    assert_patch_changes_nothing(model, tiny.batch())


def test_a_hook_on_the_head_takes_effect_or_is_refused():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / 3)
    assert_patch_changes_nothing(model, tiny.batch())
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.relu())
    with pytest.raises(lossd.InvalidArgumentError, match="relu"):
        model(**tiny.batch())


def with_weight(weight):
    model = tiny.model()
    model.lm_head.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ao.quantization.quantize_dynamic(tiny.model(), {"lm_head"}), "quantisation"),
        (lambda: with_weight(torch.ones(tiny.V, tiny.H, dtype=torch.int8)), "quantised"),
        (lambda: with_weight(torch.ones(tiny.V, tiny.H).to(torch.float8_e4m3fn)), "quantised"),
        (lambda: with_weight(torch.empty(0)), "an empty weight"),
        (lambda: tiny.model().model, "got none.*AutoModelForCausalLM"),
        (lambda: torch.nn.Linear(2, 2), "got Linear, want a Transformers model"),
    ],
)
def test_an_unusable_head_gets_an_error_that_says_what_to_do(make, message):
    with pytest.raises(lossd.InvalidArgumentError, match=message):
        lossd.hf.patch(make())
