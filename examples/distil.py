"""Distils a teacher into a student, with the teacher's head held by a server.

Start `lossd serve` first. If it was given `--head NAME=CHECKPOINT`, pass `--head NAME` here, and no
weight of the teacher's is sent. Otherwise the head is put under a name made from its content, where
later runs with the same teacher find it.
"""

import argparse
import hashlib
from typing import Any

import torch
import transformers

import lossd
from lossd.torch import divergence, logprobs

TEXTS = (
    "The tide went out, and the boats lay on their sides in the mud.",
    "She planted beans in April and picked the first of them in July.",
    "A compiler turns source code into instructions that a machine can run.",
)


def upload(client: lossd.Client, linear: torch.nn.Linear) -> lossd.Head:
    """Puts a head on the server, unless the very same one is there already."""
    digest = hashlib.sha256()
    for tensor in linear.parameters():
        digest.update(tensor.detach().numpy().tobytes())
    name = f"teacher-{digest.hexdigest()[:16]}"
    held = {head.name: head for head in client.heads()}
    return held.get(name) or client.put_head(name, linear.weight, linear.bias)


@torch.no_grad()
def check_head(
    role: str,
    model: Any,
    ids: torch.Tensor,
    weight: torch.Tensor | lossd.Head,
    bias: torch.Tensor | None = None,
) -> None:
    """Exits unless the head gives the model's own log-probabilities for a few tokens."""
    want = model(ids).logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    got = logprobs(model.base_model(ids).last_hidden_state, weight, ids, bias).logp
    if got is None or not torch.allclose(got, want, rtol=0, atol=1e-2):
        raise SystemExit(
            f"The {role}'s head does not reproduce its logits. It is another model's, or the model "
            "scales or caps them: see `logit_scale` and `softcap` in docs/heads.md."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--head", help="the name under which the server holds the teacher's head")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    client = lossd.connect()  # LOSSD_ADDRESS, or else 127.0.0.1:50051
    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (options.student, options.teacher)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.student)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(list(TEXTS), padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]

    if options.head:
        head = client.head(options.head)
    else:
        head = upload(client, teacher.get_output_embeddings())
    print(head)
    linear = student.get_output_embeddings()
    check_head("teacher", teacher, ids[:1], head)
    check_head("student", student, ids[:1], linear.weight, linear.bias)
    teacher = teacher.base_model  # the head is no longer needed here
    with torch.no_grad():
        teacher_hidden = teacher(ids, attention_mask=mask).last_hidden_state

    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5)
    for step in range(options.steps):
        hidden = student.base_model(ids, attention_mask=mask).last_hidden_state
        per_token, _ = divergence(
            hidden, linear.weight, teacher_hidden, head, linear.bias, mask=mask, beta=0.0
        )
        loss = per_token.sum() / mask.sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: KL from the teacher {loss.item():.5f}")


if __name__ == "__main__":
    main()
