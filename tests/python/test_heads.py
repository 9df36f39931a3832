"""Named heads, and the cache of plain weights."""

import dataclasses
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lossd
import lossd.torch
from cases import WITHOUT_HEAD, Run, assert_close, flatten
from draws import NAMES, Sizes, draw, plain_grpo, plain_logprobs
from servers import Server

BIASES = {
    "lin_weight": "bias",
    "weight": "bias",
    "ref_weight": "ref_bias",
    "student_weight": "student_bias",
    "teacher_weight": "teacher_bias",
}


def frozen(case):
    return dataclasses.replace(case, trained=case.trained[:1])


@pytest.mark.filterwarnings("ignore:.*padded with zeros")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITHOUT_HEAD])
def test_a_handle_goes_wherever_a_weight_goes(name, device, client):
    for seed in range(3):
        case = frozen(draw(name, seed).to(device, torch.float32))
        handles = {}
        for weight, bias in BIASES.items():
            if case.inputs.get(weight) is not None:
                handles[weight] = client.put_head(
                    weight, case.inputs[weight], case.inputs.get(bias)
                )
                handles |= {bias: None} if bias in case.inputs else {}
        case.check(case.run(lambda inputs: case.call(inputs | handles)))  # noqa: B023


def test_the_weight_never_travels_again(device, forced_client):
    case = frozen(plain_logprobs(0, Sizes(1, 3, 64, 5000)).to(device, torch.bfloat16))
    forced_client.put_head("once", case.inputs["weight"])
    before = forced_client.traffic.sent
    head = forced_client.head("once")
    case.check(case.run(lambda inputs: case.call(inputs | {"weight": head})))
    assert forced_client.traffic.sent - before < 1000
    assert (head.shape, head.dtype, head.has_bias) == ((5000, 64), torch.bfloat16, False)


def test_a_head_is_converted_as_a_weight_would_be(device, client):
    case = frozen(plain_logprobs().to(device, torch.float32))
    weight = case.inputs["weight"].bfloat16()
    head = client.put_head("narrow", weight)
    assert torch.equal(*(case.call(case.inputs | {"weight": w}).logp for w in (weight, head)))
    head = client.put_head("wide", case.inputs["weight"])
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(
            case.call(case.inputs | {"weight": head}).logp, case.call(case.inputs).logp
        )


def test_a_head_brings_its_scale_and_softcap(device, client):
    case = frozen(
        plain_logprobs(logit_scale=0.5, softcap=2.0, temperature=0.7).to(device, torch.float32)
    )
    head = client.put_head("capped", case.inputs["weight"], logit_scale=0.5, softcap=2)

    def call(inputs, **options):
        return lossd.torch.logprobs(**inputs | {"weight": head}, temperature=0.7, **options)

    case.check(case.run(call))
    case.check(case.run(lambda inputs: call(inputs, logit_scale=0.5, softcap=2.0)))
    with pytest.raises(ValueError, match="softcap: got 30, want none or the 2 of head 'capped'"):
        call(case.inputs, softcap=30.0)


@pytest.mark.parametrize("named", ["lin_weight", "ref_weight"])
def test_policy_and_reference_each_use_their_own_scale(named, device, client):
    case = plain_grpo(temperature=0.7).to(device, torch.float32)
    inputs = case.inputs | {"bias": None, "ref_per_token_logps": None}
    inputs |= {"ref_input": inputs["_input"].flip(-1), "ref_weight": inputs["lin_weight"].flip(0)}
    head = client.put_head("scaled", inputs[named], logit_scale=0.5)
    got, want = (flatten(case.call(inputs | {named: w})) for w in (head, inputs[named] / 2))
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs)


def test_a_teacher_uses_its_own_scale_and_softcap(device, client):
    x, w, teacher_x, teacher_w = (torch.randn(n, 16, device=device) for n in (9, 40, 9, 40))
    head = client.put_head("teacher", teacher_w, logit_scale=0.5, softcap=3.0)
    want = lossd.torch.divergence(
        x, w, teacher_x, teacher_w, teacher_logit_scale=0.5, teacher_softcap=3.0
    )
    assert_close(lossd.torch.divergence(x, w, teacher_x, head).divergence, want.divergence)
    assert_close(lossd.torch.FusedLinearJSD()(x, w, teacher_x, head, None), want.divergence.mean())
    labels = torch.zeros(9, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="student_weight: got head 'teacher', want one without"):
        lossd.torch.FusedLinearJSDLoss()(teacher_x, head, x, w, labels)


def test_running_steps_keep_their_version(device, own_client):
    case = frozen(plain_logprobs().to(device, torch.float32))
    head = own_client.put_head("policy", case.inputs["weight"])
    inputs = case.leaves()
    outputs = flatten(case.call(inputs | {"weight": head}))
    newer = case.changed(weight=case.inputs["weight"].flip(0))
    assert (head.version, own_client.put_head("policy", newer.inputs["weight"]).version) == (1, 2)
    with pytest.warns(lossd.LossdWarning, match="has been replaced"):
        newer.check(newer.run(lambda inputs: newer.call(inputs | {"weight": head})))
    case.scalar(outputs).backward(retain_graph=True)
    case.check(Run(outputs, {"hidden": inputs["hidden"].grad}))
    with pytest.raises(lossd.Error, match="head 'policy' has been replaced"):
        case.scalar(outputs).backward()


