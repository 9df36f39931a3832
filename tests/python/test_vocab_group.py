"""Heads sharded by the trainer, on 2 and 3 Gloo ranks and 2 NCCL ranks, against float64.

A function that a test hands to `ranks` runs on every rank, with the group and the device.
"""

import contextlib
import dataclasses
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import lossd
import lossd.torch
import sets
import test_fp8
from cases import DTYPES, Run, assert_close, relative_error
from conftest import needs_gpu
from draws import Sizes, draw, plain_grpo, plain_logprobs
from lossd.torch import logprobs
from plans import PLANS, applies
from rank_pool import RankPool, rows_of
from test_properties import WITH_HEAD
from vocab_shards import ShardedSetCase, check, layouts, sharded, vocab_of, whole


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    with (
        RankPool(__name__, 3, "cpu", tmp_path_factory.mktemp("gloo")) as gloo,
        RankPool(__name__, 2, "cuda", tmp_path_factory.mktemp("nccl")) as nccl,
    ):
        yield {"cpu": gloo, "cuda": nccl}


@pytest.fixture(
    params=[("cpu", 2), ("cpu", 3), pytest.param(("cuda", 2), marks=needs_gpu)],
    ids=lambda param: "{}-{}".format(*param),
)
def ranks(request, pools):
    device, count = request.param
    return functools.partial(pools[device].run, count)


def check_under_a_plan(turn, case, rows, group, **limits):
    """The plans take turns, so that over all losses each meets every layout."""
    warnings.filterwarnings("ignore", ".*(padded with zeros|num_items_in_batch. unread)")
    plans = [plan for plan in PLANS if applies(case, plan)]
    plan = plans[turn % len(plans)]
    with lossd.torch.execution(plan=plan, **limits) as trace:
        check(case, rows, group)
    assert [report.plan for report in trace.forward] == [plan]
    return trace


def any_loss(group, device, name):
    for layout in range(4):
        seed = layout + 4 * group.size()
        case = draw(name, seed, Sizes(4, 7, 24, 67 + seed))
        case = case.to(device, list(DTYPES.values())[seed % 3])
        rows = layouts(vocab_of(case), group.size())[layout]
        turn = layout + WITH_HEAD.index(name)
        # Some losses count tokens over the whole world, of which a test's group may be only a part.
        with mock.patch.object(dist, "get_world_size", group.size):
            check_under_a_plan(turn, case, rows, group, max_rows=15, max_columns=24)


@pytest.mark.parametrize("name", WITH_HEAD)
def test_every_loss_and_plan_on_even_uneven_and_empty_shards(name, ranks):
    ranks(any_loss, name)


def fused(group, device, name):
    for layout, dtype in enumerate([torch.bfloat16, torch.float16, torch.bfloat16]):
        case = draw(name, layout, Sizes(50, 13, 136, 1025 + 202 * layout)).to(device, dtype)
        rows = layouts(vocab_of(case), group.size())[layout]
        limits = {"kernels": "fused", "max_rows": 400, "max_columns": 300}
        for turn in range(len(PLANS)):
            trace = check_under_a_plan(turn, case, rows, group, **limits)
            assert {report.kernels for report in trace.forward + trace.backward} == {"hopper"}


@pytest.mark.parametrize("name", ["logprobs", "FusedLinearDPOLoss", "FusedLinearCrossEntropyLoss"])
def test_the_fused_kernels(name, hopper, pools):
    pools["cuda"].run(2, fused, name)


