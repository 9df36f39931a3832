"""`cu_seqlens`: packed sequences against the float64 reference on the same sequences, padded."""

import re

import pytest
import torch

import lossd
import lossd.torch
from cases import DTYPES
from draws import Sizes, draw, plain_grpo
from plans import PLANS
from shards import GRPO, PREFERENCES, drawn, seeded, split, with_support


def check(whole):
    whole.check(whole.joined([whole.shard(0).run()]))


@pytest.mark.parametrize(("name", "seed"), seeded(grpo=16, each=3))
def test_packed_rows_match_float64_under_every_plan(name, seed, device):
    dtype = list(DTYPES.values())[seed % 3]
    whole = drawn(name, seed, ("packed", "flat")[seed % 2]).to(device, dtype)
    for plan in PLANS:
        with lossd.torch.execution(plan=plan, max_rows=7, max_columns=45) as trace:
            check(whole)
        assert trace.forward[0].plan == plan


@pytest.mark.parametrize(("name", "seed"), seeded(grpo=3, each=1))
def test_packed_rows_match_float64_through_a_server(name, seed, device, client):
    check(drawn(name, 50 + seed, "flat").to(device, torch.float32))


@pytest.mark.parametrize("name", [GRPO, PREFERENCES[0]])
def test_packed_rows_under_a_frozen_head(name, device):
    whole = drawn(name, 1, "packed").to(device, torch.float32)
    whole.trained = ("_input",)
    with lossd.torch.execution(plan="frozen_head", max_rows=7):
        check(whole)


@pytest.mark.parametrize("layout", ["packed", "flat"])
def test_packed_rows_with_support_ids(layout, device, route):
    case = with_support(plain_grpo(importance_sampling_level="sequence"))
    check(split(case, layout).to(device, torch.float32))


@pytest.mark.parametrize("name", [GRPO, *PREFERENCES])
def test_no_rows_at_all_are_as_sequences_of_no_length(name, device, route):
    whole = split(draw(name, 1), "empty padded", "empty flat", "padded").to(device, torch.float32)
    padded, packed = (whole.shard(rank).run() for rank in range(2))
    torch.testing.assert_close(packed.outputs, padded.outputs, rtol=0, atol=0)
    assert packed.gradients["_input"].shape == (0, whole.inputs["_input"].shape[-1])
    assert not packed.gradients["lin_weight"].any()


def test_with_as_many_rows_as_sequences_a_vector_is_by_sequence_and_a_row_by_token():
    def loss(advantages):
        return lossd.torch.FusedLinearGRPOLoss(beta=0, loss_type="bnpo")(
            torch.ones(2, 4),
            torch.ones(5, 4),
            torch.tensor([0, 1]),
            torch.ones(2),
            torch.tensor(advantages),
            cu_seqlens=torch.tensor([0, 2, 2]),
        )[0]

    assert loss([1.0, 5.0]) == -1
    assert loss([[1.0, 5.0]]) == -3


def test_a_bad_token_is_named_by_its_place_in_its_sequence():
    case = split(plain_grpo(), "flat").shard(0)
    at = case.inputs["cu_seqlens"][2] + 1
    case.inputs["old_per_token_logps"][at] = -40
    with pytest.warns(lossd.BadStepWarning, match="at sequence 2, position 1, "):
        case.run()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 4, 12], "cu_seqlens[0]: got 1, want 0"),
        ([0, 5, 4, 9, 12], "cu_seqlens[2]: got 4, want at least 5"),
        ([0, 4, 11], "cu_seqlens[2]: got 11, want 12, the number of packed rows"),
        ([0, 4, 13], "cu_seqlens[2]: got 13, want 12"),
        ([0.0, 4.0, 12.0], "cu_seqlens.dtype: got float32, want an integer type"),
        ([[0, 4, 12]], "cu_seqlens.shape: got [1, 3], want [B + 1]"),
        ([], "cu_seqlens.shape: got [0], want [B + 1]"),
        ([0, 4, 8, 12], "cu_seqlens: got 3 sequences, want an even number"),
    ],
)
def test_bad_offsets_are_refused(offsets, message, route, device):
    case = draw(PREFERENCES[1], 0, Sizes(1, 12, 8, 70))
    case.inputs["cu_seqlens"] = torch.tensor(offsets)
    with pytest.raises(ValueError, match=re.escape(message)):
        case.to(device, torch.float32).run()


def test_padded_rows_with_offsets_are_refused():
    case = plain_grpo()
    case.inputs["cu_seqlens"] = torch.arange(5) * 9
    with pytest.raises(ValueError, match=re.escape("got [4, 9, 24], want [N, H] or [1, N, H]")):
        case.run()
