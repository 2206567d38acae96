"""Runs the real `refshard` command, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "refshard_cli"]
TESTS = Path(__file__).parent


def refshard(*arguments, cwd=TESTS, **environment):
    """Runs in the tests' directory, where `--backend module:Class` finds the unruly backends."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **environment},
    )
