"""The lint that holds the direction of includes, and keeps branches on the plan in one place."""

import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
faults = runpy.run_path(str(ROOT / "scripts/check_layers.py"))["faults"]
FOLDERS = ("include/lossd", "base", "kernels", "engine", "wire", "client", "server", "tests")


@pytest.fixture
def lint(tmp_path):
    """Gives the faults of one file, in a tree where each folder has a header `a.h`."""
    shutil.copytree(ROOT / "proto", tmp_path / "proto")

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(name, text):
        for folder in FOLDERS:
            write(f"{folder}/a.h", "")
        write(name, f"/* A comment\nof two lines. */\n{text}\n")
        return list(faults(tmp_path))

    return run


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("base/b.cc", '#include "kernels/a.h"', "kernels/a.h"),
        ("kernels/cuda/b.cu", '#include "engine/a.h"', "engine/a.h"),
        ("engine/plans/b.h", "#  include <wire/a.h>", "wire/a.h"),
        ("wire/b.cc", '#include "client/a.h"', "client/a.h"),
        ("client/cpp/b.cc", '#include "../../server/a.h"', "server/a.h"),
        ("server/b.cc", '#include "tests/a.h"', "tests/a.h"),
        ("include/lossd/b.h", '#include "base/a.h"', "base/a.h"),
        ("include/lossd/b.h", "#include <fmt/core.h>", "fmt/core.h"),
        ("server/b.cc", "if (report.plan() == v1::Execution::KEEP) Count();", "KEEP"),
        ("client/b.cc", "const bool b = v1::Execution::SAMPLED !=\n plan;", "SAMPLED"),
        ("engine/b.cc", "switch (plan) { case Execution_Plan_RECOMPUTE: break; }", "RECOMPUTE"),
        ("wire/b.cc", "if (Is(plan, Execution::ROW_CHUNKS)) return;", "ROW_CHUNKS"),
    ],
)
def test_a_fault_is_named_with_its_line(name, text, named, lint):
    (fault,) = lint(name, text)
    assert fault.startswith(f"{name}:3: ")
    assert named in fault


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("server/b.cc", '#include "client/a.h"\n#include "lossd/a.h"\n#include <grpcpp/grpcpp.h>'),
        ("kernels/b.cc", '#include "base/a.h"\n// #include "engine/a.h"'),
        ("include/lossd/b.h", '#include <map>\n#include "lossd/a.h"\n#include "lossd/v1/a.pb.h"'),
        ("engine/plans/b.cc", "if (plan == Execution::KEEP) return;"),
        ("engine/planner/b.cc", "if (plan == Execution::KEEP) return;"),
        ("engine/b.cc", "if (done) report.set_plan(v1::Execution::DIRECT);"),
        ("engine/b.cc", "if (kernels == Execution::BLAS) return;  // not Execution::KEEP"),
    ],
)
def test_what_keeps_the_layers_passes(name, text, lint):
    assert lint(name, text) == []
