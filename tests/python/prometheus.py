"""Debian's Prometheus with the shipped configuration and alerts, at intervals of one second."""

import json
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

from scrapes import fetch
from servers import wait_until

ROOT = Path(__file__).resolve().parents[2]


class Prometheus:
    def __init__(self, target, folder):
        config = (ROOT / "deploy/prometheus/prometheus.yaml").read_text()
        config = config.replace("lossd:9464", target).replace("interval: 5s", "interval: 1s")
        (folder / "prometheus.yaml").write_text(config.replace("interval: 15s", "interval: 1s"))
        shutil.copy(ROOT / "deploy/prometheus/alerts.yaml", folder)
        log = folder / "log"
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                ["prometheus", "--web.listen-address=127.0.0.1:0", *flags], cwd=folder, stderr=file
            )
        self.log = log

    def wait(self):
        wait_until(lambda: "ready to receive" in self.log.read_text(), 120)
        self.address = re.search(r'"Listening on" address=(\S+)', self.log.read_text())[1]

    def close(self):
        self.process.kill()
        self.process.wait()

    def api(self, path, **arguments):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(arguments)}"
        return json.loads(fetch(url))["data"]

    def query(self, expression, run=".+"):
        """With the variables filled in as Grafana does."""
        for name, value in {"$run": run, "$instance": ".+", "$__rate_interval": "5m"}.items():
            expression = expression.replace(name, value)
        return [float(each["value"][1]) for each in self.api("query", query=expression)["result"]]

    def firing(self):
        """The labels of each alert."""
        alerts = self.api("alerts")["alerts"]
        return [alert["labels"] for alert in alerts if alert["state"] == "firing"]
