"""How often each computation of an HLO module runs, through loops, branches, calls and fusions."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from refshard._notation.hlo_module import Computation, HloModule, Instruction, malformed
from refshard._notation.scanner import shortened

Key = TypeVar("Key", bound=Hashable)

# These run their computation once, with their operands as its parameters.
PLAIN_CALLS = ("call", "fusion", "async-start", "call-start", "fusion-start")

_TRIP_COUNT = re.compile(r"known_trip_count\W{1,12}n\W{1,12}([0-9]{1,19})")
_DIRECTION = re.compile(r"direction=(\w+)")
_COUNTER_TYPE = re.compile(r"[su](?:32|64)\[\]")
_INTEGER = re.compile(r"-?[0-9]{1,20}")
_MIRRORED = {"GT": "LT", "GE": "LE"}
_DEEPEST_EXPRESSION = 8


@dataclass(frozen=True)
class Bounds:
    """A number of which a program's text may give only limits. ``most`` is None if unknown."""

    least: float
    most: float | None

    @property
    def exact(self) -> float | None:
        """The number, or None if the text does not settle it."""
        return self.least if self.least == self.most else None

    def __add__(self, other: Bounds) -> Bounds:
        most = None if self.most is None or other.most is None else self.most + other.most
        return Bounds(self.least + other.least, most)

    def __mul__(self, other: Bounds) -> Bounds:
        if 0 in (self.most, other.most):
            return ZERO
        most = None if self.most is None or other.most is None else self.most * other.most
        return Bounds(self.least * other.least, most)


ZERO, ONCE, UNKNOWN = Bounds(0, 0), Bounds(1, 1), Bounds(0, None)


class Call(NamedTuple):
    """Each time that ``instruction`` of ``caller`` runs, ``callee`` runs ``times`` times."""

    caller: Computation
    instruction: Instruction
    attribute: str
    callee: Computation
    times: Bounds


class _Term(NamedTuple):
    """An integer: ``offset``, plus the element ``slot`` of a loop's state unless that is None."""

    slot: int | None
    offset: int


class _Scope(NamedTuple):
    """A computation, and the call that entered it if its parameters are to be looked up."""

    computation: Computation
    call: Instruction | None = None
    outer: _Scope | None = None


def _definition(module: HloModule, scope: _Scope, name: str) -> tuple[_Scope, Instruction] | None:
    """The instruction that computes a value, seen through copies and fusions."""
    for _ in range(4 * _DEEPEST_EXPRESSION):
        found = scope.computation.instructions.get(name)
        if found is None:
            break
        if found.opcode in ("copy", "bitcast") and found.operands:
            name = found.operands[0]
        elif found.opcode in ("fusion", "call") and (callees := found.callees()):
            if (inner := module.computations.get(callees[0][1])) is None:
                break
            scope, name = _Scope(inner, found, scope), inner.root.name
        elif found.opcode == "parameter" and scope.call and scope.outer:
            passed = {str(at): operand for at, operand in enumerate(scope.call.operands)}
            scope, name = scope.outer, passed.get("".join(found.arguments), "")
        else:
            return scope, found
    return None


def _term(module: HloModule, scope: _Scope, name: str, depth: int = 0) -> _Term | None:
    defined = _definition(module, scope, name)
    if defined is None or depth > _DEEPEST_EXPRESSION:
        return None
    scope, found = defined
    if not _COUNTER_TYPE.match(found.shape):
        return None
    if found.opcode == "constant" and _INTEGER.fullmatch(value := "".join(found.arguments)):
        return _Term(None, int(value))
    if found.opcode == "get-tuple-element" and found.operands:
        state, slot = _definition(module, scope, found.operands[0]), found.number("index")
        if state and state[1].opcode == "parameter" and slot is not None:
            return _Term(slot, 0)
    if found.opcode in ("add", "subtract") and len(found.operands) == 2:
        left, right = (_term(module, scope, each, depth + 1) for each in found.operands)
        if left and right and right.slot is None:
            sign = 1 if found.opcode == "add" else -1
            return _Term(left.slot, left.offset + sign * right.offset)
        if left and right and left.slot is None and found.opcode == "add":
            return _Term(right.slot, left.offset + right.offset)
    return None


def _element(module: HloModule, computation: Computation, name: str, slot: int) -> _Term | None:
    """One element of the tuple with this name."""
    defined = _definition(module, _Scope(computation), name)
    if defined is None or defined[1].opcode != "tuple" or slot >= len(defined[1].operands):
        return None
    return _term(module, defined[0], defined[1].operands[slot])


def _counted_trips(module: HloModule, caller: Computation, loop: Instruction) -> int | None:
    """The turns of a loop that steps a counter by a constant, from one constant to another."""
    parts = {attribute: module.computations.get(name) for attribute, name in loop.callees()}
    body, condition = parts.get("body"), parts.get("condition")
    if body is None or condition is None or not loop.operands:
        return None
    test = _definition(module, _Scope(condition), condition.root.name)
    if test is None or test[1].opcode != "compare" or len(test[1].operands) != 2:
        return None
    sides = []  # of the comparison: the value in the first turn, and what each turn adds
    for operand in test[1].operands:
        side = _term(module, test[0], operand)
        if side is None:
            return None
        if side.slot is None:
            sides.append((side.offset, 0))
            continue
        first = _element(module, caller, loop.operands[0], side.slot)
        following = _element(module, body, body.root.name, side.slot)
        if not first or first.slot is not None or not following or following.slot != side.slot:
            return None
        sides.append((first.offset + side.offset, following.offset))
    direction = _DIRECTION.search(test[1].code)
    gap, step = sides[1][0] - sides[0][0], sides[0][1] - sides[1][1]
    return _turns(direction[1] if direction else "", gap, step)


