"""Settings that were good when a client connected stay good, whatever happens to their files."""

import shutil
import subprocess

import pytest
import torch

import lossd
from draws import Sizes, plain_logprobs
from servers import Server, free_port

BY_LANES = Sizes(6, 1100, 384, 67)  # Its transfers open more connections.


def self_signed(folder, name):
    """Makes NAME.crt and NAME.key. Returns the flags of a server that has and wants just these."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        f"-subj /CN={name} -keyout {name}.key -out {name}.crt -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    crt, key = folder / f"{name}.crt", folder / f"{name}.key"
    return "--tls-cert", crt, "--tls-key", key, "--tls-client-ca", crt


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The working directory, where the client has its copies."""
    (folder := tmp_path / "own").mkdir()
    monkeypatch.chdir(folder)
    return folder


def install(own, name):
    for kind in ("crt", "key"):
        shutil.copy(own.parent / f"{name}.{kind}", own / f"tls.{kind}")


def connect(address):
    files = {"tls_ca": "tls.crt", "tls_cert": "tls.crt", "tls_key": "tls.key"}
    return lossd.connect(address, transport="grpc", rank=0, **files)


@pytest.mark.parametrize("event", ["chdir", "deleted", "emptied", "another's"])
def test_tls_files_are_needed_only_at_first(event, own, tmp_path, monkeypatch):
    flags = self_signed(tmp_path, "good")
    self_signed(tmp_path, "other")
    install(own, "good")
    with Server(*flags) as first, Server(*flags) as second:
        client = connect([first.address, second.address])
        if event == "chdir":
            monkeypatch.chdir(tmp_path)
        elif event == "deleted":
            shutil.rmtree(own)
        elif event == "emptied":
            (own / "tls.crt").write_text("")
        else:
            install(own, "other")
        with client:
            plain_logprobs(0, BY_LANES).check()
            client.put_head("teacher", torch.ones(3, 2))
            first.stop()
            assert [head.name for head in client.heads()] == ["teacher"]


def test_renewed_tls_files_serve_once_the_old_ones_fail(own, tmp_path, monkeypatch):
    old, new = self_signed(tmp_path, "old"), self_signed(tmp_path, "new")
    address = f"127.0.0.1:{free_port()}"
    install(own, "old")
    with Server(*old, listen=address) as first, connect(address):
        install(own, "new")
        monkeypatch.chdir(tmp_path)
        first.stop()
        with Server(*new, listen=address):
            plain_logprobs(0, BY_LANES).check()


def test_a_relative_socket_stays_where_it_was(tmp_path, monkeypatch):
    (folder := tmp_path / "a b?%41").mkdir()
    monkeypatch.chdir(folder)
    with Server(listen="unix:s"), lossd.connect("unix:s", transport="grpc") as client:
        monkeypatch.chdir(tmp_path)
        plain_logprobs(0, BY_LANES).check()
        assert client.replica == "unix:s"
