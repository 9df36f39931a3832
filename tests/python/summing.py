"""Micro-batches whose weight gradients are summed, beside what the sum must be."""

import torch

import lossd.torch
from cases import GRADIENT_ERROR, relative_error

VOCAB, WIDTH, TOKENS = 67, 8, 5


class Trainer:
    """Its micro-batches all differ, so a term that is lost or counted twice shows."""

    def __init__(self, seed, device="cpu", dtype=torch.float32, tied=False):
        self.random = torch.Generator().manual_seed(seed)
        self.weight = torch.randn(VOCAB, WIDTH, generator=self.random).to(device, dtype)
        self.weight.requires_grad_()
        self.tied = tied
        self.done = []

    def _hidden(self, weight, hidden, ids):
        return weight[ids.flip(0)] if self.tied else hidden.to(weight)

    def micro_batches(self, count):
        """For any thread."""
        for _ in range(count):
            hidden = torch.randn(TOKENS, WIDTH, generator=self.random).to(self.weight)
            ids = torch.randint(VOCAB, (TOKENS,), generator=self.random).to(self.weight.device)
            out = lossd.torch.logprobs(self._hidden(self.weight, hidden, ids), self.weight, ids)
            out.logp.sum().backward()
            self.done.append((hidden, ids))

    def check(self):
        """Compares the gradient with float64's, and takes an optimiser's step."""
        exact = self.weight.detach().double().requires_grad_()
        for hidden, ids in self.done:
            logits = self._hidden(exact, hidden, ids) @ exact.T
            logits.log_softmax(-1).gather(-1, ids[:, None]).sum().backward()
        assert self.weight.grad.dtype == self.weight.dtype
        assert relative_error(self.weight.grad, exact.grad) < GRADIENT_ERROR[self.weight.dtype]
        self.weight.data += 0.01 * self.weight.grad
        self.weight.grad, self.done = None, []
