"""The wheel, the git URL and `cmake --install`, each used from outside the checkout."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

import lossd

ROOT = Path(__file__).resolve().parents[2]
HAS_CUDA_BACKEND = (ROOT / "build/liblossd_cuda.so").exists()
# What the manylinux policy lets a wheel take from its host.
OF_THE_HOST = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s|z|atomic))\.so")

pytestmark = pytest.mark.skipif(
    not (ROOT / "build/CMakeCache.txt").exists(), reason="needs the tree that `make build` leaves"
)


def run(*command, fails=False, **options):
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert bool(result.returncode) == fails, result.stdout
    return result.stdout


def environment(folder, requirement):
    """Installs lossd into a new virtual environment, which borrows PyTorch from this one."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    install = (sys.executable, "-m", "pip", "--python", folder / "bin/python", "install")
    run(*install, "--no-deps", requirement)
    # A plain path: the .pth files there, and so the checkout's own lossd, are not loaded.
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def assert_works(folder):
    script = Path(__file__).with_name("installed.py")
    for first in ("torch", "lossd"):  # each brings an OpenMP runtime
        program = f"import {first}, runpy; runpy.run_path({str(script)!r})"
        run(folder / "bin/python", "-I", "-c", program, cwd=folder)
    for program in ("lossd", "lossd-load"):
        assert lossd.__version__ in run(folder / "bin" / program, "--version")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts/build-wheel", folder)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return environment(tmp_path_factory.mktemp("venv"), wheel)


