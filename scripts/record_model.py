"""Makes tests/data/smollm2.safetensors: real hidden states, targets and a slice of the head."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "examples"))

import demo  # noqa: E402

COLUMNS = 1531


def main() -> None:
    torch.manual_seed(0)
    tokenizer, model = demo.load([demo.MODELS[0]], "cpu")
    with torch.no_grad():
        batch = demo.sample(tokenizer, model)
        hidden, weight = demo.last_layer(model, batch)
        # The targets and the likeliest other tokens, so that the softmax keeps its real shape.
        mass = (hidden @ weight.T).softmax(-1).sum((0, 1))
        mass[batch.ids] = torch.inf
        kept = mass.topk(COLUMNS).indices.sort().values
    tensors = {
        "hidden": hidden.bfloat16().contiguous(),
        "weight": weight.detach()[kept].bfloat16(),
        "ids": torch.searchsorted(kept, batch.ids.contiguous()),
        "mask": batch.mask.contiguous(),
        "advantages": batch.advantages,
    }
    about = {"model": demo.MODELS[0], "license": "Apache-2.0", "made_by": "scripts/record_model.py"}
    save_file(tensors, ROOT / "tests/data/smollm2.safetensors", about)


if __name__ == "__main__":
    main()
