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
from servers import Server, devices, run_lossd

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


def put_stderr(shared_server, spec):
    address = shared_server("cpu").address
    result = run_lossd("heads", "put", f"loaded={spec}", "--address", address)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ({"model_type": "llama", "logit_scale": 0.5}, "logit_scale=0.5"),
        ({"model_type": "mpt", "logit_scale": "inv_sqrt_d_model"}, "logit_scale=0.5"),
        ({"model_type": "new", "mup_width_multiplier": 8}, "logit_scale=0.5"),
        ({"model_type": "new", "scale_logits": True}, "logit_scale=0.5"),
        ({"model_type": "new", "llm_config": {"output_multiplier": 2}}, "logit_scale=0.5"),
        ({"model_type": "llama", "final_logit_softcapping": 30}, "softcap=none"),
        ({"model_type": "new", "lm_head_softcap": 30}, "softcap=30"),
        ({"model_type": "new", "unpadded_vocab_size": 2}, "vocab_size=2"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_until_its_value_is_stated(
    config, override, put, tmp_path
):
    folder = checkpoint(tmp_path, config, lm_head__weight=matrix())
    error = put(folder)
    assert f"{list(config.get('llm_config', config))[-1]}: got" in error
    assert f"NAME=PATH,{override.split('=')[0]}=" in error
    assert isinstance(put(f"{folder},{override}"), lossd.Head)
    other = "softcap=1" if override.startswith("logit_scale") else "logit_scale=1"
    assert put(f"{folder},{other}") == error


def test_settings_that_leave_the_logits_alone_are_accepted(put, tmp_path):
    config = {
        "model_type": "llama",
        "vocab_size": 3,
        "unpadded_vocab_size": 3,
        "logit_scale": 1.0,
        "use_mup": False,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": 50.0,
        "output_router_logits": True,
        "warmup_steps": 100,
        "vision_config": {"logit_scale": 2.6},
    }
    tensors = {"lm_head__weight": matrix(2), "vision__logit_scale": torch.tensor(2.6)}
    assert value_of(put(checkpoint(tmp_path, config, **tensors))) == 2


@pytest.mark.parametrize("weight", ["lm_head.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lm_head.weight_scale", [3, 1]),
        ("lm_head.lora_A.weight", [1, 2]),
        ("lm_head.norm.weight", [2]),
        ("logit_scale", []),
        ("token_prior", [3]),
    ],
)
def test_a_tensor_that_is_not_applied_is_refused(weight, name, shape, put, tmp_path):
    config = {"model_type": "llama", "tie_word_embeddings": True}
    folder = checkpoint(tmp_path, config, **{weight: matrix(), name: torch.ones(shape)})
    assert f"'{name}' looks" in put(folder)
    # A scalar can be stated, and a layer in front of the head left to the caller.
    assert isinstance(put(f"{folder},logit_scale=2"), lossd.Head) == (shape == [])
    assert isinstance(put(f"{folder}#{weight}"), lossd.Head) == ("norm" in name)


def test_an_unverified_type_is_loaded_with_a_warning(shared_server, tmp_path):
    new = checkpoint(tmp_path / "new", {"model_type": "brand_new"}, lm_head__weight=matrix())
    known = checkpoint(tmp_path / "known", {"model_type": "llama"}, lm_head__weight=matrix())
    bare = checkpoint(tmp_path / "bare", lm_head__weight=matrix())
    assert "warning: model_type 'brand_new' is not verified" in put_stderr(shared_server, new)
    assert "warning: no config.json gives a model_type" in put_stderr(shared_server, bare)
    assert "warning" not in put_stderr(shared_server, known)
    assert "warning" not in put_stderr(shared_server, f"{new},logit_scale=1,softcap=none")
    with Server(f"--head=a={new}") as server:
        assert "head a: model_type 'brand_new' is not verified" in server.log()


def test_checkpoints_that_transformers_does_not_write(put, tmp_path):
    chatglm = {"model_type": "chatglm", "padded_vocab_size": 3, "tie_word_embeddings": False}
    tensors = {
        "transformer__embedding__word_embeddings__weight": matrix(1),
        "transformer__output_layer__weight": matrix(2),
    }
    assert value_of(put(checkpoint(tmp_path / "a", chatglm, **tensors))) == 2
    # T5 v1.1, saved before there was scale_decoder_outputs.
    t5 = {"model_type": "t5", "d_model": 4, "tie_word_embeddings": False}
    tensors = {"shared__weight": matrix(1), "lm_head__weight": matrix(2)}
    assert value_of(put(checkpoint(tmp_path / "b", t5, **tensors))) == 2
    # A value head is not the language model's.
    tied = {"model_type": "gemma", "vocab_size": 3}
    tensors = {"model__embed_tokens__weight": matrix(3), "head__weight": torch.ones(1, 2)}
    assert value_of(put(checkpoint(tmp_path / "c", tied, **tensors))) == 3


