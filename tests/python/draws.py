"""Seeded random cases for every loss, with random options."""

import math
import random
from typing import NamedTuple

import torch

import reference
from cases import Case
from lossd.torch import ISCorrection

GRPO_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")
DPO_TYPES = (
    "sigmoid",
    "hinge",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
)
STATISTICS = ("lse", "is_top1", "mean_logits", "log_sum_sq_probs")


class Sizes(NamedTuple):
    batch: int
    length: int
    width: int
    vocab: int


class Draw:
    """Values are exact in bfloat16, so that every compute type sees nearly the same case."""

    def __init__(self, seed, sizes=None):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        pick = self.random.randrange
        self.sizes = sizes or Sizes(2 * pick(1, 4), pick(5, 24), pick(17, 70), pick(65, 700))
        self.grid = self.sizes[:2]
        self.flat = (self.sizes.batch * self.sizes.length,)

    def one_of(self, *choices):
        return self.random.choice(choices)

    def coin(self):
        return self.one_of(True, False)

    def normal(self, *shape, scale=1.0):
        return (scale * torch.randn(shape, generator=self.generator)).bfloat16().float()

    def live(self, shape):
        mask = torch.rand(shape, generator=self.generator) < self.one_of(0.6, 0.9, 1.1)
        mask.view(-1)[:3] = True
        return mask

    def ids(self, shape):
        return torch.randint(self.sizes.vocab, shape, generator=self.generator)

    def labels(self, shape):
        return torch.where(self.live(shape), self.ids(shape), -100)

    def model(self, names, shape, width=None, biased=True):
        width, vocab = width or self.sizes.width, self.sizes.vocab
        hidden, weight, bias = names
        tensors = {
            hidden: self.normal(*shape, width),
            weight: self.normal(vocab, width, scale=2 / width**0.5),
        }
        return tensors | ({bias: self.normal(vocab)} if biased and self.coin() else {})

    def policy(self, shape):
        return self.model(("_input", "lin_weight", "bias"), shape)

    def near(self, policy):
        """A reference head, padded to another width."""
        names = {"_input": "ref_input", "lin_weight": "ref_weight", "bias": "ref_bias"}
        tensors = {}
        for name, value in policy.items():
            moved = value * (1 + self.normal(*value.shape, scale=0.05))
            padded = moved if name == "bias" else torch.nn.functional.pad(moved, (0, 8))
            tensors[names[name]] = padded.bfloat16().float()
        return tensors

    def pair(self, hidden, shape, biased=True):
        student = self.model(
            (f"student_{hidden}", "student_weight", "student_bias"), shape, None, biased
        )
        names = (f"teacher_{hidden}", "teacher_weight", "teacher_bias")
        return student | self.model(names, shape, self.sizes.width + 8, biased)

    def case(self, name, options, inputs, upstream=None):
        """Trains the first input, and usually its head."""
        head = [
            n
            for n in inputs
            if n in ("lin_weight", "weight", "bias", "student_weight", "student_bias")
        ]
        trained = (next(iter(inputs)), *head)
        scale = [torch.tensor(self.one_of(1.0, 3.0, -70.0))]
        return Case(name, options, inputs, trained, upstream or scale)

    def logprobs(self):
        inputs = self.model(("hidden", "weight", "bias"), self.grid)
        inputs |= {"ids": self.ids(self.grid), "mask": self.one_of(None, self.live(self.grid))}
        options = {
            "temperature": self.one_of(1.0, 0.7),
            "logit_scale": self.one_of(1.0, 0.5, 2.0),
            "softcap": self.one_of(None, 4.0),
            "outputs": ("logp", "entropy", *self.random.sample(STATISTICS, self.one_of(0, 2, 4))),
        }
        upstream = [self.normal(*self.grid) * self.live(self.grid), self.normal(*self.grid)]
        upstream = self.one_of(upstream, [upstream[0]], [upstream[0]], [None, upstream[1]])
        return self.case("logprobs", options, inputs, upstream)

    def divergence(self):
        inputs = self.pair("hidden", self.grid) | {"mask": self.one_of(None, self.live(self.grid))}
        options = {"beta": self.one_of(0.0, 0.3, 1.0), "temperature": self.one_of(1.0, 1.7)}
        for model in ("student", "teacher"):
            options[f"{model}_logit_scale"] = self.one_of(1.0, 0.6)
            options[f"{model}_softcap"] = self.one_of(None, 4.0, 9.0)
        return self.case(
            "divergence", options, inputs, [self.normal(*self.grid) * self.live(self.grid)]
        )

    def FusedLinearGRPOLoss(self):
        kind, batch = self.one_of(*GRPO_TYPES), self.grid[:1]
        options = {
            "loss_type": kind,
            "beta": self.one_of(0.0, 0.04, 0.5),
            "temperature": self.one_of(1.0, 0.8),
            "use_bias_correction_kl": self.coin(),
        }
        options |= {
            "cispo": {"epsilon_high": 1.1},
            "sapo": {"sapo_temperature_pos": 0.7, "sapo_temperature_neg": 1.6},
            "vespo": {
                "vespo_k_pos": 1.5,
                "vespo_lambda_pos": 1.0,
                "vespo_k_neg": 2.0,
                "vespo_lambda_neg": 0.5,
            },
        }.get(kind) or {
            "epsilon_low": 0.1,
            "epsilon_high": 0.25,
            "delta": self.one_of(None, 1.1, 1.4),
            "importance_sampling_level": self.one_of("token", "sequence"),
            "max_completion_length": 40 if kind == "dr_grpo" else None,
        }
        policy, ids, mask = self.policy(self.grid), self.ids(self.grid), self.live(self.grid)
        logp = reference.logp_of(
            policy["_input"],
            policy["lin_weight"],
            policy.get("bias"),
            ids,
            mask,
            options["temperature"],
        )
        advantages = self.normal(*self.one_of(batch, self.grid))
        if kind == "vespo":
            # Its terms are logp times an exponential of their sum. Were they to cancel, the loss
            # would be mostly amplified rounding.
            advantages += 0.8
        advantages[-1] = 0
        spread = 0.3 / self.sizes.length if kind == "vespo" else 0.3
        inputs = policy | {
            "selected_token_ids": ids,
            "attention_mask": mask.to(self.one_of(torch.bool, torch.int64, torch.float32)),
            "advantages": advantages,
            "old_per_token_logps": self.one_of(
                None, *[logp + self.normal(*self.grid, scale=spread)] * 3
            ),
            "vllm_is_ratio": self.one_of(
                None,
                *(
                    self.normal(*shape, scale=spread).exp()
                    for shape in (batch, (*batch, 1), self.grid)
                ),
            ),
            "num_items_in_batch": self.one_of(None, 90, torch.tensor(70)),
        }
        if kind not in ("dapo", "cispo", "vespo"):
            inputs["num_items_in_batch"] = None
        inputs |= self.one_of(
            {"ref_per_token_logps": logp + self.normal(*self.grid, scale=0.4)}, self.near(policy)
        )
        return self.case("FusedLinearGRPOLoss", options, inputs)

    def preference(self, name, options, **more):
        policy = self.policy(self.grid)
        inputs = policy | {"target": self.labels(self.grid)} | more
        # Sums over long sequences would saturate the sigmoid, and leave no gradient to check.
        options = {"beta": self.one_of(1.0, 3.0) / self.sizes.length} | options
        return self.case(
            name, options, inputs | (self.near(policy) if options.get("use_ref_model") else {})
        )

    def FusedLinearDPOLoss(self):
        kind = self.one_of(*DPO_TYPES)
        options = {"loss_type": kind, "use_ref_model": True}
        options |= {name: self.coin() for name in ("compute_nll_loss", "average_log_prob")}
        options |= {"alpha": 0.6} if options["compute_nll_loss"] else {}
        options |= {"label_smoothing": 0.2} if kind in ("exo_pair", "robust") else {}
        options |= {"discopop_tau": 0.3} if kind == "discopop" else {}
        return self.preference("FusedLinearDPOLoss", options)

    def contrastive(self):
        options = {"label_smoothing": self.one_of(0.0, 0.1), "compute_nll_loss": self.coin()}
        return options | ({"alpha": 0.6} if options["compute_nll_loss"] else {})

    def FusedLinearCPOLoss(self):
        return self.preference(
            "FusedLinearCPOLoss", self.contrastive() | {"average_log_prob": self.coin()}
        )

    def FusedLinearSimPOLoss(self):
        return self.preference("FusedLinearSimPOLoss", self.contrastive() | {"gamma": 0.9})

    def FusedLinearORPOLoss(self):
        nll = self.one_of(True, True, False)
        labels = self.one_of(None, self.labels(self.grid)) if nll else None
        return self.preference("FusedLinearORPOLoss", {"compute_nll_loss": nll}, nll_target=labels)

    def FusedLinearKTOLoss(self):
        batch = self.sizes.batch
        return self.preference(
            "FusedLinearKTOLoss",
            {
                "use_ref_model": self.one_of(True, True, False),
                "average_log_prob": self.coin(),
                "beta": 0.2 / self.sizes.length,
            },
            preference_labels=torch.arange(batch) % 3 == 0,
            kl=self.one_of(None, self.normal(), self.normal(1), self.normal(batch)),
        )

    def distil(self, name):
        options = {
            "weight_hard_loss": self.one_of(0.0, 0.5),
            "weight_soft_loss": self.one_of(0.5, 2.0),
            "beta": self.one_of(0.0, 0.3, 1.0) if "JSD" in name else 0.8,
            "temperature": self.one_of(1.0, 2.0),
            "return_soft_hard_loss": self.coin(),
        }
        return self.case(
            name, options, self.pair("input", self.flat) | {"true_labels": self.labels(self.flat)}
        )

    def FusedLinearJSDLoss(self):
        return self.distil("FusedLinearJSDLoss")

    def FusedLinearCosineSimilarityLoss(self):
        return self.distil("FusedLinearCosineSimilarityLoss")

    def shift_labels(self):
        return {"shift_labels": self.one_of(None, self.labels(self.flat))}

    def FusedLinearJSD(self):
        options = {"jsd_beta": self.one_of(0.0, 0.6, 1.0), "temperature": self.one_of(1.0, 0.7)}
        return self.case(
            "FusedLinearJSD", options, self.pair("input", self.flat, False) | self.shift_labels()
        )

    def cross_entropy(self, name, inputs, weight, **more):
        options = more | {
            weight: self.one_of(None, self.normal(self.sizes.vocab).abs() + 0.25),
            "lse_square_scale": self.one_of(0.0, 0.01),
            "label_smoothing": self.one_of(0.0, 0.0, 0.15),
            "reduction": self.one_of("mean", "sum", "none"),
            "softcap": self.one_of(None, None, 5.0),
        }
        options |= {
            f"return_{each}": self.coin()
            for each in ("z_loss", "token_accuracy", "predicted_tokens")
        }
        upstream = [self.normal(*self.flat)] if options["reduction"] == "none" else None
        return self.case(name, options, inputs | {"target": self.labels(self.flat)}, upstream)

    def FusedLinearCrossEntropyLoss(self):
        policy = self.policy(self.flat)
        return self.cross_entropy(
            "FusedLinearCrossEntropyLoss",
            policy,
            "ce_weight",
            use_token_scaling=self.one_of(False, False, True),
        )

    def matrix(self):
        return self.normal(*self.flat, self.sizes.vocab, scale=2)

    def CrossEntropyLoss(self):
        return self.cross_entropy("CrossEntropyLoss", {"_input": self.matrix()}, "weight")

    def terms(self, name, options, inputs):
        reduction = self.one_of("none", "sum", "mean", "batchmean")
        upstream = [self.matrix()] if reduction == "none" else None
        return self.case(name, options | {"reduction": reduction}, inputs, upstream)

    def KLDIVLoss(self):
        log_target, target = self.coin(), self.matrix().log_softmax(-1)
        target[:, 1] = -torch.inf
        inputs = {
            "y_pred": self.matrix().log_softmax(-1),
            "y_true": target if log_target else target.exp(),
        }
        return self.terms(
            "KLDIVLoss", {"log_target": True} if log_target else {"eps": 1e-4}, inputs
        )

    def JSD(self):
        inputs = {"log_q": self.matrix().log_softmax(-1), "log_p": self.matrix().log_softmax(-1)}
        return self.case("JSD", {"beta": self.one_of(0.0, 0.4, 1.0)}, inputs | self.shift_labels())

    def TVDLoss(self):
        inputs = {"p": self.matrix().softmax(-1), "q": self.matrix().softmax(-1)}
        return self.terms("TVDLoss", {}, inputs | self.shift_labels())

    def FusedLinearKLDivLoss(self):
        student = self.model(("student_input", "student_weight", ""), self.flat, biased=False)
        # Stored probabilities have zeros, and need not add up to 1.
        target = self.matrix().softmax(-1) * self.one_of(1.0, 0.8)
        target[:, 1::5] = 0
        options = {
            "reduction": self.one_of("batchmean", "sum", "mean"),
            "temperature": self.one_of(1.0, 1.6),
            "eps": self.one_of(1e-10, 1e-4),
        }
        inputs = student | {"target": target.to(self.one_of(torch.float32, torch.bfloat16))}
        return self.case("FusedLinearKLDivLoss", options, inputs | self.shift_labels())

    def FusedCETVDLoss(self):
        student, teacher = self.matrix(), self.matrix()
        teacher[1] = student[1]  # Every entry ties.
        teacher[2, 1::3] = -torch.inf
        inputs = {"student_logits": student, "teacher_logits": teacher}
        ce, tvd = self.normal(*self.flat), self.normal(*self.flat)
        upstream = self.one_of([ce, tvd], [ce, tvd], [ce], [None, tvd])
        return self.case(
            "FusedCETVDLoss", {}, inputs | {"target": self.labels(self.flat)}, upstream
        )

    def top_k(self, hidden, weight, bias, temperature):
        """A nearby model's log-probabilities, and its likeliest ids with padding and repeats."""
        z = reference.logits(hidden, weight, bias, temperature)
        log_p = (z + self.normal(*z.shape, scale=0.4)).log_softmax(-1)
        ids = log_p.topk(min(self.one_of(1, 5, 40), self.sizes.vocab)).indices
        ids = torch.cat([ids, ids[..., :2]], -1)
        ids = ids[..., torch.randperm(ids.shape[-1], generator=self.generator)]
        ids = torch.where(self.normal(*ids.shape) > 1, -1, ids)
        ids[0, 1] = -1
        logp = torch.where(ids < 0, torch.nan, log_p.gather(-1, ids.clamp(min=0)))
        return log_p, ids.to(self.one_of(torch.int64, torch.int32)), logp

    def FusedLinearTopKDistillationLoss(self):
        options = {
            "beta": self.one_of(0.0, 0.3, 1.0),
            "temperature": self.one_of(1.0, 1.6),
            "reduction": self.one_of("mean", "mean", "sum", "none"),
        }
        names = ("student_input", "student_weight", "student_bias")
        student = self.model(names, self.grid)
        log_p, ids, logp = self.top_k(*map(student.get, names), options["temperature"])
        inside = (torch.arange(self.sizes.vocab) == ids[..., None]).any(-2)
        inputs = student | {
            "teacher_ids": ids,
            "teacher_logp": logp,
            "shift_labels": self.one_of(None, self.labels(self.grid)),
            "teacher_rest_logp": self.one_of(
                None, log_p.masked_fill(inside, -torch.inf).logsumexp(-1)
            ),
        }
        upstream = [self.normal(*self.grid)] if options["reduction"] == "none" else None
        return self.case("FusedLinearTopKDistillationLoss", options, inputs, upstream)

    def FusedLinearScoreCenteringLoss(self):
        band = ISCorrection(
            *self.one_of((0.7, 1.3), (0.7, 1.3), (0.0, 1.2), (0.8, math.inf)),
            self.one_of("drop", "clamp"),
            self.one_of("both", "ppo"),
        )
        options = {
            "score_center": self.one_of(True, True, True, False),
            "correction": self.one_of(None, band, band, band),
            "temperature": self.one_of(1.0, 0.8),
        }
        policy, ids = self.policy(self.grid), self.ids(self.grid)
        head = map(policy.get, ("_input", "lin_weight", "bias"))
        log_q, top_ids, top_logp = self.top_k(*head, options["temperature"])
        ids[:, ::2] = log_q.argmax(-1)[:, ::2]
        advantages = self.normal(*self.one_of(self.grid[:1], self.grid))
        advantages[-1] *= self.coin()
        inputs = policy | {
            "selected_token_ids": ids,
            "attention_mask": self.live(self.grid).to(self.one_of(torch.bool, torch.int64)),
            "advantages": advantages,
            "sampler_token_logps": log_q.gather(-1, ids[..., None])[..., 0],
            "sampler_topk_ids": top_ids,
            "sampler_topk_logps": top_logp,
            "num_items_in_batch": self.one_of(None, 90, torch.tensor(70)),
        }
        return self.case("FusedLinearScoreCenteringLoss", options, inputs)


