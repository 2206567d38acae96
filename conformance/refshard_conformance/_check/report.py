"""What `check` found, as data, as JSON and as the lines that a person reads."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refshard_backends import Description
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.subjects import Agreement, OutputRuling, Ruling
from refshard_conformance._judge.verdict import Verdict
from refshard_conformance._report.scoreboard import counted

SCHEMA = 1

_STATUS = {"agrees": 0, "differs": 1, "undecided": 2}
_LISTED = 5  # outputs of each kind that the summary names


def _near(file: str) -> Path:
    """A file's path from the current directory, if it lies under that."""
    path = Path(file)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@dataclass(frozen=True)
class Culprit:
    """The first step that goes wrong.

    ``case`` and ``script`` are that step alone, shrunk, and are None unless it fails alone too.
    ``workaround`` is a change with which the program was run, and its outputs agreed. ``slip`` says
    what the program does wrong there, if the fault is its own and not the framework's.
    """

    op: str
    file: str | None
    line: int | None
    source: str = ""
    within: str = ""
    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    fails_alone: bool = False
    case: str | None = None
    script: str | None = None
    issue: str | None = None
    workaround: str | None = None
    slip: str | None = None


@dataclass(frozen=True)
class CheckReport:
    """The result of checking one program. docs/guide/check.md explains its JSON."""

    target: str
    backend: Description
    ruling: Ruling
    culprit: Culprit | None = None
    known: KnownFailure | None = None

    @property
    def verdict(self) -> Agreement:
        return self.ruling.verdict

    @property
    def known_as(self) -> str | None:
        return self.known.name if self.known else None

    @property
    def releases(self) -> str | None:
        """Those that have the known defect, in words."""
        if self.known is None:
            return None
        backend, versions = self.known.backend, " or ".join(self.known.versions)
        return f"{backend} {versions}" if versions else f"every release of {backend}"

    @property
    def exit_status(self) -> int:
        return _STATUS[self.verdict]

    def outputs(self, verdict: Agreement) -> list[OutputRuling]:
        return [each for each in self.ruling.outputs if each.verdict == verdict]

    @property
    def summary(self) -> str:
        """The verdict in one sentence."""
        ruling, outputs = self.ruling, counted(len(self.ruling.outputs), "output")
        other = "the reference" if ruling.against == "reference" else "the run on one device"
        if self.verdict == "agrees":
            count = len(self.outputs("agrees"))
            verb = "agrees" if count == 1 else "agree"
            return f"{count} of {outputs} {verb} with {other}, on every device"
        if ruling.outcome.verdict is Verdict.WRONG and ruling.outputs:
            count = len(self.outputs("differs"))
            return f"{count} of {outputs} {'differs' if count == 1 else 'differ'} from {other}"
        return ruling.outcome.diagnosis

    def _output_lines(self, verdict: Agreement, label: str) -> Iterator[tuple[str, str]]:
        outputs = self.outputs(verdict)
        for each in outputs[:_LISTED]:
            devices = f" on devices {', '.join(map(str, each.devices))}" if each.devices else ""
            yield label, f"{each.path} {each.dtype}{list(each.shape)}{devices}\n{each.why}"
        if len(outputs) > _LISTED:
            yield label, f"and {len(outputs) - _LISTED} more"

    def _culprit_lines(self) -> Iterator[tuple[str, str]]:
        if culprit := self.culprit:
            place = f" at {_near(culprit.file)}:{culprit.line}" if culprit.file else ""
            within = f", in {culprit.within}" if culprit.within else ""
            label = "culprit" if self.verdict == "differs" else "step"
            yield label, f"{culprit.op}{place}{within}\n{culprit.source}".strip()
            yield from (("operand", each) for each in culprit.operands)
            yield from (("result", each) for each in culprit.results)
            if culprit.slip:
                yield "slip", culprit.slip
            if culprit.case:
                yield "alone", culprit.case
            elif culprit.fails_alone:
                yield "alone", "it fails in the same way on its own"
            if culprit.workaround:
                yield "workaround", f"{culprit.workaround}\nWith that, the outputs agreed."
        if known := self.known:
            title = f"{known.title}, " if known.title else ""
            yield "known as", f"{known.name}: {title}in {self.releases}\n{known.reason}"

    def details(self) -> Iterator[tuple[str, str]]:
        """What follows the summary: a label and a text for each line."""
        yield from self._output_lines("differs", "differs")
        yield from self._culprit_lines()
        yield from self._output_lines("undecided", "unchecked")
        yield from (("note", each) for each in self.ruling.notes)

    def __str__(self) -> str:
        lines = (
            f"  {label:<10} " + text.replace("\n", "\n" + " " * 13)
            for label, text in self.details()
        )
        return "\n".join([f"{self.verdict.upper()}: {self.summary}", *lines])

    def to_json(self) -> str:
        def output(each: OutputRuling) -> dict[str, Any]:
            return {name: value for name, value in vars(each).items() if name != "outcome"}

        backend, outcome = self.backend, self.ruling.outcome
        document = {
            "schema": SCHEMA,
            "target": self.target,
            "backend": {
                "name": backend.name,
                "version": backend.version,
                "platform": backend.platform,
                "devices": len(backend.devices),
            },
            "verdict": self.verdict,
            "summary": self.summary,
            "failure": outcome.verdict.value if outcome.verdict.is_failure else None,
            "against": self.ruling.against,
            "known_as": self.known_as,
            "releases": self.known and self.known.versions,
            "culprit": self.culprit and dataclasses.asdict(self.culprit),
            "outputs": list(map(output, self.ruling.outputs)),
            "notes": self.ruling.notes,
            "log": outcome.log,
        }
        return json.dumps(document, indent=1) + "\n"
