"""What test_megatron.py runs on its ranks: real Megatron-Core, made to run on the CPU."""

import contextlib
import copy
import functools
import runpy
import sys
import typing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import typing_extensions

import lossd
import tiny
from cases import assert_close
from test_megatron import FOLDER

ROOT = Path(__file__).resolve().parents[2]

# The Makefile keeps Megatron-Core apart, as verl would load it in every other test. It needs
# Python 3.12 only for `typing.override` and one warning, and a GPU for a device and a generator.
sys.path.append(str(FOLDER))
typing.override = typing_extensions.override
torch.cuda.current_device = lambda: torch.device("cpu")

from megatron.core import parallel_state, process_groups_config, tensor_parallel  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402

from lossd.megatron import output_processor  # noqa: E402

process_groups_config.warn_process_group_deprecation = lambda *args, **kwargs: None
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
# It refuses sequence parallelism, as nothing would sum its gradients. Each rank's are compared.
WrappedTorchNorm.__new__ = lambda cls, config, hidden_size, **kw: torch.nn.LayerNorm(hidden_size)

# The tokenizer's vocabulary, and the head's, which Megatron pads to 128 rows for each rank.
TOKENS, VOCAB, LENGTH = 203, 256, 12


@functools.cache
def _initialise():
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())


def model_of(tied=False, **settings):
    _initialise()
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=4,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.3,
        **settings,
    )
    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec()
    return GPTModel(config, spec, VOCAB, LENGTH, share_embeddings_and_output_weights=tied)


def batch_of(rows=3):
    generator = torch.Generator().manual_seed(1)
    ids, labels = torch.randint(TOKENS, (2, rows, LENGTH), generator=generator)
    labels[0, :4] = torch.tensor([0, 127, 128, TOKENS - 1])  # the shards' edges
    return {
        "input_ids": ids,
        "position_ids": torch.arange(LENGTH).expand_as(ids),
        "attention_mask": torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1),
        "labels": labels,
    }


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return tiny.gradients(model)


def own_loss(group, device, tied, settings):
    model, batch = model_of(tied, **settings), batch_of()
    weights = torch.randn(batch["labels"].shape, generator=torch.Generator().manual_seed(2))
    want = model(**batch)
    with lossd.torch.execution() as trace:
        got = model(**batch, output_processor=output_processor)
    assert (got.dtype, len(trace.forward)) == (want.dtype, 1)
    assert_close(got, want)
    ours, theirs = (gradients_of(model, (loss * weights).sum()) for loss in (got, want))
    tiny.assert_same_gradients(ours, theirs, 2e-5)


def masked(group, device):
    model, batch = model_of(), batch_of()
    batch["labels"][1, :5] = -100
    mask = (batch["labels"] >= 0).float()
    mask[2, -3:] = 0
    want = model(**batch) * mask
    with lossd.torch.execution() as trace:
        got = model(**batch, loss_mask=mask, output_processor=output_processor)
        unmasked = model(**batch, output_processor=output_processor)
    assert [report.rows for report in trace.forward] == [28, 31]
    assert_close(got, want)
    assert_close(unmasked * mask, want)
    tiny.assert_same_gradients(*(gradients_of(model, loss.sum()) for loss in (got, want)), 2e-5)


def main_gradients(group, device, tied):
    model, batch = model_of(tied), batch_of()
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    calls = []
    model.output_layer.register_forward_pre_hook(lambda *args: calls.append(1))

    def step(**more):
        wrapped.zero_grad_buffer()
        for _ in range(2):
            wrapped(**batch, **more).mean().backward()
        return {name: each.main_grad.clone() for name, each in model.named_parameters()}

    tiny.assert_same_gradients(step(output_processor=output_processor), step(), 2e-5)
    assert len(calls) == 4


def refusals(group, device):
    model, batch = model_of(), batch_of()
    run = functools.partial(model, **batch, output_processor=output_processor)
    with pytest.raises(ValueError, match="labels: got None"):
        run(labels=None)
    with pytest.raises(ValueError, match=r"got 256, want a token id in \[0, 256\)"):
        run(labels=torch.full_like(batch["labels"], VOCAB))
    for change in (lambda x: x.tanh(), lambda x: x.mul_(2)):
        hook = model.output_layer.register_forward_hook(lambda m, i, o, f=change: (f(o[0]), None))
        with hook, pytest.raises(ValueError, match="got a hook that changes its logits"):
            run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "_scale_logits", torch.tanh)
        with pytest.raises(ValueError, match="scale_logits: got a function that does more"):
            run()
        deferring = copy.copy(model.config)
        deferring.defer_embedding_wgrad_compute = True
        patch.setattr(model, "config", deferring)
        with pytest.raises(ValueError, match="defer_embedding_wgrad_compute: got True"):
            run()
        patch.setattr(model.output_layer, "forward", lambda *args, **kwargs: None)
        with pytest.raises(ValueError, match=r"output_layer: got .* a forward pass of its own"):
            run()


def through_verl(group, device, tied, settings):
    from verl.models.mcore import model_forward_fused as fused
    from verl.utils.import_utils import import_external_libs

    import_external_libs("lossd.verl")
    model, batch = model_of(tied, **settings), batch_of(rows=1)  # verl packs its sequences
    labels = batch.pop("labels")
    logits = model(**batch, runtime_gather_output=True) / 0.7
    want = [each.flatten() for each in tiny.logp_and_entropy(logits, labels)]
    with lossd.torch.execution() as trace:
        output = model(
            **batch,
            labels=labels,
            output_processor=fused.fused_output_processor,
            output_processor_context=fused.FusedOutputProcessorContext(temperature=0.7),
        )
    assert len(trace.forward) == 1
    got = output.log_probs, output.entropy
    weights = torch.randn(2, LENGTH, generator=torch.Generator().manual_seed(2))
    assert_close(torch.stack(got), torch.stack(want))
    ours, theirs = (gradients_of(model, (torch.stack(x) * weights).sum()) for x in (got, want))
    tiny.assert_same_gradients(ours, theirs, 2e-5)


def example(group, device):
    _initialise()
    return runpy.run_path(str(ROOT / "examples/megatron_gpt.py"))["train"](torch.device(device))
