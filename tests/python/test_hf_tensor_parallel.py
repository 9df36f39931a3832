"""lossd.hf.patch on a head that is sharded over two ranks, held to the whole model's own loss."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    parallelize_module,
)

import lossd
import tiny
from rank_pool import RankPool


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    with (
        RankPool(__name__, 2, "cpu", tmp_path_factory.mktemp("gloo")) as gloo,
        RankPool(__name__, 2, "cuda", tmp_path_factory.mktemp("nccl")) as nccl,
    ):
        yield {"cpu": gloo, "cuda": nccl}


@pytest.fixture
def ranks(pools):
    return functools.partial(pools["cpu"].run, 2)


def by_torch(model, mesh):
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})


def loss_parallel(model, mesh):
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel(use_local_output=False)})


def sequence_parallel(model, mesh):
    split = PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1))
    head = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    parallelize_module(model, mesh, {"model.norm": split, "lm_head": head})


def tied(model, mesh):
    embedding = RowwiseParallel(input_layouts=Replicate())
    parallelize_module(model, mesh, {"model.embed_tokens": embedding})
    by_torch(model, mesh)
    model.lm_head.weight = model.model.embed_tokens.weight


def by_transformers(model, mesh):
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    style = ALL_PARALLEL_STYLES[type(model)._tp_plan["lm_head"]]
    style.shard_param(model.lm_head, "weight", mesh)
    style.install_forward(model.lm_head, mesh)


def in_an_fsdp2_unit(model, mesh):
    both = init_device_mesh(mesh.device_type, (1, 2), mesh_dim_names=("dp", "tp"))
    by_torch(model, both["tp"])
    for unit in (model.lm_head, model):
        fully_shard(unit, mesh=both["dp"])


def same_step(group, device, parallelise, kind, settings):
    inputs = tiny.batch(device=device, length=10)
    want, gradients = tiny.step(tiny.model(kind, **settings).to(device), **inputs)
    model = tiny.model(kind, **settings).to(device)
    parallelise(model, DeviceMesh.from_group(group, device))
    lossd.hf.patch(model)
    with lossd.torch.execution() as trace:
        got, found = tiny.step(model, **inputs)
        with torch.no_grad():
            again = model(**inputs).loss
    assert (got.logits, len(trace.forward), len(trace.backward)) == (None, 2, 1)
    assert [got.loss.item(), again.item()] == pytest.approx([want.loss.item()] * 2, rel=1e-5)
    assert found[
        "model.embed_tokens.weight" if parallelise is tied else "lm_head.weight"
    ].placements
    found = {n: g.full_tensor() if isinstance(g, DTensor) else g for n, g in found.items()}
    tiny.assert_same_gradients(found, gradients, 2e-5)
    if parallelise in (by_torch, by_transformers):
        assert model(inputs["input_ids"]).logits.shape == (3, 10, tiny.V)


def test_a_column_parallel_head_with_a_bias(device, pools):
    pools[device].run(2, same_step, by_torch, "phi", {})


@pytest.mark.parametrize(
    ("parallelise", "kind", "settings"),
    [
        (by_torch, "granite", {"logits_scaling": 4.0}),
        (loss_parallel, "llama", {}),
        (sequence_parallel, "llama", {}),
        (tied, "llama", {"tie_word_embeddings": True, "pad_token_id": None}),
        (by_transformers, "llama", {}),
        (in_an_fsdp2_unit, "llama", {}),
    ],
)
def test_other_layouts(parallelise, kind, settings, ranks):
    ranks(same_step, parallelise, kind, settings)


def refusals(group, device):
    mesh = DeviceMesh.from_group(group, device)
    for style, got in [
        (RowwiseParallel(input_layouts=Replicate()), "RowwiseParallel"),
        (ColwiseParallel(output_layouts=Shard(1)), r"logits with the layout Shard\(dim=1\)"),
    ]:
        model = parallelize_module(tiny.model(), mesh, {"lm_head": style})
        with pytest.raises(ValueError, match=f"the head: got {got}, want ColwiseParallel"):
            lossd.hf.patch(model)
    model = tiny.model()
    by_torch(model, mesh)
    with pytest.raises(ValueError, match=r"_input: .* want the same on every rank of vocab_group"):
        lossd.hf.patch(model)(**tiny.batch(seed=group.rank()))


def test_other_styles_and_different_batches_are_refused(ranks):
    ranks(refusals)
