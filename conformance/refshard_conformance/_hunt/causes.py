"""Telling which failures have one cause, and which cases are likely to meet it again."""

from __future__ import annotations

import functools
import re
from collections import deque
from dataclasses import dataclass, field

from refshard_conformance._case import features
from refshard_conformance._case.case import Case
from refshard_conformance._case.values import DTYPES
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._hunt.findings import Finding
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.verdict import Result, names_its_cause
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._run.opinions import same_symptom
from refshard_conformance._run.stage import UNKNOWN
from refshard_conformance._shrink.shrinker import Shrinker, Size, size_of

# Steps that only carry a value to the op that is at fault.
_PLUMBING = (
    "reshard",
    "with_sharding_constraint",
    "shard_map",
    "pmap",
    "block_reshape",
    "block_add",
)
_JAX_NAMES = {"block_reshape": "reshape", "block_add": "add"}
# Ops that a backend lowers alike, and the one that stands for them.
_KIN = {
    **{name: each.kin for name, each in DESCRIPTIONS.items() if each.kin},
    "pshuffle": "ppermute",
    "pmin": "pmax",
    "pswapaxes": "all_to_all",
}
# Shrinking tries to remove each of these, so one that is left belongs to the cause.
_ESSENTIAL = (
    *(features.PERMUTED, features.EMPTY, "axis:explicit", "meshes:several", "shard_map:partial"),
    *("uneven:", "spec:unreduced", "spec:reduced", "reduction:", "with_sharding_constraint:uneven"),
    "program:results",
)
_INCIDENTAL = re.compile(
    rf":(size-\d+|split-operand-\d+|mode-\w+|output-\w+|(un)?tiled|scalar|replicas|{'|'.join(DTYPES.values())})$"
)
_REMEMBERED = 1000


def ops_of(case: Case) -> tuple[str, ...]:
    """The names of a case's ops, each once. A case that only changes sharding is a ``reshard``."""
    names = [_JAX_NAMES.get(step.op, step.op) for step in case.question.all_steps()]
    if not names and any(output.sharding for output in case.question.wanted):
        return ("reshard",)
    return tuple(dict.fromkeys(names))


def traits_of(expectation: Expectation) -> frozenset[str]:
    """A case's features, and its settings."""
    settings = (f"{name}={value}" for name, value in expectation.case.config.items())
    return expectation.features.union(settings)


def telling_traits(expectation: Expectation, entry: KnownFailure | None) -> frozenset[str]:
    """Those of a failed case that may matter: all, unless the known failure says which."""
    traits = traits_of(expectation)
    if entry is None:
        return traits
    named = [one for each in entry.features for one in each.split("|")]
    return traits.intersection([*named, *(f"{k}={v}" for k, v in entry.config.items())])


@functools.cache
def _by_kin(feature: str) -> str:
    return ":".join(_KIN.get(word, word) for word in feature.split(":"))


def _trigger(expectation: Expectation) -> frozenset[str]:
    """The ops, their edges, and the traits of the layout that a shrunk failure still has."""
    ops = {step.op for step in expectation.case.question.all_steps()}.difference(_PLUMBING)
    return frozenset(
        _by_kin(feature)
        for feature in expectation.features
        if feature.startswith(_ESSENTIAL)
        or (not ops.isdisjoint(feature.split(":")) and not _INCIDENTAL.search(feature))
    )


@dataclass(eq=False)
class Cause:
    """A failure that is being shrunk, and all those that were put down to it.

    ``common`` has the traits that every one of them had.
    """

    shrinker: Shrinker
    expectation: Expectation
    finding: Finding
    common: frozenset[str]
    hits: int = 1
    seconds: float = 0.0  # spent on shrinking it
    busy: bool = False
    settled: bool = False  # whether nothing more is to be done about it
    avoided: frozenset[str] | None = None  # cases with all these traits are mostly skipped

    @property
    def size(self) -> Size:
        return size_of(self.expectation.case)

    def explains(self, expectation: Expectation, result: Result) -> bool:
        """Whether this failure is, by its looks, the same defect."""
        own = self.finding.result
        if not same_symptom(own.outcome, result.outcome):
            return False
        if own.known_as not in (None, result.known_as):
            return False  # an entry is as narrow as its defect
        trigger, other = _trigger(self.expectation), _trigger(expectation)
        if not names_its_cause(own.outcome):
            return trigger <= other if trigger else not other
        # A verifier says what is inconsistent, but not the handling of which op made it so.
        ops = {f"op:{name}" for name in DESCRIPTIONS} & trigger
        return "verifier" not in own.outcome.signature or ops <= other

    def is_same_as(self, other: Cause) -> bool:
        """Whether two shrunk failures are one defect. Their guilty stages overrule their looks."""
        mine, theirs = self.finding.blame, other.finding.blame
        if mine and theirs and UNKNOWN not in (mine.stage, theirs.stage):
            if mine.label != theirs.label:
                return False
            # A check in a header is a library's, which any handler may fail.
            if mine.line.partition(":")[0].endswith(".cc") and theirs.line:
                return mine.line == theirs.line
        return self.explains(other.expectation, other.finding.result)

    def absorb(self, hits: int, common: frozenset[str]) -> None:
        self.hits += hits
        self.common &= common


@dataclass
class Steering:
    """Keeps one frequent defect from eating the budget, from what this hunt has seen alone."""

    recent: deque[tuple[frozenset[str], float, Cause | None]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED)
    )

    def note(self, expectation: Expectation, seconds: float, cause: Cause | None) -> None:
        """Avoids a cause once it takes half the time of the cases like it, if those are few."""
        self.recent.append((traits_of(expectation), seconds, cause))
        if cause is None or cause.hits < 3:
            return
        alike = [(cost, met) for had, cost, met in self.recent if cause.common <= had]
        wasted = sum(cost for cost, met in alike if met is cause)
        costly = 2 * wasted > sum(cost for cost, _ in alike)
        cause.avoided = cause.common if costly and 2 * len(alike) < len(self.recent) else None

    @staticmethod
    def skips(number: int, expectation: Expectation, causes: list[Cause]) -> bool:
        """One case in ten is run whatever it is like, since another defect may lie close by."""
        traits = traits_of(expectation)
        return number % 10 != 0 and any(
            cause.avoided is not None and cause.avoided <= traits for cause in causes
        )
