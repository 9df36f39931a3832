"""Trains a model to answer in short words with TRL's GRPO trainer, and lossd as its head.

It runs in this process. With LOSSD_ADDRESS set, a server computes the log-probabilities and gets
the clip ratio and the KL for its dashboards.
"""

import argparse
import tempfile

import datasets
import torch
import trl

import lossd

TOPICS = ("the sea", "a dog", "the night sky", "an old house")


def short_words(completions: list[str], **_: object) -> list[float]:
    """The share of each completion's words that have at most four letters."""
    texts = [completion.split() for completion in completions]
    return [sum(len(word) <= 4 for word in words) / max(len(words), 1) for words in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()

    prompts = [f"Here is a sentence about {topic}:" for topic in TOPICS]
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.GRPOTrainer(
            model=options.model,
            reward_funcs=short_words,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
            args=trl.GRPOConfig(
                folder,
                max_steps=options.steps,
                max_completion_length=16,
                num_iterations=2,  # the second is off-policy, so some tokens get clipped
                beta=0.04,
                learning_rate=1e-5,
                logging_steps=1,
                save_strategy="no",
                bf16=torch.cuda.is_available(),
            ),
        )
        lossd.trl.attach(trainer)
        trainer.train()


if __name__ == "__main__":
    main()