NAMES = tuple(reference.BY_NAME)


def draw(name, seed=0, sizes=None):
    return getattr(Draw(seed, sizes), name)()


def plain_grpo(seed=0, sizes=None, **options):
    """GRPO with a bias, a mask, old and reference log-probabilities, and default options."""
    source = Draw(seed, sizes or Sizes(4, 9, 24, 131))
    inputs = source.policy(source.grid) | {"bias": source.normal(source.sizes.vocab)}
    ids, mask = source.ids(source.grid), torch.ones(source.grid, dtype=torch.int64)
    mask[1:, -2:] = 0
    logp = reference.logp_of(inputs["_input"], inputs["lin_weight"], inputs["bias"], ids, mask != 0)
    inputs |= {
        "selected_token_ids": ids,
        "attention_mask": mask,
        "advantages": source.normal(source.sizes.batch),
        "old_per_token_logps": logp + source.normal(*source.grid, scale=0.2),
        "ref_per_token_logps": logp + source.normal(*source.grid, scale=0.2),
    }
    return Case("FusedLinearGRPOLoss", options, inputs, ("_input", "lin_weight", "bias"))


def plain_logprobs(seed=0, sizes=None, **options):
    source = Draw(seed, sizes or Sizes(4, 9, 24, 131))
    inputs = source.model(("hidden", "weight", "bias"), source.grid, biased=False)
    inputs |= {"ids": source.ids(source.grid), "bias": None, "mask": None}
    return Case("logprobs", options, inputs, ("hidden", "weight"), [source.normal(*source.grid)])
