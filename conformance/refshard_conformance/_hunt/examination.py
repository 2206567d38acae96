"""What a hunt adds to a finding once it is shrunk: its guilty stage, and a report for upstream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._hunt.findings import Finding
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._run.issue import issue_of
from refshard_conformance._run.stage import blame_case, recorded_blame
from refshard_conformance._workers.session import Session


def examined(
    session: Session, expectation: Expectation, finding: Finding, known: Sequence[KnownFailure]
) -> Finding:
    """A known finding gets only its module, and the stage that is on record."""
    result = finding.result
    if not result.is_new_failure:
        stage = next((each.stage for each in known if each.name == result.known_as), "")
        return replace(finding, blame=recorded_blame(session, expectation, stage))
    blame = blame_case(session, expectation, result.outcome)
    return replace(finding, blame=blame, issue=issue_of(session, expectation, result, blame))
