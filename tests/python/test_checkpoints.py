"""Heads that the server loads from checkpoints, and the `lossd heads` command."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import save_file

import lossd
import lossd.torch
from cases import assert_close
from servers import Server, run_lossd

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 67,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Kind of model, its settings, and the tensor that is its head.
MODELS = {
    "llama": ("llama", {}, "lm_head.weight"),
    "tied": ("llama", {"tie_word_embeddings": True}, "model.embed_tokens.weight"),
    "gemma2": (
        "gemma2",
        {"final_logit_softcapping": 2.0, "head_dim": 8},
        "model.embed_tokens.weight",
    ),
    "granite": ("granite", {"logits_scaling": 4.0}, "lm_head.weight"),
    "cohere": ("cohere", {}, "model.embed_tokens.weight"),
    "phi": ("phi", {}, "lm_head.bias"),
    "gpt2": ("gpt2", {}, "transformer.wte.weight"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Real checkpoints, every other one in shards."""
    saved = {}
    for index, (name, (kind, settings, _)) in enumerate(MODELS.items()):
        config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for parameter in model.parameters():
            parameter.data.normal_()
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder, max_shard_size="2KB" if index % 2 else "1GB")
        saved[name] = model, folder
    return saved


def test_a_loaded_head_gives_its_model_s_log_probabilities(models, device):
    flags = [f"--head={name}={folder}" for name, (_, folder) in models.items()]
    ids = torch.randint(3, 67, (2, 5))
    with Server(*flags, device=device) as server, lossd.connect(server.address) as client:
        for name, (model, _) in models.items():
            with torch.no_grad():
                hidden = model.base_model(ids).last_hidden_state
                want = model(ids).logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
            head = client.head(name)
            assert_close(lossd.torch.logprobs(hidden.to(device), head, ids).logp, want, what=name)
            assert head.source == MODELS[name][2].replace("bias", "weight")
            assert f"head {name}: loaded {head.source}" in server.log()
        for change in (
            lambda: client.drop_head("llama"),
            lambda: client.put_head("llama", hidden[0]),
        ):
            with pytest.raises(lossd.Error, match="read-only") as raised:
                change()
            assert raised.value.code == "permission_denied"


