"""Trainers sum the head's gradient on the server by themselves, and train as they did without."""

import contextlib
import copy
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import lossd
import tiny
from servers import Server, free_port, wait_until

MICRO_BATCHES, STEPS = 4, 2
HEAD_BYTES = 4 * tiny.H * tiny.V


def new_trainer(kind, folder, device="cpu", tied=False, **settings):
    """Its gradients are clipped. The epoch ends after two micro-batches of the second step."""
    common = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "max_grad_norm": 0.5,
        "optim": "sgd",
        "learning_rate": 0.1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": device == "cpu",
        "disable_tqdm": True,
    }
    settings = copy.deepcopy(settings)  # Trainer writes to its accelerator's
    model = tiny.model(tie_word_embeddings=tied)
    ids = tiny.batch(rows=6 * int(os.environ.get("WORLD_SIZE", 1)))["input_ids"]
    rows = [{"input_ids": each, "labels": each} for each in ids.tolist()]
    if issubclass(kind, trl.SFTTrainer):
        arguments = trl.SFTConfig(folder, **common | settings)
        rows = datasets.Dataset.from_list(rows)
        return kind(model, arguments, train_dataset=rows, processing_class=tiny.tokenizer())
    return kind(model, transformers.TrainingArguments(folder, **common | settings), None, rows)


def with_lossd(trainer):
    if isinstance(trainer, trl.SFTTrainer):
        return lossd.trl.attach(trainer)
    lossd.hf.patch(trainer.model)
    return trainer


def trained(trainer):
    """Each step's clipped gradients, and then how far each weight has moved."""
    results, before = [], {name: p.detach().clone() for name, p in trainer.model.named_parameters()}

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            results.append(tiny.gradients(model))

    trainer.add_callback(Recorder())
    try:
        trainer.train()
    finally:
        trainer.remove_callback(Recorder)
    return [*results, {n: p.detach() - before[n] for n, p in trainer.model.named_parameters()}]


def heads_received(make, client, prepare=lambda trainer: None):
    """Trains with lossd and without, and requires the same gradients and updates."""
    plain, trainer = make(), with_lossd(make())
    want, before = trained(plain), client.traffic.received
    try:
        prepare(trainer)
        got = trained(trainer)
    finally:
        lossd.trl.detach(trainer)
    for ours, theirs in zip(got[:-1], want[:-1], strict=True):
        tiny.assert_same_gradients(ours, theirs, 1e-4)
    # An update is a small difference of float32 weights.
    tiny.assert_same_gradients(got[-1], want[-1], 1e-3)
    return (client.traffic.received - before) // HEAD_BYTES


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", [transformers.Trainer, trl.SFTTrainer])
def test_the_gradient_comes_back_once_a_step(kind, tied, client, device, tmp_path):
    assert heads_received(lambda: new_trainer(kind, tmp_path, device, tied), client) == STEPS


def test_under_autocast_the_sum_is_that_of_the_micro_batches(shared_server, device, tmp_path):
    """Held to lossd in process, since the model's own loss rounds its logits to bfloat16."""
    make = functools.partial(new_trainer, transformers.Trainer, tmp_path, device, bf16=True)
    want = trained(with_lossd(make(max_steps=1)))[0]
    with lossd.connect(shared_server(device).address) as client:
        tiny.assert_same_gradients(trained(with_lossd(make(max_steps=1)))[0], want, 1e-4)
        assert client.traffic.received // HEAD_BYTES == 1


def halve(trainer):
    trainer.model.lm_head.weight.grad /= 2


class Halving(transformers.Trainer):
    def training_step(self, *args):
        loss = super().training_step(*args)
        halve(self)
        return loss


def add_callback(trainer):
    class Callback(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            halve(trainer)

    trainer.add_callback(Callback())


def add_hook(trainer):
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


@pytest.mark.parametrize(
    ("kind", "change"),
    [(Halving, id), (transformers.Trainer, add_callback), (transformers.Trainer, add_hook)],
)
def test_code_that_reads_each_micro_batchs_gradient_gets_it(kind, change, client, device, tmp_path):
    def make():
        trainer = new_trainer(kind, tmp_path, device)
        change(trainer)
        return trainer

    assert heads_received(make, client) == 6


def test_a_last_micro_batch_that_does_not_use_lossd(client, device, tmp_path):
    class Mixed(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            if self.accelerator.sync_gradients:
                return model(inputs["input_ids"]).logits.square().mean()
            return super().compute_loss(model, inputs, **kwargs)

    heads_received(lambda: new_trainer(Mixed, tmp_path, device), client)


def before_micro_batch(number, action):
    def prepare(trainer):
        calls = iter(range(1, 100))

        def hook(*args):
            if next(calls) == number:
                action()

        trainer.model.model.register_forward_pre_hook(hook)

    return prepare


@pytest.mark.parametrize("number", [3, MICRO_BATCHES])
def test_a_sum_that_a_restart_loses_is_computed_again(number, device, tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(device=device))
        client = stack.enter_context(lossd.connect(server.address))

        def restart():
            server.stop(signal.SIGKILL)
            stack.enter_context(Server(device=device, listen=server.address))

        make = functools.partial(new_trainer, transformers.Trainer, tmp_path, device)
        assert heads_received(make, client, before_micro_batch(number, restart)) > STEPS


@pytest.mark.parametrize("zeros", [False, True])
def test_a_step_that_was_given_up_leaves_nothing_in_the_next(zeros, client, device, tmp_path):
    def run_out():
        raise torch.OutOfMemoryError

    def fail_once(trainer):
        if zeros:  # `.grad` is never None
            trainer.model.zero_grad = functools.partial(trainer.model.zero_grad, False)
            trainer.model.lm_head.weight.grad = torch.zeros_like(trainer.model.lm_head.weight)
        before_micro_batch(3, run_out)(trainer)
        with pytest.raises(torch.OutOfMemoryError):
            trainer.train()

    make = functools.partial(new_trainer, transformers.Trainer, tmp_path, device)
    assert heads_received(make, client, fail_once) == STEPS


def test_two_ranks(shared_server, tmp_path):
    """The cases are in trainer_ranks.py."""
    common = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "LOSSD_ADDRESS": shared_server("cpu").address,
    }
    command = [sys.executable, Path(__file__).with_name("trainer_ranks.py"), tmp_path]
    ranks = [subprocess.Popen(command, env=common | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        wait_until(lambda: any(codes := [rank.poll() for rank in ranks]) or codes == [0, 0], 500)
        assert [rank.poll() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
