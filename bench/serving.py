"""Measures a shared server against one in-process caller, the cost of scraping, and latency.

Writes serving.json and latency.png. With --draw, only draws the chart from an earlier run.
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
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lossd._command import PROGRAM

Json = dict[str, Any]

SCRAPES_PER_SECOND = 10
LOADS = (0.2, 0.4, 0.6, 0.75, 0.85, 0.95)  # shares of the most that the server sustains
CALLS = re.compile(r'^lossd_requests_total\{code="OK",.*method="(?:Forward|Backward)"\} (.+)', re.M)


def wait_for(condition: Callable[[], Any], processes: list[subprocess.Popen[bytes]]) -> Any:
    deadline = time.monotonic() + 60
    while not (result := condition()):
        if time.monotonic() > deadline or any(each.poll() is not None for each in processes):
            raise RuntimeError("a process ended early or never got ready; see the logs")
        time.sleep(0.002)
    return result


@contextlib.contextmanager
def running(command: list[str], log: Path, **env: str) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | env)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.address = self.metrics = ""

    @contextlib.contextmanager
    def server(self) -> Iterator[None]:
        log = self.options.out / "server.log"
        flags = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
        with running([str(PROGRAM), "serve", f"--device={self.options.device}", *flags], log) as it:
            wait_for(lambda: re.search(r"listening on \S+\n", log.read_text()), [it])
            addresses = dict(re.findall(r"(listening|metrics) on (\S+)\n", log.read_text()))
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
            "warmup": options.seconds / 4,
            "duration": options.seconds,
            "json": options.out / f"{name}.json",
        }
        if self.address:
            all_flags |= {"address": self.address, "transport": options.transport}
        words = [f"--{key.replace('_', '-')}={value}" for key, value in (all_flags | flags).items()]
        return [str(PROGRAM.with_name("lossd-load")), *words]

    def result(self, name: str) -> Json:
        result: Json = json.loads((self.options.out / f"{name}.json").read_text())
        return result

    def load(self, name: str, **flags: object) -> Json:
        subprocess.run([*self.command(name, **flags), "--quiet"], check=True, timeout=120)
        return self.result(name)

    def calls(self) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics}/metrics", timeout=10) as reply:
            return sum(map(float, CALLS.findall(reply.read().decode())))

    def next_call(self) -> tuple[float, float]:
        """The time and the count just as a call ends, so that a window holds only whole calls."""
        before = self.calls()
        count = wait_for(lambda: (now := self.calls()) > before and now, [])
        return time.monotonic(), count

    def window(self, scraping: bool) -> float:
        """Tokens a second, by the server's count. A request is two calls."""
        start, first = self.next_call()
        while time.monotonic() < start + self.options.seconds:
            if scraping:
                self.calls()
            time.sleep(1 / SCRAPES_PER_SECOND)
        end, last = self.next_call()
        return float((last - first) / 2 * self.options.tokens / (end - start))

    def processes(self) -> Json:
        """Each client in a process of its own, as trainers are."""
        names = [f"client{i}" for i in range(self.options.clients)]
        logs = [self.options.out / f"{name}.log" for name in names]
        threads = str(max(len(os.sched_getaffinity(0)) // len(names), 1))
        rates: dict[bool, list[float]] = {False: [], True: []}
        with contextlib.ExitStack() as stack:
            clients = [
                stack.enter_context(
                    running(self.command(name, duration=3600), log, OMP_NUM_THREADS=threads)
                )
                for name, log in zip(names, logs, strict=True)
            ]
            wait_for(lambda: all("measuring" in log.read_text() for log in logs), clients)
            # In this order a steady drift, as the GPU warms, falls on both kinds alike.
            for scraping in (False, True, True, False, True, False, False, True):
                rates[scraping].append(self.window(scraping))
        if codes := [client.returncode for client in clients if client.returncode != 0]:
            raise RuntimeError(f"clients ended with {codes}; see the logs")
        return {"unscraped": rates[False], "scraped": rates[True], "first": self.result(names[0])}


def measure(bench: Bench) -> Iterator[tuple[str, Any]]:
    options = bench.options
    yield "options", {key: str(value) for key, value in vars(options).items()}
    yield "in_process", (before := bench.load("before", in_process="true"))
    with bench.server():
        yield "processes", (processes := bench.processes())
        sizes = f"{options.tokens},{options.latency_tokens}"
        threads = bench.load("threads", tokens=sizes, sweep="tokens", concurrency=options.clients)
        yield "threads", threads["runs"]
        most = threads["runs"][1]["requests_per_second"]
        rates = ",".join(f"{share * most:.3f}" for share in LOADS)
        sweep = bench.load("latency", tokens=options.latency_tokens, rate=rates, warmup=0.1)
        yield "latency", sweep["runs"]
    bench.address = ""
    yield "in_process_after", (after := bench.load("after", in_process="true"))
    baseline = (before["tokens_per_second"] + after["tokens_per_second"]) / 2
    unscraped, scraped = (statistics.mean(processes[key]) for key in ("unscraped", "scraped"))
    yield (
        "summary",
        {
            "in_process_tokens_per_second": baseline,
            "processes_tokens_per_second": unscraped,
            "processes_over_in_process": unscraped / baseline,
            "threads_over_in_process": threads["runs"][0]["tokens_per_second"] / baseline,
            "scrapes_per_second": SCRAPES_PER_SECOND,
            "scraping_cost": 1 - scraped / unscraped,
            "window_deviation": statistics.stdev(processes["unscraped"]) / unscraped,
        },
    )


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
    parser.add_argument("--transport", default="cuda_ipc")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--latency-tokens", type=int, default=2048)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--vocab", type=int, default=128256)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    options = parser.parse_args()
    path = options.out / "serving.json"
    if not options.draw:
        options.out.mkdir(parents=True, exist_ok=True)
        results: Json = {}
        for key, value in measure(Bench(options)):
            results[key] = value
            path.write_text(json.dumps(results, indent=1))  # so that a failure keeps the rest
        print(json.dumps(results["summary"], indent=1))
    draw(json.loads(path.read_text())["latency"], options.out / "latency.png")


if __name__ == "__main__":
    main()
