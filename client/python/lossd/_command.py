"""Starts the programs, which are installed beside the extension module."""

import os
import sys
from pathlib import Path

from lossd import _core

PROGRAM = Path(_core.__file__).with_name("lossd")
LOAD_PROGRAM = PROGRAM.with_name("lossd-load")


def _exec(program: Path) -> None:
    os.execv(program, [program.name, *sys.argv[1:]])


def main() -> None:
    _exec(PROGRAM)


def load() -> None:
    _exec(LOAD_PROGRAM)
