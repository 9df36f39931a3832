"""Tokens and certificates that change while the server runs."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
import torch

import lossd
from draws import plain_grpo
from scrapes import Watched
from servers import Server, wait_until


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@contextlib.contextmanager
def logging(server, text):
    """Waits until the block has made the server log this once more."""
    before = server.log().count(text)
    yield
    wait_until(lambda: server.log().count(text) > before)


def heads_of(server, token):
    with lossd.Client(server.address, token=token) as client:
        return [head["name"] for head in client.status()["heads"] if head["name"]]


def test_tenants_follow_their_tokens_and_names_but_not_their_lines(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("alice\nbob\ncarol\n")
    with Watched("--token-file", tokens) as server, contextlib.ExitStack() as stack:
        for name in ("carol", "alice", "bob"):
            client = stack.enter_context(lossd.connect(server.address, token=name))
            client.put_head(name, torch.ones(3, 2))
        case = plain_grpo()
        loss, _ = case.call(case.leaves())
        assert server.scrape().total("open_steps") == 1

        with logging(server, "now using the new tokens"):
            replace(tokens, "bob\nalice2 tenant=a\ndave\nalice\ttenant=a\n")
            server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.scrape().total("leases") == 2)
        assert server.scrape().total("open_steps") == 1
        loss.backward()
        assert server.scrape().total("heads") <= 4  # Two are named, and the step had two weights.
        found = [heads_of(server, token) for token in ("alice", "alice2", "bob", "dave")]
        assert found == [["alice"], ["alice"], ["bob"], []]
        with pytest.raises(lossd.Error, match="does not know"):
            heads_of(server, "carol")

        stack.close()
        with logging(server, "now using the new tokens"):
            replace(tokens, "carol\nalice2 tenant=a\n")
        assert [heads_of(server, token) for token in ("alice2", "carol")] == [["alice"], []]
        wait_until(lambda: server.scrape().total("heads") == 1)


def test_a_client_whose_token_is_removed_is_told_so(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("old")
    with Server("--token-file", tokens) as server, lossd.connect(server.address, token="old"):
        with logging(server, "now using the new tokens"):
            tokens.write_text("new")
        with pytest.raises(lossd.Error, match="token: got one") as raised:
            plain_grpo().run()
        assert raised.value.code == "unauthenticated"


def test_a_bad_token_file_changes_nothing(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("secret1")
    with Watched("--token-file", tokens) as server:
        for text, cause in (
            ("", "got no token"),
            ("secret2\nsecret 3", "line 2"),
            (None, "cannot read"),
        ):
            with logging(server, cause):
                tokens.unlink() if text is None else replace(tokens, text)
            assert heads_of(server, "secret1") == []
            for token in ("", "secret2"):
                with pytest.raises(lossd.Error, match="token: got"):
                    heads_of(server, token)
        assert server.scrape().total("credentials_rejected", files="tokens") == 1
        tokens.write_text("secret1")
        wait_until(lambda: server.scrape().total("credentials_rejected") == 0)
        assert server.log().count("error keeping the old tokens") == 3
        assert "secret" not in server.log()


def test_tokens_from_a_pipe_are_read_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["sh", "-c", "echo piped >pipe"], cwd=tmp_path):
        server = Server("--token-file", tmp_path / "pipe")
    with server:
        time.sleep(0.7)
        assert heads_of(server, "piped") == []
        assert server.stop() == 0
        assert "takes too long" not in server.log()


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Two authorities, each of which has signed one certificate for both servers and clients."""
    folder = tmp_path_factory.mktemp("pems")

    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)

    for name in ("ca1", "ca2", "leaf1", "leaf2", "weak"):
        key = "rsa:512" if name == "weak" else "ec -pkeyopt ec_paramgen_curve:P-256"
        signer = f"-CA ca{name[-1]}.crt -CAkey ca{name[-1]}.key" if "leaf" in name else ""
        openssl(
            f"req -x509 -newkey {key} -nodes -days 2 -subj /CN={name} -keyout {name}.key "
            f"-out {name}.crt -addext subjectAltName=IP:127.0.0.1 {signer}"
        )
    openssl("x509 -in leaf2.crt -key leaf2.key -days -1 -out expired.crt")
    return folder


@contextlib.contextmanager
def tls_server(pems, folder):
    """Gives the server, a way to connect, and one to replace its files."""

    def install(**names):
        for name, text in names.items():
            replace(folder / name, (pems / text).read_text() if len(text) < 20 else text)

    def connect(trusted, own):
        files = {"tls_cert": pems / f"leaf{own}.crt", "tls_key": pems / f"leaf{own}.key"}
        return lossd.connect(server.address, tls_ca=pems / f"ca{trusted}.crt", **files)

    install(cert="leaf1.crt", key="leaf1.key", ca="ca1.crt")
    flags = ("--tls-cert", folder / "cert", "--tls-key", folder / "key")
    with Server(*flags, "--tls-client-ca", folder / "ca") as server:
        yield server, connect, install


def test_new_connections_get_the_new_certificates_and_open_ones_go_on(pems, tmp_path):
    with tls_server(pems, tmp_path) as (server, connect, install), connect(trusted=1, own=1):
        with logging(server, "now using the new certificates"):
            install(cert="leaf2.crt", key="leaf2.key", ca="ca2.crt")
        plain_grpo().check()
        assert server.log().count(" connected") == 1
        for trusted, own in ((1, 2), (2, 1)):
            with pytest.raises(lossd.Error, match="cannot reach"):
                connect(trusted, own)
        with connect(trusted=2, own=2):
            plain_grpo().check()
        assert "keeping the old" not in server.log()


def test_bad_certificates_change_nothing(pems, tmp_path):
    whole = (pems / "leaf2.crt").read_text()
    with tls_server(pems, tmp_path) as (server, connect, install):
        for files, cause in (
            ({"cert": "leaf2.crt"}, "want the unencrypted PEM key"),
            ({"cert": whole + whole[:300], "key": "leaf2.key"}, "certificate 2 is damaged"),
            ({"cert": "expired.crt"}, "has expired"),
            ({"cert": "weak.crt", "key": "weak.key"}, "OpenSSL rejects"),
            ({"cert": "leaf2.crt", "key": "leaf2.key", "ca": "ca2.key"}, "--tls-client-ca: got"),
        ):
            with logging(server, cause):
                install(**files)
            connect(trusted=1, own=1).close()
        assert "now using" not in server.log()
