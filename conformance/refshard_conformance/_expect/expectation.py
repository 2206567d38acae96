"""What a case allows: values, a refusal, or either."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import refshard as rs
from refshard._internals import Array
from refshard_backends import Description
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase, MalformedCase, ModelError
from refshard_conformance._case.features import RAGGED_AXES, has_ragged_axes
from refshard_conformance._case.rules import rules
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.run import Run, input_values
from refshard_conformance._expect.types import FACTS, ValueType
from refshard_conformance._expect.values import ModelValue, Value, in_model
from refshard_conformance._ops.bounds import Bounded

# A wrong result breaks one of these only if no step does more than place and move data.
_PLACEMENT_RULES = ("ARRAY", "RESHARD", "UNRED")


@dataclass(frozen=True, eq=False)
class ExpectedOutput:
    """One output's right value, and how to compare a backend's with it."""

    value: ModelValue
    as_numbers: bool = False  # or else as bits
    error: Array | None = None  # a bound for each element of the whole value; None if exact
    terms_given: bool = False  # whether a pending reduction's terms are fixed, not just its outcome
    memory: str | None = None  # the memory kind that it must have, if the case names one


@dataclass(frozen=True, eq=False)
class Expectation:
    """The model's side of a case. It never leaves the runner.

    With ``outputs``, a backend must give them, or refuse if it ``may_refuse``. With a ``refusal``,
    it must refuse too, unless the rule is implementation-defined. ``rule`` is the one that a wrong
    answer breaks. The other fields sum up the notes of the ``steps``.
    """

    case: Case
    outputs: tuple[ExpectedOutput, ...]
    refusal: rs.ShardingError | None
    steps: tuple[Notes, ...]
    may_refuse: bool
    rule: str
    rules: frozenset[str]
    needs: frozenset[str]
    features: frozenset[str]

    @property
    def must_refuse(self) -> bool:
        return self.refusal is not None and rules()[self.rule].required

    @property
    def computes(self) -> bool:
        """Whether it has an op, on which the backend's unsharded run is a second opinion."""
        return "computes" in self.features

    @property
    def is_exact(self) -> bool:
        return all(each.error is None for each in self.outputs)

    def missing_from(self, backend: Description) -> list[str]:
        """What the case needs and the backend does not declare. Settings it lacks are ignored."""
        missing = sorted(self.needs - backend.features)
        missing += [
            f"{name}={value}"
            for name, value in self.case.config.items()
            if value not in backend.settings.get(name, [value])
        ]
        if RAGGED_AXES in backend.limits and any(map(has_ragged_axes, self.case.meshes)):
            missing.append("meshes whose axes lack a name, a size or a type")
        if self.case.devices_needed > len(backend.devices):
            missing.append(f"{self.case.devices_needed} devices")
        return missing


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """An id is user input, so its steps may have any arguments and its inputs any values."""
    try:
        yield
    except rs.ShardingError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise MalformedCase(f"the case is malformed ({type(error).__name__}: {error})") from error


@contextlib.contextmanager
def _evaluating(case: Case) -> Iterator[None]:
    """Once the types are right, any other exception is a fault of the model."""
    try:
        yield
    except (rs.ShardingError, InvalidCase):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"refshard's own model failed ({cause}) on {case.id}") from error


def _inputs(case: Case, call: int = 0) -> list[Value]:
    with _reading():
        return input_values(case.question, call)


def _checked(case: Case, processes: Sequence[int]) -> Run:
    with _reading():
        run = Run(case.outline, processes)
        run.check()
    return run


def types_of(case: Case, processes: Sequence[int] = ()) -> list[ValueType]:
    """The type of each input and of each step's results, with nothing evaluated.

    Raises `ShardingError` if the model refuses the case, and `InvalidCase` if it has no answer.
    """
    return _checked(case, processes).types


def values_of(case: Case, processes: Sequence[int] = ()) -> list[Bounded | None]:
    """Like `types_of`, for the whole values in the first call. A query's is None."""
    run, inputs = _checked(case, processes), _inputs(case)
    with _evaluating(case):
        return [each.whole if each.blocks else None for each in run.all_values(inputs)]


def _output(kind: ValueType, value: Value, as_numbers: bool) -> ExpectedOutput:
    terms_given = value.terms is not None
    error = None if kind is FACTS or terms_given else value.whole.error
    return ExpectedOutput(in_model(kind, value), as_numbers, error, terms_given, kind.memory)


def _deciding_rule(steps: Sequence[Notes]) -> str:
    """That of the last step that does more than place data; failing that, of the last of all."""
    defining = ["ARRAY-1", *(each.rule for each in steps if each.rule)]
    return ([rule for rule in defining if not rule.startswith(_PLACEMENT_RULES)] or defining)[-1]


def expect(case: Case, processes: Sequence[int] = ()) -> Expectation:
    """Asks the model. Raises `InvalidCase` if it has no answer."""
    run, refusal = Run(case.outline, processes), None
    results: list[tuple[ValueType, Value]] = []
    try:
        with _reading():
            types = run.check()
    except rs.ShardingError as error:
        refusal = error.with_traceback(None)
        if run.function.sites:  # the values up to the refused step give it its features
            with contextlib.suppress(InvalidCase, rs.ShardingError):
                run.all_values(_inputs(case))
    else:
        try:
            with _evaluating(case):
                for call in range(case.outline.calls):
                    results += zip(types, run.evaluate(_inputs(case, call)), strict=True)
        except rs.ShardingError as error:
            results, refusal = [], error.with_traceback(None)
    with _reading() if refusal else _evaluating(case):
        steps = tuple(run.notes())
    if refusal is not None:
        steps[-1].cite(refusal.rule)
        steps[-1].tag(f"refusal:{refusal.rule}")

    as_numbers = any(each.as_numbers for each in steps)
    needs = frozenset().union(*(each.needs for each in steps))
    return Expectation(
        case=case,
        outputs=tuple(_output(kind, value, as_numbers) for kind, value in results),
        refusal=refusal,
        steps=steps,
        may_refuse=refusal is not None or any(each.may_refuse for each in steps),
        rule=_deciding_rule(steps) if refusal is None else refusal.rule,
        rules=frozenset().union(*(each.rules for each in steps)),
        needs=needs,
        features=needs.union(*(each.features for each in steps)),
    )
