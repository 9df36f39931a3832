"""Soaks a server in mixed requests and injected faults, and checks every reply and its memory.

The server is restarted during the first quarter only. The last one warms up for a tenth and is
measured, so that a leak has the rest of the run to show.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from processes import MIB, TIMEOUT, Process, SoakError, Tally, gpu_users

TOKENS = ("first-tenant", "second-tenant")
LAST_RESTART, WARM = 0.25, 0.35  # shares of the run
# How far each may be above its level after warm-up.
MOST_GROWTH = {"MiB": 50, "files": 8, "threads": 8}
MOST_FAILED = 0.05  # of the requests; injected faults fail some calls, with a clear error
FAULTS = (
    *("allocation", "cancel", "cut", "head swap", "killed client", "killed server"),
    *("graceful restart", "stalled client", "stalled server"),
)
LONGEST_STALL = 2  # seconds
STEPS = ("open_steps", "workspace_kept_bytes", "accumulators", "queue_depth")
HELD = (*STEPS, "leases", "heads", "shared_memory_bytes", "head_cache_bytes")


class Soak:
    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.flags, self.folder = flags, folder
        self.on_gpu = flags.device != "cpu"
        self.random = random.Random(flags.seed)
        self.tally = Tally()
        self.started: list[Process] = []
        self.address = "127.0.0.1:0"
        self.began = time.monotonic()
        self.levels: dict[str, dict[str, float]] = {}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def start(self, name: str, *arguments: str) -> Process:
        command = [str(self.flags.program), str(self.random.getrandbits(48)), *arguments]
        self.started.append(Process(command, self.folder / f"{name}.log", self.tally))
        return self.started[-1]

    def start_server(self) -> None:
        tokens = self.folder / "tokens"
        tokens.write_text("\n".join(TOKENS))
        (self.folder / "secret").write_text(secrets.token_hex())
        # Tight, so that clients meet overload, evictions and both workers.
        sizes = (
            "--workspace=256MiB --cache=64MiB" if self.on_gpu else "--workspace=32MiB --cache=8MiB"
        )
        flags = f"{sizes} --max-queue=12 --max-heads=4096 --drain-seconds=60"
        self.server = self.start(
            "server",
            "serve",
            f"--device={self.flags.device}",
            f"--listen={self.address}",
            f"--token-file={tokens}",
            "--metrics-listen=127.0.0.1:0",
            *flags.split(),
            *self.rank_flags(0, "127.0.0.1:0"),
        )
        self.ranks = [self.server, *map(self.start_follower, range(1, self.flags.ranks))]
        self.address = self.server.logged(r"listening on (\S+)\n")
        self.metrics = self.server.logged(r"metrics on (\S+)\n")
        self.server.order(self.flags.device)

    def start_follower(self, rank: int) -> Process:
        rendezvous = self.server.logged(r"ranks at (\S+)\n")
        flags = self.rank_flags(rank, rendezvous)
        return self.start(f"rank-{rank}", "serve", f"--device={self.flags.device}", *flags)

    def rank_flags(self, rank: int, rendezvous: str) -> list[str]:
        """Ranks start as on separate hosts, so that each has a seed and a pipe of its own."""
        if self.flags.ranks == 1:
            return []
        return [
            f"--rank={rank}",
            f"--world-size={self.flags.ranks}",
            f"--rendezvous={rendezvous}",
            f"--group-secret-file={self.folder / 'secret'}",
            f"--failing-ranks={self.flags.ranks}",
        ]

    def stop_server(self, gently: bool) -> None:
        """One rank gets the signal, and the others must end by themselves."""
        first = self.server if gently else self.random.choice(self.ranks)
        first.stop(signal.SIGTERM if gently else signal.SIGKILL)
        for rank in self.ranks:
            if rank is not first:
                rank.require_exit(0 if gently else 1)

    def start_clients(self, index: int) -> Process:
        transports = ["grpc", "shm", *(["cuda_ipc"] if self.on_gpu else [])]
        size = self.flags.clients // self.flags.processes
        members = [
            f"{TOKENS[number // len(transports) % 2]}:{transports[number % len(transports)]}"
            for number in range(index * size, (index + 1) * size)
        ]
        process = self.start(
            f"clients-{index}", "clients", self.address, self.flags.device, *members
        )
        process.order("run")
        return process

    def kill_clients(self) -> None:
        # The first process is spared, so that its own memory can be measured.
        index = self.random.randrange(1, len(self.crews))
        self.crews[index].answer()  # It has begun.
        self.crews[index].stop(signal.SIGKILL)
        self.tally.add("fault killed client")
        self.crews[index] = self.start_clients(index)

    def restart(self) -> None:
        """Every other one is graceful. Clients then do no harm, so any lost sum is a problem."""
        faults = self.tally["fault"]
        gently = faults["graceful restart"] < faults["killed server"]
        if gently:
            self.tell_clients("calm")
            self.await_replies()
        self.stop_server(gently)
        self.tally.add("fault graceful restart" if gently else "fault killed server")
        self.start_server()
        if gently:
            self.await_replies()
            self.tell_clients("run")

    def await_replies(self) -> None:
        """Enough for the clients to be in the middle of their work again."""
        wanted = self.tally["right"].total() + 2 * self.flags.clients
        self.server.wait_for("replies", lambda: self.tally["right"].total() >= wanted)

    def stall(self) -> None:
        """Stops a process of clients and a rank of the server by turns. To their peers, a link."""
        faults = self.tally["fault"]
        side = "server" if faults["stalled server"] < faults["stalled client"] else "client"
        process = self.random.choice(self.ranks if side == "server" else self.crews)
        process.stall(self.random.uniform(0.1, LONGEST_STALL))
        self.tally.add(f"fault stalled {side}")

    def tell_clients(self, order: str) -> None:
        for crew in self.crews:
            crew.order(order)
        for crew in self.crews:
            crew.answer()

    def require_none(self, names: tuple[str, ...]) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        held: dict[str, float] = {}

        def none() -> bool:
            with opener.open(f"http://{self.metrics}/metrics", timeout=TIMEOUT) as reply:
                gauges = dict(re.findall(r"^lossd_(\w+) (\S+)$", reply.read().decode(), re.M))
            held.update((name, float(gauges[name])) for name in names)
            return not any(held.values())

        try:
            self.server.wait_for("it to free what its clients are done with", none)
        except SoakError as error:
            raise SoakError(f"{error}; it holds {held}") from None

    def measure(self, moment: str) -> None:
        self.tell_clients("pause")
        self.require_none(STEPS)
        self.tell_clients("leave")
        self.require_none(HELD)
        time.sleep(4)  # A server gives memory back after two idle seconds.
        processes = {rank.log.stem: rank for rank in self.ranks} | {"clients": self.crews[0]}
        level = {
            f"{name} {what}": amount
            for name, process in processes.items()
            for what, amount in process.holds().items()
        }
        if self.on_gpu:
            self.server.order(self.flags.device)
            level["server GPU pool MiB"] = self.server.answer() / MIB
            if (whole := gpu_users().get(self.server.child.pid)) is not None:
                level["server GPU MiB"] = whole
        self.levels[moment] = {name: round(amount, 1) for name, amount in level.items()}

    def run_until(self, share: float) -> None:
        seen, seen_at = -1, 0.0
        while True:
            right = self.tally["right"].total()
            flags = self.flags
            if (self.seconds / flags.seconds if flags.seconds else right / flags.requests) >= share:
                return
            for process in (*self.ranks, *self.crews):
                process.require_alive()
            if right != seen:
                seen, seen_at = right, self.seconds
            if self.seconds - seen_at > TIMEOUT:
                raise SoakError("no request is answered any more")
            time.sleep(0.02)

    def warmed_up(self) -> None:
        self.measure("after warm-up")
        self.tell_clients("run")

    def run(self) -> None:
        self.start_server()
        self.crews = [self.start_clients(index) for index in range(self.flags.processes)]
        for crew in self.crews:
            crew.answer()
        self.began = time.monotonic()
        events = [(WARM, self.warmed_up), (1, lambda: self.measure("at the end"))]
        for count, last, event in (
            (self.flags.restarts, LAST_RESTART, self.restart),
            (self.flags.kills, 1, self.kill_clients),
            (self.flags.stalls, 1, self.stall),
        ):
            events += [(last * (i + self.random.random()) / count, event) for i in range(count)]
        for share, event in sorted(events, key=lambda each: each[0]):
            self.run_until(share)
            event()
            right, problems = self.tally["right"].total(), self.tally["problem"].total()
            print(f"{share:4.0%}: {right} right, {problems} problems", file=sys.stderr, flush=True)
        self.stop_server(gently=True)

    def problems(self) -> list[str]:
        found = [f"{count} times: {text}" for text, count in self.tally["problem"].most_common(20)]
        found += [f"no {fault} was injected" for fault in FAULTS if not self.tally["fault"][fault]]
        if self.tally["failed"].total() > MOST_FAILED * self.tally["right"].total():
            found.append(f"more than {MOST_FAILED:.0%} of the requests failed")
        for name, end in self.levels.get("at the end", {}).items():
            growth = end - self.levels["after warm-up"].get(name, end)
            if growth > MOST_GROWTH[name.split()[-1]]:
                found.append(f"{name} grew by {growth:.0f}")
        return found


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path(__file__).resolve().parents[2] / "build/lossd_soak")
    add("--device", default="cpu", help="cpu or cuda:N, for the server and the clients")
    add("--ranks", type=int, default=1, help="that the server is sharded over, on the CPU")
    add("--requests", type=int, default=100_000, help="right replies to wait for")
    add("--seconds", type=float, help="run for this long instead")
    add("--clients", type=int, default=32)
    add("--processes", type=int, default=4, help="that the clients are threads of")
    add("--kills", type=int, default=60, help="of a process of clients")
    add("--restarts", type=int, default=10, help="of the server, killed and drained by turns")
    add("--stalls", type=int, default=60, help="of a process of clients and the server by turns")
    add("--seed", type=int, default=0)
    add("--logs", type=Path, help="a folder to keep the processes' logs in")
    flags = parser.parse_args()
    if flags.processes < 2 or flags.clients % flags.processes:
        parser.error("want at least two --processes, and the same number of --clients in each")
    if flags.ranks < 1 or (flags.ranks > 1 and flags.device != "cpu"):
        parser.error("--ranks: want 1, or more with --device cpu")
    return flags


def main() -> int:
    flags = parse_flags()
    with tempfile.TemporaryDirectory() as temporary:
        folder = flags.logs or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        soak = Soak(flags, folder)
        try:
            soak.run()
        except (SoakError, OSError, subprocess.TimeoutExpired) as error:
            soak.tally.add(f"problem {error}")
        finally:
            for process in soak.started:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.child.kill()
                    process.child.wait(10)
    report = {
        "seconds": round(soak.seconds),
        "requests": soak.tally["right"].total(),
        "faults": soak.tally["fault"].total(),
        "requests by transport and use": soak.tally["right"],
        "faults by kind": soak.tally["fault"],
        "calls that the faults failed": soak.tally["failed"],
        **soak.levels,
        "problems": soak.problems(),
    }
    print(json.dumps(report, indent=2))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
