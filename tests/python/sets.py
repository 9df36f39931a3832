"""Random calls of `logprobs` with sets of tokens, and what float64 makes of them."""

import dataclasses
import itertools

import torch

import lossd.torch
from cases import GRADIENT_ERROR, assert_close

FEATURES = ("score_ids", "support_ids", "top_k", "temperature")
# Each alone, and every combination.
COMBINATIONS = [
    chosen for count in range(1, 5) for chosen in itertools.combinations(FEATURES, count)
]
TRAINED = ("hidden", "weight", "bias")


def in_float64(given, top_ids=None):
    """Every output. Near ties may fall either way, so `top_logp` is that of the given ids."""
    ids, mask = given["ids"], given.get("mask")
    live = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    z = given["hidden"][live] @ given["weight"].T
    z = z if given.get("bias") is None else z + given["bias"]
    z = z * given.get("logit_scale", 1)
    if cap := given.get("softcap"):
        z = cap * torch.tanh(z / cap)
    temperature = torch.as_tensor(given.get("temperature", 1), device=z.device).double()
    z = z / temperature.broadcast_to(ids.shape)[live][:, None]

    def members(name):
        """[rows, V], true at the row's ids."""
        listed = given[name][live].long()
        found = torch.zeros(len(z), z.shape[1] + 1, dtype=torch.bool, device=z.device)
        return found.scatter(1, listed + 1, True)[:, 1:]

    whole = z.log_softmax(-1)
    domain = torch.ones_like(z, dtype=torch.bool)
    if "support_ids" in given:
        domain = members("support_ids")
        domain |= ~domain.any(1, keepdim=True)
    normalised = z.masked_fill(~domain, -torch.inf).log_softmax(-1).masked_fill(~domain, -torch.inf)
    found = {
        "logp": normalised.gather(1, ids[live][:, None])[:, 0],
        "entropy": -(whole.exp() * whole.clamp(min=-1e300)).sum(-1),
        "lse": z.logsumexp(-1),
        "is_top1": z.argmax(-1) == ids[live],
        "mean_logits": z.mean(-1),
        "log_sum_sq_probs": (2 * whole).logsumexp(-1),
    }
    if "score_ids" in given:
        listed = given["score_ids"][live].long()
        found["score_logp"] = normalised.gather(1, listed.clamp(min=0)).masked_fill(listed < 0, 0)
        rest = domain & ~members("score_ids") & (z > -torch.inf)
        found["rest_logp"] = normalised.masked_fill(~rest, -1e300).logsumexp(-1)
        found["rest_logp"] = found["rest_logp"].masked_fill(~rest.any(1), -torch.inf)
    if top_ids is not None:
        found["top_logp"] = whole.gather(1, top_ids[live])
        found["sorted_logp"] = whole.topk(top_ids.shape[-1]).values
    return {
        name: rows.new_zeros(*ids.shape, *rows.shape[1:]).index_put((live,), rows)
        for name, rows in found.items()
    }


def assert_same_values(got, want, what):
    """Infinities must be in the same places."""
    infinite = want.isinf() if want.is_floating_point() else torch.zeros_like(want)
    assert torch.equal(got[infinite].double(), want[infinite].double()), what
    assert_close(got[~infinite], want[~infinite], atol=2e-5, what=what)


