"""`sequence_group` and `vocab_group` at once, on a mesh of two by two ranks, against float64."""

import functools

import pytest
import torch
import torch.distributed as dist

import lossd
from cases import DTYPES, Run
from draws import plain_grpo
from rank_pool import RankPool
from shards import GRPO, PREFERENCES, drawn, split, with_support
from test_adapted import split as with_adapters
from vocab_shards import layouts, sharded, vocab_of, whole

SEQUENCE_LAYOUTS = [("packed", "flat"), ("padded", "padded"), ("empty padded", "packed")]


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    with (
        RankPool(__name__, 4, "cpu", tmp_path_factory.mktemp("gloo")) as gloo,
        RankPool(__name__, 4, "cuda", tmp_path_factory.mktemp("nccl")) as nccl,
    ):
        yield {"cpu": gloo, "cuda": nccl}


@pytest.fixture
def ranks(device, pools):
    return functools.partial(pools[device].run, 4)


@functools.cache
def groups():
    """This rank's sequence group and vocabulary group."""
    meshes = [[0, 2], [1, 3]], [[0, 1], [2, 3]]
    return [dist.new_subgroups_by_enumeration(mesh)[0] for mesh in meshes]


def own_call(case, layout, device):
    sequence_group, vocab_group = groups()
    rows = layouts(vocab_of(case), 2)[layout]
    shard = case.shard(sequence_group.rank()).to(device, case.inputs["_input"].dtype)
    return sharded(shard, rows, vocab_group).changed(sequence_group=sequence_group), rows


def check(case, layout, device, call=lambda own, inputs: own.call(inputs)):
    sequence_group, vocab_group = groups()
    own, rows = own_call(case, layout, device)
    run = whole(own.run(functools.partial(call, own)), rows, vocab_group)
    on_host = (
        [x.detach().cpu() for x in run.outputs],
        {n: x.cpu() for n, x in run.gradients.items()},
    )
    runs = [None, None]
    dist.all_gather_object(runs, Run(*on_host), sequence_group)
    case.check(case.joined(runs))


def any_loss(world, device, name):
    for seed in range(6):
        case = drawn(name, seed, *SEQUENCE_LAYOUTS[seed % 3])
        case = case.to("cpu", DTYPES["bf16" if seed == 4 else "fp32"])
        check(case, seed % 4, device)


@pytest.mark.parametrize("name", [GRPO, *PREFERENCES])
def test_even_uneven_and_empty_shards_of_both_kinds(name, ranks):
    ranks(any_loss, name)


def support_and_adapters(world, device):
    check(split(with_support(plain_grpo()), "packed", "flat"), 1, device)
    for layout in range(3):
        case = drawn("FusedLinearDPOLoss", layout, "flat", "padded").to("cpu", torch.float32)
        check(case, layout, device, lambda own, inputs: own.call(with_adapters(inputs, 8)))


def test_supports_and_adapters(ranks):
    ranks(support_and_adapters)


def bad_input(world, device):
    case = split(plain_grpo(), "packed", "flat")
    own, _ = own_call(case, 0, device)
    for change, message in [
        ({"attention_mask": [1]}, "attention_mask: got list"),
        ({"advantages": -own.inputs["advantages"]}, "advantages: got .* of vocab_group"),
    ]:
        with pytest.raises(lossd.InvalidArgumentError, match=message):
            (own.changed(**change) if world.rank() == 3 else own).run()
    check(case, 0, device)


def test_bad_input_on_one_rank_raises_on_all_four(ranks):
    ranks(bad_input)
