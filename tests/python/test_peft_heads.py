"""PEFT's LoRA and trainable tokens on the head, held to the unpatched model."""

import peft
import pytest
import torch

import lossd
import tiny
from cases import GRADIENT_ERROR, relative_error
from test_hf import assert_patch_changes_nothing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora(**options):
    defaults = {"target_modules": ["lm_head", "q_proj"], "r": 5, "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **defaults | options)


def tokens(**options):
    return lora(target_modules=["q_proj"], **options)


def adapted(config, kind="llama", **settings):
    """With adapters that change the logits as much as the head makes them."""
    model = peft.get_peft_model(tiny.model(kind, **settings), config)
    for name, parameter in model.named_parameters():
        if "trainable_tokens_delta" in name:
            parameter.data.normal_()
    return model


def batch(device="cpu"):
    inputs = tiny.batch(device=device)
    inputs["input_ids"][0, 3:5] = inputs["labels"][0, 3:5] = torch.tensor([5, 900])
    return inputs


MODELS = {
    "lora": lambda: adapted(lora()),
    "tied": lambda: adapted(lora(use_rslora=True, r=70), tie_word_embeddings=True),
    "biases": lambda: adapted(lora(lora_bias=True, bias="all"), "phi"),
    "softcap": lambda: adapted(lora(), "gemma2", final_logit_softcapping=5.0, head_dim=16),
    "scale": lambda: adapted(lora(), "cohere", logit_scale=0.3),
    "trained base": lambda: adapted(lora()).requires_grad_(),
    "tied tokens": lambda: adapted(
        tokens(trainable_token_indices=[900, 5, 6]), tie_word_embeddings=True
    ),
    "tokens": lambda: adapted(tokens(trainable_token_indices={"lm_head": [5, 900]}), "phi"),
    "tokens alone": lambda: adapted(
        peft.TrainableTokensConfig(token_indices=[5, 900]), tie_word_embeddings=True
    ),
    "tokens and base": lambda: MODELS["tied tokens"]().requires_grad_(),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_adapted_head_matches_its_own_loss_and_gradients(name, device, route):
    assert_patch_changes_nothing(MODELS[name]().to(device), batch(device))


@pytest.mark.parametrize("name", ["lora", "tied tokens"])
def test_the_frozen_weight_is_neither_copied_nor_given_a_gradient(name):
    model = lossd.hf.patch(MODELS[name]())
    with lossd.torch.execution():
        loss = model(**batch()).loss
    (call,) = lossd.torch._step.calls_behind(loss)
    assert "lin_weight" not in call.gradients
    base = lossd._trainers.head.parts_of(model.get_base_model()).linear
    assert any(saved.data_ptr() == base.weight.data_ptr() for saved in loss.grad_fn.saved_tensors)


def test_dropout_draws_what_the_model_would():
    model, inputs = adapted(lora(lora_dropout=0.5)).train(), batch()
    torch.manual_seed(1)
    want, want_gradients = tiny.step(model, **inputs)
    lossd.hf.patch(model)
    torch.manual_seed(1)
    got, got_gradients = tiny.step(model, **inputs)
    assert got.loss.item() == pytest.approx(want.loss.item(), rel=1e-5)
    tiny.assert_same_gradients(got_gradients, want_gradients, 1e-4)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lora(), lora(r=3)),
        (tokens(trainable_token_indices=[5, 900]), tokens(trainable_token_indices=[7])),
    ],
    ids=["lora", "tokens"],
)
def test_the_head_follows_adapters_that_are_added_switched_merged_or_off(first, second):
    model = peft.get_peft_model(lossd.hf.patch(tiny.model(tie_word_embeddings=True)), first)
    model.add_adapter("other", second)
    for name, parameter in model.named_parameters():
        if "trainable_tokens_delta" in name:
            parameter.data.normal_()
    inputs = batch()

    def losses():
        found = []
        both = [] if first.trainable_token_indices else [["default", "other"]]  # as PEFT allows
        for names in (["default"], ["other"], *both):
            model.base_model.set_adapter(names)
            found.append(model(**inputs).loss.item())
        model.set_adapter("default")
        with model.disable_adapter():
            found.append(model(**inputs).loss.item())
        model.merge_adapter()
        found.append(model(**inputs).loss.item())
        model.unmerge_adapter()
        return found

    got = losses()
    lossd.hf.unpatch(model)
    assert got == pytest.approx(losses(), rel=1e-5)
    assert len(set(got[:-1])) == len(got) - 1


@pytest.mark.parametrize("name", ["lora", "tokens"])
def test_under_autocast_the_adapters_gradients_are_as_exact_as_bf16_allows(name, device):
    """Only the head runs in bf16, so that the rest of the model adds no error."""
    model, inputs = MODELS[name]().to(device), batch(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    backbone = model.get_base_model().model
    backbone.forward = torch.autocast(device, enabled=False)(backbone.forward)
    model.lm_head.register_forward_pre_hook(lambda _, x: x[0] + (x[0].bfloat16() - x[0]).detach())

    def head_gradients():
        found = tiny.step(model, **inputs)[1]
        return torch.cat([value.flatten() for key, value in found.items() if "lm_head" in key])

    exact = head_gradients().double()
    with torch.autocast(device, torch.bfloat16):
        lossd.hf.patch(model)
        assert relative_error(head_gradients(), exact) < GRADIENT_ERROR[torch.bfloat16]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora(use_dora=True), "LoRA variant Dora"),
        (peft.LoHaConfig(target_modules=["lm_head"], init_weights=False), "an adapter.*loha"),
    ],
    ids=["dora", "loha"],
)
def test_other_adapters_are_refused_with_advice_that_works(config, message):
    with pytest.raises(lossd.InvalidArgumentError, match=message + ".*merge_and_unload"):
        lossd.hf.patch(adapted(config))
    assert_patch_changes_nothing(adapted(config).merge_and_unload().requires_grad_(), batch())


def test_what_lossd_would_skip_is_refused():
    model = lossd.hf.patch(adapted(lora())).eval()
    with pytest.raises(lossd.InvalidArgumentError, match="adapter_names"):
        model(**batch(), adapter_names=["default", "__base__", "default"])
    for hooked in (model.lm_head.lora_B["default"], model.lm_head.base_layer):
        with (
            hooked.register_forward_hook(lambda *_: None),
            pytest.raises(lossd.InvalidArgumentError, match="hook"),
        ):
            model(**batch())


def test_a_peft_that_drops_the_bias_beside_trainable_tokens_is_refused(monkeypatch):
    monkeypatch.setattr(peft, "__version__", "0.21.3")
    with pytest.raises(lossd.InvalidArgumentError, match=r"a bias, which PEFT 0\.21\.3 leaves out"):
        lossd.hf.patch(MODELS["tokens"]())
    for name in ("tied tokens", "biases"):
        assert_patch_changes_nothing(MODELS[name](), batch())