def with_sets(group, device, features):
    for layout in range(3):
        # With the smaller vocabulary the ids' logits come from a GEMM, and else from dot products.
        vocab, dtype = (67, 5003, 301)[layout], list(DTYPES.values())[layout]
        case = sets.draw(features, 7 * layout + len(features), device, dtype, vocab=vocab)
        rows = layouts(vocab, group.size())[layout - 1]
        for plan in ("auto", ("keep", "recompute")[(layout + group.size()) % 2]):
            with lossd.torch.execution(plan=plan, max_rows=11, max_columns=vocab // 2):
                ShardedSetCase(**vars(case), rows=rows, group=group).check()
        case = dataclasses.replace(case, trained=())
        ShardedSetCase(**vars(case), rows=layouts(vocab, group.size())[layout], group=group).check()


@pytest.mark.parametrize("features", [*zip(sets.FEATURES), sets.FEATURES], ids="+".join)
def test_sets_of_tokens(features, ranks):
    ranks(with_sets, features)


def every_target(group, device, vocab):
    outputs = ("logp", "entropy", "lse", "is_top1", "mean_logits", "log_sum_sq_probs")
    case = plain_logprobs(0, Sizes(2, 20, 24, vocab), outputs=outputs)
    case = case.changed(ids=torch.arange(40).view(2, -1) % vocab, bias=torch.arange(vocab) % 3.0)
    case = dataclasses.replace(case, trained=(*case.trained, "bias")).to(device, torch.float32)
    for rows in layouts(vocab, group.size()):
        check(case, rows, group)


@pytest.mark.parametrize("vocab", [3, 40])
def test_every_row_of_every_shard_as_the_target(vocab, ranks):
    ranks(every_target, vocab)


def partly_trained(group, device):
    case = plain_grpo(loss_type="bnpo").to(device, torch.float32)
    for rows in layouts(131, group.size())[1:3]:
        with lossd.torch.execution(plan="frozen_head", max_rows=9) as trace:
            check(dataclasses.replace(case, trained=("_input",)), rows, group)
        assert trace.backward[0].plan == "frozen_head"
        check(dataclasses.replace(case, trained=("lin_weight",)), rows, group)
        with torch.inference_mode():
            check(dataclasses.replace(case, trained=()), rows, group)


def test_a_frozen_head_frozen_hidden_states_and_inference(ranks):
    ranks(partly_trained)


def without_live_rows(group, device):
    rows = layouts(131, group.size())[2]
    case = plain_logprobs().changed(mask=torch.zeros(4, 9)).to(device, torch.float32)
    check(case, rows, group)
    case = plain_logprobs(0, Sizes(0, 9, 24, 131)).changed(ids=torch.zeros(0, 9).long())
    run = sharded(case.to(device, torch.float32), rows, group).run()
    assert run.outputs[0].shape == (0, 9)
    assert not run.gradients["weight"].any()


def test_no_live_rows_give_zero_gradients(ranks):
    ranks(without_live_rows)


def under_autocast(group, device):
    case = plain_logprobs().to(device, torch.float32)
    rows = layouts(131, group.size())[2]
    with torch.autocast(device, torch.bfloat16):
        got = whole(sharded(case, rows, group).run(), rows, group)
    for name, want in case.expected().gradients.items():
        assert got.gradients[name].dtype == torch.float32
        assert 1e-4 < relative_error(got.gradients[name], want) < 5e-3


def test_fp32_weights_under_autocast(ranks):
    ranks(under_autocast)


def twice(group, device):
    case = plain_logprobs().changed(bias=torch.randn(131, generator=torch.manual_seed(0)))
    case = case.to(device, torch.float32)
    own = sharded(case, layouts(131, group.size())[2], group)
    inputs = own.leaves()
    first, second = (own.scalar([own.call(inputs).logp]) for _ in range(2))
    with lossd.torch.execution():
        first.backward(retain_graph=True)
        (first + second).backward()
    assert_close(inputs["hidden"].grad, 3 * case.expected().gradients["hidden"])


def test_open_steps_and_a_second_backward(ranks):
    ranks(twice)


def sampled(group, device):
    case = plain_logprobs().to(device, torch.float32)
    rows = layouts(131, group.size())[1]
    mode = lossd.torch.backward_mode("sampled", threshold=1e-30, seed=group.rank())
    with mode, lossd.torch.execution(plan="sampled") as trace:
        check(case, rows, group)
        check(case, layouts(131, group.size())[2], group)
    assert [report.plan for report in trace.backward] == ["sampled"] * 2


def test_the_sampled_plan_is_exact_when_it_keeps_every_entry(ranks):
    ranks(sampled)


def in_fp8(group, device):
    for layout, rows in enumerate(layouts(5003, group.size())):
        case = test_fp8.flat(entropy=layout == 2).to(device, torch.float32)
        for workspace in (300_000, 1_000_000, None):
            with test_fp8.fp8(workspace=workspace):
                test_fp8.check(case, whole(sharded(case, rows, group).run(), rows, group))


def test_the_fp8_plan_whether_it_keeps_the_tail_or_not(ranks):
    ranks(in_fp8)


def wide_teacher(group, device):
    warnings.filterwarnings("ignore", ".*padded with zeros")
    case = draw("FusedLinearJSDLoss", 1, Sizes(2, 5, 24, 70))
    teacher = torch.cat([case.inputs["teacher_weight"], case.inputs["teacher_weight"][:9]])
    inputs = case.inputs | {"teacher_weight": teacher, "teacher_bias": None}
    case = dataclasses.replace(case, inputs=inputs).to(device, torch.float32)
    rows = layouts(70, group.size())[0]
    check(case, rows, group)
    shifted = rows_of(case.inputs["teacher_weight"], (rows[0] + 9, *rows[1:]), group)
    with pytest.raises(ValueError, match=r"teacher_weight.shape\[0\]: .* cut at the same tokens"):
        sharded(case, rows, group).changed(teacher_weight=shifted).run()


def test_a_wider_teacher_has_its_extra_rows_on_the_last_rank(ranks):
    ranks(wide_teacher)


def counted(group, device):
    case = plain_grpo().to(device, torch.float32)
    for items in (None, 50):
        inputs = case.inputs | {"num_items_in_batch": items}
        check(dataclasses.replace(case, inputs=inputs), layouts(131, group.size())[0], group)
    own = sharded(case, layouts(131, group.size())[0], group)
    with pytest.raises(ValueError, match="attention_mask: got list"):
        (own.changed(attention_mask=[1]) if group.rank() == 1 else own).run()


def test_the_groups_copies_of_a_token_count_once(device, pools):
    pools[device].run(pools[device].size, counted)


def traffic(group, device):
    tokens, width = 100, 64
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width).to(device).requires_grad_()
    weight = torch.randn(5000, width).to(device).requires_grad_()
    with (
        mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as get,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as add,
    ):
        ids = torch.arange(tokens, device=device)
        logprobs(hidden, weight, ids, vocab_group=group).logp.sum().backward()
    assert sum(call.args[0].nbytes for call in get.call_args_list) == 32 * tokens * group.size()
    assert sum(call.args[0].nbytes for call in add.call_args_list) == hidden.nbytes