def test_overrides_replace_the_checkpoint_s_values_wherever_a_head_is_named(put, device, tmp_path):
    weight, bias, hidden = torch.randn(9, 4), torch.randn(9), torch.randn(7, 4)
    config = {"model_type": "gemma2", "vocab_size": 9, "final_logit_softcapping": 30}
    folder = checkpoint(tmp_path / "lr=1,softcap=2#3", config, a__weight=weight, a__bias=bias)
    spec = f"{folder}#a.weight,logit_scale=0.5, softcap=2,vocab-size=7"
    (tmp_path / "line.toml").write_text(f'head = ["teacher={spec}"]')
    (tmp_path / "table.toml").write_text(
        f'[head.teacher]\npath = "{folder}"\ntensor = "a.weight"\n'
        "logit_scale = 0.5\nsoftcap = 2\nvocab_size = 7"
    )
    want = (2 * ((hidden @ weight.T + bias)[:, :7] * 0.5 / 2).tanh()).log_softmax(-1).diagonal()

    def check(head, device):
        assert_close(lossd.torch.logprobs(hidden.to(device), head, torch.arange(7)).logp, want)

    check(put(spec), "cpu")
    assert put(f"{folder}#a.weight").softcap == 30
    assert put(f"{folder}#a.weight,softcap=none").softcap is None
    for flag, ranks in (
        (f"--head=teacher={spec}", 2),
        (f"--config={tmp_path}/line.toml", 1),
        (f"--config={tmp_path}/table.toml", 1),
    ):
        server = Server(flag, device=devices(device, ranks))
        with server, lossd.connect(server.address) as client:
            check(client.head("teacher"), device)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (",scale=2", "vocab_size=N in place of 'scale=2'"),
        (",logit_scale=0,5", "in place of '5'"),
        (",logit_scale=1/24", "logit_scale: got '1/24', want a number above 0"),
        (",logit_scale=inf", "logit_scale: got 'inf'"),
        (",softcap=-1", "softcap: got '-1', want a number above 0 or none"),
        (",softcap=1,softcap=2", "got softcap twice"),
        (",softcap=1#lm_head.weight", "#TENSOR goes before any overrides"),
        (",vocab_size=2.5", "vocab_size: got '2.5', want a whole number"),
        (",vocab_size=4", "vocab_size: got 4, want at most the 3 rows"),
    ],
)
def test_a_bad_override_is_refused(suffix, message, put, tmp_path):
    assert message in put(f"{checkpoint(tmp_path, lm_head__weight=matrix())}{suffix}")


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


def test_a_bias_that_the_index_leaves_out_counts_as_in_transformers(put, tmp_path):
    config = transformers.AutoConfig.for_model("phi", **SIZES)
    saved = transformers.AutoModelForCausalLM.from_config(config)
    saved.lm_head.bias.data.normal_()
    saved.save_pretrained(tmp_path, max_shard_size="10KB")
    path = tmp_path / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    assert index["weight_map"].pop("lm_head.bias") in index["weight_map"].values()
    path.write_text(json.dumps(index))

    head = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).lm_head
    assert torch.equal(head.bias, saved.lm_head.bias)
    hidden, ids = torch.randn(5, head.in_features), torch.arange(5)
    want = head(hidden).detach().log_softmax(-1)[ids, ids]
    assert_close(lossd.torch.logprobs(hidden, put(tmp_path), ids).logp, want, what="logp")


def test_other_tensors_that_the_index_leaves_out_count_too(put, tmp_path):
    def load(name, config=None, **tensors):
        folder = checkpoint(tmp_path / name, config, wte__weight=matrix(2), **tensors)
        (folder / "model.safetensors").rename(folder / "1.safetensors")
        (folder / "2.safetensors").write_text("a Git LFS pointer")
        write_index(folder, wte="1.safetensors", layer="2.safetensors")
        return put(folder)

    tied = {"tie_word_embeddings": True}
    assert value_of(load("a", tied, lm_head__weight=matrix(3))) == 3
    assert "'prior' looks as if it changes the logits" in load("b", tied, prior=torch.ones(3))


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
