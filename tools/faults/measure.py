"""Running the cases of `quick` on the reference backend with one fault planted in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refshard_backends import Answer, Description, Options, Rejected
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._expect.reference import ReferenceBackend
from refshard_conformance._judge.judge import judge_answer
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.records import Record, key_of, nearest_records
from tools.faults.patterns import Use
from tools.faults.planting import planted_in
from tools.faults.steps import Fault, goes_wrong


def _answer(fault: Fault, case: Expectation, backend: Description) -> Answer | None:
    """None if the fault only leaves a later step with no answer, which is no catch."""
    reference = ReferenceBackend(Options(devices=len(backend.devices)))
    with planted_in({fault.step: fault}):
        try:
            return reference.run(case.case.question)
        except (Rejected, InvalidCase):
            return None


def _uses(step: str, case: Expectation, backend: Description) -> list[Use]:
    """The case's sharded uses of the step, which tell cheaply whether a fault is set off at all."""
    uses: list[Use] = []
    _answer(Fault(step, "watched", uses.append), case, backend)
    return uses


def missed_by(
    cases: Sequence[Expectation],
    faults: Sequence[Fault],
    backend: Description,
    known: Sequence[KnownFailure],
    records: Sequence[Record] = (),
) -> list[Fault]:
    """The faults under which every case that ``backend`` would be sent still passes.

    A failure counts as a pass if it fits the pattern of a known one, unless the ``records`` have
    that case as a pass: no more could be excused. One that they have as a failure is no use.
    """
    seen = [record.seen for record in nearest_records(backend, records)]

    def catches(case: Expectation, uses: Sequence[Use], fault: Fault) -> bool:
        if not any(goes_wrong(fault.pattern, use) for use in uses):
            return False
        if (answer := _answer(fault, case, backend)) is None:
            return False
        outcome = judge_answer(case, answer)
        if not outcome.verdict.is_failure:
            return False
        key = key_of(case.case)
        if seen and all(key in each for each in seen):
            return not any(each[key] for each in seen)
        return not any(entry.matches(case, outcome, backend) for entry in known)

    left = list(faults)
    with np.errstate(all="ignore"):
        for case in cases:
            if case.refusal or case.missing_from(backend):
                continue
            for step in {fault.step for fault in left if f"op:{fault.step}" in case.needs}:
                uses = _uses(step, case, backend)
                left = [each for each in left if each.step != step or not catches(case, uses, each)]
    return left
