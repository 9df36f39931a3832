"""Runs a `Case` with its heads sharded over a process group."""

import dataclasses

import torch
import torch.distributed as dist

from cases import Run
from rank_pool import rows_of, same_on_all_ranks
from sets import SetCase

HEADS = {
    *("weight", "lin_weight", "ref_weight", "student_weight", "teacher_weight"),
    *("bias", "ref_bias", "student_bias", "teacher_bias"),
}


def vocab_of(case):
    return next(len(value) for name, value in case.inputs.items() if name.endswith("weight"))


def layouts(vocab, ranks):
    """Rows by rank: nearly even, far from even with the widest last, and with empty shards."""
    if ranks == 2:
        return [(vocab - vocab // 2, vocab // 2), (3, vocab - 3), (0, vocab), (vocab, 0)]
    third = vocab // 3
    return [
        (vocab - 2 * third, third, third),
        (1, third, vocab - third - 1),
        (third, 0, vocab - third),
        (0, vocab, 0),
    ]


def sharded(case, rows, group):
    """This rank's call. A wider teacher's extra rows go to the last rank."""
    own = {
        name: rows_of(value, (*rows[:-1], len(value) - sum(rows[:-1])), group).clone()
        for name, value in case.inputs.items()
        if name in HEADS and value is not None
    }
    options = case.options | {"vocab_group": group}
    return dataclasses.replace(case, inputs=case.inputs | own, options=options)


def whole(run, rows, group):
    """Joins the ranks' results, which must otherwise be equal to the bit."""
    gradients = dict(run.gradients)
    for name in sorted(HEADS & set(gradients)):
        own = gradients[name]
        assert len(own) == rows[group.rank()]
        joined = own.new_zeros(sum(rows), *own.shape[1:], dtype=torch.float32)
        rows_of(joined, rows, group).copy_(own)
        dist.all_reduce(joined, group=group)
        gradients[name] = joined.to(own.dtype)
    same_on_all_ranks([*run.outputs, *gradients.values()], group)
    return Run(run.outputs, gradients)


def check(case, rows, group):
    return case.check(whole(sharded(case, rows, group).run(), rows, group))


@dataclasses.dataclass(kw_only=True)
class ShardedSetCase(SetCase):
    rows: tuple
    group: dist.ProcessGroup

    def run(self):
        own = {n: rows_of(v, self.rows, self.group) for n, v in self.given.items() if n in HEADS}
        given = self.given | own | {"vocab_group": self.group}
        outputs, gradients = SetCase(given, self.through, self.trained, self.seed).run()
        return outputs, whole(Run([*outputs.values()], gradients), self.rows, self.group).gradients
