"""Verdicts, and the evidence for a failure."""

from __future__ import annotations

import enum
from dataclasses import dataclass

# Signatures of outcomes that are no failure. The first two are passes where either was allowed.
ANSWERED = "answered"
REFUSED = "refused"
OWN_ERROR = "refshard's own error"
# How the diagnosis of a case that was never sent begins.
UNDECLARED = "the backend does not declare"


class Verdict(enum.StrEnum):
    PASS = "pass"
    WRONG = "wrong"
    ERROR = "error"  # raised where it may not
    ACCEPTED = "accepted"  # took what it must refuse
    CRASH = "crash"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"
    INCONCLUSIVE = "inconclusive"  # our limit, or the unsharded run differs too

    @property
    def is_failure(self) -> bool:
        return self not in (Verdict.PASS, Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE)


@dataclass(frozen=True)
class Block:
    """An array for display: its leading elements as text, in row-major order."""

    dtype: str
    shape: tuple[int, ...]
    values: tuple[str, ...]


@dataclass(frozen=True)
class DeviceView:
    """What one device must hold and what it does. ``wrong`` numbers the elements that differ."""

    device: int
    expected: Block
    actual: Block
    wrong: tuple[int, ...]


@dataclass(frozen=True)
class Outcome:
    """The verdict on one run of a case.

    ``signature`` says how it failed, in words that do not vary with sizes or devices, so that
    failures can be grouped and recognised. ``diagnosis`` explains it to a person. ``device`` is
    the first wrong one, and ``log`` is the backend's own account. ``digest`` stands for the whole
    of a wrong answer.
    """

    verdict: Verdict
    signature: str = ""
    diagnosis: str = ""
    rule: str | None = None
    device: int | None = None
    expected: str | None = None
    actual: str | None = None
    devices: tuple[DeviceView, ...] = ()
    log: str = ""
    digest: str = ""


PASSED = Outcome(Verdict.PASS)


def names_its_cause(outcome: Outcome) -> bool:
    """Whether the backend said what went wrong. A wrong value or a bare signal says nothing."""
    return outcome.verdict in (Verdict.ERROR, Verdict.CRASH) and ": " in outcome.signature


@dataclass(frozen=True)
class Result:
    """A case's verdict. ``known_as`` names the known failure that explains it.

    ``repeated`` says whether a new failure showed again in a fresh worker (None: not tried).
    If it did not, ``history`` has earlier cases after which it does. ``by_record`` says that
    a release's record has this very failure.
    """

    id: str
    outcome: Outcome
    rules: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    known_as: str | None = None
    repeated: bool | None = None
    history: tuple[str, ...] = ()
    seconds: float = 0.0
    by_record: bool = False

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict

    @property
    def by_pattern(self) -> bool:
        """Whether a known failure's pattern alone excuses it."""
        return self.known_as is not None and not self.by_record

    @property
    def is_refusal(self) -> bool:
        """Whether it passed by a refusal where a result was allowed too."""
        return self.verdict is Verdict.PASS and self.outcome.signature == REFUSED

    @property
    def is_new_failure(self) -> bool:
        return self.verdict.is_failure and self.known_as is None
