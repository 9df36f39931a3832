"""Cuts a case on [B, T] positions into ranks' shards, padded or packed, and joins their results."""

import dataclasses

import torch

import reference
from cases import Case, Run
from draws import draw

PREFERENCES = [f"FusedLinear{kind}Loss" for kind in ("DPO", "CPO", "SimPO", "ORPO", "KTO")]
GRPO = "FusedLinearGRPOLoss"
MASKS = {"attention_mask": 0, "target": -100, "nll_target": -100}
HEADS = ("lin_weight", "bias", "ref_weight", "ref_bias")


def seeded(grpo, each):
    """Names and seeds: so many of GRPO, and so many of each preference loss."""
    counts = {GRPO: grpo} | dict.fromkeys(PREFERENCES, each)
    return [(name, seed) for name, count in counts.items() for seed in range(count)]


@dataclasses.dataclass
class Split(Case):
    """The whole case. Its layouts are "padded" [B, T'], "packed" [1, N] and "flat" [N]."""

    owner: torch.Tensor = None  # [B, T]: each position's rank, or -1 if its sequence lacks it
    layouts: tuple = ()

    def shard(self, rank):
        held, layout = self.owner == rank, self.layouts[rank].removeprefix("empty ")

        def cut(name, value):
            if name in HEADS or getattr(value, "shape", ())[:2] != held.shape:
                return value
            if layout == "padded":
                return value[:, held[0].to(value.device)]
            rows = value[held.to(value.device)]
            return rows if layout == "flat" else rows[None]

        inputs = {name: cut(name, value) for name, value in self.inputs.items()}
        if layout != "padded":
            offsets = torch.nn.functional.pad(held.sum(1).cumsum(0), (1, 0))
            inputs["cu_seqlens"] = offsets.to(inputs["_input"].device, torch.int32)
        return Case(self.name, self.options, inputs, self.trained, self.upstream)

    def joined(self, runs):
        """The run of the whole, from each rank's. All must have the same outputs, to the bit."""
        for run in runs[1:]:
            torch.testing.assert_close(run.outputs, runs[0].outputs, rtol=0, atol=0)
        gradients = {}
        for name in self.trained:
            parts, like = [run.gradients[name] for run in runs], self.inputs[name]
            if name in HEADS:
                gradients[name] = sum(part.double() for part in parts).to(like)
                continue
            gradients[name] = torch.zeros_like(like)
            for rank, part in enumerate(parts):
                held = (self.owner == rank).to(like.device)
                gradients[name][held] = part.flatten(0, -2).to(like.device)
        return Run(runs[0].outputs, gradients)

    def expected(self):
        """The reference's, with the metrics of logits over the positions that exist."""
        want = super().expected()
        if self.name == GRPO:
            return want
        hidden, weight, bias = (self.inputs.get(name) for name in ("_input", *HEADS[:2]))
        logits = reference.logits(
            hidden.double(), weight.double(), None if bias is None else bias.double()
        )
        exists, batch = (self.owner >= 0).to(hidden.device), len(hidden)
        if "KTO" in self.name:
            chosen, reduce = self.inputs["preference_labels"], torch.sum
        else:
            chosen, reduce = torch.arange(batch, device=hidden.device) < batch // 2, torch.mean
        want.outputs[3:5] = [reduce(logits[exists & side[:, None]]) for side in (chosen, ~chosen)]
        return want


def split(case, *layouts, seed=0):
    """Deals the positions out at random. A layout that starts with "empty " gets none.

    A padded rank gets whole columns. Where a rank is packed, the sequences differ in length too,
    and the first such rank has nothing of sequence 1 unless that is half of the only pair.
    """
    generator = torch.Generator().manual_seed(seed)
    batch, length = case.inputs["_input"].shape[:2]

    def deal(ranks, *shape):
        return torch.tensor(ranks)[torch.randint(len(ranks), shape, generator=generator)]

    used = [rank for rank, layout in enumerate(layouts) if not layout.startswith("empty ")]
    packed = [rank for rank in used if layouts[rank] != "padded"]
    owner = deal(used, length).repeat(batch, 1)
    if packed:
        free = torch.isin(owner, torch.tensor(packed))
        owner = torch.where(free, deal([-1, *packed * 4], batch, length), owner)
        owner[:, 0] = torch.where(free[:, 0], packed[-1], owner[:, 0])
        if batch > 2:
            owner[1, owner[1] == packed[0]] = -1
    inputs = {
        name: value.masked_fill(owner.to(value.device) < 0, MASKS[name])
        if name in MASKS and value is not None
        else value
        for name, value in case.inputs.items()
    }
    return Split(case.name, case.options, inputs, case.trained, case.upstream, owner, layouts)


def drawn(name, seed, *layouts):
    return split(draw(name, seed), *layouts, seed=seed)


def with_support(case, width=6):
    """Gives each token of a GRPO case a few ids to be normalised over, its own among them."""
    ids, vocab = case.inputs["selected_token_ids"], len(case.inputs["lin_weight"])
    support = (ids[..., None] + 7 * torch.arange(width)) % vocab
    support[::2, :, -2:] = -1
    inputs = {n: value for n, value in case.inputs.items() if n != "old_per_token_logps"}
    return dataclasses.replace(case, inputs=inputs | {"support_ids": support})
