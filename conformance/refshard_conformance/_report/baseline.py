"""Holding one run against another: what changed, and new failures written down as known."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import tomli_w
from packaging.version import InvalidVersion, Version

from refshard_conformance._judge.verdict import ANSWERED, Result, Verdict
from refshard_conformance._report.report import Report

# Failures that differ in these features get entries of their own. Every case has one of them.
_KIND = re.compile("op:|refusal:|jit$|eager$")

# Schema 2 excuses a wrong value only after further runs, which a written entry may not pass.
_HEADER = """\
# Under schema 1, an entry excuses every failure that fits it, new ones too. Once each has a real
# title and reason, set schema = 2, under which it excuses only its own defect.
schema = 1
"""

_Pairs = tuple[tuple[Result, Result], ...]


@dataclass(frozen=True)
class Changes:
    """How two runs differ, as pairs of (old, new) results. Known failures count as failures.

    ``broken`` cases fail now and did not before; ``fixed`` ones failed and now pass; ``lost``
    ones passed and are now undecided; ``refused`` ones had a result and are now refused, as is
    allowed; ``changed`` ones have another verdict for any other reason. ``unchecked`` are passes
    that the new run lacks because it stopped early, or because its backend declares less.
    """

    broken: _Pairs
    fixed: _Pairs
    changed: _Pairs
    unchanged: int
    only_old: tuple[Result, ...]
    only_new: tuple[Result, ...]
    lost: _Pairs = ()
    refused: _Pairs = ()
    unchecked: tuple[Result, ...] = ()


def compare_reports(old: Report, new: Report) -> Changes:
    """What broke and what was fixed between two runs, over the cases that both have."""
    before = {result.id: result for result in old.results}
    after = {result.id: result for result in new.results}
    pairs = [(before[name], result) for name, result in after.items() if name in before]
    groups: dict[str, list[tuple[Result, Result]]] = defaultdict(list)
    for was, now in pairs:
        if was.outcome.signature == ANSWERED and now.is_refusal:
            group = "refused"
        elif was.verdict is now.verdict:
            group = "unchanged"
        elif was.verdict.is_failure and now.verdict is Verdict.PASS:
            group = "fixed"
        elif now.verdict.is_failure and not was.verdict.is_failure:
            group = "broken"
        elif was.verdict is Verdict.PASS:
            group = "lost"
        else:
            group = "changed"
        groups[group].append((was, now))
    only_old = tuple(result for name, result in before.items() if name not in after)
    checks_less = bool(new.stopped or old.backend.features - new.backend.features)
    return Changes(
        broken=tuple(groups["broken"]),
        fixed=tuple(groups["fixed"]),
        changed=tuple(groups["changed"]),
        unchanged=len(groups["unchanged"]),
        only_old=only_old,
        lost=tuple(groups["lost"]),
        refused=tuple(groups["refused"]),
        unchecked=tuple(r for r in only_old if checks_less and r.verdict is Verdict.PASS),
        only_new=tuple(result for name, result in after.items() if name not in before),
    )


def _versions(version: str) -> list[str]:
    try:
        return [f"=={Version(version).base_version}"]
    except InvalidVersion:
        return []


def _defect_kind(witness: Result) -> str:
    if any(name.startswith("refusal:") for name in witness.features):
        return "bad-request"
    return "silent" if witness.verdict is Verdict.WRONG else "fails"


def _entry(report: Report, failures: list[Result]) -> dict[str, Any]:
    witness = min(failures, key=lambda result: (result.repeated is False, len(result.id)))
    backend, signature = report.backend, witness.outcome.signature
    features = sorted(set.intersection(*(set(result.features) for result in failures)))
    digest = hashlib.sha256(f"{witness.id} {signature}".encode()).hexdigest()[:6]
    entry = {
        "name": f"{backend.name}-{witness.family}-{digest}",
        "title": f"cases like {witness.id}",
        "kind": _defect_kind(witness),
        "backend": backend.name,
        "versions": _versions(backend.version),
        "platform": backend.platform,
        "mode": backend.mode,
        "verdicts": [witness.verdict.value],
        "features": features,
        "signature": f"^{re.escape(signature)}\\n".replace("\\ ", " "),
        "reason": f"Not yet investigated: {witness.outcome.diagnosis[:300]}",
        "witness": witness.id,
    }
    return {name: value for name, value in entry.items() if value}


def known_failures_text(report: Report) -> str:
    """A known-failures file for the run's new failures, to be reviewed and given reasons.

    Failures with the same ops and signature share an entry, which asks for every feature that
    they have in common: the narrowest entry that covers them.
    """
    groups: dict[tuple[object, ...], list[Result]] = defaultdict(list)
    for result in report.new_failures:
        kind = frozenset(name for name in result.features if _KIND.match(name))
        groups[kind, result.verdict, result.outcome.signature].append(result)
    entries = (f"\n[[failure]]\n{tomli_w.dumps(_entry(report, each))}" for each in groups.values())
    return _HEADER + "".join(entries)
