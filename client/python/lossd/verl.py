"""Importing this makes verl's FSDP and Megatron engines compute log-probabilities with lossd.

Name it as `actor_rollout_ref.model.external_lib`. See docs/verl.md.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import verl
from torch import Tensor
from torch.distributed import ProcessGroup

from lossd import client
from lossd._trainers import head, matching, named
from lossd._trainers.deferral import DryRun, HeadSpec
from lossd._trainers.logits import Operands, Transform
from lossd._trainers.patching import require_parameters, set_to
from lossd._trainers.ratios import StepRatios
from lossd.errors import InvalidArgumentError, LossdWarning
from lossd.torch import logprobs
from lossd.torch._compiler import uncompiled

__all__: list[str] = []

_PACKAGE = f"verl {verl.__version__}"
_ADVICE = "install release 0.9, as with `pip install 'verl>=0.9,<0.10'`"

try:
    from verl.models.transformers import monkey_patch
    from verl.utils.experimental.torch_functional import FusedLinearForPPO
    from verl.workers.utils import losses
except ModuleNotFoundError as error:
    if not str(error.name).startswith("verl."):
        raise
    raise InvalidArgumentError(f"{_PACKAGE}: got no {error.name}, want it; {_ADVICE}") from error

_UNUSED = (
    "lossd.verl is loaded, but verl is not calling it. Set use_fused_kernels=True, and for the "
    "FSDP engine also fused_kernel_options.impl_backend=torch"
)
_REF_HEAD = "LOSSD_REF_HEAD"

# The model whose forward pass is running. verl gives its hook only the weight.
_model: contextvars.ContextVar[Any] = contextvars.ContextVar("model", default=None)
# Each class's `forward` from before verl replaced it, which alone knows the scale and the softcap.
_own_forwards: dict[type, Callable[..., Any]] = {}
_used = False


def _head_spec_of(model: Any) -> HeadSpec:
    """Reads the scales and the softcap off a dry run of the model's own `forward`."""
    dry_run = DryRun(model)
    forward = _own_forwards.setdefault(type(model), type(model).forward)
    output = dry_run.run(forward)
    if output is None:  # verl's passes for vision-language models insist on four axes of positions
        output = dry_run.run(forward, position_ids=dry_run.ids.expand(4, -1, -1))
    if (spec := dry_run.spec_of(output)) is not None:
        return spec
    raise InvalidArgumentError(
        f"the head of {type(model).__name__}: got more than a linear layer on the last hidden "
        "states, which verl's fused head would skip; set use_fused_kernels=False"
    )


def _note_use() -> None:
    global _used
    if not _used:
        _used = True
        where = "on a server" if client.remote() else "in this process"
        print(f"lossd.verl: computing log-probabilities {where}", file=sys.stderr)


@uncompiled
def _score(
    self: Any,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, ...]:
    """`FusedLinearForPPO.forward`: float32 log-probabilities, and entropy in the hidden type."""
    _note_use()
    model = _model.get()

    def compute(operands: Operands) -> tuple[Tensor, ...]:
        hidden, weight, bias, scale, softcap = operands
        wanted = ("logp", "entropy")
        out = logprobs(hidden, weight, input_ids, bias, None, temperature, scale, softcap, wanted)
        assert out.logp is not None
        assert out.entropy is not None
        return out.logp, out.entropy.to(hidden_states.dtype)

    if model is None:
        weight = head.gathered(vocab_weights)
        return compute(Transform(len(weight)).of(hidden_states, weight, None))
    spec: HeadSpec = model._lossd_head_spec
    hidden = hidden_states if spec.hidden_scale == 1 else hidden_states * spec.hidden_scale
    return head.with_weights(model, hidden, spec.transform, compute)


