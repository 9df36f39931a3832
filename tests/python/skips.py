"""A pytest plugin that says which tests may be skipped, so that none stops running unnoticed.

`make test` installs every package and tool, so it passes --strict-skips, and any skip whose reason
is not listed here is a failure. Without that flag, as on a borrowed GPU host, a file that imports
a package which is not installed is skipped, and the others run.
"""

import re
import shutil

import pytest
import torch

# Each reason, as a regular expression, and whether it is expected on this host.
EXPECTED = {
    "needs a GPU": not torch.cuda.is_available(),
    r"needs (a Hopper GPU|\w+ GPUs)": True,
    "CUDA IPC carries no CPU tensors": True,
    "needs iproute2 and the right to make network namespaces": True,
    # Debian has neither grpcurl nor helm, which come from conda-forge.
    "needs (grpcurl|micromamba)": not shutil.which("micromamba"),
    "`make test-install` runs it": True,
    "takes minutes; set LOSSD_TEST_SWEEP to a folder": True,
}


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips", action="store_true", help="fail on skips that skips.py does not expect"
    )


def judged(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("strict_skips"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(here and re.fullmatch(known, reason) for known, here in EXPECTED.items()):
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason that skips.py does not expect here: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return judged((yield), collector.config)


class ModuleOrSkip(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and not cause.name.startswith("lossd"):
                pytest.skip(f"{self.name} needs the Python package {cause.name}")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleOrSkip.from_parent(parent, path=module_path)
