"""Losses within the graph of torch.compile(fullgraph=True), held to the same call outside it."""

import functools
import gc

import pytest
import torch

import lossd
import lossd.torch
import sets
from cases import assert_close, flatten
from draws import NAMES, Sizes, draw, plain_logprobs
from lossd.torch import FusedLinearCrossEntropyLoss, _operators, logprobs
from shards import drawn
from test_adapted import split as with_adapters


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def whole(function, **settings):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | settings)


def function_of(case):
    target = getattr(lossd.torch, case.name)
    is_class = isinstance(target, type)
    loss = target(**case.options) if is_class else functools.partial(target, **case.options)
    return lambda inputs: loss(**inputs)


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_every_loss_gives_the_same_bits(name):
    case = draw(name)
    assert_same_bits(vars(case.run(whole(function_of(case)))), vars(case.run()))


@pytest.mark.parametrize("name", ["logprobs", "FusedLinearCPOLoss"])
def test_one_graph_serves_all_sizes(name):
    """Copies of the outputs are made by the sizes that the graph believes them to have."""
    case = draw(name, 1, Sizes(4, 7, 24, 131))
    function = function_of(case)

    def copied(inputs):
        return [out.new_zeros(out.shape) + out for out in flatten(function(inputs))]

    compiled = whole(copied, dynamic=True)
    case.run(compiled)
    other = draw(name, 1, Sizes(6, 11, 24, 131))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(vars(other.run(compiled)), vars(other.run(copied)))


def test_sets_of_tokens(monkeypatch):
    case = sets.draw(sets.FEATURES, 3, "cpu", torch.float32)
    want = case.run()
    monkeypatch.setattr(lossd.torch, "logprobs", whole(logprobs))
    assert_same_bits(case.run(), want)


def test_adapters_and_packed_sequences():
    case = drawn("FusedLinearDPOLoss", 0, "flat").shard(0)
    function = function_of(case)

    def adapted(inputs):
        return function(with_adapters(inputs, 8))

    assert_same_bits(vars(case.run(whole(adapted))), vars(case.run(adapted)))


def test_autocast_and_no_grad(device, route):
    case = plain_logprobs().to(device, torch.float32)

    def cast(inputs):
        with torch.autocast(device, torch.bfloat16):
            return logprobs(**inputs)

    compiled, want = whole(cast), case.run(cast)
    assert not torch.equal(want.gradients["weight"], case.run().gradients["weight"])
    assert_same_bits(vars(case.run(compiled)), vars(want))
    with torch.no_grad(), lossd.torch.execution() as trace:
        assert_close(compiled(case.leaves()).logp, want.outputs[0])
    assert [report.plan for report in trace.forward] == ["direct"]


def test_an_option_may_change():
    loss = FusedLinearCrossEntropyLoss()
    hidden, weight, ids, *_ = plain_logprobs().inputs.values()
    arguments = weight, hidden[0], ids[0]
    compiled = whole(lambda *given: loss(*given))
    for loss.label_smoothing in (0.0, 0.1, 0.2):
        assert_same_bits(compiled(*arguments), loss(*arguments))


def test_a_step_lasts_as_long_as_its_graph():
    case = plain_logprobs()
    compiled = whole(function_of(case))
    inputs = case.leaves()
    first, second = compiled(inputs).logp, compiled(inputs).logp
    assert len(_operators._steps) == 2
    del first
    gc.collect()
    assert len(_operators._steps) == 1
    case.scalar([second]).backward()
    assert not _operators._steps
    assert_same_bits(inputs["weight"].grad, case.run().gradients["weight"])


def test_bad_values_and_warnings_reach_the_caller():
    case = plain_logprobs()
    with pytest.raises(lossd.InvalidArgumentError, match=r"ids\[0, 0\]: got 131"):
        case.changed(ids=torch.full((4, 9), 131)).run(whole(function_of(case)))
    case = draw("FusedLinearDPOLoss").changed(use_ref_model=False)
    with pytest.warns(lossd.LossdWarning, match="dpo: ref_input.* unread"):
        case.run(whole(function_of(case)))


def test_a_named_head_and_a_sum_on_the_server_end_the_graph(client, device):
    case = plain_logprobs().to(device, torch.float32)
    want, inputs = case.run(), case.leaves()
    compiled = torch.compile(function_of(case), backend="aot_eager")
    head = client.put_head("compiled", inputs["weight"])
    assert_close(compiled(inputs | {"weight": head}).logp, want.outputs[0])
    client.drop_head("compiled")
    compiled(inputs)  # This one stays in the graph.
    with client.accumulate(inputs["weight"]):
        case.scalar([compiled(inputs).logp]).backward()
    assert not inputs["weight"].grad.any()
    case.scalar([compiled(inputs).logp]).backward()
    assert_close(inputs["weight"].grad, 2 * want.gradients["weight"])
