"""Measures a shared server against one in-process caller, the cost of scraping, and latency.

Writes serving.json after each part, and goes on if one fails. --draw makes latency.png from it.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lossd._command import LOAD_PROGRAM, PROGRAM

Json = dict[str, Any]
Process = subprocess.Popen[bytes]

SCRAPES_PER_SECOND = 10
LOADS = (0.2, 0.4, 0.6, 0.75, 0.85, 0.95)  # shares of the most that the server sustains
CALLS = re.compile(r'^lossd_requests_total\{code="OK",.*method="(?:Forward|Backward)"\} (.+)', re.M)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.address = self.metrics = ""
        self.results: Json = {"options": {key: str(value) for key, value in vars(options).items()}}

    def log(self, name: str) -> str:
        return Path(self.options.out, f"{name}.log").read_text()

    def fail(self, name: str, cause: str) -> None:
        print(f"{name}: {cause}", file=sys.stderr)
        self.results.setdefault("failures", {}).setdefault(name, cause)

    def wait_for(self, condition: Callable[[], Any], processes: dict[str, Process]) -> Any:
        deadline = time.monotonic() + self.options.patience
        while not (result := condition()):
            for name, process in processes.items():
                if process.poll() is not None:
                    raise RuntimeError(f"{name} has ended: {self.log(name)[-500:]}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"no progress from {', '.join(processes)}; see the logs")
            time.sleep(0.002)
        return result

    @contextlib.contextmanager
    def running(self, commands: dict[str, list[str]], **env: str) -> Iterator[dict[str, Process]]:
        processes = {}
        try:
            for name, command in commands.items():
                Path(self.options.out, f"{name}.json").unlink(missing_ok=True)
                with Path(self.options.out, f"{name}.log").open("w") as log:
                    processes[name] = subprocess.Popen(
                        command, stdout=log, stderr=log, env=os.environ | env
                    )
            yield processes
        finally:
            for process in processes.values():
                process.send_signal(signal.SIGINT)
            deadline = time.monotonic() + self.options.patience / 2
            for process in processes.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
                process.kill()

    @contextlib.contextmanager
    def server(self) -> Iterator[None]:
        flags = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
        command = [str(PROGRAM), "serve", f"--device={self.options.device}", *flags]
        with self.running({"server": command}) as processes:
            self.wait_for(lambda: re.search(r"listening on \S+\n", self.log("server")), processes)
            addresses = dict(re.findall(r"(listening|metrics) on ([\d.:]+)", self.log("server")))
            self.address, self.metrics = addresses["listening"], addresses["metrics"]
            yield

    def command(self, name: str, **flags: object) -> list[str]:
        options = self.options
        all_flags = {
            "loss": "grpo",
            "device": options.device,
            "tokens": options.tokens,
            "hidden": options.hidden,
            "vocab": options.vocab,
            "warmup": options.seconds / 2,
            "duration": options.seconds,
            "json": options.out / f"{name}.json",
            "address": self.address,
            "transport": options.transport,
        }
        words = [f"--{key.replace('_', '-')}={value}" for key, value in (all_flags | flags).items()]
        return [str(LOAD_PROGRAM), *words]

    def result(self, name: str, process: Process) -> Json:
        """A run with failed or wrong replies is a failure, but still has its figures."""
        if process.returncode != 0:
            self.fail(name, f"ended with {process.returncode}: {self.log(name)[-1500:]}")
        result: Json = json.loads((self.options.out / f"{name}.json").read_text())
        return result

    def load(self, name: str, runs: int = 1, **flags: object) -> Json:
        with self.running({name: self.command(name, **flags)}) as processes:
            processes[name].wait(self.options.patience + 2 * runs * self.options.seconds)
        return self.result(name, processes[name])

    def calls(self) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics}/metrics", timeout=10) as reply:
            return sum(map(float, CALLS.findall(reply.read().decode())))

    def next_call(self, clients: dict[str, Process]) -> tuple[float, float]:
        """The time and the count just as a call ends, so that a window holds only whole calls."""
        before = self.calls()
        count = self.wait_for(lambda: (now := self.calls()) > before and now, clients)
        return time.monotonic(), count

    def processes(self) -> Json:
        """Each client in a process of its own, as trainers are. Tokens a second, by the server."""
        names = [f"client{i}" for i in range(self.options.clients)]
        commands = {name: self.command(name, duration=3600) for name in names}
        threads = str(max(len(os.sched_getaffinity(0)) // len(names), 1))
        found: Json = {"unscraped": [], "scraped": [], "scrape_ms": []}
        self.results["processes"] = found
        with self.running(commands, OMP_NUM_THREADS=threads) as clients:
            self.wait_for(lambda: all("measuring" in self.log(name) for name in names), clients)
            start, first = self.next_call(clients)
            # In this order a steady drift, as the GPU warms, falls on both kinds alike.
            for scraping in (False, True, True, False, True, False, False, True):
                while (now := time.monotonic()) < start + self.options.seconds:
                    if scraping:
                        self.calls()
                        found["scrape_ms"].append(round((time.monotonic() - now) * 1e3, 2))
                    time.sleep(max(now + 1 / SCRAPES_PER_SECOND - time.monotonic(), 0))
                end, last = self.next_call(clients)
                tokens = (last - first) / 2 * self.options.tokens  # a request is two calls
                found["scraped" if scraping else "unscraped"].append(tokens / (end - start))
                start, first = end, last
        return found | {"clients": [self.result(*each) for each in clients.items()]}

    def summary(self) -> Json:
        alone = [self.results[key]["tokens_per_second"] for key in ("before", "after")]
        shared = self.results["processes"]
        unscraped, scraped = (statistics.mean(shared[key]) for key in ("unscraped", "scraped"))
        return {
            "in_process_tokens_per_second": alone,
            "processes_tokens_per_second": unscraped,
            "processes_over_in_process": unscraped / statistics.mean(alone),
            "scrapes_per_second": SCRAPES_PER_SECOND,
            "scrape_ms": statistics.median(shared["scrape_ms"]),
            "scraping_cost": 1 - scraped / unscraped,
            "window_deviation": statistics.stdev(shared["unscraped"]) / unscraped,
        }

    def threads(self) -> Json:
        sizes = f"{self.options.tokens},{self.options.latency_tokens}"
        clients = self.options.clients
        return self.load("threads", 2, tokens=sizes, sweep="tokens", concurrency=clients)

    def latency(self) -> Json:
        most = self.results["threads"]["runs"][1]["requests_per_second"]
        rates = ",".join(f"{share * most:.3f}" for share in LOADS)
        flags = {"rate": rates, "warmup": 0.1, "duration": 1.5 * self.options.seconds}
        return self.load("latency", len(LOADS), tokens=self.options.latency_tokens, **flags)

    def measure(self) -> None:
        parts: dict[str, Callable[[], Json]] = {
            "before": lambda: self.load("before", in_process="true"),
            "processes": self.processes,
            "after": lambda: self.load("after", in_process="true"),
            "summary": self.summary,
            "threads": self.threads,
            "latency": self.latency,
        }
        start = time.monotonic()
        with self.server():
            for name, part in parts.items():
                try:
                    self.results[name] = part()
                except Exception as error:
                    self.fail(name, repr(error))
                (self.options.out / "serving.json").write_text(json.dumps(self.results, indent=1))
                shown = json.dumps(self.results.get(name), indent=1) if name == "summary" else ""
                print(f"{time.monotonic() - start:.0f} s: {name}", shown, flush=True)


def draw(runs: list[Json], path: Path) -> None:
    from matplotlib.figure import Figure

    runs = [run for run in runs if run["tokens"] > 0]
    figure = Figure(figsize=(10, 4), layout="constrained")
    total, split = figure.subplots(1, 2, sharex=True)
    load = [run["rate"] for run in runs]
    for key in ("p99", "p90", "p50"):
        total.plot(load, [run["latency_ms"][key] for run in runs], marker="o", label=key)
    stages = ("compute", "receive", "send", "client", "queue", "late")
    means = [[run["stages_ms"][stage]["mean"] for run in runs] for stage in stages]
    split.stackplot(load, means, labels=stages, alpha=0.85)
    for axes, label in ((total, "latency, ms"), (split, "mean latency by stage, ms")):
        axes.set(xlabel="Poisson arrivals a second", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left")
    workload = runs[0]["workloads"][0]
    shape = "{tokens:,} tokens, H = {hidden:,}, V = {vocab:,}".format(**workload["shape"])
    figure.suptitle(f"GRPO and its hidden gradient, {shape}, over {workload['transport']}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/bench/serving"))
    parser.add_argument("--draw", action="store_true")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--latency-tokens", type=int, default=2048)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--vocab", type=int, default=128256)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--patience", type=float, default=20, help="seconds for a start-up")
    options = parser.parse_args()
    if options.draw:
        results = json.loads((options.out / "serving.json").read_text())
        draw(results["latency"]["runs"], options.out / "latency.png")
        return
    options.out.mkdir(parents=True, exist_ok=True)
    bench = Bench(options)
    bench.measure()
    if "failures" in bench.results:
        sys.exit(1)


if __name__ == "__main__":
    main()
