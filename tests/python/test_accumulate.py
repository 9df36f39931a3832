"""Weight gradients that are summed on the server."""

import contextlib
import copy
import signal

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lossd
import lossd.torch
from cases import relative_error
from servers import Server

VOCAB, WIDTH = 3001, 32


class Model(torch.nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(VOCAB, WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCAB)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, seed, plain=False):
        ids = torch.randint(VOCAB, (2, 7), generator=torch.Generator().manual_seed(seed))
        ids = ids.to(self.head.weight.device)
        hidden = self.embedding(ids[0]) / 4
        scale = 1 + seed % 3
        if plain:
            return scale * torch.nn.functional.cross_entropy(self.head(hidden), ids[1])
        loss = lossd.torch.FusedLinearCrossEntropyLoss()
        return scale * loss(self.head.weight, hidden, ids[1], self.head.bias)


def assert_sum_of(model, seeds, bound=1e-5, scale=1.0):
    exact = copy.deepcopy(model).double()
    exact.zero_grad()
    sum(exact(seed, plain=True) for seed in seeds).backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, scale * theirs.grad) < bound


def accumulate(client, model, seeds):
    with client.accumulate(model.head.weight):
        for seed in seeds:
            model(seed).backward()


@pytest.mark.parametrize("tied", [False, True])
def test_the_weight_and_its_gradient_each_travel_once(tied, device, forced_client):
    model = Model(tied).to(device)
    size = model.head.weight.nbytes
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        model.head.weight.data += torch.rand(()).item() * 1e-3
        before = forced_client.traffic
        accumulate(forced_client, model, range(15))
        model(15).backward()
        bias = 16 * model.head.bias.nbytes
        for now, then in zip(forced_client.traffic, before, strict=True):
            assert now - then - bias < 1.1 * size
        assert forced_client.traffic.received - before.received > size
        assert_sum_of(model, range(16))
        assert forced_client.status()["accumulators"] == 0
        optimiser.step()
        optimiser.zero_grad(set_to_none=step == 0)


def test_the_sum_is_rounded_once(device, client):
    model = Model().to(device, torch.bfloat16)
    accumulate(client, model, [1] * 299)
    model(1).backward()
    exact = copy.deepcopy(model).double()
    exact.zero_grad()
    (300 * exact(1, plain=True)).backward()
    assert relative_error(model.head.weight.grad, exact.head.weight.grad) < 5e-3


def test_blocks_may_be_entered_for_each_micro_batch(device, client):
    model = Model().to(device)
    for seed in range(3):
        with client.accumulate(model.head.weight):
            (model(seed) + model(seed + 10)).backward()
    (model(3) + model(13)).backward()
    assert_sum_of(model, [0, 1, 2, 3, 10, 11, 12, 13])


def test_a_step_is_summed_only_if_both_its_passes_are_inside(device, client):
    model = Model().to(device)
    early = model(0)
    with client.accumulate(model.head.weight):
        model(1).backward()
        late = model(2)
        early.backward()
        assert_sum_of(model, range(2))
    late.backward()
    assert_sum_of(model, range(3))


def test_gradients_that_do_not_go_to_the_weight_leave_the_sum_alone(device, client):
    model = Model().to(device)
    (want,) = torch.autograd.grad(model(5), model.head.weight)
    with client.accumulate(model.head.weight):
        model(0).backward()
        assert torch.equal(torch.autograd.grad(model(5), model.head.weight)[0], want)
        torch.autograd.grad(model(6), model.embedding.weight)
    torch.autograd.grad(model(7), model.embedding.weight)
    model(1).backward()
    assert_sum_of(model, range(2))


def test_an_optimiser_does_not_step_without_the_sum(device, client):
    model = Model().to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=1)
    before = model.head.weight.clone()
    accumulate(client, model, range(2))
    with pytest.raises(lossd.Error, match=r"sum of 2 gradients .* when the optimiser took its"):
        optimiser.step()
    assert torch.equal(model.head.weight, before)
    optimiser.zero_grad()
    accumulate(client, model, [5])
    optimiser.step(lambda: (model(6).backward(), assert_sum_of(model, [5, 6])))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("how", ["none", "zeros", "clip"])
