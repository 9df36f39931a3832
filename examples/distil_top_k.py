"""Distils a student from a teacher's top-k log-probabilities, which are stored in a file.

    python examples/distil_top_k.py store teacher.safetensors
    python examples/distil_top_k.py train teacher.safetensors

Training needs only the file, which holds k numbers and ids a token in the place of a whole row of
logits. Both models must share a tokenizer. With LOSSD_ADDRESS set, a server computes the heads.
"""

import argparse
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from distil import TEXTS, check_head
from lossd.torch import FusedLinearTopKDistillationLoss, logprobs


def load(role: str, name: str, ids: torch.Tensor) -> tuple[Any, torch.nn.Linear]:
    """A model and its head."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    head = model.get_output_embeddings()
    check_head(role, model, ids[:1], head.weight, head.bias)
    return model, head


@torch.no_grad()
def store(options: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.teacher)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(list(TEXTS), padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    teacher, head = load("teacher", options.teacher, ids)
    hidden = teacher.base_model(ids, attention_mask=mask).last_hidden_state
    top = logprobs(hidden, head.weight, ids, head.bias, mask, top_k=options.top_k)
    assert top.top_ids is not None
    assert top.top_logp is not None
    tensors = {"ids": ids, "mask": mask, "top_ids": top.top_ids.int(), "top_logp": top.top_logp}
    save_file(tensors, options.file)
    print(f"the top {options.top_k} hold {top.top_logp[mask != 0].exp().sum(-1).mean():.1%}")


def train(options: argparse.Namespace) -> None:
    stored = load_file(options.file)
    ids, mask = stored["ids"], stored["mask"]
    labels = ids.masked_fill(mask == 0, -100)  # They only mask.
    student, head = load("student", options.student, ids)
    loss_of = FusedLinearTopKDistillationLoss(beta=0.0)
    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5)
    for step in range(options.steps):
        hidden = student.base_model(ids, attention_mask=mask).last_hidden_state
        loss = loss_of(
            hidden, head.weight, stored["top_ids"], stored["top_logp"], labels, head.bias
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: KL from the teacher {loss.item():.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    storing = commands.add_parser("store", help="runs the teacher, and writes the file")
    storing.add_argument("file")
    storing.add_argument("--teacher", default="openai-community/gpt2")
    storing.add_argument("--top-k", type=int, default=64)
    storing.set_defaults(run=store)
    training = commands.add_parser("train", help="trains the student on the file")
    training.add_argument("file")
    training.add_argument("--student", default="distilbert/distilgpt2")
    training.add_argument("--steps", type=int, default=5)
    training.set_defaults(run=train)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
