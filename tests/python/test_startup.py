"""What a server finds out before it says that it serves."""

import os
import re
from pathlib import Path

from servers import Server, devices, run_lossd, wait_until


def test_falling_back_to_the_cpu_is_a_warning():
    with Server(device="auto", prefix=["env", "CUDA_VISIBLE_DEVICES="]) as server:
        assert re.search(r"warning using the CPU: .*--no-cpu-fallback", server.log())


def test_a_gpu_without_cublas_never_listens(gpu, tmp_path):
    another_library = re.search(r"/\S+/libm\.so\S*", Path("/proc/self/maps").read_text())[0]
    (tmp_path / "libcublasLt.so.13").symlink_to(another_library)
    path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    flags = (f"--device={gpu}", "--listen=127.0.0.1:0", "--metrics-listen=off")
    result = run_lossd("serve", *flags, env=os.environ | {"LD_LIBRARY_PATH": path})
    assert result.returncode == 1
    assert "a test step on cuda:0 failed: cuBLASLt lacks" in result.stderr
    assert "listening" not in result.stderr


def test_each_rank_logs_the_network_of_nccl(gpu, monkeypatch):
    for name in ("NCCL_DEBUG", "NCCL_DEBUG_FILE"):
        monkeypatch.delenv(name, raising=False)
    with Server(device=devices(gpu, 2)) as server:
        wait_until(lambda: server.log().count("NCCL uses the network") >= 2, 5)
        assert "using NCCL 2." in server.log()
