"""Runs the real `lossd` program for tests."""

import re
import signal
import subprocess
import tempfile
import time

from lossd._command import PROGRAM


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def run_lossd(*arguments, **options):
    return subprocess.run(
        [PROGRAM, *arguments], capture_output=True, text=True, timeout=60, **options
    )


class Server:
    def __init__(self, *flags, device="cpu", listen="127.0.0.1:0"):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed with the server
        command = [PROGRAM, "serve", "--device", device, "--listen", listen, *flags]
        if not any(str(flag).startswith("--metrics-listen") for flag in flags):
            command.append("--metrics-listen=off")
        self.process = subprocess.Popen(command, stderr=self._log)
        self.address = wait_until(self._address, 120)

    def _address(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"listening on (\S+)\n", self.log())
        return found and found[1]

    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        self._log.close()
