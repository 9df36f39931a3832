"""Runs clang-tidy on every C++ file of the build: python scripts/tidy.py JOBS [FILE...].

Nearly all of the time would go into gRPC's and the other libraries' headers. So this takes release
22, the first that does not check them, and parses them once for each folder.
"""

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
GCC_ONLY = ("-mtls-dialect=gnu2",)
INCLUDE = re.compile(r'^#include ([<"](.+)[>"])', re.MULTILINE)

Flags = tuple[str, ...]


def groups(chosen: set[Path]) -> dict[tuple[Path, Flags], list[Path]]:
    """Our files, by their folder and their compiler's flags."""
    openmp = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    found = collections.defaultdict(list)
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        path = Path(entry["file"])
        foreign = any(path.is_relative_to(ROOT / folder) for folder in ("build", ".venv"))
        if foreign or not path.is_relative_to(ROOT) or path.suffix != ".cc":
            continue
        if path in chosen or not chosen:
            words = shlex.split(entry["command"])
            flags = [word for word in words[1 : words.index("-o")] if word not in GCC_ONLY]
            found[path.parent, (*flags, "-idirafter", openmp)].append(path)
    return found


def foreign_headers(path: Path, seen: set[Path]) -> set[str]:
    """Those that a file includes, itself or through headers of ours."""
    seen.add(path)
    headers = set()
    for spelling, name in INCLUDE.findall(path.read_text()):
        if not (ROOT / name).is_file():
            headers.add(spelling)
        elif ROOT / name not in seen:
            headers |= foreign_headers(ROOT / name, seen)
    return headers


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
    found = groups({Path(name).resolve() for name in sys.argv[2:]})
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(int(sys.argv[1])) as pool:
        headers = [Path(folder, f"{index}.h") for index in range(len(found))]
        ready = pool.map(precompiled, found.values(), [flags for _, flags in found], headers)
        runs = [
            pool.submit(passes, path, flags)
            for paths, flags in zip(found.values(), ready, strict=True)
            for path in paths
        ]
        clean = sum(run.result() for run in runs)
    print(f"clang-tidy: {clean} of {len(runs)} files are clean")
    return 0 if runs and clean == len(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
