"""Why a run with no new failure may still not be green: it did not look, or could not tell."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from refshard_conformance._judge.verdict import OWN_ERROR, UNDECLARED, Result, Verdict

_INCONCLUSIVE_IN_RUN = 0.05  # shares of the cases that were sent
_INCONCLUSIVE_IN_FAMILY = 0.5
_INCONCLUSIVE_IN_HUNT = 0.25  # a hunt steers towards trouble
_DECLINED_IN_RUN = 0.5
# These limits say that a framework has no such subject, which is as good as not declaring it.
_NO_SUBJECT = ("explicit-types", "nesting", "spelling")
_FEW = 4  # so many cases may all meet a declared limit by chance, and so few make no share


def own_errors(results: Sequence[Result]) -> list[Result]:
    """The cases in which refshard's own adapter raised."""
    return [result for result in results if result.outcome.signature == OWN_ERROR]


def _commonest_signature(results: Sequence[Result]) -> str:
    return Counter(each.outcome.signature for each in results).most_common(1)[0][0]


def _commonest_cause(results: Sequence[Result]) -> str:
    signature = _commonest_signature(results)
    first = next(each for each in results if each.outcome.signature == signature)
    return f"{first.verdict}, as in: {' '.join(first.outcome.diagnosis.split())[:200]}"


def _doubt(
    subject: str, sent: Sequence[Result], most_inconclusive: float, most_declined: float
) -> str | None:
    inconclusive = [each for each in sent if each.verdict is Verdict.INCONCLUSIVE]
    declined = [each for each in sent if each.verdict is Verdict.UNSUPPORTED]
    if len(inconclusive + declined) == len(sent) and (inconclusive or len(declined) > _FEW):
        cause = _commonest_cause(inconclusive or declined)
        return f"{subject} decided none of its {len(sent)} case(s): {cause}"
    for results, share in ((inconclusive, most_inconclusive), (declined, most_declined)):
        if len(results) > max(_FEW, share * len(sent)):
            return f"{subject} has {len(results)} of {len(sent)} cases {_commonest_cause(results)}"
    return None


def _family_doubt(name: str, sent: Sequence[Result]) -> str | None:
    all_declined = all(each.verdict is Verdict.UNSUPPORTED for each in sent)
    if all_declined and _commonest_signature(sent) in _NO_SUBJECT:
        return None
    asked = [each for each in sent if each.outcome.signature not in _NO_SUBJECT]
    return _doubt(f"family {name}", asked, _INCONCLUSIVE_IN_FAMILY, 1)


def undecided(results: Sequence[Result]) -> list[str]:
    """Each reason why these results show too little. A case that was not sent does not count."""
    if ours := own_errors(results):
        return [f"{len(ours)} case(s) were not checked: {ours[0].outcome.diagnosis}"]
    sent = [each for each in results if not each.outcome.diagnosis.startswith(UNDECLARED)]
    if not sent:
        return ["no case passed or failed, so the run shows nothing"]
    families = defaultdict(list)
    for result in sent:
        families[result.family].append(result)
    doubts = [_doubt("the run", sent, _INCONCLUSIVE_IN_RUN, _DECLINED_IN_RUN)]
    if len(families) > 1:
        doubts += [_family_doubt(name, own) for name, own in families.items()]
    found = list(filter(None, doubts))
    if not found and all(each.verdict is Verdict.UNSUPPORTED for each in sent):
        return ["no case passed or failed, so the run shows nothing"]
    return found


def undecided_hunt(counts: Mapping[str, int]) -> str | None:
    """Why a hunt with these counts of verdicts shows too little, if it does."""
    total = sum(counts.values())
    if counts[Verdict.INCONCLUSIVE] > max(_FEW, _INCONCLUSIVE_IN_HUNT * total):
        count = counts[Verdict.INCONCLUSIVE]
        return f"{count} of {total} cases are inconclusive, as when they fail on one device too"
    if counts[Verdict.UNSUPPORTED] > max(_FEW, 0.9 * total):
        return f"the backend declined {counts[Verdict.UNSUPPORTED]} of {total} cases"
    return None
