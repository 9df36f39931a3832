"""The hunt of docs/bad-steps.md: four faults, a real server and a real Prometheus."""

import contextlib
import re
import runpy
import shutil
import time

import pytest

from prometheus import ROOT, Prometheus
from scrapes import Watched
from servers import run_lossd, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")


def test_each_fault_fires_its_own_alert_and_the_log_names_the_token(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/bad_steps.py"))
    runs = {name: example["Run"](name) for name in example["RUNS"]}
    with Watched() as server, contextlib.closing(Prometheus(server.metrics, tmp_path)) as watcher:

        def train(steps, faulty):
            example["train"](server.address, list(runs.values()), steps, faulty)
            time.sleep(0.5)

        watcher.wait()
        # Prometheus takes some seconds to find its target, and a mean needs two scrapes.
        train(1, faulty=False)
        wait_until(lambda: len(watcher.query("lossd_entropy")) == len(runs), 60)
        means = "run:lossd_entropy:mean5m"
        wait_until(lambda: train(1, faulty=False) or len(watcher.query(means)) == len(runs), 60)
        assert watcher.firing() == []

        # The rules are the shipped ones, so the bad steps have to outweigh five minutes' good ones.
        wait_until(lambda: train(20, faulty=True) or len(watcher.firing()) >= 4, 120)
        assert sorted((alert["run"], alert["alertname"]) for alert in watcher.firing()) == [
            ("collapse", "LossdEntropyCollapse"),
            ("mismatch", "LossdSamplerMismatch"),
            ("nan", "LossdNonFiniteLoss"),
            ("outlier", "LossdRatioOutlier"),
        ]
        lines = re.findall(r"bad step (.*)", server.log())
        status = run_lossd("status", "--address", server.address).stdout

    assert len(lines) == 2
    for line, run, cause in zip(
        lines, ("outlier", "nan"), ("ratio_outlier", "non_finite"), strict=True
    ):
        token_id = runs[run].bad_token_id
        assert re.fullmatch(
            rf"request_id=\d+ run={run} rank=0 step=\d+ cause={cause} .* "
            rf"sequence=2 position=5 token_id={token_id}",
            line,
        )
        assert re.search(
            rf"  {run}  step .* at sequence 2, position 5, token id {token_id}\n", status
        )
