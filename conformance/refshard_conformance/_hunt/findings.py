"""What a hunt gives: findings, a report, and the directory in which they are saved as they come."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from refshard import __version__
from refshard_backends import Description
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.saved import save_text
from refshard_conformance._judge.verdict import Result
from refshard_conformance._report.html.reports import run_page
from refshard_conformance._report.issue import assignments
from refshard_conformance._report.report import INTERRUPTED, Report, _result_json
from refshard_conformance._report.scoreboard import tally
from refshard_conformance._run.stage import Blame

SCHEMA = 1

_PAGE_EVERY = 30.0  # seconds; the page takes as long to write as several programs do to run


@dataclass(frozen=True)
class Finding:
    """One defect, as the smallest failing case that was reached.

    It was first met as ``original``, case ``number`` of the seed's sequence, and ``hits`` times
    in all. ``shrunk`` is False if the hunt ended before shrinking did. A new finding has an
    ``issue``, its report for upstream, and ``blame`` if the backend compiles to StableHLO.
    """

    result: Result
    ops: tuple[str, ...]
    script: str | None
    original: str
    number: int
    hits: int = 1
    shrunk: bool = False
    blame: Blame | None = None
    issue: str | None = None

    def joined_with(self, other: Finding) -> Finding:
        """This finding, standing for another of the same defect too."""
        first, hits = min(self, other, key=lambda each: each.number), self.hits + other.hits
        return replace(self, original=first.original, number=first.number, hits=hits)

    @property
    def _stem(self) -> str:
        ops = re.sub(r"\W", "", "_".join(self.ops[:3]))
        digest = hashlib.sha256(self.result.id.encode()).hexdigest()[:8]
        return f"{self.result.verdict}_{ops or 'placement'}_{digest}"

    @property
    def reproducer(self) -> str | None:
        """The script's file name."""
        return None if self.script is None else f"{self._stem}.py"

    @property
    def issue_file(self) -> str | None:
        """The file name of its report for upstream."""
        return None if self.issue is None else f"{self._stem}.md"


@dataclass(frozen=True)
class HuntReport:
    """A hunt, so far or at its end. ``summary`` counts the generated cases by verdict.

    ``skipped`` cases were passed over for being like a costly finding. ``shrink_runs`` were spent
    on failures. ``stopped`` says why the hunt ended early.
    """

    backend: Description
    flags: tuple[str, ...]
    seed: int
    findings: tuple[Finding, ...]
    summary: Mapping[str, int]
    skipped: int = 0
    shrink_runs: int = 0
    seconds: float = 0.0
    stopped: str | None = None

    @property
    def cases(self) -> int:
        return sum(self.summary.values())

    @property
    def interrupted(self) -> bool:
        return self.stopped == INTERRUPTED

    @property
    def new_findings(self) -> list[Finding]:
        return [each for each in self.findings if each.result.is_new_failure]

    @property
    def exit_status(self) -> int:
        """0: nothing new was found. 1: something was. 2: the hunt shows nothing."""
        if self.new_findings:
            return 1
        return 0 if (self.summary.get("pass") or self.findings) and not self.stopped else 2

    def replay_command(self, finding: Finding) -> str:
        earlier = [word for case in finding.result.history for word in ("--after", case)]
        words = ["refshard", "replay", finding.result.id, *earlier, *self.flags]
        return assignments(self.backend) + shlex.join(words)

    def _header(self) -> dict[str, Any]:
        names = ("name", "version", "platform", "mode")
        backend = {name: getattr(self.backend, name) for name in names}
        if self.backend.environment:
            backend["environment"] = dict(self.backend.environment)
        return {
            "schema": SCHEMA,
            "refshard": __version__,
            "backend": backend | {"devices": len(self.backend.devices)},
            "flags": self.flags,
            "seed": self.seed,
        }

    def findings_json(self) -> str:
        """A list. Each entry is a case of `conform`'s report, and says where it was found."""
        names = ("ops", "reproducer", "original", "number", "hits", "shrunk")
        entries = [
            self._header()
            | _result_json(each.result)
            | {name: getattr(each, name) for name in names}
            | {"replay": self.replay_command(each), "issue": each.issue_file}
            | {"stage": each.blame and each.blame.label}
            for each in self.findings
        ]
        return json.dumps(entries, indent=1) + "\n"

    def summary_json(self) -> str:
        names = ("cases", "summary", "skipped", "shrink_runs", "stopped")
        totals = {name: getattr(self, name) for name in names} | {"seconds": round(self.seconds, 1)}
        return json.dumps(self._header() | totals, indent=1) + "\n"

    def to_html(self) -> str:
        """One self-contained page, like that of `conform`, with a case for each finding."""
        findings = {each.result.id: each for each in self.findings}
        results = tuple(each.result for each in self.findings)
        report = Report(self.backend, self.flags, "hunt", self.seed, results)
        scripts = {name: each.script for name, each in findings.items() if each.script}

        def ops_of(result: Result) -> Sequence[str]:
            return sorted(set(findings[result.id].ops)) or ["placement"]

        extras = {"findings": findings, "ops_of": ops_of, "by_op": tally(results, ops_of)}
        blames = {name: each.blame for name, each in findings.items() if each.blame}
        return run_page("hunt.html", report, scripts, blames, hunt=self, **extras)


class Directory:
    """At every moment it holds a whole ``findings.json``, and each file that that names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: set[str] = set()  # those that this hunt wrote
        self._begun = False
        self._paged = -math.inf  # how far into the hunt the page was last written
        self._unpaged: HuntReport | None = None
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make the directory {path}: {error.strerror}") from None
        if not os.access(path, os.W_OK):
            raise SetupError(f"cannot write in {path}; give a writable directory")

    @contextlib.contextmanager
    def sole_use(self) -> Iterator[None]:
        """Keeps a second hunt from overwriting these findings. The lock ends with the process."""
        with contextlib.ExitStack() as held:
            handle = os.open(self.path, os.O_RDONLY)
            held.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another hunt is writing in {self.path}; give another") from None
            except OSError:
                pass  # some network file systems have no locks
            held.callback(self._write_page)
            yield

    def _set_aside(self, names: Sequence[str]) -> None:
        """Keeps an earlier hunt's files, as ``findings.1.json`` and so on."""
        number, files = 1, [self.path / name for name in names]
        while any(file.with_stem(f"{file.stem}.{number}").exists() for file in files):
            number += 1
        for file in filter(Path.exists, files):
            file.rename(file.with_stem(f"{file.stem}.{number}"))

    def _write_page(self) -> None:
        if report := self._unpaged:
            self._paged, self._unpaged = report.seconds, None
            save_text(self.path / "report.html", report.to_html())

    def save(self, report: HuntReport) -> None:
        if not self._begun:
            self._set_aside(("findings.json", "hunt.json", "report.html"))
            self._begun = True
        files = {
            name: text
            for each in report.findings
            for name, text in ((each.reproducer, each.script), (each.issue_file, each.issue))
            if name and text
        }
        for name, text in files.items():
            if not (self.path / name).exists():
                save_text(self.path / name, text)
                self._files.add(name)
        save_text(self.path / "findings.json", report.findings_json())
        save_text(self.path / "hunt.json", report.summary_json())
        self._unpaged = report
        if report.seconds > self._paged + _PAGE_EVERY:
            self._write_page()
        for name in self._files - files.keys():  # a smaller case has taken its place
            (self.path / name).unlink(missing_ok=True)
            self._files.remove(name)
