"""One rank of test_sequence_group.py: python sequence_ranks.py RANK FOLDER DEVICE ADDRESS SIZE...

It joins a world of each size in turn, and saves what each scenario gave or raised there.
"""

import contextlib
import dataclasses
import datetime
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import lossd
import lossd.torch
from cases import DTYPES, flatten
from draws import Sizes, plain_grpo
from shards import GRPO, PREFERENCES, drawn, seeded, split, with_support

LAYOUTS = {
    2: [
        ("padded", "padded"),
        ("packed", "flat"),
        ("flat", "padded"),
        ("empty padded", "packed"),
        ("padded", "empty flat"),
    ],
    3: [
        ("padded", "padded", "padded"),
        ("flat", "packed", "flat"),
        ("padded", "empty packed", "flat"),
        ("empty flat", "empty padded", "padded"),
    ],
}
DRAWS = seeded(grpo=20, each=4)
PLANS = ("auto", "keep", "keep_part", "recompute")
GSPO = {"importance_sampling_level": "sequence", "loss_type": "grpo"}


def whole_of(index, size):
    """One of DRAWS. Every fifth is in bf16."""
    name, seed = DRAWS[index]
    whole = drawn(name, seed, *LAYOUTS[size][index % len(LAYOUTS[size])])
    return whole.to("cpu", DTYPES["bf16" if index % 5 == 4 else "fp32"])


def gspo(size):
    return split(plain_grpo(**GSPO), *LAYOUTS[size][1])


def supported(size):
    return split(with_support(plain_grpo(**GSPO)), *LAYOUTS[size][1])


def one_token_each(size, by_token):
    """[B, 1] then fits both readings of the sampler's ratio, which vespo tells apart."""
    case = plain_grpo(0, Sizes(4, size, 24, 131), loss_type="vespo")
    ratios = torch.linspace(0.7, 1.3, 4 * size).view(4, size)
    case.inputs["attention_mask"][:] = 1
    case.inputs["vllm_is_ratio"] = ratios if by_token else ratios[:, :1]
    whole = split(case, *["padded"] * size)
    return dataclasses.replace(whole, owner=torch.arange(size).repeat(4, 1))


def with_input(name, change):
    return lambda case: case.changed(**{name: change(case.inputs[name])})


# What the last rank does to its shard, and what every rank's error must then say.
FAULTS = {
    "id": (with_input("selected_token_ids", lambda ids: ids + 131), "want a token id in [0, 131)"),
    "shape": (with_input("attention_mask", lambda mask: mask[..., 1:]), "attention_mask.shape"),
    "no tensor": (with_input("attention_mask", lambda mask: None), "attention_mask: got"),
    "no hidden": (lambda case: dataclasses.replace(case.changed(_input=3), trained=()), "_input"),
    "offsets": (with_input("cu_seqlens", lambda offsets: offsets + 1), "cu_seqlens[0]: got 1"),
    "advantages": (with_input("advantages", torch.neg), "advantages: got other values on rank"),
    "absent": (with_input("old_per_token_logps", lambda _: None), "logps: got nothing on rank"),
    "option": (lambda case: case.changed(epsilon_low=0.3), "epsilon_low: got another value on"),
    "sequences": (
        lambda case: case.changed(
            cu_seqlens=torch.cat([case.inputs["cu_seqlens"], case.inputs["cu_seqlens"][-1:]]),
            advantages=case.inputs["advantages"].new_ones(5),
        ),
        "sequences: got 5 on rank",
    ),
    "vocabulary": (
        lambda case: case.changed(
            lin_weight=case.inputs["lin_weight"].repeat(2, 1), bias=case.inputs["bias"].repeat(2)
        ),
        "lin_weight.shape: got [262, 24] on rank",
    ),
}


