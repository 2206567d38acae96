"""What a case allows: a value, a refusal, or either."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import refshard as rs
from refshard_backends import Description
from refshard_conformance._case.case import Case
from refshard_conformance._case.discovery import import_all
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.rules import rules
from refshard_conformance._expect import steps as _steps
from refshard_conformance._expect.comparison import Comparison
from refshard_conformance._expect.evaluation import STEPS, Evaluation, Value


@dataclass(frozen=True, eq=False)
class Expectation:
    """The model's side of a case. It never leaves the runner.

    With a ``value``, a backend must give it, or refuse if it ``may_refuse``. With a ``refusal``,
    it must refuse too, unless the rule is implementation-defined.
    """

    case: Case
    value: Value | None
    refusal: rs.ShardingError | None
    may_refuse: bool
    rule: str
    rules: frozenset[str]
    needs: frozenset[str]
    features: frozenset[str]
    comparison: Comparison
    terms_given: bool
    computes: bool

    @property
    def must_refuse(self) -> bool:
        return self.refusal is not None and rules()[self.rule].required

    def missing_from(self, backend: Description) -> list[str]:
        """What the case needs and the backend does not declare. Settings it lacks are ignored."""
        missing = sorted(self.needs - backend.features)
        missing += [
            f"{name}={value}"
            for name, value in self.case.config.items()
            if value not in backend.settings.get(name, [value])
        ]
        if self.case.devices_needed > len(backend.devices):
            missing.append(f"{self.case.devices_needed} devices")
        return missing


@cache
def known_ops() -> frozenset[str]:
    import_all(_steps)
    return frozenset(STEPS)


def expect(case: Case, processes: Sequence[int] = ()) -> Expectation:
    """Asks the model. Raises `InvalidCase` if it has no answer."""
    known_ops()
    value, refusal = None, None
    try:
        run = Evaluation(case.question, processes)
        try:
            value = run.result()
        except rs.ShardingError as error:
            refusal = error
            run.test(error.rule)
            run.tag(f"refusal:{error.rule}")
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # An id is user input: its steps may have any arguments.
        raise InvalidCase(f"the case is malformed ({type(error).__name__}: {error})") from error
    return Expectation(
        case=case,
        value=value,
        refusal=refusal,
        may_refuse=run.may_refuse or refusal is not None,
        rule=run.rule,
        rules=frozenset(run.rules),
        needs=frozenset(run.needs),
        features=frozenset(run.features | run.needs),
        comparison=run.comparison,
        terms_given=run.terms_given,
        computes=run.computes,
    )
