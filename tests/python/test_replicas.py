"""A client with several addresses: which server it takes, and what survives a move."""

import collections
import contextlib
import dataclasses
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lossd
from cases import Run, flatten
from draws import plain_grpo, plain_logprobs
from lossd._command import LOAD_PROGRAM
from servers import Server, run_lossd


class Fleet(list):
    """Servers on sockets, so that one can come back at its address."""

    def __init__(self, stack, addresses):
        self.stack, self.addresses = stack, addresses
        super().__init__(map(self.start, addresses))

    def start(self, address):
        return self.stack.enter_context(Server("--drain-seconds=0.5", listen=address))

    def kill(self, index):
        self[index].stop(signal.SIGKILL)

    def revive(self, index):
        self[index] = self.start(self.addresses[index])

    def each(self, key):
        values = []
        for address in self.addresses:
            with lossd.Client(address) as client:
                values.append(client.status()[key])
        return values


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, [f"unix:{tmp_path}/{name}" for name in "abc"])


def with_head(case, head):
    case = dataclasses.replace(case, trained=case.trained[:1])
    case.check(case.run(lambda inputs: case.call(inputs | {"weight": head})))


def flipped(case):
    return case.changed(weight=case.inputs["weight"].flip(0))


def test_a_trainer_stays_on_one_replica(fleet):
    with lossd.connect(fleet.addresses, rank=1) as client:
        for seed in range(4):
            plain_grpo(seed).check()
        assert (client.address, client.replica) == (",".join(fleet.addresses), fleet.addresses[1])
    assert fleet.each("forwards") == [0, 4, 0]


def test_ranks_are_spread_evenly_before_and_after_a_failure(fleet):
    ranks = [lossd.Client(fleet.addresses, rank=rank) for rank in range(6)]
    assert [rank.replica for rank in ranks] == 2 * fleet.addresses
    fleet.kill(0)
    for rank in ranks:
        rank.status()
    counts = collections.Counter(rank.replica for rank in ranks)
    assert counts == dict.fromkeys(fleet.addresses[1:], 3)


def test_the_rank_and_the_addresses_come_from_the_environment(fleet, monkeypatch):
    monkeypatch.setenv("LOSSD_ADDRESS", ", ".join(fleet.addresses))
    monkeypatch.setenv("RANK", "5")
    plain_grpo().check()
    assert fleet.each("forwards") == [0, 0, 1]


