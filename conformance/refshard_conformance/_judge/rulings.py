"""Verdicts that rest on more than one reply's values: incidents, groups, reruns and digests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from refshard_backends import Description
from refshard_backends._protocol.wire import Message, answer_from_json
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._judge.diagnosis import without_own_frames
from refshard_conformance._judge.incidents import Died, Disagreed, Incident, TimedOut, TooLarge
from refshard_conformance._judge.judge import judge, signature_of
from refshard_conformance._judge.records import digest_of
from refshard_conformance._judge.verdict import (
    ANSWERED,
    OWN_ERROR,
    PASSED,
    REFUSED,
    UNDECLARED,
    Outcome,
    Verdict,
)

# The dtype, shape and digest of each device's buffer.
Digests = Mapping[int, tuple[str, tuple[int, ...], str]]

_OF_ELEMENTS = ("values", "bits", "dtype")  # what hardware may get wrong, as opposed to placement


def judge_undeclared(missing: Sequence[str]) -> Outcome:
    """The verdict on a case that was not sent, because the backend lacks these features."""
    diagnosis = f"{UNDECLARED} {', '.join(missing)}"
    return Outcome(Verdict.UNSUPPORTED, missing[0], diagnosis)


def judge_incident(incident: Incident) -> Outcome:
    """The verdict on a case to which the worker gave no usable reply."""
    match incident:
        case Died(how=how, fatal_line=line):
            signature = f"{how}: {signature_of(line)}" if line else how
            return Outcome(Verdict.CRASH, signature, incident.account, log=incident.log)
        case TimedOut():
            return Outcome(Verdict.TIMEOUT, "timeout", incident.account, log=incident.log)
        case TooLarge():  # the limit is ours, and no fault of the backend
            return Outcome(Verdict.INCONCLUSIVE, "too large", incident.account)
        case Disagreed(about=about, device=device):
            return Outcome(Verdict.WRONG, about, incident.account, "PROC-2", device)
        case _:
            return Outcome(Verdict.ERROR, "protocol", incident.account)


def judge_own_error(reply: Message) -> Outcome | None:
    """The verdict, if the worker says that the exception was its adapter's own."""
    if not reply.get("ours"):
        return None
    diagnosis = f"refshard's own adapter failed, not the backend: {reply['ours']}"
    return Outcome(Verdict.INCONCLUSIVE, OWN_ERROR, diagnosis, log=str(reply.get("log") or ""))


def _with_evidence(outcome: Outcome, expectation: Expectation, reply: Message) -> Outcome:
    """Adds the digest of a wrong answer, or which of two allowed outcomes the backend chose."""
    if outcome.verdict is Verdict.WRONG:
        return replace(outcome, digest=digest_of(expectation, answer_from_json(reply)))
    if outcome.verdict is not Verdict.PASS:
        diagnosis, log = map(without_own_frames, (outcome.diagnosis, outcome.log))
        return replace(outcome, diagnosis=diagnosis, log=log)
    if expectation.must_refuse or not expectation.may_refuse:
        return outcome
    if reply["type"] != "rejected":
        return replace(outcome, signature=ANSWERED)
    why = without_own_frames(str(reply.get("message") or "")).strip().partition("\n")[0][:300]
    return replace(outcome, signature=REFUSED, diagnosis=f"the backend refused, as it may: {why}")


def judge_joined(expectation: Expectation, reply: Message, backend: Description) -> Outcome:
    """`judge`, for the joined reply of a group. It never passes if its processes parted ways."""
    if ours := judge_own_error(reply):
        return ours
    outcome = _with_evidence(judge(expectation, reply, backend), expectation, reply)
    if not (split := reply["split"]):
        return outcome
    if outcome.verdict is Verdict.PASS:  # neither the refusal nor the answer is complete
        diagnosis = f"only some processes refused ({split}): {reply.get('message')}"
        return Outcome(Verdict.INCONCLUSIVE, "processes disagree", diagnosis)
    return replace(outcome, diagnosis=f"{outcome.diagnosis} ({split})")


def _fails_alike(failure: Outcome, unsharded: Outcome, computes: bool) -> bool:
    """An error says nothing of values, nor a value of an error. A move must fail the same way."""
    if not unsharded.verdict.is_failure:
        return False
    if computes:
        return (failure.verdict is Verdict.WRONG) == (unsharded.verdict is Verdict.WRONG)
    same = (failure.verdict, failure.signature) == (unsharded.verdict, unsharded.signature)
    return same and (failure.verdict is not Verdict.WRONG or failure.signature in _OF_ELEMENTS)


def judge_beside_unsharded(
    failure: Outcome, unsharded: Outcome, *, computes: bool = True
) -> Outcome:
    """A failure is no sharding defect if the same program fails alike on one device."""
    if not _fails_alike(failure, unsharded, computes):
        return failure
    diagnosis = f"the backend's unsharded run differs from the model too: {unsharded.diagnosis}"
    return replace(unsharded, verdict=Verdict.INCONCLUSIVE, diagnosis=diagnosis)


def judge_unrepeated(failure: Outcome) -> Outcome:
    """For a failure that could not be brought about again. Only a timeout is then in doubt."""
    if failure.verdict is not Verdict.TIMEOUT:
        return failure
    diagnosis = f"{failure.diagnosis}, but passed when run again; was the machine busy?"
    return replace(failure, verdict=Verdict.INCONCLUSIVE, diagnosis=diagnosis)


def judge_untimed(expectation: Expectation, reply: Message, backend: Description) -> Outcome:
    """The verdict on a workload that the backend did not run. A lawful refusal is no pass here."""
    outcome = judge_own_error(reply) or judge(expectation, reply, backend)
    if outcome.verdict is Verdict.PASS:
        return Outcome(Verdict.UNSUPPORTED, "refused", str(reply.get("message")))
    return outcome


def judge_digests(expected: Digests, actual: Digests, *, exact: bool) -> Outcome:
    """The verdict on a timed result. Unless it is ``exact``, a difference may be only rounding."""
    wrong = sorted(at for at in {*expected, *actual} if expected.get(at) != actual.get(at))
    if not wrong:
        return PASSED
    if not exact:
        diagnosis = f"on {len(expected)} devices it is rounded, and a digest cannot allow for that"
        return Outcome(Verdict.INCONCLUSIVE, "rounded", diagnosis)
    diagnosis = f"the result differs from the model's on device(s) {', '.join(map(str, wrong))}"
    return Outcome(Verdict.WRONG, "values", diagnosis)
