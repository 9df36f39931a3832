"""The programs in examples/, and two benchmarks. test_package.py has the C++ example."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import lossd
import tiny
from servers import Server, run_lossd

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def execute(monkeypatch, capsys):
    """Runs a program in this process, which has already loaded the trainers. Gives its output."""

    def run(path, *arguments):
        monkeypatch.syspath_prepend((ROOT / path).parent)
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        monkeypatch.setattr("lossd.client._default", None)  # the program may connect
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    return run


def saved(folder, **settings):
    tiny.model(**settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_trl_grpo(execute, tmp_path, monkeypatch, shared_server):
    address = shared_server("cpu").address
    monkeypatch.setenv("LOSSD_ADDRESS", address)
    monkeypatch.setenv("LOSSD_RUN", "example")
    with lossd.torch.execution() as trace:
        execute("examples/trl_grpo.py", "--model", saved(tmp_path), "--steps", 2)
    assert len(trace.backward) == 2
    with lossd.connect(address) as client:
        (run,) = (run for run in client.status()["runs"] if run["name"] == "example")
    assert run["steps"] == 2
    assert run["latest"]["entropy"] > 0


def test_distil_top_k_trains_on_what_it_has_stored(execute, tmp_path):
    student, teacher = saved(tmp_path / "student"), saved(tmp_path / "teacher", seed=1)
    texts = runpy.run_path(str(ROOT / "examples/distil.py"))["TEXTS"]
    tokenizer = tiny.tokenizer(sorted(set(" ".join(texts).split())))
    tokenizer.save_pretrained(teacher)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")
    load = transformers.AutoModelForCausalLM.from_pretrained
    q, p = (load(each)(**batch).logits.double().softmax(-1) for each in (student, teacher))
    ids = p.topk(8).indices
    q, p = (torch.cat([x.gather(-1, ids), x.scatter(-1, ids, 0).sum(-1, True)], -1) for x in (q, p))
    want = (p * (p / q).log()).sum(-1)[batch["attention_mask"].bool()].mean()

    example, file = "examples/distil_top_k.py", tmp_path / "top.safetensors"
    execute(example, "store", file, "--teacher", teacher, "--top-k", 8)
    shutil.rmtree(teacher)
    output = execute(example, "train", file, "--student", student)
    losses = [float(value) for value in re.findall(r"KL from the teacher (\S+)", output)]
    assert losses[0] == pytest.approx(want.item(), rel=1e-4)
    assert losses == sorted(set(losses), reverse=True)
    assert len(losses) == 5


def test_distil_uses_the_head_of_the_teacher_that_it_is_given(execute, tmp_path, monkeypatch):
    student = saved(tmp_path / "student")
    first, second = (saved(tmp_path / f"{seed}", seed=seed, hidden_size=96) for seed in (1, 2))
    texts = runpy.run_path(str(ROOT / "examples/distil.py"))["TEXTS"]
    tokenizer = tiny.tokenizer(sorted(set(" ".join(texts).split())))
    tokenizer.save_pretrained(student)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")

    def distil(teacher, *flags):
        output = execute("examples/distil.py", "--teacher", teacher, "--student", student, *flags)
        losses = [float(value) for value in re.findall(r"KL from the teacher (\S+)", output)]
        load = transformers.AutoModelForCausalLM.from_pretrained
        q, p = (load(folder)(**batch).logits.log_softmax(-1) for folder in (student, teacher))
        want = (p.exp() * (p - q)).sum(-1)[batch["attention_mask"].bool()].mean()
        assert losses[0] == pytest.approx(want.item(), rel=1e-4)
        assert losses == sorted(set(losses), reverse=True)
        assert len(losses) == 5
        return output.splitlines()[0]  # the head, with its name and version

    with Server("--head", f"teacher={first}") as server:
        monkeypatch.setenv("LOSSD_ADDRESS", server.address)
        assert "'teacher'" in distil(first, "--head", "teacher")
        assert distil(first) != distil(second) == distil(second)
        with pytest.raises(SystemExit, match="teacher's head does not reproduce"):
            distil(second, "--head", "teacher")


def test_grpcurl(shared_server):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not shutil.which("grpcurl", path=path):
        pytest.skip("needs grpcurl")
    command = [ROOT / "examples/grpcurl.sh", shared_server("cpu").address]
    reply = json.loads(subprocess.check_output(command, env=os.environ | {"PATH": path}))
    weight = torch.tensor([[1.0, 0], [0, 1], [0, 0]], requires_grad=True)
    loss = torch.nn.functional.cross_entropy(weight[:, 0], torch.tensor(2), label_smoothing=0.1)
    loss.backward()
    assert reply["outputs"]["loss"]["values"] == pytest.approx([loss.item()])
    gradient = reply["gradients"]["lin_weight"]["values"]
    assert gradient == pytest.approx(weight.grad.flatten().tolist())


def test_the_model_benchmarks_contenders_agree_and_learn(execute, tmp_path):
    toy = ("--model", "toy", "--length", 8, "--steps", 1, "--contenders", "unpatched", "lossd")
    execute("bench/model.py", *toy, "--json", tmp_path / "out")
    theirs, ours = json.loads((tmp_path / "out").read_text())["results"].values()
    for name in ("first_loss", "first_gradient_norm", "last_gradient_norm"):  # in bf16 on a GPU
        assert ours[name] == pytest.approx(theirs[name], rel=1e-2)
    assert ours["last_loss"] < ours["first_loss"]


def test_the_handles_benchmarks_contenders_agree(execute, tmp_path):
    sizes = ("--vocab", 4096, "--hidden", 16, "--batch", 1, "--length", 8, "--micro-batches", 3)
    execute("bench/handles.py", "--device", "cpu", *sizes, "--steps", 1, "--json", tmp_path / "out")
    results = json.loads((tmp_path / "out").read_text())
    theirs, _, named = results["teacher"].values()
    local, served, *_ = results["accumulation"].values()
    assert named["loss"] == pytest.approx(theirs["loss"], rel=1e-3)
    assert served["loss"] == pytest.approx(local["loss"], rel=1e-5)
    assert 0.25 < served["received_mib"] < 0.5  # one head


def test_the_serving_benchmark_measures_every_part_and_draws_its_chart(execute, tmp_path):
    sizes = ("--tokens", 64, "--latency-tokens", 16, "--hidden", 16, "--vocab", 100)
    short = ("--clients", 2, "--seconds", 0.1, "--patience", 60)
    execute("bench/serving.py", "--device", "cpu", *sizes, *short, "--out", tmp_path)
    results = json.loads((tmp_path / "serving.json").read_text())
    assert results["summary"]["processes_over_in_process"] > 0
    assert [client["wrong"] for client in results["processes"]["clients"]] == [0, 0]
    assert len(results["latency"]["runs"]) == 6
    execute("bench/serving.py", "--draw", "--out", tmp_path)
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference.md").read_text()
    names = [name for name in vars(lossd.Client) if not name.startswith("_")]
    for module in (lossd, lossd.torch, lossd.hf, lossd.trl):
        names += module.__all__
    assert [name for name in names if not re.search(rf"[`.\n]{name}[`(]", page)] == []


@pytest.mark.parametrize("command", ["serve", "status", "heads put"])
def test_the_manual_has_every_flag(command):
    flags = set(re.findall(r"--[a-z-]+", run_lossd(*command.split(), "--help").stdout))
    page = (ROOT / "docs/server.md").read_text()
    assert flags - set(re.findall(r"--[a-z-]+", page)) == {"--help"}
