"""The Python package's imports run one way, and load no more than is used."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "client/python"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "lossd").rglob("*.py")
}


def imported_by(path):
    """Wherever the import stands: at the top, in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or name == "lossd._core" else node.module


def test_no_modules_import_each_other():
    graph = {name: set(imported_by(path)) & MODULES.keys() for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises on a cycle
    assert order.index("lossd.client") < order.index("lossd.torch._step")
    assert not any(name.startswith("lossd.torch") for name in graph["lossd.client"])


def test_a_plain_import_reaches_the_integrations_and_loads_no_trainer():
    program = """
import sys, lossd
assert "torch" not in sys.modules
assert callable(lossd.hf.patch) and callable(lossd.trl.attach)
assert not {"transformers", "trl", "peft", "verl", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
