"""Tokens, tenants and TLS."""

import os
import subprocess

import pytest
import torch

import lossd
from draws import Sizes, plain_grpo, plain_logprobs
from servers import Server, run_lossd, wait_until

ALICE, BOB = "a" * 32, "b" * 32


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    tokens = tmp_path_factory.mktemp("tokens") / "tokens"
    tokens.write_bytes(f"\ufeff{ALICE}\r\n\r\n# a comment\r\n  {BOB}\t".encode())
    with Server("--token-file", tokens, "--log-level", "debug") as server:
        yield server
        assert ALICE not in server.log()
        assert BOB not in server.log()


@pytest.mark.parametrize("token", ["", "c" * 32, ALICE[:-1], ALICE + "a"])
def test_a_wrong_token_is_refused(token, guarded):
    with pytest.raises(lossd.Error, match="token: got") as raised:
        lossd.connect(guarded.address, token=token)
    assert raised.value.code == "unauthenticated"
    shown = run_lossd("status", guarded.address, env=os.environ | {"LOSSD_TOKEN": token})
    assert shown.returncode == 1


@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_the_environment_gives_the_token(transport, guarded, monkeypatch):
    monkeypatch.setenv("LOSSD_TOKEN", BOB + "\n")
    with lossd.connect(guarded.address, transport=transport):
        plain_logprobs(0, Sizes(6, 1100, 384, 67)).check()
    assert run_lossd("status", guarded.address).returncode == 0


def test_every_call_needs_a_token(guarded):
    from raw import Wire, fails

    wire = Wire(guarded.address, token=ALICE)
    wire.metadata = []
    for name, method in wire.methods.items():
        with fails("UNAUTHENTICATED", "token: got none"):
            next(wire.call(name, iter([{}]))) if method.client_streaming else wire.call(name, {})
    wire.close()


def test_a_tenant_sees_nothing_of_another(guarded):
    from raw import CALL, INPUTS, Wire, fails, with_input

    alice, bob = (Wire(guarded.address, token=token) for token in (ALICE, BOB))

    def view():
        status = bob.call("GetStatus", {})
        status.ClearField("uptime_seconds")
        status.ClearField("leases")  # Those of earlier tests may still be closing.
        for run in status.runs:
            run.ClearField("idle_seconds")
        return status

    wait_until(lambda: not view().heads and not view().shared_bytes)
    before = view()
    _, cached = alice.stream("PutHead", {"weight": INPUTS["lin_weight"]})
    alice.stream("PutHead", {"name": "mine", "weight": INPUTS["lin_weight"]})
    forward, _ = alice.stream("Forward", {"call": CALL | {"run": "secret"}})
    assert view() == before
    assert not bob.call("ListHeads", {}).heads

    with fails("NOT_FOUND", "lin_weight.head"):
        bob.call("Compute", {"call": with_input("lin_weight", {"head": cached.head.id})})
    with fails("NOT_FOUND", "named_head: got 'mine'"):
        bob.call("Compute", {"call": with_input("lin_weight", {"named_head": "mine"})})
    with fails("NOT_FOUND", "named_head: got 'mine'"):
        bob.call("DropHead", {"name": "mine"})
    with fails("NOT_FOUND", "lease: got"):
        bob.stream("Backward", {"lease": alice.lease, "step": forward.result.step})
    with fails("NOT_FOUND", "lease: got"):
        bob.stream("Lane", {"lease": alice.lease, "transfer": 1})
    with fails("NOT_FOUND", "lease: got"):
        next(bob.call("Share", iter([{"lease": alice.lease, "kind": "SHM", "bytes": 4096}])))
    asked, _ = bob.stream("PutHead", {"weight": INPUTS["lin_weight"], "id": cached.head.id})
    assert not asked.HasField("head")
    _, own = bob.stream("PutHead", {"name": "mine", "weight": INPUTS["_input"]})
    assert own.head.version == 1
    assert list(alice.call("ListHeads", {}).heads[0].shape) == [3, 2]
    assert [run.name for run in alice.call("GetStatus", {}).runs] == ["secret"]
    alice.close()
    bob.close()