@dataclasses.dataclass
class SetCase:
    given: dict  # the arguments of `logprobs`
    through: tuple  # the outputs that get a gradient
    trained: tuple = TRAINED
    seed: int = 0

    def leaves(self, dtype=None):
        return self.given | {
            name: self.given[name].detach().to(dtype).requires_grad_(name in self.trained)
            for name in TRAINED
            if self.given.get(name) is not None
        }

    def backward(self, outputs):
        """Random upstream gradients, which are zero for some rows and at infinite outputs."""
        generator = torch.Generator().manual_seed(self.seed)
        shape = self.given["ids"].shape
        idle = torch.rand(shape, generator=generator) < 0.2
        chosen = [outputs[name] for name in self.through]
        upstream = [torch.randn(output.shape, generator=generator) for output in chosen]
        for output, gradient in zip(chosen, upstream, strict=True):
            gradient[idle] = 0
            gradient[output.isinf().cpu()] = 0
        torch.autograd.backward(chosen, [g.to(o) for g, o in zip(upstream, chosen, strict=True)])

    def call(self, inputs):
        return lossd.torch.logprobs(**inputs)

    def run(self):
        """lossd's outputs and gradients, by name."""
        inputs = self.leaves()
        outputs = {k: v for k, v in vars(self.call(inputs)).items() if v is not None}
        if self.trained:
            self.backward(outputs)
        return outputs, {name: inputs[name].grad for name in self.trained if name in inputs}

    def check(self):
        outputs, gradients = self.run()
        implied = {"score_ids": {"score_logp"}, "top_k": {"top_ids", "top_logp"}}
        names = set(self.given.get("outputs", ["logp"]))
        assert set(outputs) == names.union(*(implied.get(name, ()) for name in self.given))

        wide = self.leaves(torch.float64)
        want = in_float64(wide, outputs.get("top_ids"))
        for name in set(outputs) - {"top_ids"}:
            assert outputs[name].dtype == (torch.bool if name == "is_top1" else torch.float32)
            assert_same_values(outputs[name], want[name], name)
        if "top_ids" in outputs:
            self.check_top(outputs["top_ids"], outputs["top_logp"], want["sorted_logp"])
        if self.trained:
            self.backward(want)
        for name, got in gradients.items():
            exact = wide[name].grad
            assert got.dtype == self.given[name].dtype
            error = (got.double() - exact).norm()
            assert error <= GRADIENT_ERROR[self.given["hidden"].dtype] * exact.norm(), (
                f"gradient of {name} is off by {error / exact.norm():.3g}"
            )
        return outputs, gradients

    def check_top(self, ids, logp, sorted_logp):
        assert ids.dtype == torch.int64
        assert_same_values(logp, sorted_logp, "the largest log-probabilities")
        assert (logp[..., :-1] >= logp[..., 1:]).all()
        live = self.given.get("mask", torch.ones_like(self.given["ids"])).bool()
        assert ids[live].sort().values.diff().all(), "an id is there twice"
        assert not ids[~live].any()


def draw(features, seed, device, dtype, shape=(3, 7), width=24, vocab=301, each=6):
    """Ids repeat and are padded anywhere, and masked positions hold rubbish."""
    generator = torch.Generator().manual_seed(seed)

    def randn(*size):
        return torch.randn(size, generator=generator)

    def chance(p, *size):
        return torch.rand(size, generator=generator) < p

    def pick(*choices):
        return choices[torch.randint(len(choices), (), generator=generator)]

    hidden, weight = randn(*shape, width), randn(vocab, width) * 3 / width**0.5
    given = {"hidden": hidden.to(dtype), "weight": weight.to(dtype)}
    if chance(0.5):
        given["bias"] = randn(vocab).to(dtype)
    given |= pick({}, {"softcap": 6.0}, {"logit_scale": 1.5}, {"softcap": 9.0, "logit_scale": 0.7})
    likely = (hidden @ weight.T).topk(min(each, vocab)).indices

    def some_ids(count):
        """A mix of a row's likeliest, which makes sets overlap, and of any others."""
        own = likely.gather(
            -1, torch.randint(likely.shape[-1], (*shape, count), generator=generator)
        )
        others = torch.randint(vocab, (*shape, count), generator=generator)
        return torch.where(chance(0.5, *shape, count), own, others)

    ids = given["ids"] = some_ids(1)[..., 0]
    outputs, through = ["logp"], ["logp"]
    if "score_ids" in features:
        given["score_ids"] = some_ids(each).masked_fill(chance(0.2, *shape, each), -1)
        outputs += ["rest_logp"]
        through = list(pick(["score_logp"], ["rest_logp"], ["logp", "score_logp", "rest_logp"]))
    if "support_ids" in features:
        support = some_ids(each + 2).masked_fill(chance(0.3, *shape, each + 2), -1)
        place = torch.randint(each + 2, (*shape, 1), generator=generator)
        given["support_ids"] = support.scatter(-1, place, ids[..., None])
        given["support_ids"][chance(pick(0, 0, 0.1, 0.6), *shape)] = -1
    if "top_k" in features:
        given["top_k"] = min(pick(1, each, 2 * each), vocab)
        through += ["top_logp"]
    if "temperature" in features:
        given["temperature"] = (0.5 * randn(*pick(shape, (shape[0], 1), shape[1:]))).exp()
    elif chance(0.5):
        given["temperature"] = 0.8
    if chance(0.6):
        outputs += ["entropy", "lse", "is_top1", "mean_logits", "log_sum_sq_probs"]
        through += pick([], ["entropy"], ["lse"], ["entropy", "lse"])
    if chance(0.6):
        masked = chance(0.25, *shape)
        given["mask"] = ~masked
        given["hidden"][masked] = torch.nan
        for name in ("ids", "score_ids", "support_ids"):
            if name in given:
                given[name][masked] = pick(-100, vocab + 5)
    for name in ("score_ids", "support_ids"):
        if name in given:
            given[name] = given[name].to(pick(torch.int64, torch.int32))
    given = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in given.items()}
    trained = pick(TRAINED, TRAINED, ("hidden",), ("weight", "bias"))
    return SetCase(given | {"outputs": tuple(outputs)}, tuple(through), trained, seed)