def test_logits_never_cross_a_link(ranks):
    ranks(traffic)


def changed_on_last_rank(group, device):
    case = plain_logprobs(temperature=1.0).changed(bias=torch.zeros(131)).to(device, torch.float32)
    rows = layouts(131, group.size())[0]
    own, last = sharded(case, rows, group), group.size() - 1
    hidden, weight, ids = (own.inputs[name] for name in ("hidden", "weight", "ids"))
    nudged = hidden.clone()
    nudged[-1, -1, -1] += 1e-3
    differs = f"on rank 0 and .* on rank {last}, want the same on every rank of vocab_group"
    for change, message in [
        (
            {"hidden": nudged},
            rf"hidden: got float32 \[4, 9, 24\] with hash .* {differs}; under FSDP",
        ),
        ({"hidden": hidden[:2], "ids": ids[:2]}, r"hidden: .* and float32 \[2, 9, 24\]"),
        ({"ids": ids.flip(0)}, f"ids: .* {differs}"),
        ({"ids": ids + 131}, f"ids: .* {differs}"),
        ({"mask": torch.ones_like(ids)}, f"mask: got nothing {differs}"),
        ({"bias": None}, f"bias: got a tensor {differs}"),
        ({"temperature": 0.5}, f"options: .* {differs}"),
        ({"weight": weight[:, :8]}, f"weight: got float32 rows of 24 .* {differs}"),
        ({"weight": weight[0]}, r"weight: got float32 \[24\] .*, want this rank's \[rows, H\]"),
        ({"bias": case.inputs["bias"]}, r"bias: got float32 \[131\] .*, want this rank's"),
        ({"ids": [1]}, "ids: got list, want a tensor"),
        ({"temperature": "hot"}, "temperature: got 'hot', want a number"),
        ({"outputs": ()}, "outputs: got none"),
    ]:
        with pytest.raises(lossd.InvalidArgumentError, match=message):
            (own.changed(**change) if group.rank() == last else own).run()
    frozen = dataclasses.replace(own, trained=("hidden",)) if group.rank() == last else own
    with pytest.raises(ValueError, match=f"weight: .* requires a gradient {differs}"):
        frozen.run()
    with pytest.raises(ValueError, match=r"ids\[0, 0\]: got 131, want a token id in \[0, 131\)"):
        own.changed(ids=torch.full_like(ids, 131)).run()
    with pytest.raises(ValueError, match="weight: got no rows on any rank"):
        own.changed(weight=weight[:0], bias=None).run()
    check(case, rows, group)


def test_bad_input_on_one_rank_raises_on_all_and_spares_the_next_call(ranks):
    ranks(changed_on_last_rank)


