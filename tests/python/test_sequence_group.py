"""`sequence_group` on Gloo ranks, and on two NCCL ranks, against float64 on the whole sequences."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lossd
import sequence_ranks as ranks
from cases import assert_close, relative_error
from conftest import needs_gpu
from draws import plain_grpo
from servers import free_port, wait_until

SIZES = {"cpu": (2, 3, 4), "cuda": (2,)}


@pytest.fixture(scope="module")
def worlds(shared_server, tmp_path_factory):
    """Gives all ranks' results for a device and a size. One start serves all sizes."""

    @functools.cache
    def start(device):
        folder = tmp_path_factory.mktemp("ranks")
        arguments = [folder, device, shared_server(device).address, *map(str, SIZES[device])]
        common = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        common |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
        processes = [
            # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
            subprocess.Popen(
                [sys.executable, ranks.__file__, str(rank), *arguments],
                env=common | {"NCCL_HOSTID": f"rank-{rank}"},
            )
            for rank in range(max(SIZES[device]))
        ]
        try:
            wait_until(
                lambda: any(codes := [p.poll() for p in processes]) or None not in codes, 400
            )
        finally:
            for process in processes:
                process.kill()
            codes = [process.wait() for process in processes]
        return folder, codes

    @functools.cache
    def results(device, size):
        folder, codes = start(device)
        assert not any(codes)
        paths = (folder / f"{size}-{rank}.pt" for rank in range(size))
        saved = [torch.load(path, "cpu", weights_only=False) for path in paths]
        return {key: [each[key] for each in saved] for key in saved[0]}

    return results


@dataclasses.dataclass
class World:
    device: str
    size: int
    results: dict

    def __call__(self, *key):
        """Each rank's result of a scenario."""
        for result in self.results[key]:
            if isinstance(result, Exception):
                raise result
        return self.results[key]

    def check(self, whole, *key):
        whole.check(whole.joined(self(*key)))


@pytest.fixture(
    params=[("cpu", 2), ("cpu", 3), pytest.param(("cuda", 2), marks=needs_gpu)],
    ids=lambda world: "{}-{}".format(*world),
)
def world(request, worlds):
    return World(*request.param, worlds(*request.param))


@pytest.fixture
def four(worlds):
    return World("cpu", 4, worlds("cpu", 4))


@pytest.mark.parametrize("index", range(len(ranks.DRAWS)))
def test_any_split_gives_the_outputs_and_gradients_of_the_whole(index, world):
    world.check(ranks.whole_of(index, world.size), "drawn", index)


@pytest.mark.parametrize("index", ranks.SERVED)
def test_ranks_may_be_served_or_in_process(index, world):
    world.check(ranks.whole_of(index, world.size), "drawn_and_served", index)


def test_support_ids(world):
    world.check(ranks.supported(world.size), "support")


def test_a_frozen_head(world):
    world.check(dataclasses.replace(ranks.gspo(world.size), trained=("_input",)), "frozen_head")


@pytest.mark.parametrize("by_token", [False, True])
def test_a_shape_that_is_both_by_token_and_by_sequence(by_token, world):
    world.check(ranks.one_token_each(world.size, by_token), "one_token_each", by_token)


def test_inference_mode(world):
    want = ranks.gspo(world.size).expected().outputs
    for outputs in world("evaluation"):
        assert_close(torch.stack(outputs), torch.stack(want))


def test_one_rank_alone_may_repeat_its_backward(world):
    for rank, passes in enumerate(world("second_backward")):
        assert len(passes) == 1 + rank
        for (gradient,) in passes:
            assert relative_error(gradient, world("counted")[rank].gradients["_input"]) < 1e-5


def test_weight_gradients_can_be_summed_on_a_server(world):
    want = 2 * ranks.gspo(world.size).expected().gradients["lin_weight"]
    assert relative_error(sum(world("summed")), want) < 5e-5


def test_a_servers_metrics_count_the_whole_step_once(world, shared_server):
    whole = ranks.gspo(world.size)
    with lossd.connect(shared_server(world.device).address) as client:
        runs = {run["name"]: run for run in client.status()["runs"]}
    run = runs[f"counted-{world.device}-{world.size}"]
    assert (run["steps"], run["tokens"]) == (1, whole.inputs["attention_mask"].sum())
    got = [run["latest"][name] for name in ("loss", "kl", "clip_ratio")]
    assert got == pytest.approx([value.item() for value in whole.expected().outputs], rel=1e-4)
    assert run["latest"]["entropy"] > 0


def test_a_bad_token_is_named_on_its_own_rank(world):
    for rank, messages in enumerate(world("outlier")):
        assert len(messages) == (rank == 1)
        assert all("at sequence 2, position 0, " in message for message in messages)


@pytest.mark.parametrize("fault", ranks.FAULTS)
def test_bad_input_on_one_rank_raises_on_all(fault, world):
    """The scenarios that ran after these show that the group is still in step."""
    errors = world.results["fault", fault]
    for error in errors:
        assert isinstance(error, lossd.InvalidArgumentError)
        assert ranks.FAULTS[fault][1] in str(error)
    assert f"on rank {world.size - 1} of the sequence group" in str(errors[0])


@pytest.mark.parametrize("given", [False, True])
def test_dapo_divides_by_a_groups_share_of_all_tokens(given, four):
    wholes = [ranks.replica(index) for index in range(2)]
    tokens = 90 if given else sum(int(whole.inputs["attention_mask"].sum()) for whole in wholes)
    for index, whole in enumerate(wholes):
        whole.inputs["num_items_in_batch"] = tokens / 2
        whole.check(whole.joined(four("replicas", given)[2 * index : 2 * index + 2]))


def test_a_rank_without_a_mask_still_joins_dapos_count(four):
    failed = [isinstance(result, ValueError) for result in four.results["bad_replica",]]
    assert failed == [False, False, True, True]


def test_anything_but_a_process_group_is_refused():
    with pytest.raises(ValueError, match="sequence_group: got list, want a torch"):
        plain_grpo(sequence_group=[0, 1]).run()


def test_the_example_gives_the_loss_and_gradient_of_whole_sequences():
    example = Path(__file__).resolve().parents[2] / "examples/split_sequences.py"
    # What torchrun sets, without a third process that imports PyTorch.
    common = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}

    def run(rank):
        env = common | {"RANK": str(rank)}
        return subprocess.check_output([sys.executable, example], env=env, text=True, timeout=200)

    with ThreadPoolExecutor(2) as pool:
        output, _ = pool.map(run, range(2))

    torch.manual_seed(0)
    hidden, weight = torch.randn(40, 64).double(), (torch.randn(1000, 64) / 8).double()
    ids, old = torch.randint(1000, (40,)), torch.randn(40) / 10 - 7.4
    logp = (hidden @ weight.requires_grad_().T).log_softmax(-1)[range(40), ids]
    ratio = torch.stack([part.mean() for part in (logp - old).split([5, 17, 9, 9])]).exp()
    gain = torch.tensor([1.0, -0.5, 0.25, -0.75])
    loss = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
    norm = torch.autograd.grad(loss, weight)[0].norm()
    assert norm > 0
    got = [
        float(word) for word in re.fullmatch(r"loss (\S+), gradient norm (\S+)\n", output).groups()
    ]
    assert got == pytest.approx([loss.item(), norm.item()], abs=2e-6)
