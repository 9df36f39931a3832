"""Distils a teacher into a student, with the teacher's head held by a server.

Start `lossd serve` first. If it was given `--head teacher=CHECKPOINT`, or an earlier run has put
the head there, this program uses that one and sends no weight of the teacher's.
"""

import argparse

import torch
import transformers

import lossd
from lossd.torch import divergence

TEXTS = (
    "The tide went out, and the boats lay on their sides in the mud.",
    "She planted beans in April and picked the first of them in July.",
    "A compiler turns source code into instructions that a machine can run.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    client = lossd.connect()  # LOSSD_ADDRESS, or else 127.0.0.1:50051
    student = transformers.AutoModelForCausalLM.from_pretrained(options.student)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(options.teacher)
    try:
        head = client.head("teacher")
    except lossd.Error as error:
        if error.code != "not_found":
            raise
        linear = teacher.get_output_embeddings()
        head = client.put_head("teacher", linear.weight, linear.bias)
    teacher = teacher.base_model  # the head is no longer needed here
    print(head)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.student)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(list(TEXTS), padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    with torch.no_grad():
        teacher_hidden = teacher(ids, attention_mask=mask).last_hidden_state

    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5)
    linear = student.get_output_embeddings()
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
