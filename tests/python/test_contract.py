"""The check that keeps proto/lossd/v1 compatible."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DROP = "message DropHeadRequest {"


@pytest.fixture
def check(tmp_path):
    """Checks a copy of the contract, after replacing some of its text."""
    folder = shutil.copytree(ROOT / "proto", tmp_path / "proto")

    def run(old, new, *flags):
        texts = {path: path.read_text() for path in folder.rglob("*.proto")}
        assert any(old in text for text in texts.values())
        for path, text in texts.items():
            path.write_text(text.replace(old, new))
        command = [sys.executable, ROOT / "scripts/check_contract.py", "--folder", folder, *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("optional bool as_values = 3;", "", "ComputeRequest.as_values"),
        ("bool as_values = 3", "bool as_values = 30", "ComputeRequest.as_values"),
        ("bool as_values = 3", "bool as_numbers = 3", "ComputeRequest.as_values"),
        ("bool as_values = 3", "string as_values = 3", "ComputeRequest.as_values"),
        ("optional bool as_values", "repeated bool as_values", "ComputeRequest.as_values"),
        ("optional bool as_values = 3;", "oneof x { bool as_values = 3; }", "as_values"),
        ("as_values = 3", 'as_values = 3 [json_name = "x"]', "ComputeRequest.as_values"),
        ("[default = FLOAT32]", "[default = FLOAT16]", "Tensor.dtype"),
        ("BOOL = 10;", "BOOL = 99;", "DType.BOOL"),
        ("SHM = 1;", "RDMA = 9; SHM = 1;", "ShareRequest.Kind: first SHM"),
        (DROP, DROP + "required bool force = 99;", "message lossd.v1.DropHeadRequest"),
        ("rpc DropHead(", "rpc DeleteHead(", "Lossd.DropHead"),
        ("rpc Lane(stream ", "rpc Lane(", "Lossd.Lane"),
        ("package lossd.v1;", "package lossd.v2;", "Lossd.Compute"),
    ],
)
def test_a_breaking_change_fails_and_is_named(old, new, named, check):
    result = check(old, new)
    assert result.returncode == 1
    assert named in result.stdout


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (DROP, DROP + "optional bool force = 99;"),
        (DROP, "// A comment.\nmessage Extra {}\n" + DROP),
        ("BOOL = 10;", "BOOL = 10; FLOAT8 = 99;"),
        ("service Lossd {", "service Lossd { rpc Ping(StatusRequest) returns (StatusRequest);"),
    ],
)
def test_an_addition_passes(old, new, check):
    assert check(old, new).returncode == 0


def test_an_update_protects_what_was_added(check):
    added = DROP + "optional bool force = 99;"
    assert check(DROP, added, "--update").returncode == 0
    assert "DropHeadRequest.force" in check(added, DROP).stdout
