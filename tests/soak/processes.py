"""The soak's child processes: their orders, their reports and what they hold."""

from __future__ import annotations

import collections
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

MIB = 1 << 20
TIMEOUT = 180  # seconds


class SoakError(Exception):
    pass


class Tally:
    """Counts the lines that the processes write."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )

    def add(self, line: str) -> None:
        kind, _, detail = line.partition(" ")
        with self._lock:
            self._counts[kind][detail] += 1

    def __getitem__(self, kind: str) -> collections.Counter[str]:
        with self._lock:
            return collections.Counter(dict(sorted(self._counts[kind].items())))


class Process:
    def __init__(self, command: list[str], log: Path, tally: Tally) -> None:
        self.log = log
        self._answers: list[int] = []
        self._orders = 0
        with log.open("w") as file:
            self.child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                bufsize=0,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        threading.Thread(target=self._listen, args=(tally,), daemon=True).start()

    def _listen(self, tally: Tally) -> None:
        assert self.child.stdout is not None
        with open(self.child.stdout.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                if line.startswith("done "):
                    self._answers.append(int(line[5:]))
                else:
                    tally.add(line.strip())

    def order(self, line: str) -> None:
        assert self.child.stdin is not None
        self.require_alive()
        self.child.stdin.write(f"{line}\n".encode())
        self._orders += 1

    def answer(self) -> int:
        """To the last order."""
        self.wait_for("an answer", lambda: len(self._answers) == self._orders)
        return self._answers[-1]

    def logged(self, pattern: str) -> str:
        self.wait_for(pattern, lambda: bool(re.search(pattern, self.log.read_text())))
        return str(re.findall(pattern, self.log.read_text())[0])

    def wait_for(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            self.require_alive()
            if time.monotonic() > deadline:
                raise SoakError(f"{self.log.stem}: waited in vain for {what}")
            time.sleep(0.02)

    def require_alive(self) -> None:
        if self.child.poll() is not None:
            raise self._ended()

    def stall(self, seconds: float) -> None:
        self.require_alive()
        self.child.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.child.send_signal(signal.SIGCONT)

    def stop(self, how: signal.Signals) -> None:
        self.require_alive()
        self.child.send_signal(how)
        self.require_exit(0 if how == signal.SIGTERM else -how)

    def require_exit(self, wanted: int) -> None:
        status = self.child.wait(TIMEOUT)
        log = self.log.read_text(errors="replace")
        forced = "cleaning up takes too long" in log or "--drain-seconds is up" in log
        if forced or status != wanted:
            raise self._ended()

    def _ended(self) -> SoakError:
        tail = self.log.read_text(errors="replace")[-2000:]
        return SoakError(f"{self.log.stem} ended with status {self.child.returncode}:\n{tail}")

    def holds(self) -> dict[str, float]:
        folder = Path(f"/proc/{self.child.pid}")
        pages = int((folder / "statm").read_text().split()[1])
        return {
            "resident MiB": pages * os.sysconf("SC_PAGE_SIZE") / MIB,
            "files": len(os.listdir(folder / "fd")),
            "threads": len(os.listdir(folder / "task")),
        }


def gpu_users() -> dict[int, float]:
    """MiB by process id. In a container the ids may be the host's, or missing."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    try:
        text = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    except OSError:
        return {}
    rows = re.findall(r"^(\d+), (\d+)$", text, re.MULTILINE)
    seen = collections.Counter(pid for pid, _ in rows)
    return {int(pid): float(mib) for pid, mib in rows if seen[pid] == 1}
