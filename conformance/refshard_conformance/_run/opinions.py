"""Second opinions: a failed case is run on one device, to learn whether sharding is to blame."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from refshard_backends import Description
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import Expectation, expect
from refshard_conformance._generate.family import Target
from refshard_conformance._judge.controls import moves_data, unsharded_forms
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.rulings import judge_beside_unsharded
from refshard_conformance._judge.untyped import untyped
from refshard_conformance._judge.verdict import Outcome, Verdict
from refshard_conformance._workers.session import Session


def _symptom(outcome: Outcome) -> tuple[Verdict, str]:
    """A signature still shows how many axes a mesh has, as in ``{_: _, _: _}``."""
    return outcome.verdict, re.sub(r"[(\[{<][_,: ]*[)\]}>]", "_", outcome.signature)


def same_symptom(one: Outcome, other: Outcome) -> bool:
    return _symptom(one) == _symptom(other)


def valid_case(case: Case, backend: Description) -> Expectation | None:
    """The expectation, if the case is a valid program that this backend can be asked."""
    try:
        expectation = expect(case, Target.of(backend).processes)
    except InvalidCase:
        return None
    return None if expectation.refusal or expectation.missing_from(backend) else expectation


def _first_valid(cases: Iterable[Case], backend: Description) -> Expectation | None:
    return next(filter(None, (valid_case(case, backend) for case in cases)), None)


def second_opinion(
    session: Session, expectation: Expectation, outcome: Outcome, known: Sequence[KnownFailure] = ()
) -> Outcome:
    """The outcome, or `inconclusive` if one device fails too. With no valid control it stands.

    Placing and moving data is sharding even on one device, so there a ``known`` defect stands too.
    """
    if not outcome.verdict.is_failure or expectation.refusal:
        return outcome
    backend, computes = session.description, expectation.computes
    if not computes:
        listed = any(entry.matches(expectation, outcome, backend) for entry in known)
        if listed or not moves_data(expectation.case):
            return outcome
    control = _first_valid(unsharded_forms(expectation.case), backend)
    if control is None:
        return outcome
    alone = session.run(control)
    # One device does not cure a fault in how shardings are typed. Having none in the types does.
    plain = untyped(control.case) if alone.verdict.is_failure else control.case
    if plain != control.case and (control := valid_case(plain, backend)):
        alone = session.run(control)
    return judge_beside_unsharded(outcome, alone, computes=computes)