@uncompiled
def _score_shard(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """The Megatron engine's `linear_cross_entropy`: flat float32 log-probabilities and entropy."""
    from lossd import megatron

    if reduction != "none":
        raise InvalidArgumentError(f"reduction: got {reduction!r}, want 'none'")
    if client._setting("ref_head"):
        raise InvalidArgumentError(f"{_REF_HEAD}: got one for the Megatron engine, want none")
    _note_use()
    out = logprobs(
        hidden.flatten(0, -2),
        weight,
        labels.flatten(),
        temperature=temperature,
        outputs=("logp", "entropy"),
        vocab_group=megatron.sharded_over(dist_process_group),
    )
    return out.logp, out.entropy


def _recording_head_specs(patch_forward: Callable[..., None]) -> Callable[..., None]:
    """Wraps verl's model patch, to read a model's `HeadSpec` before its `forward` is replaced."""

    @functools.wraps(patch_forward)
    def patch(
        model: Any, use_fused_kernels: bool = False, fused_kernels_backend: str | None = None
    ) -> None:
        _own_forwards.setdefault(type(model), type(model).forward)
        hooked = use_fused_kernels and fused_kernels_backend in ("torch", "liger")
        if hooked:
            model._lossd_head_spec = _head_spec_of(model)
        patch_forward(model, use_fused_kernels, fused_kernels_backend)
        if hooked:
            type(model).forward = _setting_model(type(model).forward)

    return patch


def _setting_model(fused_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps verl's `forward`, so that `_score` finds the model in `_model`."""

    @functools.wraps(fused_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(
            self, "_lossd_head_spec"
        ):  # verl patches the class, and so its other instances
            self._lossd_head_spec = _head_spec_of(self)
        with set_to(_model, self):
            return fused_forward(self, *args, **kwargs)

    return forward


def _naming_reference(shard: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the engine's last step in building a model, before which the head is still whole."""

    @functools.wraps(shard)
    def build(engine: Any, module: Any) -> Any:
        # With LoRA there is no reference model: the actor runs without its adapter.
        is_reference = engine.engine_config.forward_only or engine._is_lora
        if is_reference and engine.model_config.model_type == "language_model":
            _bind_reference(head.unwrap(module), is_actor=not engine.engine_config.forward_only)
        return shard(engine, module)

    return build


def _bind_reference(model: Any, is_actor: bool) -> None:
    if not client.remote():
        raise InvalidArgumentError(f"{_REF_HEAD}: got no server, want LOSSD_ADDRESS to name one")
    if not hasattr(model, "_lossd_head_spec"):
        raise InvalidArgumentError(f"{_REF_HEAD}: got a model without lossd's head. {_UNUSED}")
    handle = client._current_client().head(client._setting("ref_head")).pinned()
    linear, spec = head.reference_linear_of(model), model._lossd_head_spec
    own: named.Own = "keep" if is_actor else "free"  # the rollout engine gets the actor's weights
    match = matching.match(_REF_HEAD, handle, model, own, contextlib.ExitStack(), linear, spec)
    match.binding.of_policy = is_actor
    match.bind()


def _reporting(ppo_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps verl's PPO loss, to send its metrics to a server and to warn if lossd is unused."""

    @functools.wraps(ppo_loss)
    def loss(config: Any, model_output: Any, data: Any, dp_group: Any = None) -> Any:
        result = ppo_loss(config, model_output, data, dp_group)
        if not _used:
            warnings.warn(_UNUSED, LossdWarning, stacklevel=1)
        _report(config, model_output, data, result[1])
        return result

    return loss


@torch.no_grad()
def _report(config: Any, model_output: Any, data: Any, metrics: dict[str, Any]) -> None:
    """Reports this micro-batch's means. verl's own are divided by the global batch's tokens.

    In process it only looks for an outlier among the ratios.
    """
    names = ["response_mask", "responses", "old_log_probs"]
    if client.remote():
        names += ["ref_log_prob", "rollout_log_probs"]
    padded = data.select(*names, strict=False).to_padded_tensor()
    live = padded["response_mask"].bool()
    logp = losses.no_padding_2_padding(model_output["log_probs"], data).float()
    ratios = StepRatios()
    ratios.add(logp - padded["old_log_probs"], live, padded.get("responses", None))
    if not client.remote() or not live.any():
        return

    means = {}
    if "actor/pg_clipfrac" in metrics:
        means["clip_ratio"] = metrics["actor/pg_clipfrac"].aggregate()
    if model_output.get("entropy") is not None:
        entropy = losses.no_padding_2_padding(model_output["entropy"], data)
        means["entropy"] = entropy[live].float().mean()
    if "ref_log_prob" in padded:
        reference = padded["ref_log_prob"][live]
        means["kl"] = losses.kl_penalty(logp[live], reference, config.kl_loss_type).mean()
    if "rollout_log_probs" in padded:
        gaps = padded["old_log_probs"] - padded["rollout_log_probs"]
        means["sampler_mismatch"] = gaps[live].float().abs().mean()
    client.report_step(live.sum(), None, means, ratios.fields())


def _rebind(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Replaces a function in its own module, and in those of verl that imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("verl.") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)


def _install() -> None:
    patch_forward = inspect.unwrap(monkey_patch.patch_forward_with_backends)
    ppo_loss = inspect.unwrap(losses.ppo_loss)
    for function, parameters in (
        (FusedLinearForPPO.forward, ("hidden_states", "vocab_weights", "input_ids", "temperature")),
        (patch_forward, ("use_fused_kernels", "fused_kernels_backend")),
        (ppo_loss, ("model_output", "data", "dp_group")),
    ):
        require_parameters(_PACKAGE, function, [parameters], _ADVICE)
    FusedLinearForPPO.forward = _score
    _rebind(patch_forward, _recording_head_specs(patch_forward))
    _rebind(ppo_loss, _reporting(ppo_loss))
    if client._setting("ref_head"):
        _install_ref_head()
    if importlib.util.find_spec("megatron") is not None:
        # verl imports its engines in an order that matters, and goes without any that fails to.
        with contextlib.suppress(ImportError):
            importlib.import_module("verl.workers.engine")
            _install_megatron(importlib.import_module("verl.models.mcore.model_forward_fused"))


def _install_megatron(module: Any) -> None:
    """verl's own gather would sum the hidden gradient a second time, so both are replaced."""
    from lossd import megatron

    names = ("linear_cross_entropy", "gather_from_sequence_parallel_region")
    if missing := [name for name in names if not hasattr(module, name)]:
        raise InvalidArgumentError(
            f"{_PACKAGE}: got no {module.__name__}.{missing[0]}, want it; {_ADVICE}"
        )
    module.linear_cross_entropy = _score_shard
    module.gather_from_sequence_parallel_region = megatron.gather_sequence


def _install_ref_head() -> None:
    from verl.workers.engine.fsdp import FSDPEngine  # loads all of verl's engines

    shard = inspect.unwrap(FSDPEngine._build_fsdp_module)
    require_parameters(_PACKAGE, shard, [("module",)], _ADVICE)
    FSDPEngine._build_fsdp_module = _naming_reference(shard)


_install()
