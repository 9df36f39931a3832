"""lossd.verl on verl's real hook, model patch and PPO loss."""

import copy
import importlib
import sys
import types

import peft
import pytest
import torch
import transformers
from tensordict import TensorDict
from verl.models.transformers import monkey_patch
from verl.utils import tensordict_utils
from verl.utils.experimental import torch_functional
from verl.utils.import_utils import import_external_libs
from verl.workers.config import ActorConfig
from verl.workers.engine.fsdp import FSDPEngine
from verl.workers.utils import losses

import lossd
import tiny
from cases import relative_error
from test_hf import FAMILIES, flat, with_loss


@pytest.fixture(scope="module", autouse=True)
def _loaded():
    import_external_libs("lossd.verl")  # what verl does with `external_lib`


@pytest.fixture
def fuse(monkeypatch):
    """Patches a model as verl's FSDP engine does. That changes its class, so it is undone."""
    forwards = {}
    # verl imports a class that TRL no longer has, if it finds TRL installed.
    monkeypatch.setattr(monkey_patch, "is_trl_available", lambda: False)

    def apply(model, backend="torch"):
        forwards.setdefault(type(model), type(model).forward)
        monkey_patch.apply_monkey_patch(
            model, use_remove_padding=False, use_fused_kernels=True, fused_kernels_backend=backend
        )
        return model

    yield apply
    for kind, forward in forwards.items():
        kind.forward = forward


@pytest.mark.parametrize("shape", [(1, 37), (3, 11)], ids=["packed", "padded"])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["logp", "entropy", "both"])
def test_the_hook_matches_full_logits_and_verls_own(shape, used, device, route):
    torch.manual_seed(0)
    hidden = torch.randn(*shape, tiny.H, device=device, requires_grad=True)
    weight = (torch.randn(tiny.V, tiny.H, device=device) * 5 / 8).requires_grad_()
    ids = torch.randint(tiny.V, shape, device=device)
    upstream = [torch.randn(shape, device=device) for _ in used]
    with lossd.torch.execution() as trace:
        got = torch_functional.FusedLinearForPPO().forward(
            hidden_states=hidden, vocab_weights=weight, input_ids=ids, temperature=0.7
        )
    assert len(trace.forward) == 1
    exact = tiny.logp_and_entropy(hidden.double() @ weight.double().T / 0.7, ids)
    verls = torch_functional.FusedLinearForPPOFunction.apply(hidden, weight, ids, 0.7)
    for ours, *others in zip(got, exact, verls, strict=True):
        assert (ours.shape, ours.dtype) == (shape, torch.float32)
        assert all((ours - other).abs().max() <= 1e-4 for other in others)

    def gradients(outputs):
        total = sum((outputs[i] * seed).sum() for i, seed in zip(used, upstream, strict=True))
        return torch.autograd.grad(total, (hidden, weight))

    for ours, want in zip(gradients(got), gradients(exact), strict=True):
        assert relative_error(ours, want) <= 1e-5


def test_entropy_takes_the_type_of_the_hidden_states():
    hidden, weight = torch.randn(1, 4, 8).bfloat16(), torch.randn(9, 8)
    logp, entropy = torch_functional.FusedLinearForPPO()(hidden, weight, torch.ones(1, 4).long())
    assert (logp.dtype, entropy.dtype) == (torch.float32, torch.bfloat16)


MINICPM3 = {"num_key_value_heads": 4, "dim_model_base": 16}  # scales the hidden states


@pytest.mark.parametrize("kind", ["llama", "phi", "gemma2", "cohere", "granite", "minicpm3"])
def test_a_patched_model_keeps_its_bias_scale_and_softcap(kind, fuse):
    model, ids = tiny.model(kind, **FAMILIES.get(kind, MINICPM3)), tiny.batch()["input_ids"]
    reference, unnamed = copy.deepcopy(model), copy.deepcopy(model)
    want = tiny.logp_and_entropy(model(ids).logits / 0.7, ids.roll(-1, -1))
    sum(want).sum().backward()
    want_gradients = tiny.gradients(model)
    # The second model of a class, such as the reference, finds that class already patched.
    for fused in (fuse(model), fuse(reference, "liger"), unnamed):
        fused.zero_grad()
        output = fused(input_ids=ids, temperature=0.7, return_dict=True)
        torch.testing.assert_close((output.log_probs, output.entropy), want, rtol=0, atol=1e-4)
        (output.log_probs + output.entropy).sum().backward()
        tiny.assert_same_gradients(tiny.gradients(fused), want_gradients, 1e-4)


