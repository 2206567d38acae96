"""A defect as Markdown, ready to paste into the framework's issue tracker."""

from __future__ import annotations

import platform
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from refshard import __version__
from refshard_backends import Description

_LOG_LINES = 40


def assignments(backend: Description) -> str:
    """The backend's environment as the start of a shell command: ``XLA_FLAGS='...' ``."""
    pairs = backend.environment.items()
    return "".join(f"{name}={shlex.quote(text)} " for name, text in pairs if name.isidentifier())


def _fenced(text: str, language: str = "") -> str:
    """A code block, whose fence is longer than any run of backquotes in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _code(text: str) -> str:
    line = " ".join(text.split())
    ticks = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`"


def _folded(summary: str, text: str, language: str = "") -> str:
    return f"<details><summary>{summary}</summary>\n\n{_fenced(text, language)}\n\n</details>"


@dataclass(frozen=True, kw_only=True)
class Issue:
    """What a maintainer asks for. A part that is empty is left out.

    ``script`` needs only the framework, and ``about_script`` says what it shows. ``settings`` has
    the partitioner and the like. ``releases`` says, line by line, where else it was seen.
    """

    title: str
    backend: Description
    script: str
    right: str
    seen: str
    about_script: str = ""
    settings: Sequence[tuple[str, str]] = ()
    log: str = ""
    stage: str = ""
    module: str = ""
    hlo: str = ""
    releases: Sequence[str] = ()
    workaround: str = ""
    origin: str = ""

    def _setup(self) -> str:
        backend = self.backend
        release = f"{backend.name} {backend.version}"
        if backend.name == "shardy":
            release = f"jax {backend.version}, partitioned by Shardy's own passes"
        rows = {
            "Version": release + (f" ({backend.mode})" if backend.mode else ""),
            "Platform": f"{backend.platform}, {platform.system()} {platform.machine()}",
            **{name.replace("_", " ").capitalize(): value for name, value in self.settings},
            "Flags": _code(assignments(backend)) if backend.environment else "none",
        }
        return "\n".join(f"- {name}: {text}" for name, text in rows.items())

    def markdown(self) -> str:
        results = f"right: {self.right}\nseen:  {self.seen}"
        log = "\n".join(self.log.strip().splitlines()[:_LOG_LINES])
        releases = [f"Seen on {self.backend.version}.", *self.releases]
        if not self.releases:
            releases.append("No other release was tried.")
        hlo = "" if self.hlo.strip() == self.module.strip() else self.hlo
        sections = {
            "To reproduce": [self.about_script, self.script and _fenced(self.script, "python")],
            "Right and seen": [_fenced(results), log and _folded("Log", log)],
            "Stage": [self.stage],
            "Module": [
                self.module and _fenced(self.module, "mlir"),
                hlo and _folded("As the partitioner gets it", hlo),
            ],
            "Workaround": [self.workaround],
            "Versions and flags": [self._setup(), " ".join(releases)],
        }
        parts = [f"# {' '.join(self.title.split())}"]
        for heading, paragraphs in sections.items():
            if any(paragraphs):
                parts += [f"## {heading}", *filter(None, paragraphs)]
        origin = f": {_code(self.origin)}" if self.origin else "."
        return "\n\n".join([*parts, f"Found by refshard {__version__}{origin}"]) + "\n"
