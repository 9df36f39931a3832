"""A real server with its metrics on, and what a scrape of it says."""

import re
import urllib.request

from servers import Server


def fetch(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=30) as reply:
        return reply.read().decode()


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            (name, dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)
        ]

    def values(self, name, /, **labels):
        return [
            value
            for found, has, value in self.samples
            if found == f"lossd_{name}" and labels.items() <= has.items()
        ]

    def total(self, name, /, **labels):
        values = self.values(name, **labels)
        assert values, f"no series lossd_{name} {labels}"
        return sum(values)

    def mean(self, quantity, run):
        """Over all of a run's steps."""
        total = self.total(f"{quantity}_sum_total", run=run)
        negative = sum(self.values(f"{quantity}_sum_total", run=run, sign="negative"))
        return (total - 2 * negative) / self.total(f"{quantity}_weight_total", run=run)


class Watched(Server):
    def __init__(self, *flags, **options):
        super().__init__("--metrics-listen", "127.0.0.1:0", *flags, **options)
        self.metrics = re.search(r"metrics on ([\d.:]+)", self.log())[1]

    def scrape(self):
        return Scrape(fetch(f"http://{self.metrics}/metrics"))