def test_heads_outlive_their_client_until_they_are_dropped(own_client, device):
    case = frozen(plain_logprobs().to(device, torch.float32))
    with lossd.Client(own_client.address) as other:
        other.put_head("team/teacher-1.5", case.inputs["weight"])
    own_client.wait_for(leases=1)
    (head,) = own_client.heads()
    inputs = case.leaves()
    outputs = flatten(case.call(inputs | {"weight": head}))
    own_client.drop_head(head)
    case.scalar(outputs).backward()
    case.check(Run(outputs, {"hidden": inputs["hidden"].grad}))
    own_client.wait_for(heads=[])
    for use in (
        lambda: case.call(case.inputs | {"weight": head}),
        lambda: own_client.head(head.name),
        lambda: own_client.drop_head(head.name),
    ):
        with pytest.raises(lossd.Error, match=r"got 'team/teacher-1\.5'") as raised:
            use()
        assert raised.value.code == "not_found"


def test_a_head_that_a_restart_lost_is_named(tmp_path):
    address = f"unix:{tmp_path}/socket"
    case = plain_logprobs()
    with Server(listen=address) as first, lossd.connect(address) as client:
        head = client.put_head("teacher", case.inputs["weight"])
        first.stop(signal.SIGKILL)
        with (
            Server(listen=address),
            pytest.raises(lossd.Error, match=r"'teacher'.*lost in a restart"),
        ):
            case.call(case.inputs | {"weight": head})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a b"}, "name: got 'a b'"),
        ({"name": "x" * 129}, "want 1 to 128"),
        ({"name": 3}, "name: got int"),
        ({"weight": torch.ones(6)}, r"want a whole \[V, H\]"),
        ({"weight": torch.ones(0, 2)}, r"want a whole \[V, H\]"),
        ({"weight": torch.ones(3, 2, dtype=torch.int8)}, "got int8"),
        ({"weight": torch.nn.Linear(2, 3)}, "the module Linear"),
        ({"bias": torch.ones(2)}, r"bias: got float32 \[2\], want \[3\]"),
        ({"softcap": 0.0}, "softcap: got 0"),
        ({"logit_scale": float("inf")}, "logit_scale: got inf"),
    ],
)
def test_a_bad_head_is_refused(arguments, message, shared_server):
    with (
        lossd.connect(shared_server("cpu").address) as client,
        pytest.raises(ValueError, match=message),
    ):
        client.put_head(**{"name": "bad", "weight": torch.ones(3, 2)} | arguments)


def test_a_handle_is_refused_where_it_makes_no_sense(shared_server):
    hidden, ids = torch.ones(1, 2), torch.tensor([0])
    with lossd.connect(shared_server("cpu").address) as client:
        head = client.put_head("biased", torch.ones(3, 2), torch.ones(3))
        with pytest.raises(ValueError, match="bias: got a tensor, want none, as head 'biased'"):
            lossd.torch.logprobs(hidden, head, ids, bias=torch.ones(3))
        with pytest.raises(ValueError, match="hidden: got Head, want a tensor"):
            lossd.torch.logprobs(head, head, ids)
    with pytest.raises(ValueError, match="client: got a closed one"):
        lossd.torch.logprobs(hidden, head, ids)


def test_the_cache_evicts_what_no_step_pins(device):
    cases = [plain_logprobs(seed).to(device, torch.float32) for seed in range(4)]
    limit = 2 * cases[0].inputs["weight"].nbytes
    with (
        Server("--cache", str(limit), device=device) as server,
        lossd.connect(server.address) as client,
    ):

        def versions():
            return sorted(head["version"] for head in client.status()["heads"])

        inputs = cases[0].leaves()
        outputs = flatten(cases[0].call(inputs))
        for case in cases[1:]:
            case.check()
            assert client.status()["cache_bytes"] <= limit
        assert versions() == [1, 4]
        cases[0].scalar(outputs).backward()
        cases[0].check(Run(outputs, {name: inputs[name].grad for name in cases[0].trained}))
        cases[1].check()
        assert versions() == [4, 5]
        cases[1].check()
        status = client.status()
        assert [status[f"cache_{key}"] for key in ("hits", "misses", "evictions")] == [1, 5, 3]


def test_weights_larger_than_the_cache_still_work():
    with Server("--cache", "1") as server, lossd.connect(server.address):
        case = draw("FusedLinearDPOLoss")
        for factor in (1, 1, 0.5):
            case.changed(lin_weight=case.inputs["lin_weight"] * factor).check()


def test_ranks_with_the_same_weight_upload_it_once(device, transport, own_client):
    weight = torch.randn(30_000, 256, device=device)
    hidden = torch.randn(2, 256, device=device)
    ranks = [lossd.Client(own_client.address, transport=transport) for _ in range(4)]
    # A handle sends its call to its own client.
    teachers = [rank.put_head("tiny", torch.ones(30_000, 1, device=device)) for rank in ranks]
    before = sum(rank.traffic.sent for rank in ranks)
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda t: lossd.torch.divergence(hidden, weight, hidden[:, :1], t), teachers)
        )
    assert weight.nbytes < sum(rank.traffic.sent for rank in ranks) - before < 1.01 * weight.nbytes
    assert all(torch.equal(each.divergence, results[0].divergence) for each in results)
