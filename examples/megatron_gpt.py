"""Trains a small Megatron-Core GPT model whose head is sharded over all ranks.

torchrun --nproc-per-node 2 examples/megatron_gpt.py
"""

import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

import lossd.megatron

VOCAB, LENGTH = 1024, 32


def train(device: torch.device, steps: int = 20) -> list[float]:
    """Teaches the model to count. Returns each step's loss."""
    config = TransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=8,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        use_cpu_initialization=True,
    )
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, LENGTH).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # Every rank of a tensor-parallel group has the same batch.
    tokens = torch.arange(4 * LENGTH, device=device).view(4, LENGTH)
    positions = torch.arange(LENGTH, device=device).expand_as(tokens)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    losses = []
    for _ in range(steps):
        loss = model(
            tokens,
            positions,
            future,
            labels=tokens + 1,
            output_processor=lossd.megatron.output_processor,
        ).mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    losses = train(device)
    if dist.get_rank() == 0:
        print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