def test_a_name_is_never_read_as_a_path(guarded, tmp_path):
    from safetensors.torch import save_file

    path = tmp_path / "model.safetensors"
    save_file({"lm_head.weight": torch.ones(3, 2)}, path)
    with lossd.connect(guarded.address, token=BOB) as client:
        for name in (str(path), f"x={path}"):
            with pytest.raises(lossd.Error, match="want one of the server's heads"):
                client.head(name)
        assert client.put_head(str(path), torch.ones(5, 2)).shape == (5, 2)
        client.drop_head(str(path))
    assert path.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "got no token"),
        (b"secret1\nsecret 2\n", "line 2: want one token"),
        (b"secret1\nsecret1\n", "line 2: repeats"),
        ("secret1".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_token_file_is_refused_without_being_quoted(content, message, tmp_path):
    (tmp_path / "tokens").write_bytes(content)
    result = run_lossd("serve", "--listen=127.0.0.1:0", "--token-file", tmp_path / "tokens")
    assert result.returncode == 1
    assert message in result.stderr
    assert "secret" not in result.stderr


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The path of a certificate or key. `ca` has signed `server` and `client`, but not `rogue`."""
    folder = tmp_path_factory.mktemp("tls")
    for name in ("ca", "rogue", "server", "client"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.crt "
            "-addext subjectAltName=IP:127.0.0.1"
        )
        signer = " -CA ca.crt -CAkey ca.key" if name in ("server", "client") else ""
        subprocess.run((command + signer).split(), cwd=folder, check=True, capture_output=True)
    return lambda name: folder / name


def test_tls(pem):
    with Server("--tls-cert", pem("server.crt"), "--tls-key", pem("server.key")) as server:
        with lossd.connect(server.address, tls_ca=pem("ca.crt"), transport="grpc"):
            plain_logprobs(0, Sizes(6, 1100, 384, 67)).check()
        assert run_lossd("status", server.address, "--tls-ca", pem("ca.crt")).returncode == 0
        for settings in ({}, {"tls_ca": pem("rogue.crt")}):
            with pytest.raises(lossd.Error, match="cannot reach"):
                lossd.connect(server.address, **settings)
        with pytest.raises(ValueError, match="tls_ca: cannot read"):
            lossd.connect(server.address, tls_ca=pem("absent"))


def test_mutual_tls(pem):
    flags = ("--tls-cert", pem("server.crt"), "--tls-key", pem("server.key"))
    with Server(*flags, "--tls-client-ca", pem("ca.crt")) as server:

        def connect(name):
            own = {"tls_cert": pem(f"{name}.crt"), "tls_key": pem(f"{name}.key")} if name else {}
            return lossd.connect(server.address, tls_ca=pem("ca.crt"), **own)

        with connect("client"):
            plain_grpo().check()
        for name in (None, "rogue"):
            with pytest.raises(lossd.Error, match="cannot reach"):
                connect(name)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cert": "server.crt"}, "--tls-key: got nothing"),
        ({"client-ca": "ca.crt"}, "--tls-cert: got nothing"),
        ({"cert": "server.key", "key": "server.key"}, "want a certificate"),
        ({"cert": "server.crt", "key": "client.key"}, "want the unencrypted PEM key of"),
    ],
)
def test_bad_tls_files_are_named(files, message, pem):
    flags = [f"--tls-{flag}={pem(name)}" for flag, name in files.items()]
    assert message in run_lossd("serve", "--listen=127.0.0.1:0", *flags).stderr


def test_a_client_s_text_stays_text(guarded):
    with lossd.connect(guarded.address, token=ALICE, run="\x1b[2Jrun\nforged") as client:
        plain_grpo().check()
        with pytest.raises(lossd.Error):
            client.drop_head("\x1b[2Jhead\nforged")
    shown = run_lossd("status", guarded.address, env=os.environ | {"LOSSD_TOKEN": ALICE}).stdout
    assert "forged" in guarded.log()
    for text in (guarded.log(), shown):
        assert "\x1b" not in text
        assert "\nforged" not in text
