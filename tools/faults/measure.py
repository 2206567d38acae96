"""Running the cases of `quick` on the reference backend with one fault planted in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from refshard_backends import Description, Options, Rejected
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._expect.reference import ReferenceBackend
from refshard_conformance._judge.judge import judge_answer
from refshard_conformance._judge.known import KnownFailure
from tools.faults.planting import planted_in
from tools.faults.steps import Fault


def is_caught(
    fault: Fault, cases: Iterable[Expectation], backend: Description, known: Sequence[KnownFailure]
) -> bool:
    """Whether some case that ``backend`` would be sent gives a wrong value under the fault.

    It does not count if it fits the pattern of a known failure, which is the most that could be
    excused. Nor does a fault that only leaves a later step with no answer.
    """
    reference = ReferenceBackend(Options(devices=len(backend.devices)))
    with planted_in({fault.step: fault}), np.errstate(all="ignore"):
        for case in cases:
            if f"op:{fault.step}" not in case.needs or case.refusal or case.missing_from(backend):
                continue
            try:
                outcome = judge_answer(case, reference.run(case.case.question))
            except (Rejected, InvalidCase):
                continue
            excusable = (entry.matches(case, outcome, backend) for entry in known)
            if outcome.verdict.is_failure and not any(excusable):
                return True
    return False
