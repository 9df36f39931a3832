"""Fails if C++ code breaks the layers of docs/architecture.md: python scripts/check_layers.py.

- A layer includes only itself and the layers before it.
- The installed headers include only each other, the generated messages and the standard library.
- Only the planner and the plans branch on which plan a step has.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PUBLIC = "include"
LAYERS = (PUBLIC, "base", "kernels", "engine", "wire", "client", "server")
MAY_BRANCH_ON_PLANS = ("engine/planner", "engine/plans")
SUFFIXES = (".h", ".cc", ".cuh", ".cu")

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"]([^>"]+)[>"])', re.MULTILINE)
GENERATED_OR_STANDARD = re.compile(r'[<"]lossd/v1/[\w.]+\.pb\.h[>"]|<\w+>')
COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""", re.DOTALL
)
STATEMENT = re.compile(r"[^;{}]+")
CONDITION = re.compile(r"[=!<>]=| [<>?] |&&|\|\||\b(if|while|switch|case)\b")

Fault = tuple[int, str]  # an offset into the file, and what is wrong there


def without_comments(text: str) -> str:
    """Keeps every offset and line number."""
    return COMMENT_OR_LITERAL.sub(lambda found: found[1] or re.sub(r".", " ", found[0]), text)


def folder_of(name: str, source: Path, root: Path) -> str | None:
    """The top-level folder of the header that `source` means by `name`, if it is one of ours."""
    for folder in (source.parent, root, root / PUBLIC):
        header = (folder / name).resolve()
        if header.is_file() and header.is_relative_to(root):
            return header.relative_to(root).parts[0]
    return None


def wrong_includes(text: str, source: Path, root: Path) -> Iterator[Fault]:
    layer = source.relative_to(root).parts[0]
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for found in INCLUDE.finditer(text):
        spelling, name = found.groups()
        folder = folder_of(name, source, root)
        if layer == PUBLIC:
            if folder != PUBLIC and not GENERATED_OR_STANDARD.fullmatch(spelling):
                want = "an installed, generated or standard header"
                yield found.start(), f"include: got {name}, want {want}"
        elif folder and folder not in allowed:
            yield found.start(), f"include: got {name}, want a header of {', '.join(allowed)}"


def plan_values(root: Path) -> re.Pattern[str]:
    """Matches a value of Execution.Plan in any of its spellings. Group 1 marks one in a report."""
    contract = without_comments((root / "proto/lossd/v1/step.proto").read_text())
    (body,) = re.findall(r"enum Plan \{(.*?)\}", contract, re.DOTALL)
    names = "|".join(re.findall(r"(\w+) = \d+", body))
    scope = r"[\w:]*\b(?:Execution::|Plan::|Execution_Plan::|Execution_Plan_)"
    return re.compile(rf"(set_plan\(\s*)?{scope}(?:Execution_Plan_)?(?P<name>{names})\b")


def branches_on_plans(text: str, values: re.Pattern[str]) -> Iterator[Fault]:
    for statement in STATEMENT.finditer(text):
        if CONDITION.search(statement[0]):
            for found in values.finditer(text, *statement.span()):
                if not found[1]:
                    places = " and ".join(MAY_BRANCH_ON_PLANS)
                    yield found.start(), f"a condition names {found['name']}, as only {places} may"


def faults(root: Path) -> Iterator[str]:
    values = plan_values(root)
    for layer in LAYERS:
        for source in sorted(path for path in (root / layer).rglob("*") if path.suffix in SUFFIXES):
            text, name = without_comments(source.read_text()), source.relative_to(root)
            found = list(wrong_includes(text, source, root))
            if not any(name.is_relative_to(folder) for folder in MAY_BRANCH_ON_PLANS):
                found += branches_on_plans(text, values)
            for offset, fault in found:
                line = text.count("\n", 0, offset) + 1
                yield f"{name}:{line}: {fault}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1])
    found = list(faults(parser.parse_args().root.resolve()))
    print("\n".join(found) or "layers: kept")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
