"""Runs clang-tidy on every C++ file of the build: python scripts/tidy.py JOBS [FILE...]."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GCC_ONLY = ("-mtls-dialect=gnu2",)


def main() -> int:
    jobs, chosen = int(sys.argv[1]), {Path(name).resolve() for name in sys.argv[2:]}
    entries = []
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        path = Path(entry["file"])
        ours = path.is_relative_to(ROOT) and path.relative_to(ROOT).parts[0] not in (
            "build",
            ".venv",
        )
        if ours and path.suffix == ".cc" and (path in chosen or not chosen):
            for flag in GCC_ONLY:
                entry["command"] = entry["command"].replace(flag, "")
            entries.append(entry)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(entries))

        def passes(entry: dict[str, str]) -> bool:
            command = ["clang-tidy", "--quiet", "-p", folder, entry["file"]]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout, result.stderr, flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(jobs) as pool:
            clean = sum(pool.map(passes, entries))
    print(f"clang-tidy: {clean} of {len(entries)} files are clean")
    return 0 if entries and clean == len(entries) else 1


if __name__ == "__main__":
    sys.exit(main())
