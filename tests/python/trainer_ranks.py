"""One of two gloo ranks of real trainers: python trainer_ranks.py FOLDER. Fails by an assertion."""

import functools
import os
import sys
import warnings

import torch.distributed as dist
import transformers
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lossd
import tiny
from test_trainer_sums import HEAD_BYTES, STEPS, heads_received, new_trainer

RANK, FOLDER = int(os.environ["RANK"]), sys.argv[1]


def require_two_ranks(trainer):
    assert trainer.accelerator.num_processes == 2


def check_sums_under_ddp(client):
    every_time = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    for kind, settings, heads in (
        (trl.SFTTrainer, {"tied": True, "ddp_find_unused_parameters": False}, STEPS),
        (transformers.Trainer, {"ddp_find_unused_parameters": True}, STEPS),
        (transformers.Trainer, {"accelerator_config": every_time}, 6),
    ):
        make = functools.partial(new_trainer, kind, FOLDER, **settings)
        assert heads_received(make, client, require_two_ranks) == heads, settings


def sharded_gradients(client, named, units):
    """Of a frozen head's SFT loss. `named` is None, or "before" or "after" the sharding."""
    trainer = new_trainer(trl.SFTTrainer, FOLDER)
    model = trainer.model
    model.lm_head.requires_grad_(False)
    head = client.put_head("sharded", model.lm_head.weight)
    if named == "before":
        lossd.trl.attach(trainer, head=head)
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, *units(model), model):
        fully_shard(unit, mesh=mesh)
    if named == "after":
        lossd.trl.attach(trainer, head=head)
    sent = client.traffic.sent
    for _ in range(2):
        trainer.compute_loss(model, tiny.batch(seed=RANK)).backward()
    assert not named or 0 < client.traffic.sent - sent < HEAD_BYTES / 10
    lossd.trl.detach(trainer)
    return {name: value.full_tensor() for name, value in tiny.gradients(model).items()}


def check_named_heads_under_fsdp2(client):
    want = sharded_gradients(client, None, lambda model: [])
    for named, units in (
        ("before", lambda model: [[model.model.norm, model.lm_head]]),
        ("after", lambda model: []),
        ("after", lambda model: [model.lm_head]),
    ):
        tiny.assert_same_gradients(sharded_gradients(client, named, units), want, 1e-4)


warnings.simplefilter("error", lossd.LossdWarning)
with lossd.connect() as connected:
    check_sums_under_ddp(connected)
    check_named_heads_under_fsdp2(connected)
dist.barrier()
dist.destroy_process_group()
