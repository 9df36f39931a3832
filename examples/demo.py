"""Trains a small pretrained model with GRPO, with the loss computed by a real lossd server.

The model is asked for a sentence about a topic, and rewarded for the share of its words that
are short. The first step is also computed in plain PyTorch, to show how far apart the two are.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import lossd
from lossd.torch import FusedLinearGRPOLoss, logprobs

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TOPICS = ("the sea", "a dog")
GROUP, NEW_TOKENS = 8, 12  # completions of each topic, and their length
UPDATES = 2  # per batch of samples; the second is off-policy, so some tokens get clipped
BETA, EPSILON = 0.04, 0.2


@dataclasses.dataclass
class Batch:
    tokens: Tensor  # [B, prompt + NEW_TOKENS], padded on both sides
    attention: Tensor
    rewards: Tensor  # [B]
    texts: list[str]

    @property
    def ids(self) -> Tensor:
        return self.tokens[:, -NEW_TOKENS:]

    @property
    def mask(self) -> Tensor:
        return self.attention[:, -NEW_TOKENS:]

    @property
    def advantages(self) -> Tensor:
        groups = self.rewards.view(-1, GROUP)
        centred = groups - groups.mean(1, keepdim=True)
        return (centred / (groups.std(1, keepdim=True) + 1e-4)).flatten()


@contextlib.contextmanager
def server() -> Iterator[lossd.Client]:
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/lossd.sock"
        program = Path(sys.executable).with_name("lossd")
        with subprocess.Popen([program, "serve", "--listen", address]) as child:
            try:
                while child.poll() is None and not Path(folder, "lossd.sock").exists():
                    time.sleep(0.05)
                with lossd.connect(address) as client:
                    yield client
            finally:
                child.terminate()


def load(names: list[str], device: str) -> tuple[Any, Any]:
    for name in names:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except OSError as error:
            print(f"Could not load {name}: {str(error).splitlines()[0]}")
            continue
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        print(f"Loaded {name}, whose head is {list(model.get_output_embeddings().weight.shape)}")
        return tokenizer, model.to(device).eval()  # eval() only turns dropout off
    raise SystemExit("No model could be loaded. Pass --model with a hub name or a folder.")


def reward(text: str) -> float:
    """The share of words with at most three letters. Fewer than eight words count as eight."""
    words = re.findall(r"[A-Za-z']+", text)
    return sum(len(word) <= 3 for word in words) / max(len(words), 8)


def prompt(tokenizer: Any, topic: str) -> str:
    if not tokenizer.chat_template:
        return f"Here is a sentence about {topic}:"
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Describe {topic}."},
    ]
    return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))


def sample(tokenizer: Any, model: Any) -> Batch:
    prompts = [prompt(tokenizer, topic) for topic in TOPICS for _ in range(GROUP)]
    given = tokenizer(prompts, return_tensors="pt", padding=True).to(model.device)
    tokens = model.generate(
        **given,
        do_sample=True,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=tokenizer.pad_token_id,
    )
    missing = given.input_ids.shape[1] + NEW_TOKENS - tokens.shape[1]
    tokens = torch.nn.functional.pad(tokens, (0, missing), value=tokenizer.pad_token_id)
    ids = tokens[:, -NEW_TOKENS:]
    ends = (ids == tokenizer.eos_token_id).long()
    mask = (ends.cumsum(1) - ends == 0).long()  # up to and including the first end of text
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    rewards = torch.tensor([reward(text) for text in texts], device=model.device)
    return Batch(tokens, torch.cat([given.attention_mask, mask], 1), rewards, texts)


def last_layer(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The hidden states that predict the completion, and the head."""
    positions = (batch.attention.cumsum(1) - 1).clamp(min=0)
    out = model.base_model(
        batch.tokens, attention_mask=batch.attention, position_ids=positions, use_cache=False
    )
    return out.last_hidden_state[:, -NEW_TOKENS - 1 : -1], model.get_output_embeddings().weight


def plain_loss(hidden: Tensor, weight: Tensor, batch: Batch, old: Tensor, ref: Tensor) -> Tensor:
    logp = (hidden @ weight.T).log_softmax(-1).gather(-1, batch.ids[..., None])[..., 0]
    ratio, gap, advantage = (logp - old).exp(), ref - logp, batch.advantages[:, None]
    policy = -torch.minimum(ratio * advantage, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantage)
    return ((policy + BETA * (gap.exp() - gap - 1)) * batch.mask).sum() / batch.mask.sum()


def compare(ours: Tensor, theirs: Tensor, leaves: tuple[Tensor, Tensor]) -> None:
    got = torch.autograd.grad(ours, leaves)
    want = torch.autograd.grad(theirs, leaves)
    hidden, weight = (float((a - b).norm() / b.norm()) for a, b in zip(got, want, strict=True))
    print(f"First step: loss {ours.item():.7f} from lossd, {theirs.item():.7f} from PyTorch")
    print(
        f"Gradients differ by {hidden:.1e} (hidden states) and {weight:.1e} (head), relative L2\n"
    )
    print("step  reward      KL  clip ratio  seconds  a completion")


def train(tokenizer: Any, model: Any, steps: int, rate: float) -> None:
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    loss_function = FusedLinearGRPOLoss(beta=BETA, epsilon_low=EPSILON, epsilon_high=EPSILON)
    start = time.monotonic()
    for step in range(steps):
        batch = sample(tokenizer, model)
        ref = logprobs(*last_layer(reference, batch), batch.ids, mask=batch.mask).logp
        old = None
        for update in range(UPDATES):
            hidden, weight = last_layer(model, batch)
            if old is None:
                old = logprobs(hidden.detach(), weight.detach(), batch.ids, mask=batch.mask).logp
            assert old is not None
            assert ref is not None
            loss, (kl, clip_ratio) = loss_function(
                hidden,
                weight,
                batch.ids,
                batch.mask,
                batch.advantages,
                ref_per_token_logps=ref,
                old_per_token_logps=old,
            )
            if step == 0 and update == UPDATES - 1:
                leaves = (hidden.detach().requires_grad_(), weight.detach().requires_grad_())
                ours, _ = loss_function(
                    *leaves, batch.ids, batch.mask, batch.advantages, None, ref, old
                )
                compare(ours, plain_loss(*leaves, batch, old, ref), leaves)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(
            f"{step + 1:4}  {batch.rewards.mean():6.3f}  {kl:6.4f}  {clip_ratio:10.3f}"
            f"  {time.monotonic() - start:7.0f}  {batch.texts[0][:50]!r}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a hub name or a folder [{MODELS[0]}]")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rate", type=float, default=2e-5, help="the learning rate")
    options = parser.parse_args()

    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    with server() as client:
        status = client.status()
        device = status["device"] if torch.cuda.is_available() else "cpu"
        print(f"lossd {status['version']} is serving on {status['device']}")
        tokenizer, model = load([options.model] if options.model else list(MODELS), device)
        train(tokenizer, model, options.steps, options.rate)
        print(f"\nThe server answered {client.status()['forwards']} calls.")


if __name__ == "__main__":
    main()
