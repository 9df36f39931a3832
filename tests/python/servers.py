"""Runs the real `lossd` program for tests."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from lossd._command import PROGRAM


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def stat_of(pid):
    """The fields of a process's or thread's stat file, from its state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def pause(pid):
    """Returns once every thread has stopped. SIGSTOP reaches one thread first, and until the
    scheduler runs that one, the others can serve a whole call."""

    def stopped():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread has ended.
            return {stat_of(thread)[0] for thread in os.listdir(f"/proc/{pid}/task")} == {"T"}
        return False

    os.kill(pid, signal.SIGSTOP)
    wait_until(stopped)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def devices(kind, ranks):
    """A --device list. Ranks share the GPUs that there are."""
    if kind == "cpu":
        return ",".join(["cpu"] * ranks)
    return ",".join(f"cuda:{rank % torch.cuda.device_count()}" for rank in range(ranks))


def run_lossd(*arguments, **options):
    return subprocess.run(
        [PROGRAM, *arguments], capture_output=True, text=True, timeout=60, **options
    )


class Server:
    def __init__(self, *flags, device="cpu", listen="127.0.0.1:0", prefix=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed with the server
        command = [*prefix, PROGRAM, "serve", "--device", device, "--listen", listen, *flags]
        if not any(str(flag).startswith("--metrics-listen") for flag in flags):
            command.append("--metrics-listen=off")
        # Ranks that share the cores would spend them waiting for each other's threads.
        threads = {"OMP_NUM_THREADS": "1"} if "," in device else {}
        self.process = subprocess.Popen(command, stderr=self._log, env=os.environ | threads)
        self.address = wait_until(self._address, 120)

    def _address(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"listening on (\S+)\n", self.log())
        return found and found[1]

    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def pause(self):
        pause(self.process.pid)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.resume()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        # A step that the test has left open would hold the server for its whole drain.
        self.process.terminate()
        self.resume()
        try:
            self.process.wait(2)
        except subprocess.TimeoutExpired:
            self.stop(signal.SIGKILL)
        self._log.close()
