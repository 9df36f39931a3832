"""TRL's trainers on a sampler that truncates, held to the same trainers with TRL's own head."""

import copy
import queue
import types
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import trl
import trl.trainer.async_grpo_trainer as asynchronous
import trl.trainer.grpo_trainer
import trl.trainer.utils

import lossd
import test_trl
import tiny

saved, make = test_trl.saved, test_trl.make

TEMPERATURE, TOP_P = 0.7, 0.9


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    """TRL reports each new trainer to the Hugging Face Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


class Sampler:
    """Stands in for vLLM: nucleus sampling, from a copy of the model that is slightly off."""

    def __init__(self, model, top_p):
        self.model, self.top_p = copy.deepcopy(model), top_p
        self.model.lm_head.weight.data *= 1.03
        self.generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def complete(self, prompt, length):
        """The new tokens, and the log-probabilities that each was drawn from: [length, V]."""
        ids, tables = list(prompt), []
        for _ in range(length):
            hidden = self.model.model(torch.tensor([ids])).last_hidden_state[0, -1]
            logits = self.model.lm_head(hidden) / TEMPERATURE
            if self.top_p < 1:
                logits = transformers.TopPLogitsWarper(self.top_p)(None, logits[None])[0]
            tables.append(logits.log_softmax(-1))
            ids.append(int(tables[-1].exp().multinomial(1, generator=self.generator)))
        return torch.tensor(ids[len(prompt) :]), torch.stack(tables)


def supports(tables):
    return [row.isfinite().nonzero()[:, 0].tolist() for row in tables]


class Generation:
    """What GRPOTrainer asks of vLLM."""

    def __init__(self, model, top_p, return_sampling_mask, **_):
        self.sampler, self.return_sampling_mask = Sampler(model, top_p), return_sampling_mask

    def sync_weights(self):
        pass

    def generate(self, prompts, **_):
        drawn = [self.sampler.complete(each, 2 + i % 3) for i, each in enumerate(prompts)]
        completions = [ids.tolist() for ids, _ in drawn]
        logps = [tables.gather(1, ids[:, None]).tolist() for ids, tables in drawn]
        return prompts, completions, logps, None, [supports(tables) for _, tables in drawn]


def rollouts(model, top_p, count=20, top_k=8):
    """What AsyncGRPOTrainer's worker makes of vLLM's replies. No two samples begin alike."""
    sampler, samples = Sampler(model, top_p), queue.Queue()
    for index in range(count):
        prompt = [2 + index, 500, 600]
        ids, tables = sampler.complete(prompt, 3 + index % 2)
        sets = supports(tables) if top_p < 1 else [[]] * len(ids)
        # Where the support is smaller, vLLM fills the top k with ids from outside it, at -inf.
        # TRL's loss then branches on (1 - sum p) / (1 - sum q), which would be a ratio of two
        # rounding errors if these summed to 1.
        top_logp, top_ids = (tables - 1e-3).topk(top_k)

        def after_prompt(values, fill=0, length=len(prompt)):  # noqa: B008
            values = np.asarray(values)
            return np.concatenate(
                [np.full((length, *values.shape[1:]), fill, values.dtype), values]
            )

        sample = asynchronous.RolloutSample(
            prompt=[],
            completion=[],
            input_ids=np.array(prompt + ids.tolist()),
            completion_mask=after_prompt(torch.ones_like(ids)),
            old_log_probs=after_prompt(tables.gather(1, ids[:, None])[:, 0]),
            sampling_mask=np.array([token for each in sets for token in each], np.int64),
            sampling_mask_counts=after_prompt([len(each) for each in sets]),
            sampler_ids=after_prompt(top_ids, -1),
            sampler_log_probs=after_prompt(top_logp, -np.inf),
            advantage=index % 3 - 0.8,
            model_version=0,
            group_id=index // 4,
            metrics={},
        )
        samples.put(sample)
    return samples


def train(trainer):
    """Each step's gradients, and what it logs of the loss."""
    steps = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            steps.append(tiny.gradients(model))

    trainer.add_callback(Recorder())
    trainer.train()
    names = ("loss", "entropy", "kl", "sampling/", "clip_ratio/")
    log = trainer.state.log_history[:-1]
    return steps, [{k: v for k, v in entry.items() if k.startswith(names)} for entry in log]


