"""A module's traffic beside another's, and beside a budget."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from refshard._core.errors import ShardingError
from refshard._notation.hlo_calls import ZERO, Bounds
from refshard._notation.hlo_collectives import KINDS
from refshard._notation.scanner import shortened
from refshard._notation.transport import unquoted
from refshard._oracle.report import SCHEMA, SIZE_UNITS, labelled, size_text, table
from refshard._oracle.traffic import ModuleTraffic, bounds_json, bounds_text, op_text

_BUDGET = re.compile(
    r"(?:(?P<kind>[\w-]+)\s*=\s*)?(?P<growth>\+)?(?P<number>[0-9]{1,20}(?:\.[0-9]{1,9})?)\s*"
    r"(?P<unit>%|[kmgt]i?b|b|)",
    re.I,
)


def _change_text(before: Bounds, after: Bounds) -> str:
    def signed(change: float) -> str:
        size = size_text(math.ceil(abs(change)))
        return f"{'+' if change > 0 else '-'}{size}" if change else size

    if before.most is None or after.most is None:
        return "unknown"
    least, most = after.least - before.most, after.most - before.least
    return signed(least) if least == most else f"{signed(least)} to {signed(most)}"


@dataclass(frozen=True)
class TrafficChange:
    """The collectives of one kind, over the same axes and from one op, in two modules."""

    kind: str
    over: str
    op: str
    before: Bounds
    after: Bounds


@dataclass(frozen=True, repr=False)
class TrafficComparison:
    """The traffic of two modules, such as one step before and after a change to its code."""

    before: ModuleTraffic
    after: ModuleTraffic

    @property
    def changes(self) -> list[TrafficChange]:
        """What differs, the largest growth first. Lines and instruction names do not matter."""
        sides: list[dict[tuple[str, str, str], Bounds]] = [{}, {}]
        for side, traffic in zip(sides, (self.before, self.after), strict=True):
            for each in traffic.collectives:
                key = each.kind, each.over, op_text(each.op_name)
                side[key] = side.get(key, ZERO) + each.bytes
        every = (
            TrafficChange(*key, sides[0].get(key, ZERO), sides[1].get(key, ZERO))
            for key in sides[0] | sides[1]
        )

        def shrinkage(change: TrafficChange) -> float:
            if change.after.most is None:
                return -math.inf
            return (change.before.most or change.before.least) - change.after.most

        return sorted((each for each in every if each.before != each.after), key=shrinkage)

    def text(self, width: int = 100, colour: bool = False, top: int = 10) -> str:
        """The totals side by side, and the ``top`` changes."""
        before, after = self.before, self.after

        def cells(old: Bounds, new: Bounds) -> list[str]:
            return [bounds_text(old), bounds_text(new), _change_text(old, new)]

        head = ["Before", "After", "Change"]
        totals = [[*head, "Received by a device in one call"]]
        totals.append([*cells(before.total, after.total), "in all"])
        for word, old, new in (
            ("by", before.by_kind, after.by_kind),
            ("over", before.by_axes, after.by_axes),
        ):
            totals += [
                [*cells(old.get(key, ZERO), new.get(key, ZERO)), f"{word} {key}"]
                for key in new | old
            ]
        parts = [table(totals, width, colour)]
        changes = self.changes
        rows = [[*cells(c.before, c.after), c.kind, c.over, c.op] for c in changes[:top]]
        if rows:
            parts.append(table([[*head, "Collective", "Over", "Op"], *rows], width, colour))
        else:
            parts.append("No collective differs, as far as the dumps tell.")
        if len(changes) > top:
            parts[-1] += f"\n... and {len(changes) - top:,} more (--top N lists N)"
        notes = list(dict.fromkeys((*before.notes, *after.notes)))
        if before.devices != after.devices:
            notes.append(f"The modules run on {before.devices:,} and {after.devices:,} devices.")
        if notes:
            parts.append(labelled([("Note", note) for note in notes], width, colour))
        return "\n\n".join(parts)

    def to_json(self) -> dict[str, Any]:
        """What `refshard traffic --json` prints for two modules."""
        changes = [
            {"kind": each.kind, "over": each.over, "op": each.op}
            | bounds_json("bytes_before", each.before)
            | bounds_json("bytes_after", each.after)
            for each in self.changes
        ]
        return {
            "schema": SCHEMA,
            "kind": "traffic-comparison",
            "before": self.before.to_json(),
            "after": self.after.to_json(),
            "changes": changes,
        }

    def __repr__(self) -> str:
        return self.text()


@dataclass(frozen=True)
class BudgetCheck:
    """``verdict`` is ``within``, ``over`` or ``undecided``, and ``message`` says why."""

    budget: str
    verdict: Literal["within", "over", "undecided"]
    message: str


def check_budget(
    traffic: ModuleTraffic, budget: str | int, before: ModuleTraffic | None = None
) -> BudgetCheck:
    """Holds a module's traffic to a budget: ``1.5GiB``, ``all-gather=0``, ``+5%`` or ``+1MB``.

    A budget with ``+`` limits the growth since ``before``. Where the module gives only limits, as
    for a branch, the upper one counts; where it gives none, the budget is not shown to be met.
    """
    text = unquoted(str(budget))
    found = _BUDGET.fullmatch(text)
    if found is None or (found["unit"] == "%" and not found["growth"]):
        raise ShardingError(
            "TRAFFIC-4",
            f"{shortened(text)!r} is no budget; give one such as 512MiB, 2GB, all-gather=0 or +5%",
        )
    kind = found["kind"] and found["kind"].lower().replace("_", "-")
    if kind and kind not in (*KINDS, *traffic.by_kind):
        raise ShardingError("TRAFFIC-4", f"{kind!r} is no collective; give {', '.join(KINDS)}")

    def spent(by: ModuleTraffic) -> Bounds:
        return by.by_kind.get(kind, ZERO) if kind else by.total

    amount, base = spent(traffic), Fraction(0)
    by_kind = f" by {kind}" if kind else ""
    account = f"a device receives {bounds_text(amount)}{by_kind}"
    if amount.most is None and not amount.least:
        account = f"what a device receives{by_kind} is unknown"
    if found["growth"]:
        if before is None:
            raise ShardingError("TRAFFIC-4", f"{text} limits growth, which needs two modules")
        if (earlier := spent(before).most) is None:
            return BudgetCheck(text, "undecided", "the earlier module's traffic is unknown")
        base = Fraction(earlier)
    unit = base / 100 if found["unit"] == "%" else SIZE_UNITS[found["unit"].lower()]
    limit = base + Fraction(found["number"]) * unit
    worst = amount.least if amount.most is None else amount.most
    if worst > limit:
        excess = size_text(math.ceil(Fraction(worst) - limit))
        if amount.most is None:
            verb = "is at least"
        else:
            verb = "is" if amount.most == amount.least else "may be"
        return BudgetCheck(text, "over", f"{account}, which {verb} {excess} too much")
    return BudgetCheck(text, "undecided" if amount.most is None else "within", account)
