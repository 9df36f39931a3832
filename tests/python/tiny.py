"""Two-layer Hugging Face models with random weights, and what the trainers' tests share."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cases import relative_error

H, V = 64, 1003
PAD, EOS = 0, 1
TEXT = {
    "vocab_size": V,
    "hidden_size": H,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": PAD,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
}


def sharpened(model):
    """Scales the head so that its results reach about ±20, as a trained one's do."""
    head = model.get_output_embeddings()
    with torch.no_grad():
        head.weight.normal_(std=5 / head.in_features**0.5)
        if head.bias is not None:
            head.bias.normal_()
    return model


def model(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **TEXT | settings)
    return sharpened(transformers.AutoModelForCausalLM.from_config(config))


def qwen2_5_vl():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": H, "fullatt_block_indexes": [0]},
        image_token_id=1000,
        video_token_id=1001,
        vision_start_token_id=1002,
    )
    return sharpened(transformers.Qwen2_5_VLForConditionalGeneration(config))


def tokenizer(known=()):
    words = ["<pad>", "<eos>", *known, *(f"w{i}" for i in range(2 + len(known), V))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _for_transformers(core)


def byte_tokenizer():
    """One token a byte, for trainers that want a byte-level BPE. Spare ids decode to nothing."""
    words = ["<pad>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return _for_transformers(core)


def _for_transformers(core):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )


def batch(seed=0, device="cpu", rows=3, length=9):
    """Has a masked prompt, and padding in its last row."""
    ids = torch.randint(2, V - 10, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[-1, -3:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :2] = -100
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: value.to(device) for name, value in inputs.items()}


def gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def step(module, **inputs):
    """The output, and the gradients of its loss."""
    module.zero_grad()
    output = module(**inputs)
    output.loss.backward()
    return output, gradients(module)


def assert_same_gradients(got, want, tolerance):
    """Relative L2 for each parameter. One whose gradient is all rounding is held to the whole."""
    assert got.keys() == want.keys()
    whole = torch.stack([value.norm() for value in want.values()]).norm()
    assert whole > 0
    for name, value in want.items():
        if value.norm() > 1e-5 * whole:
            assert relative_error(got[name], value) <= tolerance, name
        else:
            assert got[name].norm() <= 2e-5 * whole, name


def logp_and_entropy(logits, ids):
    table = logits.log_softmax(-1)
    return table.gather(-1, ids[..., None])[..., 0], -(table.exp() * table).sum(-1)
