"""How a backend's workers are started, here or on other machines."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import refshard_backends
from refshard_backends import Options
from refshard_conformance._case.errors import SetupError

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|\w[\w.-]*)(?::([0-9]{1,5}))?")


@dataclass(frozen=True)
class Launch:
    """How to start a backend's workers, and how many seconds a case may take.

    Each of ``launchers`` is a command line that starts a worker, such as "ssh node1 {worker}".
    ``{worker}`` stands for the usual command, and ``{process}`` for the process's index. With two
    launchers, the first starts the first half of the processes, and the second the rest.
    """

    backend: str = "jax"
    python: str | None = None
    options: Options = field(default_factory=Options)
    timeout: float = 60.0
    launchers: Sequence[str] = ()

    def __post_init__(self) -> None:
        given = [self.launchers] if isinstance(self.launchers, str) else self.launchers
        object.__setattr__(self, "launchers", tuple(given))
        if self.python is not None:
            object.__setattr__(self, "python", os.fspath(self.python))
        if not 0 < self.timeout < math.inf:
            raise SetupError(
                f"--timeout must be a positive number of seconds, not {self.timeout:g}"
            )

    @property
    def flags(self) -> list[str]:
        """The command-line flags that give this launch."""
        flags = ["--backend", self.backend, *(["--python", self.python] if self.python else [])]
        for name, value in vars(self.options).items():
            if value != getattr(Options(), name):
                flags += [f"--{name}", str(value)]
        if self.timeout != Launch.timeout:
            flags += ["--timeout", f"{self.timeout:g}"]
        return flags + [word for each in self.launchers for word in ("--launcher", each)]


def worker_command(launch: Launch, process: int, processes: int) -> list[str]:
    """The command that starts one of the workers. No shell reads it."""
    script = Path(refshard_backends.__file__).with_name("__main__.py")
    python = os.path.expanduser(launch.python or sys.executable)
    if os.path.isdir(python) and (os.sep in python or not shutil.which(python)):
        python = os.path.join(python, "bin", "python")  # an environment's folder
    worker = [python, str(script)]
    if not launch.launchers:
        return worker
    launcher = launch.launchers[process * len(launch.launchers) // processes]
    try:
        words = shlex.split(launcher.replace("{process}", str(process)))
    except ValueError as error:
        raise SetupError(f"cannot read the launcher {launcher!r}: {error}") from None
    if not words:
        raise SetupError("a launcher is empty; give a command such as 'ssh node1 {worker}'")
    command = []
    for word in words:  # inside a longer word, it is text for a shell
        quoted = word.replace("{worker}", shlex.join(worker))
        command += worker if word == "{worker}" else [quoted]
    return command


def coordinator_of(launch: Launch) -> tuple[str | None, int | None]:
    """The host and the port that the user chose for process 0 to listen on."""
    if launch.options.coordinator is None:
        return None, None
    match = _ADDRESS.fullmatch(launch.options.coordinator.strip())
    if match is None or not 0 < int(match[2] or 1) < 2**16:
        raise SetupError(
            f"{launch.options.coordinator!r} is not a coordinator's address; "
            "give HOST or HOST:PORT, such as node0:29500"
        )
    return match[1], int(match[2]) if match[2] else None
