"""What test_deepspeed.py runs on its ranks: real DeepSpeed, on the CPU."""

import os
import sys
from unittest import mock

from test_deepspeed import FOLDER

# Before Transformers, which looks for DeepSpeed when it is imported.
sys.path.append(str(FOLDER))
os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import lossd
import test_trl
import tiny

# It would compile a faster all-reduce for CPUs.
deepspeed.comm.torch.build_shm_op = lambda: None
# Accelerate offers DeepSpeed only a GPU's backend.
PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_CPU)

# No parameter is small enough to stay whole, or is kept for the backward pass.
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "reduce_bucket_size": 100_000,
    },
}
MODELS = {
    "plain": tiny.model,
    "tied": lambda: tiny.model(tie_word_embeddings=True),
    "biased": lambda: tiny.model("phi"),
    "frozen": lambda: peft.get_peft_model(tiny.model(), _lora("q_proj")),
    "lora": lambda: peft.get_peft_model(tiny.model(), _lora("q_proj", "lm_head")),
}


def _lora(*names):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=names, init_lora_weights=False)


def _launched(group):
    """The environment that a launcher gives, and no state of an earlier trainer."""
    rank, size = str(group.rank()), str(group.size())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"MASTER_ADDR": "127.0.0.1"}
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()


def _gradients(model):
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return {name: deepspeed.utils.safe_get_full_grad(each) for name, each in trained.items()}


def patched(group, device, head):
    def steps(prepare):
        model = MODELS[head]()
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.05)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
        assert model.get_output_embeddings().weight.numel() == 0
        prepare(engine)
        losses, gradients = [], []
        # From its second step on, DeepSpeed prefetches in the order that it saw in the first.
        for seed in range(6):
            output = engine(**tiny.batch(2 * seed + group.rank()))
            engine.backward(output.loss)
            losses.append(output.loss.item())
            if engine.is_gradient_accumulation_boundary():
                gradients.append(_gradients(model))
            engine.step()
        assert model.get_output_embeddings().weight.numel() == 0
        engine.destroy()
        return losses, gradients, output.logits

    _launched(group)
    want_losses, want, _ = steps(lambda engine: None)
    losses, got, logits = steps(lossd.hf.patch)
    assert logits is None
    assert losses == pytest.approx(want_losses, rel=1e-5)
    for own, wanted in zip(got, want, strict=True):
        tiny.assert_same_gradients(own, wanted, 1e-4)


def _saver(group, folder):
    """Saves on each rank, as the first alone would, and before ZeRO-3 can partition a model."""
    save = test_trl.saver(folder)

    def saved(*args, **settings):
        with (
            mock.patch(
                "transformers.modeling_utils.is_deepspeed_zero3_enabled", return_value=False
            ),
            mock.patch("torch.distributed.get_rank", return_value=0),
        ):
            return save(*args, **settings)

    return saved


def _trainer(group, folder, kind, tied=False):
    _launched(group)
    saved = _saver(group, folder)
    model = saved(tie_word_embeddings=tied)
    return test_trl.build(saved, folder, kind, model, deepspeed=dict(CONFIG), use_cpu=False)


def attached(group, device, kind, tied, folder):
    def train(prepare):
        trainer, steps = prepare(_trainer(group, folder, kind, tied)), []
        step = deepspeed.DeepSpeedEngine.step

        def recording(engine, *args, **kwargs):
            if engine.is_gradient_accumulation_boundary():
                steps.append(_gradients(engine.module))
            return step(engine, *args, **kwargs)

        transformers.set_seed(0)
        with mock.patch.object(deepspeed.DeepSpeedEngine, "step", recording):
            trainer.train()
        trainer.evaluate()
        assert trainer.model.lm_head.weight.ds_tensor.numel() == tiny.V * tiny.H // 2
        lossd.trl.detach(trainer)
        return steps, test_trl.log_of(trainer)

    want, want_log = train(lambda trainer: trainer)
    with lossd.torch.execution() as trace:
        got, log = train(lossd.trl.attach)
    assert len(trace.backward) >= 3
    assert len(got) == len(want) == 3
    for own, wanted in zip(log, want_log, strict=True):
        assert own == pytest.approx(wanted, rel=1e-4, abs=1e-4, nan_ok=True)
    for own, wanted in zip(got, want, strict=True):
        tiny.assert_same_gradients(own, wanted, 1e-4)


def refusals(group, device, folder):
    with pytest.raises(lossd.InvalidArgumentError, match=r"ZeRO-3.*DistillationTrainer"):
        lossd.trl.attach(_trainer(group, folder, "GKD"))
    trainer = _trainer(group, folder, "DPO")
    handle = mock.Mock(lossd.Head)
    handle.name = "reference"
    with pytest.raises(lossd.InvalidArgumentError, match=r"ref_head.*ZeRO-3 has partitioned"):
        lossd.trl.attach(trainer, ref_head=handle)