def checkpoint(folder, config=None, **tensors):
    folder.mkdir(exist_ok=True, parents=True)
    named = {name.replace("__", "."): value for name, value in tensors.items()}
    save_file(named, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(
            config if isinstance(config, str) else json.dumps(config)
        )
    return folder


def matrix(value=1.0, dtype=torch.float32):
    return torch.full((3, 2), value, dtype=dtype)


@pytest.fixture
def put(shared_server):
    """Loads with `lossd heads put`. Gives the head, or the error."""
    address = shared_server("cpu").address
    with lossd.connect(address) as client:

        def load(path):
            result = run_lossd("heads", "put", f"loaded={path}", "--address", address)
            return result.stderr if result.returncode else client.head("loaded")

        yield load


def value_of(head):
    hidden, ids = torch.tensor([[1.0, 0]]), torch.tensor([0])
    return lossd.torch.logprobs(hidden, head, ids, outputs=["mean_logits"]).mean_logits.item()


def test_which_tensor_is_the_head(put, tmp_path):
    embedding = {"model__embed_tokens__weight": matrix(2)}
    tied, untied = ({"tie_word_embeddings": each} for each in (True, False))
    assert value_of(put(checkpoint(tmp_path / "a", tied, **embedding))) == 2
    assert (
        value_of(put(checkpoint(tmp_path / "b", tied, lm_head__weight=matrix(3), **embedding))) == 3
    )
    assert "no head, though tie_word_embeddings is false" in put(
        checkpoint(tmp_path / "c", untied, **embedding)
    )
    assert "NAME=PATH#TENSOR" in put(checkpoint(tmp_path / "d", **embedding))
    assert value_of(put(f"{tmp_path}/d/model.safetensors#model.embed_tokens.weight")) == 2
    assert "has no tensor 'nothing'" in put(f"{tmp_path}/d#nothing")
    assert "several heads" in put(
        checkpoint(tmp_path / "e", a__lm_head__weight=matrix(), b__lm_head__weight=matrix())
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_types_and_a_vision_language_model_s_settings(dtype, put, tmp_path):
    config = '\ufeff{"limit": Infinity, "text_config": {"model_type": "gemma2", "vocab_size": 3}}'
    tensors = {
        "language_model__lm_head__weight": matrix(1, dtype),
        "a": torch.ones(3).to(torch.float8_e4m3fn),
    }
    head = put(checkpoint(tmp_path, config, **tensors))
    assert (head.dtype, head.softcap) == (dtype, 30)


@pytest.mark.parametrize(
    ("config", "weight", "message"),
    [
        ({"vocab_size": 4}, matrix(), "vocab_size of 4"),
        ({"final_logit_softcapping": "30"}, matrix(), "final_logit_softcapping: got a string"),
        ({"final_logit_softcapping": -1}, matrix(), "want a number above 0"),
        (
            {"model_type": "new", "logits_scaling": 2},
            matrix(),
            "meaning for model_type 'new' is unknown",
        ),
        ("{", matrix(), "config.json: is malformed"),
        ({}, matrix(1, torch.int8), "got I8, want BF16, F16 or F32"),
        ({}, torch.ones(6), "want [V, H]"),
    ],
)
def test_a_contradictory_checkpoint_is_refused(config, weight, message, put, tmp_path):
    assert message in put(checkpoint(tmp_path, config, lm_head__weight=weight))


def raw(header, data=24):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data)


def entry(**changes):
    return {"dtype": "F32", "shape": [3, 2], "data_offsets": [0, 24]} | changes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (raw({"lm_head.weight": entry()})[:20], "truncated"),
        (raw({"lm_head.weight": entry()}, 23), "is truncated: it has 23 bytes of data"),
        (raw({"lm_head.weight": entry()}, 25), "is too long"),
        (b"version https://git-lfs", "Git LFS"),
        (raw("[1]"), "no JSON object"),
        (raw("{"), "malformed"),
        (raw({"lm_head.weight": {}}), "malformed"),
        (raw({"lm_head.weight": entry(shape=[3, 3])}), "contradicts F32 [3, 3]"),
        (raw({"lm_head.weight": entry(shape=[2**62 + 3, 2])}), "contradicts"),
        (raw({"lm_head.weight": entry(shape=[-3, -2])}), "want a list of sizes"),
        (raw({"lm_head.weight": entry(data_offsets=[8, 32])}, 32), "leave a hole"),
        (raw({"lm_head.weight": entry(), "b": entry()}), "overlap"),
        (raw('{{"a": {0}, "a": {0}}}'.format(json.dumps(entry()))), "names 'a' twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused(content, message, put, tmp_path):
    (tmp_path / "x.safetensors").write_bytes(content)
    error = put(tmp_path / "x.safetensors")
    assert message in error
    assert "x.safetensors" in error


def write_index(folder, **files):
    weight_map = {f"{name}.weight": str(file) for name, file in files.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_a_hub_cache_of_which_only_the_head_was_downloaded(put, tmp_path):
    model = tmp_path / "hub" / "models--team--name"
    snapshot = model / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text("abc123")
    checkpoint(model / "blobs", lm_head__weight=matrix(5))
    (snapshot / "2.safetensors").symlink_to("../../blobs/model.safetensors")
    write_index(snapshot, lm_head="2.safetensors", layer="1.safetensors")
    assert value_of(put(snapshot)) == value_of(put(model)) == 5


def test_an_index_cannot_lead_out_of_its_checkpoint(put, tmp_path):
    outside = checkpoint(tmp_path / "outside", lm_head__weight=matrix()) / "model.safetensors"
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link.safetensors").symlink_to(outside)
    for file in (outside, "../outside/model.safetensors", "link.safetensors"):
        write_index(folder, lm_head=file)
        assert "want a file within" in put(folder)
    write_index(folder, lm_head="absent.safetensors")
    assert "absent.safetensors: cannot be read: no such file" in put(folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--head=x"], "want NAME=PATH"), (["--head=x=/no/such"], "/no/such: cannot be read")],
)
def test_a_server_does_not_start_without_its_head(flags, message):
    result = run_lossd(
        "serve", "--listen=127.0.0.1:0", "--metrics-listen=off", "--device=cpu", *flags
    )
    assert result.returncode == 1
    assert message in result.stderr


def test_the_command_lists_and_drops(tmp_path):
    folder = checkpoint(
        tmp_path, {"logit_scale": 0.5}, lm_head__weight=matrix(), lm_head__bias=torch.ones(3)
    )
    with Server(f"--head=first={folder}") as server:

        def heads(*arguments):
            return run_lossd(
                "heads", *arguments, env=os.environ | {"LOSSD_ADDRESS": server.address}
            )

        assert "lm_head.weight" in heads("put", f"second={folder}").stderr
        line = "version 1  float32 [3, 2]  24B  bias  logit scale 0.5"
        first = f"first  {line}  read-only, from lm_head.weight\n"
        assert heads("list").stdout == f"{first}second  {line}\n"
        assert heads("drop", "second").returncode == 0
        assert heads("list").stdout == first
        assert "named_head: got 'second'" in heads("drop", "second").stderr