class Scenarios:
    def __init__(self, device, address):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device, self.address = device, address

    def shard(self, whole, group=None):
        group = group or dist.group.WORLD
        case = whole.shard(group.rank()).to(self.device, whole.inputs["_input"].dtype)
        return case.changed(sequence_group=group)

    def served(self, run):
        """Rank 0 stays in process."""
        connect = lossd.connect if self.rank > 0 else lambda *_, **__: contextlib.nullcontext()
        return connect(self.address, run=f"{run}-{self.device}-{self.size}")

    def drawn(self, index):
        with lossd.torch.execution(plan=PLANS[index % 4], max_rows=7, max_columns=45):
            return self.shard(whole_of(index, self.size)).run()

    def drawn_and_served(self, index):
        with self.served("drawn"):
            return self.shard(whole_of(index, self.size)).run()

    def counted(self):
        with self.served("counted"):
            return self.shard(gspo(self.size)).run()

    def support(self):
        return self.shard(supported(self.size)).run()

    def frozen_head(self):
        with lossd.torch.execution(plan="frozen_head"):
            return dataclasses.replace(self.shard(gspo(self.size)), trained=("_input",)).run()

    def one_token_each(self, by_token):
        return self.shard(one_token_each(self.size, by_token)).run()

    def evaluation(self):
        case = self.shard(gspo(self.size))
        with torch.inference_mode():
            return flatten(case.call(case.inputs))

    def second_backward(self):
        """On a server this repeats the rank's Forward, which must involve no other rank."""
        case = self.shard(gspo(self.size))
        inputs = case.leaves()
        with self.served("again"):
            loss, _ = case.call(inputs)
            passes = range(1 + self.rank)
            return [torch.autograd.grad(loss, inputs["_input"], retain_graph=True) for _ in passes]

    def summed(self):
        """The weight's gradient of two micro-batches, the first of them summed on the server."""
        case = self.shard(gspo(self.size))
        inputs = case.leaves()
        with lossd.connect(self.address) as client:
            with client.accumulate(inputs["lin_weight"]):
                case.call(inputs)[0].backward()
            assert client.status()["accumulators"] > 0
            case.call(inputs)[0].backward()
        return inputs["lin_weight"].grad

    def outlier(self):
        case = self.shard(gspo(self.size))
        if self.rank == 1:
            case.inputs["old_per_token_logps"].view(-1)[case.inputs["cu_seqlens"][2]] = -40
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", lossd.BadStepWarning)
            case.run()
        return [str(each.message) for each in caught]

    def fault(self, name):
        case = self.shard(gspo(self.size)).changed(loss_type="dapo")
        return (FAULTS[name][0](case) if self.rank == self.size - 1 else case).run()

    def of_two_or_three(self):
        yield from (("drawn", index) for index in range(len(DRAWS)))
        yield from (("fault", name) for name in FAULTS)
        yield from (("drawn_and_served", index) for index in SERVED)
        yield from (("one_token_each", by_token) for by_token in (False, True))
        names = "counted support frozen_head evaluation second_backward summed outlier"
        yield from ((name,) for name in names.split())

    def replicas(self, given):
        """Two groups with a batch each, as under data parallelism."""
        whole = replica(self.rank // 2)
        if given:
            whole.inputs["num_items_in_batch"] = 90
        return self.shard(whole, self.pairs).run()

    def bad_replica(self):
        case = self.shard(replica(self.rank // 2), self.pairs)
        return (case.changed(attention_mask=None) if self.rank == 3 else case).run()

    def of_four(self):
        self.pairs, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        yield from (("replicas", given) for given in (False, True))
        yield ("bad_replica",)


SERVED = [DRAWS.index((name, seed)) for name in (GRPO, *PREFERENCES) for seed in (1, 2)]


def replica(index):
    return split(plain_grpo(index, Sizes(4, 9 + 3 * index, 24, 131)), "padded", "flat")


def main(rank, folder, device, address, *sizes):
    rank, folder = int(rank), Path(folder)
    warnings.simplefilter("error", lossd.LossdWarning)
    warnings.simplefilter("ignore", lossd.BadStepWarning)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    for size in (size for size in map(int, sizes) if rank < size):
        backend, store = "nccl" if device == "cuda" else "gloo", f"file://{folder}/store-{size}"
        dist.init_process_group(backend, store, datetime.timedelta(seconds=120), size, rank)
        scenarios, results = Scenarios(device, address), {}
        for key in scenarios.of_four() if size == 4 else scenarios.of_two_or_three():
            try:
                results[key] = getattr(scenarios, key[0])(*key[1:])
            except lossd.Error as error:
                results[key] = error
        torch.save(results, folder / f"{size}-{rank}.pt")
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
