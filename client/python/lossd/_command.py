"""Starts the `lossd` program, which is installed beside the extension module."""

import os
import sys
from pathlib import Path

from lossd import _core

PROGRAM = Path(_core.__file__).with_name("lossd")


def main() -> None:
    os.execv(PROGRAM, ["lossd", *sys.argv[1:]])