def test_the_wheel_has_every_part_and_nothing_of_nvidias(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    parts = ["lossd", "lossd-load", "py.typed", "_core.pyi", "hf.py", "trl.py", "verl.py"]
    parts += [str(path.relative_to(ROOT)) for path in ROOT.glob("proto/lossd/v1/*.proto")]
    parts += ["liblossd_cuda.so"] * HAS_CUDA_BACKEND
    assert {f"lossd/{part}" for part in parts} <= names
    assert f"lossd-{lossd.__version__}.dist-info/licenses/LICENSE" in names
    assert not [name for name in names if re.search(r"/lib(cu|nv|nccl)|\.(a|h|pyc)$", name)]
    assert "manylinux" in wheel.name


def test_from_the_wheel_a_grpo_step_through_a_server_matches_pytorch(from_wheel):
    assert_works(from_wheel)


def test_the_wheel_needs_only_the_hosts_basic_libraries(from_wheel):
    (package,) = from_wheel.glob("lib/*/site-packages/lossd")
    binaries = [package / "lossd", package / "lossd-load", *package.glob("*.so")]
    loaded = re.findall(r"(\S+) => (\S+)", run("ldd", *binaries))
    assert any(name.startswith("libgrpc") for name, _ in loaded)
    for name, path in loaded:
        assert OF_THE_HOST.match(name) or Path(path).is_relative_to(from_wheel), name


def test_the_wheels_libibverbs_is_loaded_only_for_cpu_ranks(from_wheel):
    """In the program itself, it would take the host's RDMA providers away from NCCL."""
    (package,) = from_wheel.glob("lib/*/site-packages/lossd")
    assert "libibverbs" not in run("ldd", package / "lossd", *package.glob("_core*.so"))
    flags = ["serve", "--device=cpu,cpu", "--listen=127.0.0.1:0", "--metrics-listen=off"]
    with subprocess.Popen([package / "lossd", *flags], stderr=subprocess.PIPE, text=True) as group:
        listens = any("listening on" in line for line in group.stderr)
        group.terminate()
    assert (listens, group.returncode) == (True, 0)


@pytest.mark.parametrize("order", ["lossd, grpc", "grpc, lossd"])
def test_the_wheel_works_beside_grpcio_and_protobuf(order, from_wheel, shared_server):
    program = f"""
import sys
import {order.replace("grpc", "grpc, grpc_health.v1.health_pb2_grpc")}
from grpc_health.v1 import health_pb2, health_pb2_grpc
assert lossd.__file__.startswith(sys.prefix)
with grpc.insecure_channel(sys.argv[1]) as channel, lossd.connect(sys.argv[1]) as client:
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    assert client.status()["leases"]
"""
    run(from_wheel / "bin/python", "-I", "-c", program, shared_server("cpu").address)


@pytest.mark.timeout(3600)
@pytest.mark.skipif("LOSSD_TEST_GIT" not in os.environ, reason="`make test-install` runs it")
def test_from_the_git_url_a_grpo_step_through_a_server_matches_pytorch(tmp_path):
    assert_works(environment(tmp_path, f"git+{ROOT.as_uri()}"))


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    """Gives the interpreter of a minor version, from conda-forge."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")

    @functools.cache
    def python(version):
        folder = tmp_path_factory.mktemp("python") / version
        run("micromamba", "create", "--yes", "-p", folder, "-c", "conda-forge", f"python={version}")
        return folder / "bin/python"

    return python


@pytest.fixture(scope="module")
def abi3_wheel(pythons, tmp_path_factory):
    """As `make wheel PYTHON=python3.12` builds it."""
    folder = tmp_path_factory.mktemp("abi3")
    settings = os.environ | {"LOSSD_BLACKWELL": "ON"}
    run(ROOT / "scripts/build-wheel", folder, pythons("3.12"), env=settings)
    (path,) = folder.iterdir()
    return path


@pytest.mark.timeout(3600)
@pytest.mark.skipif("LOSSD_TEST_GIT" not in os.environ, reason="`make test-install` runs it")
@pytest.mark.parametrize(("python", "release"), [("3.12", "oldest"), ("3.13", "newest")])
def test_one_abi3_wheel_works_with_the_oldest_and_the_newest_pytorch(
    python, release, abi3_wheel, pythons, tmp_path
):
    assert "-cp312-abi3-" in abi3_wheel.name
    oldest = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    run(pythons(python), "-m", "venv", tmp_path)
    wanted = f"torch=={oldest}" if release == "oldest" else "torch"
    run(tmp_path / "bin/pip", "install", "--no-compile", abi3_wheel, wanted)
    assert_works(tmp_path)
    shutil.rmtree(tmp_path / "lib")  # several GiB


@pytest.mark.timeout(3600)
@pytest.mark.skipif("LOSSD_TEST_GIT" not in os.environ, reason="`make test-install` runs it")
def test_the_wheel_has_machine_code_for_blackwell_if_it_has_the_backend(abi3_wheel, tmp_path):
    zipfile.ZipFile(abi3_wheel).extractall(tmp_path)
    backend = tmp_path / "lossd/liblossd_cuda.so"
    assert backend.exists() == HAS_CUDA_BACKEND
    if HAS_CUDA_BACKEND:
        # Each piece of machine code records the flags that assembled it.
        targets = set(re.findall(r"-arch (sm_\w+)", backend.read_text("latin-1")))
        assert {"sm_80", "sm_90", "sm_100", "sm_120"} <= targets


def test_a_missing_library_is_named_with_its_package(tmp_path):
    hidden = "-DCMAKE_IGNORE_PATH=/usr/include;/include;/usr/local/include"
    output = run("cmake", "-S", ROOT, "-B", tmp_path, hidden, fails=True)
    named = set(re.search(r"apt-get install (.+)", output)[1].split())
    script = (ROOT / "scripts/install-system-packages").read_text()
    needed = re.search(r"^packages=\((.*?)\)", script, re.DOTALL | re.MULTILINE)[1].split()
    assert named == {name for name in needed if name.endswith("-dev")} - {"python3-dev"}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed copy, which has since been moved."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")


def build_project(source, build, prefix):
    run("cmake", "-S", ROOT / source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)


def test_the_install_has_every_part_and_only_the_public_headers(prefix):
    assert {path.name for path in prefix.iterdir()} == {"bin", "include", "lib", "share"}
    assert not [path for path in prefix.rglob("*.cmake") if str(ROOT) in path.read_text()]
    assert len(list(prefix.rglob("liblossd_cuda.so"))) == HAS_CUDA_BACKEND
    assert lossd.__version__ in run(prefix / "bin/lossd", "--version")
    assert (prefix / "bin/lossd-load").exists()
    written = {path.relative_to(prefix) for path in prefix.rglob("*.h") if path.parent.name != "v1"}
    assert written == {path.relative_to(ROOT) for path in ROOT.glob("include/lossd/*.h")}


def test_an_installed_copy_sums_gradients_and_computes_in_process(prefix, tmp_path, shared_server):
    build_project("tests/install", tmp_path, prefix)
    output = run(tmp_path / "micro_batches", shared_server("cpu").address)

    weight = torch.tensor([[1, 0], [0, 1], [-1, 0.5]], requires_grad=True)
    logits = torch.tensor([[1.0, index] for index in range(3)]) @ weight.T
    torch.nn.functional.cross_entropy(logits, torch.arange(3), reduction="sum").backward()
    for label in ("server", "engine"):
        got = [float(word) for word in re.search(f"{label} (.+)", output)[1].split()]
        assert got == pytest.approx(weight.grad.flatten().tolist(), rel=1e-5)


def test_the_cpp_example_builds_against_an_installed_copy(prefix, tmp_path, shared_server):
    build_project("examples/cpp", tmp_path, prefix)
    losses = re.findall(r"loss (\S+)", run(tmp_path / "fit_head", shared_server("cpu").address))

    weight, want = torch.zeros(3, 2, requires_grad=True), []
    for _ in range(5):
        loss = torch.nn.functional.cross_entropy(weight.T, torch.tensor([2, 0]))
        want.append(loss.item())
        weight.data -= 2 * torch.autograd.grad(loss, weight)[0]
    assert list(map(float, losses)) == pytest.approx(want, rel=1e-5)