def bad_backward(group, device):
    case = plain_logprobs().to(device, torch.float32)
    rows = layouts(131, group.size())[0]
    own, odd = sharded(case, rows, group), group.rank() == 1

    def logp(**changes):
        changed = own.changed(**changes)
        return changed.call(changed.leaves()).logp

    with pytest.raises(
        ValueError, match=r"the gradient of logp: got .* must compute the same loss"
    ):
        (logp().sum() * (2 if odd else 1)).backward()
    with pytest.raises(ValueError, match="vocab_group: got ranks at different points of a pass"):
        logp()[int(odd)].sum().backward()
    with pytest.raises(ValueError, match="backward: got the call with hash"):
        [logp(), logp(temperature=2.0)][odd].sum().backward()
    warnings.filterwarnings("ignore", "Using backward")
    with pytest.raises(ValueError, match="create_graph: got True"):
        logp().sum().backward(create_graph=odd)
    check(case, rows, group)


def test_ranks_whose_backward_passes_differ_all_raise(ranks):
    ranks(bad_backward)


def short_of_memory(group, device):
    case = plain_logprobs().to(device, torch.float32)
    rows = layouts(131, group.size())[1]
    workspace = 10 if group.rank() == 1 else None
    with (
        pytest.raises(lossd.Error, match="workspace: got 10B") as raised,
        lossd.torch.execution(workspace=workspace),
    ):
        sharded(case, rows, group).run()
    assert raised.value.code == "resource_exhausted"
    check(case, rows, group)


def test_a_rank_without_room_fails_the_call_on_all(ranks):
    ranks(short_of_memory)


def dtensors(group, device):
    mesh = DeviceMesh.from_group(group, device)
    for vocab in (131, 2):  # The last of three ranks gets none of two rows.
        case = plain_logprobs(0, Sizes(4, 9, 24, vocab)).changed(bias=torch.arange(vocab) % 2.0)
        case = dataclasses.replace(case, trained=(*case.trained, "bias")).to(device, torch.float32)
        placements = {"hidden": Replicate(), "weight": Shard(0), "bias": Shard(0)}
        spread = {
            name: distribute_tensor(case.inputs[name], mesh, [placement], src_data_rank=None)
            for name, placement in placements.items()
        }
        run = case.changed(**spread, vocab_group=group).run()
        assert {name: each.placements[0] for name, each in run.gradients.items()} == placements
        case.check(Run(run.outputs, {n: each.full_tensor() for n, each in run.gradients.items()}))

    with pytest.raises(ValueError, match=r"weight: got a DTensor, want .* vocab_group"):
        case.changed(weight=spread["weight"]).run()
    for placement in (Shard(1), Replicate()):
        weight = DTensor.from_local(case.inputs["weight"], mesh, [placement])
        with pytest.raises(ValueError, match=r"weight: .*, want Shard\(0\) over vocab_group alone"):
            case.changed(weight=weight, vocab_group=group).run()


def test_dtensors(ranks):
    ranks(dtensors)


def fsdp2(group, device):
    from torch.distributed.fsdp import fully_shard

    head = torch.nn.Linear(24, 131, bias=False, device=device)
    fully_shard(head, mesh=DeviceMesh.from_group(group, device))
    batch = plain_logprobs(seed=group.rank()).to(device, torch.float32).inputs
    ids = torch.zeros_like(batch["ids"])
    for weight in (head.weight, head.weight.to_local()):
        with pytest.raises(ValueError, match=r"hidden: got .* under FSDP or DDP each rank has its"):
            logprobs(batch["hidden"], weight, ids, vocab_group=group)


def test_an_fsdp2_weight_never_passes(ranks):
    ranks(fsdp2)


def elsewhere(group, device, address):
    case = sharded(plain_logprobs().to(device, torch.float32), (65, 66), group)
    with contextlib.ExitStack() as stack:
        if group.rank() == 1:
            stack.enter_context(lossd.connect(address))
        with pytest.raises(ValueError, match="vocab_group: got one with a server"):
            case.run()
    with pytest.raises(ValueError, match="vocab_group: got one within `submit`"):
        lossd.torch.submit(case.call, case.inputs).result()


def test_a_server_and_a_background_thread_are_refused(pools, shared_server):
    pools["cpu"].run(2, elsewhere, shared_server("cpu").address)


def test_only_a_process_group_is_taken():
    with pytest.raises(ValueError, match=r"vocab_group: got str, want a torch.distributed.Process"):
        plain_logprobs(vocab_group="tp").run()
