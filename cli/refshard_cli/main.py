"""The entry point."""

from __future__ import annotations

import gc
import sys
from typing import NoReturn

__all__ = ["main"]


def main() -> NoReturn:
    """Runs the command line. Bad input gives one message and status 2, never a traceback."""
    # What imports make lasts until exit. Searching it for garbage took a quarter of a short run.
    gc.disable()
    from refshard_cli._application import run

    gc.freeze()
    gc.enable()
    run(sys.argv[1:] or ["--help"])
