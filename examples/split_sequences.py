"""GSPO on packed sequences whose tokens are split over ranks. See docs/shards.md.

torchrun --nproc-per-node 2 split_sequences.py
"""

import torch
import torch.distributed as dist

from lossd.torch import FusedLinearGRPOLoss

HIDDEN, VOCAB = 64, 1000
OFFSETS = torch.tensor([0, 5, 22, 31, 40])  # four sequences, packed into 40 rows


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)  # Every rank makes the whole batch here, and then keeps its part.
    hidden, weight = torch.randn(40, HIDDEN), torch.randn(VOCAB, HIDDEN) / 8
    ids, old_logp = torch.randint(VOCAB, (40,)), torch.randn(40) / 10 - 7.4
    advantages = torch.tensor([1.0, -0.5, 0.25, -0.75])

    # A run of rows, which may begin and end inside a sequence.
    first, end = (
        40 * rank // dist.get_world_size() for rank in (dist.get_rank(), dist.get_rank() + 1)
    )
    own = slice(first, end)
    cu_seqlens = OFFSETS.clamp(first, end) - first

    gspo = FusedLinearGRPOLoss(
        beta=0,
        loss_type="grpo",
        importance_sampling_level="sequence",
        sequence_group=dist.group.WORLD,
    )
    weight.requires_grad_()
    loss, _ = gspo(
        hidden[own],
        weight,
        ids[own],
        torch.ones(end - first),
        advantages,
        old_per_token_logps=old_logp[own],
        cu_seqlens=cu_seqlens,
    )
    loss.backward()
    assert weight.grad is not None
    dist.all_reduce(weight.grad)  # The ranks' parts add up to the whole.
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6f}, gradient norm {weight.grad.double().norm():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
