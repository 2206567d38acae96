"""Verdicts that rest on more than one reply's values: incidents, groups, reruns and digests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from refshard_backends import Description
from refshard_backends._protocol.wire import Message
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._judge.incidents import Died, Disagreed, Incident, TimedOut, TooLarge
from refshard_conformance._judge.judge import judge, signature_of
from refshard_conformance._judge.verdict import PASSED, Outcome, Verdict

# The dtype, shape and digest of each device's buffer.
Digests = Mapping[int, tuple[str, tuple[int, ...], str]]


def judge_undeclared(missing: Sequence[str]) -> Outcome:
    """The verdict on a case that was not sent, because the backend lacks these features."""
    diagnosis = f"the backend does not declare {', '.join(missing)}"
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


def judge_joined(expectation: Expectation, reply: Message, backend: Description) -> Outcome:
    """`judge`, for the joined reply of a group. It never passes if its processes parted ways."""
    outcome, split = judge(expectation, reply, backend), reply["split"]
    if not split:
        return outcome
    if outcome.verdict is Verdict.PASS:  # neither the refusal nor the answer is complete
        diagnosis = f"only some processes refused ({split}): {reply.get('message')}"
        return Outcome(Verdict.INCONCLUSIVE, "processes disagree", diagnosis)
    return replace(outcome, diagnosis=f"{outcome.diagnosis} ({split})")


def judge_beside_unsharded(failure: Outcome, unsharded: Outcome) -> Outcome:
    """A failure is no sharding defect if the same program fails on one device too."""
    if not unsharded.verdict.is_failure:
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
    outcome = judge(expectation, reply, backend)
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
