"""Collectives that look wasteful, told by where their operands come from and their results go."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from refshard._notation.hlo_calls import PLAIN_CALLS, Call, CallGraph
from refshard._notation.hlo_collectives import Exchange, arrays_of, elements_of
from refshard._notation.hlo_module import Computation, Instruction

# Each element of their result comes from one element of an operand.
_ELEMENTWISE = frozenset(
    {"add", "subtract", "multiply", "divide", "negate", "maximum", "minimum", "select", "abs"}
    | {"exponential", "log", "sqrt", "rsqrt", "tanh", "convert", "reduce-precision"}
    | {"bitcast", "copy", "copy-start", "reshape", "transpose"}
)
# These may give another result each time, from the same operands.
_IMPURE = ("rng", "rng-get-and-update-state", "infeed", "recv", "recv-done", "custom-call")
_MOST_STEPS = 200  # from one collective, so that the time stays linear


class Waste(NamedTuple):
    """``pattern`` is ``gather-then-slice``, ``reduce-then-slice`` or ``gather-in-loop``."""

    pattern: str
    message: str


class _Value(NamedTuple):
    """An instruction's result, or one ``element`` of it. ``stack`` has the calls entered."""

    computation: Computation
    instruction: Instruction
    element: int | None
    stack: tuple[tuple[Computation, Instruction], ...] = ()


class WasteFinder:
    def __init__(self, graph: CallGraph) -> None:
        self._graph = graph
        self._steady: dict[Computation, set[str]] = {}

    def __call__(self, exchange: Exchange) -> Iterator[Waste]:
        if exchange.kind not in ("all-gather", "all-reduce") or not exchange.bytes.most:
            return
        for index, array in enumerate(exchange.results):
            in_tuple = index if len(exchange.results) > 1 else None
            kept = self._kept(_Value(exchange.computation, exchange.instruction, in_tuple))
            whole = elements_of(array) or 0
            # More than half is kept when a slice only drops the padding of uneven shards.
            if kept and 2 * kept <= whole:
                share = f"{kept:,} of its {whole:,} elements"
                if exchange.kind == "all-gather":
                    message = f"{array} is gathered whole, and then a device keeps only {share}"
                    yield Waste("gather-then-slice", message)
                else:
                    message = (
                        f"{array} is reduced whole, and then a device keeps only {share}; a "
                        "reduce-scatter moves half as much"
                    )
                    yield Waste("reduce-then-slice", message)
        if exchange.kind == "all-gather" and (loop := self._repeating_loop(exchange)):
            message = (
                f"the same {exchange.result} is gathered in every turn of %{loop.name}; gathering "
                "it once, before the loop, trades memory for traffic"
            )
            yield Waste("gather-in-loop", message)

    def _only_call(self, computation: Computation) -> Call | None:
        calls = self._graph.callers.get(computation, [])
        return calls[0] if len(calls) == 1 else None

    def _kept(self, start: _Value) -> int | None:
        """How many elements slices take from a value, or None if anything else may use it."""
        pending, seen, kept = [start], {start}, 0
        while pending:
            value = pending.pop()
            users = value.computation.users.get(value.instruction.name, [])
            if len(seen) + len(users) > _MOST_STEPS:
                return None
            following = []
            if value.instruction is value.computation.root:
                following.append(self._returned(value))
            for user in users:
                if user.opcode not in ("slice", "dynamic-slice"):
                    following += self._passed_on(value, user)
                elif user.operands[0] != value.instruction.name:
                    return None
                else:
                    kept += sum(elements_of(array) or 0 for array in arrays_of(user.shape))
            for each in following:
                if each is None:
                    return None
                if each not in seen:
                    seen.add(each)
                    pending.append(each)
        return kept

    def _returned(self, value: _Value) -> _Value | None:
        if value.stack:
            return _Value(*value.stack[-1], value.element, value.stack[:-1])
        call = self._only_call(value.computation)
        if call and call.instruction.opcode in PLAIN_CALLS:
            return _Value(call.caller, call.instruction, value.element)
        return None

    def _passed_on(self, value: _Value, user: Instruction) -> list[_Value | None]:
        """Where ``user`` puts the value. None stands for a use that may need all of it."""
        if user.opcode in _ELEMENTWISE or user.opcode.endswith(("-done", "-update")):
            return [value._replace(instruction=user)]
        if user.opcode == "get-tuple-element":
            is_ours = value.element in (None, user.number("index"))
            return [value._replace(instruction=user, element=None)] if is_ours else []
        places = user.places[value.instruction.name]
        if user.opcode == "tuple" and value.element is None:
            return [value._replace(instruction=user, element=at) for at in places]
        if user.opcode in PLAIN_CALLS and (callees := user.callees()):
            inner = self._graph.module.computations[callees[0][1]]
            stack = (*value.stack, (value.computation, user))
            parameters = [inner.parameters.get(at) for at in places]
            return [
                _Value(inner, each, value.element, stack) if each else None for each in parameters
            ]
        return [None]

    def _repeating_loop(self, exchange: Exchange) -> Instruction | None:
        """The loop round a collective, if its operands are the same in each of several turns."""
        calls: list[Call] = []
        computation = exchange.computation
        while (call := self._only_call(computation)) and len(calls) < _MOST_STEPS:
            calls.append(call)
            if call.instruction.opcode not in PLAIN_CALLS:
                break
            computation = call.caller
        if not calls or calls[-1].attribute != "body" or calls[-1].times.most in (0, 1):
            return None
        for call in reversed(calls):
            if call.callee not in self._steady:
                self._steady[call.callee] = self._steady_in(call)
        is_steady = exchange.instruction.name in self._steady[exchange.computation]
        return calls[-1].instruction if is_steady else None

    def _steady_in(self, call: Call) -> set[str]:
        """The values of the callee that are the same in every turn of the nearest loop."""
        inner = call.callee
        if call.attribute == "body":
            steady = _carried_unchanged(inner)
        else:
            steady = {
                inner.parameters[at].name
                for at, operand in enumerate(call.instruction.operands)
                if operand in self._steady[call.caller] and at in inner.parameters
            }
        for each in inner.instructions.values():
            if each.opcode not in ("parameter", *_IMPURE) and steady.issuperset(each.operands):
                steady.add(each.name)
        return steady


def _carried_unchanged(body: Computation) -> set[str]:
    """The instructions that read a part of a loop's state which the body hands on as it is."""
    state = body.parameters.get(0)
    if state is None or body.root.opcode != "tuple":
        return set()
    slots = {
        each.name: each.number("index")
        for each in body.users.get(state.name, [])
        if each.opcode == "get-tuple-element"
    }
    copies = dict(slots)
    for each in body.instructions.values():
        if each.opcode in ("copy", "bitcast") and each.operands and each.operands[0] in copies:
            copies[each.name] = copies[each.operands[0]]
    unchanged = {at for at, name in enumerate(body.root.operands) if copies.get(name) == at}
    return {name for name, slot in slots.items() if slot in unchanged}