def test_lora_on_the_head_is_applied_and_trained(fuse):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model, ids = peft.get_peft_model(fuse(tiny.model()), config), tiny.batch()["input_ids"]
    inner = model.get_base_model()
    want, _ = tiny.logp_and_entropy(inner.lm_head(inner.model(ids)[0]), ids.roll(-1, -1))
    want.sum().backward()
    want_gradients = tiny.gradients(model)
    model.zero_grad()
    got = model(input_ids=ids, return_dict=True).log_probs
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    got.sum().backward()
    tiny.assert_same_gradients(tiny.gradients(model), want_gradients, 1e-4)


def test_a_vocabulary_that_grows_after_the_patch_counts_in_full(fuse):
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    fuse(model).resize_token_embeddings(2 * tiny.V, mean_resizing=False)
    want, _ = tiny.logp_and_entropy(model.lm_head(model.model(ids)[0]), ids.roll(-1, -1))
    got = model(input_ids=ids, return_dict=True).log_probs
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


def test_a_model_without_weights_yet_can_be_patched(fuse):
    with torch.device("meta"):
        model = tiny.model("cohere", logit_scale=0.3)
    assert fuse(model)._lossd_head_spec.transform.logit_scale == 0.3


def test_heads_that_the_hook_would_get_wrong_are_refused(fuse):
    with pytest.raises(lossd.InvalidArgumentError, match="clamp"):
        fuse(with_loss(lambda z, y: flat(z.clamp(max=5), y)))
    with pytest.raises(lossd.InvalidArgumentError, match="use_fused_kernels=False"):
        fuse(tiny.model("roberta", is_decoder=True))
    model = peft.get_peft_model(
        fuse(tiny.model()), peft.LoraConfig(target_modules=["lm_head"], use_dora=True)
    )
    with pytest.raises(lossd.InvalidArgumentError, match="modules_to_save"):
        model(input_ids=tiny.batch()["input_ids"], return_dict=True)


def ppo_step(model, with_reference, outlier=False):
    """One of a global batch's two micro-batches: three prompts of 4 tokens, and 5 in response."""
    torch.manual_seed(0)
    ids = tiny.batch()["input_ids"]
    output = model(input_ids=ids, return_dict=True)
    logp, entropy = output.log_probs.detach()[:, 3:-1], output.entropy[:, 3:-1]
    live = torch.rand(3, 5) < 0.8
    fields = {
        "prompts": ids[:, :4],
        "responses": ids[:, 4:],
        "attention_mask": torch.ones_like(ids),
        "response_mask": live,
        "old_log_probs": logp + torch.randn(3, 5) / 2,
        "advantages": torch.randn(3, 5),
    }
    fields["rollout_log_probs"] = fields["old_log_probs"] + 0.25
    if outlier:
        live[2, 1] = True
        fields["old_log_probs"][2, 1] = logp[2, 1] - 12
    if with_reference:
        fields["ref_log_prob"] = logp + torch.randn(3, 5) / 4
    data = TensorDict(fields, batch_size=3)
    tokens = int(live.sum())
    tensordict_utils.assign_non_tensor(
        data, dp_size=1, batch_num_tokens=2 * tokens, global_batch_size=6
    )
    config = ActorConfig(
        strategy="fsdp2", rollout_n=1, ppo_micro_batch_size_per_gpu=3, use_kl_loss=with_reference
    )
    outputs = {"log_probs": output.log_probs.flatten(), "entropy": output.entropy.flatten()}
    loss, metrics = losses.ppo_loss(config=config, model_output=outputs, data=data)
    loss.backward()
    return metrics, tokens, entropy[live].mean().item()


@pytest.mark.parametrize("with_reference", [False, True])
def test_the_server_gets_clip_ratio_and_kl(with_reference, fuse, shared_server):
    name = f"verl-{with_reference}"
    with lossd.connect(shared_server("cpu").address, run=name) as client:
        metrics, tokens, entropy = ppo_step(fuse(tiny.model()), with_reference)
        (run,) = (run for run in client.status()["runs"] if run["name"] == name)
    assert (run["steps"], run["tokens"]) == (1, tokens)
    assert 0 < run["latest"]["clip_ratio"] == metrics["actor/pg_clipfrac"].aggregate()
    assert run["latest"]["entropy"] == pytest.approx(entropy)
    assert run["latest"]["sampler_mismatch"] == pytest.approx(0.25)
    if with_reference:
        assert run["latest"]["kl"] == pytest.approx(2 * metrics["kl_loss"].aggregate())
    else:
        assert not run["latest"].get("kl")