def test_the_process_groups_rank_comes_first(fleet, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert lossd.Client(fleet.addresses).replica == fleet.addresses[0]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_an_open_step_moves_and_the_client_does_not_go_back(how, transport, fleet):
    case = plain_grpo()
    with lossd.connect(fleet.addresses, transport=transport) as client:
        inputs = case.leaves()
        outputs = flatten(case.call(inputs))
        fleet[0].stop(how)
        case.scalar(outputs).backward()
        case.check(Run(outputs, {name: inputs[name].grad for name in case.trained}))
        fleet.revive(0)
        case.check()
        assert (client.replica, client.transport) == (fleet.addresses[1], transport)
    assert fleet.each("forwards") == [0, 2, 0]


def test_calls_under_way_in_several_threads_move_together(fleet):
    with lossd.connect(fleet.addresses), ThreadPoolExecutor(4) as pool:
        checks = [pool.submit(plain_grpo(seed).check) for seed in range(60)]
        checks[8].result()
        fleet.kill(0)
        for check in checks:
            check.result()


def test_replicas_that_are_down_are_passed_over_and_all_are_named(fleet):
    fleet.kill(0)
    fleet.kill(1)
    assert lossd.Client(fleet.addresses).replica == fleet.addresses[2]
    fleet.kill(2)
    with pytest.raises(lossd.Error, match="no replica can be used") as raised:
        lossd.Client(fleet.addresses)
    assert raised.value.code == "unavailable"
    assert all(address in str(raised.value) for address in fleet.addresses)


def test_a_replica_that_hangs_or_is_full_is_passed_over(fleet):
    fleet[0].pause()
    with Server("--max-leases", "1") as full, lossd.Client(full.address):
        client = lossd.Client([fleet.addresses[0], full.address, fleet.addresses[1]])
        assert client.replica == fleet.addresses[1]


def test_a_refused_call_does_not_move_the_client(fleet):
    with lossd.connect(fleet.addresses) as client:
        with pytest.raises(lossd.Error, match="got 'absent'"):
            client.head("absent")
        assert client.replica == fleet.addresses[0]


def test_a_head_is_put_on_every_replica_once_and_dropped_from_all(fleet):
    case = plain_logprobs()
    for rank in range(3):
        lossd.Client(fleet.addresses, rank=rank).put_head("teacher", case.inputs["weight"])
    assert [head["version"] for (head,) in fleet.each("heads")] == [1, 2, 2]
    with lossd.connect(fleet.addresses) as client:
        head = client.head("teacher")
        fleet.kill(0)
        with_head(case, head)
        # On its new replica too, a handle follows the name.
        lossd.Client(client.replica).put_head("teacher", flipped(case).inputs["weight"])
        with pytest.warns(lossd.LossdWarning, match="has been replaced"):
            with_head(flipped(case), head)
        fleet.revive(0)
        client.drop_head(head)
    assert fleet.each("heads") == [[], [], []]


@pytest.mark.parametrize("other", ["weight", "logit_scale"])
def test_another_head_of_the_same_name_and_version_is_refused(other, fleet):
    case = plain_logprobs()
    same = {"name": "teacher", "weight": case.inputs["weight"]}
    differs = {other: flipped(case).inputs["weight"] if other == "weight" else 2.0}
    assert lossd.Client(fleet.addresses[0]).put_head(**same).version == 1
    assert lossd.Client(fleet.addresses[1]).put_head(**same | differs).version == 1
    with lossd.connect(fleet.addresses[:2]) as client:
        head = client.head("teacher")
        hidden = case.leaves()["hidden"]
        open_step = case.call(case.inputs | {"hidden": hidden, "weight": head}).logp.sum()
        fleet.kill(0)
        with pytest.raises(lossd.Error, match="head 'teacher' has been replaced"):
            open_step.backward()
        assert hidden.grad is None
        for handle in (head, client.head("teacher"), *client.heads()):
            with pytest.raises(lossd.Error, match=r"has moved from .*'teacher' is not the one"):
                with_head(case, handle)
        with pytest.warns(lossd.LossdWarning, match=f"did not reach {fleet.addresses[0]}"):
            client.put_head(**same)
        with_head(case, head)


def test_a_replica_that_missed_an_update_is_not_trusted(fleet):
    case = plain_logprobs()
    with lossd.connect(fleet.addresses) as client:
        head = client.put_head("reference", case.inputs["weight"])
        lossd.Client(client.replica).put_head("reference", flipped(case).inputs["weight"])
        with pytest.warns(lossd.LossdWarning, match="has been replaced"):
            with_head(flipped(case), head)
        fleet.kill(0)
        with pytest.raises(lossd.Error, match="is not the one") as raised:
            with_head(case, head)
        assert raised.value.code == "failed_precondition"


def test_a_sum_does_not_move(fleet):
    case = plain_logprobs()
    weight = case.inputs["weight"].clone().requires_grad_()

    def micro_batch():
        case.call(case.inputs | {"weight": weight}).logp.sum().backward()

    def step():
        weight.grad = None
        with client.accumulate(weight):
            micro_batch()
        yield
        micro_batch()

    with lossd.connect(fleet.addresses) as client:
        list(step())
        want = weight.grad
        cut_short = step()
        next(cut_short)
        fleet.kill(0)
        with pytest.raises(lossd.Error, match="the sum of 1 gradients was lost"):
            next(cut_short)
        list(step())
        assert torch.equal(weight.grad, want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "a:1,,b:2"}, "address: got 'a:1,,b:2'"),
        ({"address": []}, "address: got nothing"),
        ({"address": [1]}, r"address: got \[1\]"),
        ({"rank": -1}, "rank: got -1"),
        ({"rank": "0"}, "rank: got '0'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        lossd.connect(**arguments)


def test_the_commands_take_a_list(fleet):
    addresses = ",".join(fleet.addresses)
    flags = ["--tokens=8", "--hidden=8", "--vocab=16", "--duration=0.1", "--device=cpu"]
    command = [LOAD_PROGRAM, "--address", addresses, "--concurrency=3", "--json=-", *flags]
    assert json.loads(subprocess.check_output(command))["errors"] == 0
    assert all(fleet.each("forwards"))
    assert run_lossd("status", addresses).stdout.count("forwards") == 3
    assert run_lossd("heads", "list", "--address", addresses).stdout.count("unix:") == 3
    fleet.kill(0)
    shown = run_lossd("status", addresses)
    assert (shown.returncode, shown.stdout.count("forwards")) == (1, 2)
    assert f"{fleet.addresses[0]} does not answer" in shown.stdout