def test_a_sum_that_was_never_collected_raises(how, tied, device, client):
    model = Model(tied).to(device)
    accumulate(client, model, range(2))
    if how == "clip":
        model.head.weight.grad.data += 1
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    else:
        model.zero_grad(set_to_none=how == "none")
    with pytest.raises(
        lossd.Error, match=r"still on the server when its \.grad was cleared or changed"
    ):
        model(2)
    model.zero_grad()
    model(3).backward()
    assert_sum_of(model, [3])


def test_a_weight_that_changed_under_its_sum_raises(device, client):
    model = Model().to(device)
    accumulate(client, model, range(2))
    model.head.weight.data += 0.01
    with pytest.raises(lossd.Error, match="the weight changed before it was collected"):
        model(2).backward()


def test_closing_the_client_on_a_sum_raises(shared_server):
    client = lossd.connect(shared_server("cpu").address)
    accumulate(client, Model(), range(2))
    with pytest.raises(lossd.Error, match="when the client was closed"):
        client.close()


def test_a_sum_that_a_restart_lost_raises_until_the_gradients_are_cleared(tmp_path):
    address = f"unix:{tmp_path}/socket"
    model = Model()
    with Server(listen=address) as first, lossd.connect(address) as client:
        accumulate(client, model, range(2))
        first.stop(signal.SIGKILL)
        with Server(listen=address):
            for _ in range(2):
                with pytest.raises(lossd.Error, match="the sum of 2 gradients was lost"):
                    model(2).backward()
            with pytest.raises(lossd.Error, match="was lost when the optimiser"):
                torch.optim.SGD(model.parameters()).step()
            model.zero_grad()
            accumulate(client, model, range(2))
            model(2).backward()
    assert_sum_of(model, range(3))


def test_a_backward_that_timed_out_spoils_the_sum():
    model = Model()
    with (
        Server() as server,
        lossd.connect(server.address, timeout=2) as client,
        client.accumulate(model.head.weight),
    ):
        model(0).backward()
        loss = model(1)
        server.pause()
        with pytest.raises(lossd.Error, match="did not answer in time"):
            loss.backward(retain_graph=True)
        server.resume()
        with pytest.raises(lossd.Error, match="was lost, as an earlier call failed"):
            loss.backward()


def test_what_cannot_be_summed_is_refused(shared_server):
    model = Model()
    with lossd.connect(shared_server("cpu").address) as client:
        for weight in (
            model.head.weight.detach(),
            model.head.weight * 2,
            model.head.bias,
            model.head,
        ):
            with pytest.raises(ValueError, match="weight: got"), client.accumulate(weight):
                pass
        with (
            pytest.warns(lossd.LossdWarning, match="no loss in the block"),
            client.accumulate(model.embedding.weight),
        ):
            model(0).backward()
        assert_sum_of(model, [0])


def _rank(rank, address, store):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    client = lossd.connect(address)
    for tied, views in ((True, False), (True, True), (False, True)):
        model = Model(tied)
        parallel = DistributedDataParallel(model, gradient_as_bucket_view=views)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            for index in range(3):
                with contextlib.ExitStack() as stack:
                    if index < 2:
                        stack.enter_context(parallel.no_sync())
                        stack.enter_context(client.accumulate(model.head.weight))
                    parallel(3 * rank + index).backward()
            assert_sum_of(model, range(6), scale=0.5)
            optimiser.step()
            optimiser.zero_grad(set_to_none=step == 0)
    sharded = fully_shard(Model(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="under FSDP"), client.accumulate(sharded.head.weight):
        pass
    dist.destroy_process_group()


def test_two_ranks_of_ddp(shared_server, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, (shared_server("cpu").address, tmp_path / "store"), 2)