def test_an_outlier_among_verls_ratios_is_named(fuse, shared_server):
    model, token_id = fuse(tiny.model()), tiny.batch()["input_ids"][2, 5]
    with pytest.warns(lossd.BadStepWarning, match=f"sequence 2, position 1, token id {token_id}$"):
        ppo_step(model, False, outlier=True)
    with lossd.connect(shared_server("cpu").address, run="verl-outlier") as client:
        ppo_step(model, False, outlier=True)
        (run,) = (run for run in client.status()["runs"] if run["name"] == "verl-outlier")
    (step,) = run["bad_steps"]
    assert (step["sequence"], step["position"], step["token_id"]) == (2, 1, token_id)
    assert step["value"] == pytest.approx(torch.e**12, rel=1e-4)


def test_it_says_when_it_is_first_used_and_when_it_is_not(fuse, monkeypatch, capsys):
    model = fuse(tiny.model())
    monkeypatch.setattr("lossd.verl._used", False)
    with monkeypatch.context() as patch:
        verls = torch_functional.FusedLinearForPPOFunction.apply
        patch.setattr(
            torch_functional.FusedLinearForPPO, "forward", lambda _, **kw: verls(*kw.values())
        )
        with pytest.warns(lossd.LossdWarning, match="Set use_fused_kernels=True"):
            ppo_step(model, False)
    for _ in range(2):
        ppo_step(model, False)
    assert capsys.readouterr().err.count("lossd.verl: computing") == 1


@pytest.mark.parametrize("role", ["reference", "lora_actor", "actor"])
def test_the_reference_takes_its_head_from_the_setting(role, fuse, shared_server, monkeypatch):
    monkeypatch.setenv("LOSSD_REF_HEAD", "reference")
    monkeypatch.setattr(FSDPEngine, "_build_fsdp_module", lambda self, module: module)
    lossd.verl._install_ref_head()
    engine = types.SimpleNamespace(
        engine_config=types.SimpleNamespace(forward_only=role == "reference"),
        model_config=types.SimpleNamespace(model_type="language_model"),
        _is_lora=role == "lora_actor",
    )
    model, ids = tiny.model("cohere", tie_word_embeddings=False), tiny.batch()["input_ids"]
    want, _ = tiny.logp_and_entropy(model(ids).logits, ids.roll(-1, -1))
    weight, other = model.lm_head.weight, tiny.model("cohere", 1, tie_word_embeddings=False)
    model, other = fuse(model), fuse(other)
    if role == "lora_actor":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with lossd.connect(shared_server("cpu").address) as client:
        head = client.put_head("reference", weight, logit_scale=model.config.logit_scale)
        sent = client.traffic.sent
        got = FSDPEngine._build_fsdp_module(engine, model)(input_ids=ids, return_dict=True)
        assert (client.traffic.sent - sent > weight.nbytes) == (role == "actor")
        if role != "actor":
            with pytest.raises(lossd.InvalidArgumentError, match=r"LOSSD_REF_HEAD.*values differ"):
                FSDPEngine._build_fsdp_module(engine, other)
        client.drop_head(head)
    torch.testing.assert_close(got.log_probs, want)
    assert any(each is weight for each in model.parameters()) == (role != "reference")


def test_an_unknown_release_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "lossd.verl")
    monkeypatch.setattr(torch_functional.FusedLinearForPPO, "forward", lambda self, hidden: None)
    with pytest.raises(lossd.InvalidArgumentError, match=r"verl 0\.9.*\(hidden\).*pip install"):
        importlib.import_module("lossd.verl")


def test_a_forward_pass_that_insists_on_positions_as_verls_for_qwen2_vl_does(fuse):
    class Positioned(transformers.CohereForCausalLM):
        def forward(self, input_ids, position_ids=None, **kwargs):
            assert (position_ids.ndim, len(position_ids)) == (3, 4)
            return super().forward(input_ids, **kwargs)

    model = Positioned(transformers.CohereConfig(**tiny.TEXT, logit_scale=0.3))
    assert fuse(model)._lossd_head_spec.transform.logit_scale == 0.3
