"""Runs clang-tidy on the C++ files of the build: on all, on those named, or on those that changed.

Nearly all of the time would go into gRPC's and the other libraries' headers. So this takes release
22, the first that does not check them, and parses them once for each library of ours.
"""

import argparse
import collections
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY, CLANG = "clang-tidy-22", "clang++-22"
GCC_ONLY = re.compile(r" (-mtls-dialect=gnu2|-Winvalid-pch|-include \S+/cmake_pch\.hxx)")
INCLUDE = re.compile(r'^#include ([<"](.+)[>"])', re.MULTILINE)

Flags = tuple[str, ...]


def sources() -> dict[Path, Flags]:
    """Our files, with their compiler's flags.

    Those of a unity build are checked one by one, which also shows that each compiles alone.
    """
    openmp = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    found = {}
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        paths = [Path(entry["file"])]
        if paths[0].parent.name == "Unity":
            paths = [Path(name) for _, name in INCLUDE.findall(paths[0].read_text())]
        words = shlex.split(GCC_ONLY.sub("", entry["command"]))
        for path in paths:
            foreign = any(path.is_relative_to(ROOT / folder) for folder in ("build", ".venv"))
            if not foreign and path.is_relative_to(ROOT) and path.suffix == ".cc":
                found[path] = (*words[1 : words.index("-o")], "-idirafter", openmp)
    return found


def foreign_headers(path: Path, seen: set[Path]) -> set[str]:
    """Those that a file includes, itself or through headers of ours, which are added to `seen`."""
    seen.add(path)
    headers = set()
    for spelling, name in INCLUDE.findall(path.read_text()):
        ours = next(filter(Path.is_file, (ROOT / name, ROOT / "include" / name)), None)
        if ours is None:
            headers.add(spelling)
        elif ours not in seen:
            headers |= foreign_headers(ours, seen)
    return headers


def changed_since(commit: str) -> set[Path]:
    commands = (
        ["git", "diff", "--name-only", "--merge-base", commit],
        ["git", "ls-files", "--others", "--exclude-standard"],
    )
    outputs = (subprocess.check_output(command, cwd=ROOT, text=True) for command in commands)
    return {ROOT / name for output in outputs for name in output.splitlines()}


def covering(wanted: set[Path], paths: list[Path]) -> list[Path]:
    """The wanted source files, and for each wanted header one source file that includes it."""
    chosen, left = [], set(wanted)
    for path in sorted(paths, key=lambda path: path not in wanted):
        seen: set[Path] = set()
        foreign_headers(path, seen)
        if seen & left:
            chosen.append(path)
            left -= seen
    return chosen


def precompiled(paths: list[Path], flags: Flags, header: Path) -> Flags:
    """The flags, with the headers that several of the files need."""
    if len(paths) < 3:
        return flags
    counts = collections.Counter(name for path in paths for name in foreign_headers(path, set()))
    header.write_text("".join(f"#include {name}\n" for name in sorted(counts) if counts[name] > 2))
    command = [CLANG, *flags, "-w", "-fpch-instantiate-templates", "-x", "c++-header"]
    subprocess.run([*command, str(header), "-o", f"{header}.pch"], check=True)
    return (*flags, "-include-pch", f"{header}.pch")


def passes(path: Path, flags: Flags) -> bool:
    command = [TIDY, "--quiet", str(path), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--since", metavar="COMMIT", help="take the files that differ from it")
    arguments = parser.parse_args()

    flags_of = sources()
    chosen = list(flags_of)
    if arguments.since:
        chosen = covering(changed_since(arguments.since), chosen)
    elif arguments.files:
        chosen = covering({path.resolve() for path in arguments.files}, chosen)
    found = collections.defaultdict(list)
    for path in chosen:
        found[path.relative_to(ROOT).parts[0], flags_of[path]].append(path)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        headers = [Path(folder, f"{index}.h") for index in range(len(found))]
        ready = pool.map(precompiled, found.values(), [flags for _, flags in found], headers)
        runs = [
            pool.submit(passes, path, flags)
            for paths, flags in zip(found.values(), ready, strict=True)
            for path in paths
        ]
        clean = sum(run.result() for run in runs)
    print(f"clang-tidy: {clean} of {len(runs)} files are clean")
    return 0 if (runs or arguments.since) and clean == len(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
