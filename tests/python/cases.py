"""One call of one loss, which can be run on lossd and on the float64 reference."""

import dataclasses

import torch

import lossd.torch
import reference

# The inputs that take the compute type.
MATRICES = {
    *("_input", "lin_weight", "bias", "hidden", "weight", "ref_input", "ref_weight", "ref_bias"),
    *(
        f"{model}_{part}"
        for model in ("student", "teacher")
        for part in ("input", "hidden", "weight", "bias")
    ),
    *("y_pred", "y_true", "log_q", "log_p", "p", "q", "student_logits", "teacher_logits"),
}
WITHOUT_HEAD = {"CrossEntropyLoss", "KLDIVLoss", "JSD", "TVDLoss", "FusedCETVDLoss"}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Relative L2. Each of up to three roundings costs 1.7e-3 in bf16, 2e-4 in fp16.
GRADIENT_ERROR = {torch.float32: 5e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}


def flatten(result):
    if isinstance(result, torch.Tensor):
        return [result]
    if dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    if isinstance(result, dict):
        result = result.values()
    return [tensor for part in result if part is not None for tensor in flatten(part)]


def relative_error(got, want):
    return float((got.double() - want).norm() / want.norm())


def assert_close(got, want, rtol=5e-5, atol=5e-6, what="value"):
    """The conformance cases' rule."""
    assert got.shape == want.shape, what
    got, want = got.detach().cpu(), want.detach().cpu()
    if not want.is_floating_point():
        assert torch.equal(got, want), what
    elif want.numel():
        error = (got.double() - want.double()).abs().max()
        assert error <= rtol * want.abs().max() + atol, f"{what} is off by {error:.3g}"


@dataclasses.dataclass
class Run:
    outputs: list
    gradients: dict


@dataclasses.dataclass
class Case:
    name: str
    options: dict
    inputs: dict
    trained: tuple
    # One for each output that gets a gradient, in order. None for a scalar loss.
    upstream: list | None = None

    @property
    def distils(self):
        """Whether it compares whole rows of a head's logits, which no fused kernel stores."""
        return "teacher_weight" in self.inputs or self.name == "FusedLinearKLDivLoss"

    @property
    def scores_sets(self):
        return "teacher_ids" in self.inputs or "sampler_topk_ids" in self.inputs

    def to(self, device, dtype):
        """Rounds the matrices to `dtype`, so that the reference sees the same numbers."""

        def move(name, value):
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(device, dtype if name in MATRICES else None)

        return dataclasses.replace(
            self,
            options={name: move("", value) for name, value in self.options.items()},
            inputs={name: move(name, value) for name, value in self.inputs.items()},
            upstream=self.upstream and [move("", value) for value in self.upstream],
        )

    def changed(self, **values):
        """With some inputs or options replaced. A name that is neither yet becomes an option."""
        inputs = {name: value for name, value in values.items() if name in self.inputs}
        options = {name: value for name, value in values.items() if name not in self.inputs}
        return dataclasses.replace(
            self, inputs=self.inputs | inputs, options=self.options | options
        )

    def leaves(self):
        return {
            name: value.detach().requires_grad_() if name in self.trained else value
            for name, value in self.inputs.items()
        }

    def call(self, inputs):
        target = getattr(lossd.torch, self.name)
        if isinstance(target, type):
            return target(**self.options)(**inputs)
        return target(**inputs, **self.options)

    def scalar(self, outputs):
        """What the upstream gradients make of the outputs."""
        pairs = zip(outputs, self.upstream or [1.0], strict=False)
        return sum((output * factor).sum() for output, factor in pairs if factor is not None)

    def run(self, call=None):
        inputs = self.leaves()
        outputs = flatten((call or self.call)(inputs))
        if self.trained:
            self.scalar(outputs).backward()
        return Run(outputs, {name: inputs[name].grad for name in self.trained})

    def expected(self):
        def widen(values):
            return {
                name: value.double()
                if isinstance(value, torch.Tensor) and value.is_floating_point()
                else value
                for name, value in values.items()
                if value is not None and name not in ("compiled", "chunk_size")
            }

        wide = dataclasses.replace(self, inputs=widen(self.inputs))
        return wide.run(
            lambda inputs: reference.BY_NAME[self.name](**inputs, **widen(self.options))
        )

    def check(self, got=None):
        """Runs lossd, unless given its results, and compares them with the reference's."""
        got, want = got or self.run(), self.expected()
        assert len(got.outputs) == len(want.outputs)
        for index, (ours, theirs) in enumerate(zip(got.outputs, want.outputs, strict=True)):
            assert ours.dtype == (torch.float32 if theirs.is_floating_point() else theirs.dtype)
            assert_close(ours, theirs, atol=2e-5, what=f"output {index}")
        for name, theirs in want.gradients.items():
            ours = got.gradients[name]
            assert (ours.dtype, ours.shape) == (self.inputs[name].dtype, theirs.shape)
            # Below its smallest normal number, a type rounds by an absolute amount.
            info = torch.finfo(ours.dtype)
            floor = info.tiny * info.eps * theirs.numel() ** 0.5 / 2
            error = (ours.double() - theirs).norm()
            bound = GRADIENT_ERROR[self.inputs[self.trained[0]].dtype] * theirs.norm()
            assert error <= (bound + floor if theirs.any() else 0), (
                f"gradient of {name} is off by {error / theirs.norm():.3g}"
            )
        return got