def _turns(direction: str, gap: int, step: int) -> int | None:
    """For how many of n = 0, 1, ... in a row ``n * step`` compares in this way with ``gap``."""
    if direction in ("GT", "GE"):
        direction, gap, step = _MIRRORED[direction], -gap, -step
    if direction == "NE" and step and gap % step == 0 and gap // step >= 0:
        return gap // step
    if direction not in ("LT", "LE"):
        return None
    if direction == "LE":
        gap += 1
    if gap <= 0:
        return 0
    return -(-gap // step) if step > 0 else None


class CallGraph:
    """The computations that the entry reaches, and that lead to one of ``wanted``.

    ``order`` has callers first. ``trips`` stands in for the turns of a loop that gives none, and
    ``open_loops`` names those loops.
    """

    def __init__(
        self, module: HloModule, wanted: Iterable[Computation], trips: int | None = None
    ) -> None:
        self.module, self._trips = module, trips
        self.open_loops: list[str] = []
        self.calls: dict[Computation, list[list[Call]]] = {}  # one list for each instruction
        self.callers: dict[Computation, list[Call]] = {}
        sites, leading = self._sites(), set(wanted)
        graph = {
            caller: [callee for _, callees in found for _, callee in callees]
            for caller, found in sites.items()
        }
        try:
            upwards = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError:
            raise malformed("a computation calls itself, which HLO does not allow") from None
        for caller in upwards:
            self.calls[caller] = [
                self._calls(caller, instruction, callees)
                for instruction, callees in sites[caller]
                if any(callee in leading for _, callee in callees)
            ]
            if self.calls[caller]:
                leading.add(caller)
        self.order = [each for each in reversed(upwards) if each in leading]
        self.runs = {module.entry: ONCE}
        for caller in self.order:
            for call in (call for calls in self.calls[caller] for call in calls):
                self.callers.setdefault(call.callee, []).append(call)
                more = self.runs[caller] * call.times
                self.runs[call.callee] = self.runs.get(call.callee, ZERO) + more

    def _sites(self) -> dict[Computation, list[tuple[Instruction, list[tuple[str, Computation]]]]]:
        """For each computation that the entry reaches, the instructions that call others."""
        sites: dict[Computation, list[tuple[Instruction, list[tuple[str, Computation]]]]] = {}
        pending, known = [self.module.entry], self.module.computations
        while pending:
            caller = pending.pop()
            if caller in sites:
                continue
            sites[caller] = []
            for instruction in caller.instructions.values():
                if instruction.opcode not in (*PLAIN_CALLS, "while", "conditional", "custom-call"):
                    continue
                callees = instruction.callees()
                for _, name in callees:
                    if name not in known:
                        raise malformed(
                            f"%{shortened(instruction.name)} calls %{shortened(name)}, which the "
                            "text lacks, so it is unknown what runs and how often it runs"
                        )
                    pending.append(known[name])
                sites[caller].append((instruction, [(key, known[name]) for key, name in callees]))
        return sites

    def _turns_of(self, caller: Computation, loop: Instruction) -> Bounds:
        stated = _TRIP_COUNT.search(loop.rest)
        turns = int(stated[1]) if stated else _counted_trips(self.module, caller, loop)
        if turns is None:
            self.open_loops.append(loop.name)
            turns = self._trips
        return UNKNOWN if turns is None else Bounds(turns, turns)

    def _calls(
        self,
        caller: Computation,
        instruction: Instruction,
        callees: Sequence[tuple[str, Computation]],
    ) -> list[Call]:
        times = UNKNOWN
        if instruction.opcode == "while":
            times = self._turns_of(caller, instruction)
        elif instruction.opcode in PLAIN_CALLS or (
            instruction.opcode == "conditional" and len(callees) == 1
        ):
            times = ONCE
        elif instruction.opcode == "conditional":
            times = Bounds(0, 1)
        return [
            Call(caller, instruction, key, callee, times + ONCE if key == "condition" else times)
            for key, callee in callees
        ]

    def totals(self, own: Mapping[Computation, Mapping[Key, Bounds]]) -> dict[Key, Bounds]:
        """Adds up what one run of each computation costs by itself, over one run of the entry.

        Of a conditional's branches exactly one runs, so this is tighter than a sum over `runs`.
        """
        totals: dict[Computation, dict[Key, Bounds]] = {}
        for caller in reversed(self.order):
            total = totals[caller] = dict(own.get(caller, {}))
            for calls in self.calls[caller]:
                costs = [totals.get(call.callee, {}) for call in calls]
                if calls[0].instruction.opcode == "conditional":
                    added = list(_one_of(costs).items())
                else:
                    added = [
                        (key, amount * call.times)
                        for call, cost in zip(calls, costs, strict=True)
                        for key, amount in cost.items()
                    ]
                for key, amount in added:
                    total[key] = total.get(key, ZERO) + amount
        return totals.get(self.module.entry, {})


def _one_of(branches: Sequence[Mapping[Key, Bounds]]) -> dict[Key, Bounds]:
    amounts: dict[Key, list[Bounds]] = {}
    for branch in branches:
        for key, amount in branch.items():
            amounts.setdefault(key, []).append(amount)
    either = {}
    for key, found in amounts.items():
        least = min(each.least for each in found) if len(found) == len(branches) else 0
        limits = [each.most for each in found if each.most is not None]
        either[key] = Bounds(least, max(limits) if len(limits) == len(found) else None)
    return either
