"""The report of a run, and its JSON and JUnit forms."""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

from pydantic import BeforeValidator, Field, PlainValidator

from refshard import __version__
from refshard_backends import Description
from refshard_backends._protocol.wire import description_from_json, to_json
from refshard_conformance._case.rules import rules
from refshard_conformance._case.saved import load_saved
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.undecided import own_errors, undecided
from refshard_conformance._judge.verdict import Result, Verdict
from refshard_conformance._report.issue import assignments

SCHEMA = 1
INTERRUPTED = "interrupted"
UNFINISHED = "it was still running when this was saved"

_LOG_LINES = 25
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _with_outcome(case: Any) -> Any:
    """A saved case has its outcome's fields beside its own."""
    return case | {"outcome": case} if isinstance(case, dict) else case


# These tell `load_saved` how a field is stored. To all other code they are the plain types.
SavedDescription = Annotated[Description, PlainValidator(description_from_json)]
_SavedResult = Annotated[Result, BeforeValidator(_with_outcome)]


@dataclass(frozen=True)
class Report:
    """The results of one run of the suite on one backend.

    ``flags`` start the same backend again. ``stale`` names the known failures whose witnesses
    passed where they had been seen to fail, and ``fixed`` those whose witnesses passed elsewhere.
    ``planned`` counts the cases that were to run, and ``stopped`` says why not all did.
    """

    backend: SavedDescription
    flags: tuple[str, ...]
    profile: str
    seed: int
    results: Annotated[tuple[_SavedResult, ...], Field(validation_alias="cases")]
    known_failures: tuple[KnownFailure, ...] = ()
    stale: tuple[str, ...] = ()
    planned: int = 0
    seconds: float = 0.0
    stopped: str | None = None
    fixed: tuple[str, ...] = ()

    @property
    def summary(self) -> dict[str, int]:
        counts = Counter(result.verdict for result in self.results)
        return {verdict.value: counts[verdict] for verdict in Verdict}

    @property
    def interrupted(self) -> bool:
        return self.stopped == INTERRUPTED

    @property
    def new_failures(self) -> list[Result]:
        return [result for result in self.results if result.is_new_failure]

    @property
    def decided(self) -> list[Result]:
        """The results that say something of the backend: passes and failures."""
        return [r for r in self.results if r.verdict is Verdict.PASS or r.verdict.is_failure]

    @property
    def unexercised_rules(self) -> list[str]:
        """The required rules on which no case gave a pass or a failure."""
        exercised = {rule for result in self.decided for rule in result.rules}
        return [rule.id for rule in rules().values() if rule.required and rule.id not in exercised]

    @property
    def undecided(self) -> list[str]:
        """Each reason why the run shows too little to be green."""
        if not self.stopped:
            return undecided(self.results)
        progress = f"{len(self.results):,} of {self.planned:,} planned cases"
        return [f"the run stopped early, after {progress}: {self.stopped}"]

    @property
    def exit_status(self) -> int:
        """0: nothing new failed. 1: a new failure or a stale entry. 2: undecided, or our error."""
        if own_errors(self.results):
            return 2
        if self.new_failures or self.stale:
            return 1
        return 2 if self.undecided else 0

    def replay_command(self, result: Result) -> str:
        earlier = [word for case in result.history for word in ("--after", case)]
        words = ["refshard", "replay", result.id, *earlier, *self.flags]
        return assignments(self.backend) + shlex.join(words)

    def explanation(self, result: Result, *, log: bool = False) -> list[tuple[str, str]]:
        """A failure as labelled lines, ending with the command that replays it.

        With ``log``, they include the end of the backend's output and traceback.
        """
        outcome = result.outcome
        rule = rules().get(outcome.rule or "")
        history = None
        if result.repeated is False:
            history = "it passes in a fresh worker" + (
                f", and fails after {len(result.history)} earlier case(s): see --after below"
                if result.history
                else "; no earlier cases were found that bring it about"
            )
        lines = {
            "rule": rule and f"{rule.id} {rule.title}",
            "device": outcome.device,
            "expected": outcome.expected,
            "actual": outcome.actual,
            "diagnosis": outcome.diagnosis[:600],
            "log": "\n".join(outcome.log.strip().splitlines()[-_LOG_LINES:]) if log else None,
            "history": history,
            "known as": result.known_as,
            "replay": self.replay_command(result),
        }
        return [(label, str(text)) for label, text in lines.items() if text not in (None, "")]

    def to_json(self) -> str:
        findings = {"fixed": self.fixed, "undecided": self.undecided}
        document = {
            "schema": SCHEMA,
            "refshard": __version__,
            "backend": to_json(self.backend),
            "flags": self.flags,
            "profile": self.profile,
            "seed": self.seed,
            "planned": self.planned,
            "seconds": round(self.seconds, 3),
            "stopped": self.stopped,
            "summary": self.summary,
            "known_failures": [asdict(entry) for entry in self.known_failures],
            "stale": self.stale,
            **{name: each for name, each in findings.items() if each},
            "unexercised_rules": self.unexercised_rules,
            "cases": [_result_json(result) for result in self.results],
        }
        return json.dumps(document, indent=1) + "\n"

    def to_junit(self) -> str:
        """Known failures, and cases with no verdict on the backend, count as skipped."""
        suite = ElementTree.Element("testsuite", name=f"{self.backend.name} {self.backend.version}")
        for result in self.results:
            case = ElementTree.SubElement(
                suite,
                "testcase",
                classname=result.family,
                name=result.id,
                time=f"{result.seconds:.3f}",
            )
            if result.verdict is not Verdict.PASS:
                label = f"known failure {result.known_as}" if result.known_as else result.verdict
                detail = ElementTree.SubElement(
                    case,
                    "failure" if result.is_new_failure else "skipped",
                    message=f"{label}: {result.outcome.diagnosis[:600]}",
                )
                if result.is_new_failure:
                    detail.text = "\n".join(map(": ".join, self.explanation(result, log=True)))
        for name in self.stale:
            case = ElementTree.SubElement(suite, "testcase", classname="known-failures", name=name)
            ElementTree.SubElement(case, "failure", message="stale: its witness passes")
        if reasons := [self.stopped] if self.stopped else self.undecided:
            name = "finished" if self.stopped else "decided"
            case = ElementTree.SubElement(suite, "testcase", classname="run", name=name)
            ElementTree.SubElement(case, "error", message="; ".join(reasons))
        counted = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
        for attribute, path in counted.items():
            suite.set(attribute, str(len(suite.findall(f"testcase{path}"))))
        suite.set("time", f"{self.seconds:.3f}")
        root = ElementTree.Element("testsuites")
        root.append(suite)
        ElementTree.indent(root)
        text = _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
        return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _result_json(result: Result) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "id": result.id,
        "verdict": result.verdict,
        "known": result.known_as is not None,
        "rules": result.rules,
        "seconds": round(result.seconds, 4),
    }
    if result.by_record:
        entry["by_record"] = True
    if result.verdict is not Verdict.PASS or result.outcome.signature:
        details = asdict(result.outcome)
        if result.verdict.is_failure:
            names = ("known_as", "repeated", "history", "features")
            details |= {name: getattr(result, name) for name in names}
        entry |= {name: value for name, value in details.items() if value not in (None, "", ())}
    return entry


def load_report(path: str | Path) -> Report:
    """A report that ``conform --json`` saved."""
    return load_saved(path, Report, "a report from `conform --json`", version=SCHEMA)
