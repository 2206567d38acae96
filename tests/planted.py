"""Plants a fault in the reference backend, and looks for a `quick` case that catches it."""

import functools

from refshard_backends import Options, Rejected
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.reference import ReferenceBackend
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import cases_of, families
from refshard_conformance._judge.judge import judge_answer
from tools.faults.planting import planted_in

REFERENCE = ReferenceBackend(Options())


@functools.cache
def quick_cases(family, seed=0):
    return cases_of(families()[family], Target(), seed)


def first_catch(names, *, question=None, answer=None, steps=None):
    """The outcome of the first case of these families that fails on the faulty backend, or None.

    `question(q)` changes what the backend sees, `answer(a, q)` what it reports, and
    `steps[op](right, scope, *args, **params)` what an op means to it.
    """
    cases = [case for name in names for case in quick_cases(name)]  # expected before any fault
    with planted_in(steps or {}):
        for case in cases:
            asked = case.case.question
            try:
                given = REFERENCE.run(question(asked) if question else asked)
            except (Rejected, InvalidCase):
                continue  # a refusal, or a later step with no answer, is not the fault under test
            outcome = judge_answer(case, answer(given, asked) if answer else given)
            if outcome.verdict.is_failure:
                return outcome
    return None
