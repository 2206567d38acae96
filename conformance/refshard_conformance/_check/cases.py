"""A culprit as a case: judged by the model, shrunk, and matched with the known failures."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from refshard._internals import Array, kind_of, widened
from refshard_backends import Question
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.values import DTYPES
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._hunt.generator import Generator
from refshard_conformance._hunt.screening import cheaply
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.verdict import Result, Verdict
from refshard_conformance._run.checker import Checker
from refshard_conformance._run.opinions import same_symptom
from refshard_conformance._shrink.shrinker import Shrinker
from refshard_conformance._workers.session import Session

_MOST_LITERAL = 4096  # elements of an input that a case writes out
# What shrinking may spend, counted in runs. An abort costs a fresh worker.
_BUDGET = 120
_ABORT_COST = 25


def _fill(value: Array, pattern: str) -> str | tuple[float, ...]:
    """Integers may be indices, and stay as they are. Other values give way to exact ones."""
    numbers = widened(value)
    is_float = kind_of(value.dtype) in "fc"
    if pattern == "literal" or not is_float:
        fits = value.size <= _MOST_LITERAL and kind_of(value.dtype) != "c"
        return tuple(numbers.ravel().tolist()) if fits else "small"
    return pattern


def _cases(question: Question) -> Iterator[Case]:
    """The question with inputs that an id can name, the likeliest to show a defect first."""
    values = [each.value.numpy() for each in question.inputs]
    if any(value.dtype.name not in DTYPES.values() for value in values):
        return
    has_nan = any(np.isnan(widened(value)).any() for value in values)
    for pattern in (*(["nans"] if has_nan else []), "shuffled", "small", "literal"):
        inputs = tuple(
            Operand(value.dtype.name, value.shape, given.sharding, _fill(value, pattern))
            for value, given in zip(values, question.inputs, strict=True)
        )
        yield Case(
            question.meshes,
            inputs,
            question.steps,
            question.out,
            question.jit,
            question.config,
            "check",
            question.outputs,
        )


def _shrunk(session: Session, shrinker: Shrinker, first: Result) -> Expectation:
    spent = 0
    while not shrinker.is_done and spent < _BUDGET:
        if (proposal := shrinker.propose()) is not None:
            outcome = session.run(cheaply(session.description, proposal))
            spent += _ABORT_COST if outcome.verdict is Verdict.CRASH else 1
            if same_symptom(outcome, first.outcome):
                shrinker.accept(proposal)
    return shrinker.best


def as_case(
    session: Session, question: Question, known: Sequence[KnownFailure]
) -> tuple[Expectation, Result] | None:
    """The smallest case found that fails as the question does. None if the model sees no failure.

    Shrinking can slip from one defect to another, so it stands only if it is known as the same.
    """
    admit, checker = Generator(session.description, 0).admit, Checker(session, known)
    for case in {each.id: each for each in _cases(question)}.values():
        with contextlib.suppress(SetupError):
            if (expectation := admit(case)) is None:
                continue
            first = checker.check(expectation, recheck=False)
            if first.verdict.is_failure:
                small = _shrunk(session, Shrinker(expectation, admit), first)
                last = first if small is expectation else checker.check(small, recheck=False)
                stands = last.verdict.is_failure and (last.known_as or not first.known_as)
                return (small, last) if stands else (expectation, first)
    return None
