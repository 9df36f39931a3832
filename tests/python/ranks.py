"""One of two gloo ranks: python ranks.py RANK FOLDER. Saves each layout's gradient errors there."""

import json
import sys
import warnings
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import lossd
import tiny
from cases import relative_error
from lossd.torch import FusedLinearGRPOLoss

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
ADVANTAGES = torch.tensor([1.0, -2.0, 0.5])


def batch(rank, masked):
    inputs = tiny.batch(seed=rank, length=9 + rank)
    if masked and rank == 1:
        inputs["labels"][:] = -100
    return inputs


def shifted(inputs):
    labels = inputs["labels"].roll(-1, -1)
    return labels.clamp(min=0), labels != -100


def expected(masked, grpo):
    """One process's gradients on full logits, for both ranks' data."""
    model = tiny.model("phi")
    batches = [batch(rank, masked) for rank in range(2)]
    tokens = sum(shifted(inputs)[1].sum() for inputs in batches)
    for inputs in batches:
        ids, live = shifted(inputs)
        logp, _ = tiny.logp_and_entropy(model(inputs["input_ids"]).logits, ids)
        weights = ADVANTAGES[:, None] / tokens if grpo else 0.5 / live.sum().clamp(min=1)
        (-logp * live * weights).sum().backward()
    return tiny.gradients(model)


# Each takes a model before it is wrapped, and gives the loss of the wrapped model on a batch.


def through_class(model):
    def forward(inputs):
        hidden, head = model.model(inputs["input_ids"])[0], model.lm_head
        loss = FusedLinearGRPOLoss(beta=0.0)
        return loss(hidden, head.weight, *shifted(inputs), ADVANTAGES, head.bias)[0]

    model.forward = forward
    return lambda wrapped, inputs: wrapped(inputs)


def through_hf(model):
    lossd.hf.patch(model)
    return lambda wrapped, inputs: wrapped(**inputs).loss


def through_trl(model):
    arguments = trl.SFTConfig(FOLDER, use_cpu=True, bf16=False)
    rows = datasets.Dataset.from_dict({"input_ids": [[2, 3]]})
    trainer = lossd.trl.attach(
        trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tiny.tokenizer())
    )
    return trainer.compute_loss


def through_verl(model):
    import lossd.verl

    lossd.verl.monkey_patch.patch_forward_with_backends(model, True, "torch")

    def loss(wrapped, inputs):
        ids, live = shifted(inputs)
        logp = wrapped(inputs["input_ids"], shift_labels=ids, return_dict=True).log_probs
        return -(logp * live).sum() / live.sum().clamp(min=1)

    return loss


def wrap(model, layout):
    if layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    units = {
        "root": [],
        "alone": [model.lm_head],
        "with_norm": [[model.model.final_layernorm, model.lm_head]],  # as Accelerate does
    }
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, *units[layout], model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


def errors(through, layout, want, masked):
    model = tiny.model("phi")
    loss = through(model)
    wrapped = wrap(model, layout)
    for _ in range(2):  # DDP and FSDP2 notice some faults only in the next step
        model.zero_grad()
        with lossd.torch.execution() as trace:
            loss(wrapped, batch(RANK, masked)).backward()
        assert len(trace.backward) == 1
    found = {}
    for name in ("lm_head.weight", "lm_head.bias", "model.embed_tokens.weight"):
        gradient = model.get_parameter(name).grad
        whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        found[name] = relative_error(whole, want[name])
    return found


def main():
    warnings.simplefilter("error", lossd.LossdWarning)
    wants = {(m, grpo): expected(m, grpo) for m in (False, True) for grpo in (False, True)}
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    results = {}
    for case in sys.argv[3:]:
        name, layout = case.split("-")
        results[case] = [
            errors(globals()[f"through_{name}"], layout, wants[masked, name == "class"], masked)
            for masked in (False, True)
        ]
    (FOLDER / f"{RANK}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


main()