def assert_trains_as_with_its_own_head(new_trainer, compact, monkeypatch):
    want_steps, want_log = train(new_trainer())
    # On a GPU TRL drops masked positions. Elsewhere it scores them, with ids of 0.
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda device: compact)
    monkeypatch.delattr(trl.trainer.utils._ChunkedLogProbFunction, "backward")
    trainer = lossd.trl.attach(new_trainer())
    try:
        with lossd.torch.execution() as trace:
            steps, log = train(trainer)
    finally:
        lossd.trl.detach(trainer)
    assert len(steps) == len(want_steps) == 2
    assert len(trace.backward) == 2 * 2
    for got, want in zip(log, want_log, strict=True):
        assert got == pytest.approx(want, rel=1e-4, abs=1e-4)
    for got, want in zip(steps, want_steps, strict=True):
        tiny.assert_same_gradients(got, want, 1e-4)
    return log


@pytest.mark.parametrize(("compact", "entropy_coef"), [(False, 0.05), (True, 0.0)])
def test_grpo_over_the_samplers_support(compact, entropy_coef, make, monkeypatch):
    monkeypatch.setattr(trl.trainer.grpo_trainer, "VLLMGeneration", Generation)
    monkeypatch.setattr(trl.trainer.grpo_trainer, "is_vllm_available", lambda **_: True)
    settings = {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "top_p": TOP_P,
        "top_k": tiny.V,
        "max_steps": 2,
    }

    def new_trainer():
        trainer = make("GRPO", entropy_coef=entropy_coef, **settings)
        assert trainer.vllm_generation.return_sampling_mask
        return trainer

    log = assert_trains_as_with_its_own_head(new_trainer, compact, monkeypatch)
    assert log[0]["sampling/sampling_logp_difference/mean"] > 0


@pytest.mark.parametrize(
    ("score_centering", "top_p", "compact"),
    [(True, 1.0, False), (True, TOP_P, True), (True, TOP_P, False), (False, TOP_P, True)],
)
def test_async_grpo(score_centering, top_p, compact, tmp_path, monkeypatch):
    # These three talk to vLLM.
    for name in ("AsyncVLLMClient", "WeightTransferClient", "AsyncRolloutWorker"):
        monkeypatch.setattr(asynchronous, name, mock.MagicMock())
    # For a throughput metric, it asks for the name of a GPU.
    monkeypatch.setattr(asynchronous, "get_peak_flops_per_device", lambda *args: None)

    def new_trainer():
        model = tiny.model()
        worker = asynchronous.AsyncRolloutWorker.return_value
        worker.rollout_buffer = rollouts(model, top_p)
        worker.check_health.side_effect = AssertionError("the trainer has run out of samples")
        worker.metrics_queue = queue.Queue()
        worker.token_allowance = types.SimpleNamespace(value=0)
        config = trl.AsyncGRPOConfig(
            tmp_path,
            score_centering=score_centering,
            temperature=TEMPERATURE,
            top_p=top_p,
            top_k=tiny.V if top_p < 1 else 0,
            token_budget=14,
            max_steps=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.02,
            logging_steps=1,
            save_strategy="no",
            bf16=False,
            use_cpu=True,
            disable_tqdm=True,
        )
        prompts = test_trl.dataset("GRPO")
        trainer = trl.AsyncGRPOTrainer(model, test_trl.reward, config, prompts, tiny.tokenizer())
        # Its tree attention needs a GPU. Samples that share no prefix are just packed sequences.
        model.set_attn_implementation("sdpa")
        return trainer

    log = assert_trains_as_with_its_own_head(new_trainer, compact, monkeypatch)
    assert ("sampling/sampler_mass" in log[0]) == score_centering
    assert log[0]["sampling/masked_mean"] < 0.5
