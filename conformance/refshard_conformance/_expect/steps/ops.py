"""A step for each op in the model's table, and the hints that a compiler may be given."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import OPS, UNSETTLED, ArrayType, Ruling, explicit_ruling, type_of
from refshard_backends import Sharding, Step
from refshard_conformance._case.errors import InvalidCase, MalformedCase
from refshard_conformance._case.features import EMPTY
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.placement import note_blocks, note_layout, note_sharding
from refshard_conformance._expect.types import Scope, ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.bounds import (
    APPROXIMATION_ULPS,
    Bounded,
    as_float,
    has_subnormals,
    rounding,
)

_LARGEST_TERM = 64  # of a pending operand: ops on each term then stay exact, however they cancel


def note_computation(notes: Notes, rule: str) -> None:
    notes.cite("OP-1")
    notes.define_by(rule)
    notes.tag("computes")
    notes.as_numbers = True


def explicit_dims(x: ValueType) -> Sequence[tuple[Any, ...]]:
    """The Explicit axes along which each dimension is split. None, if ``x`` is not placed."""
    return () if x.sharding is None else type_of(x.shape, x.sharding).dims


def sharding_of(dims: Sequence[tuple[Any, ...]], unreduced: tuple[str, ...] = ()) -> Sharding:
    return Sharding(tuple(tuple(map(str, axes)) for axes in dims), unreduced)


def _places_outputs(scope: Scope) -> bool:
    return all(each.sharding is not None for each in scope.question.wanted)


def _all_alike(site: Site) -> bool:
    """Whether the question puts the step's operands and every output under one sharding."""
    scope = site.scope
    outputs = (each.sharding and scope.sharding(each.sharding) for each in scope.question.wanted)
    shardings = {*(x.sharding for x in site.operands), *outputs}
    return len(shardings) == 1 and None not in shardings


def _outcome(x: Value, rounds: bool) -> Value:
    """A pending operand as an op sees it. An op that ``rounds`` may round each term by itself."""
    value = x.whole.value
    terms = as_float(np.stack(x.terms or [value]))
    small = (abs(terms) <= _LARGEST_TERM).all() and np.array_equal(terms, terms.round())
    if x.terms is None or x.whole.error is not None or value.itemsize < 4 or not small:
        raise InvalidCase("an op takes a pending operand whose terms are given small whole numbers")
    if not rounds:
        return x
    size = abs(terms).sum(0)
    return Value([Bounded(value, rounding(value.dtype, APPROXIMATION_ULPS, size, size))])


class TableOp(Definition, ops=tuple(OPS)):
    """An op of the table, on whole arrays, or in per-device code on each device's blocks."""

    out_sharding: Sharding | None = None
    params: Mapping[str, Any]

    @classmethod
    def of(cls, step: Step) -> TableOp:
        params = dict(step.params)
        return cls(out_sharding=params.pop("out_sharding", None), params=params)

    @classmethod
    def signature(cls, op: str) -> inspect.Signature:
        """That of the op's shape rule."""
        own = list(inspect.signature(OPS[op].shape, eval_str=True).parameters.values())
        if DESCRIPTIONS[op].takes_out_sharding:
            own.append(cls.parameters()["out_sharding"])
        return inspect.Signature(sorted(own, key=lambda each: each.kind))

    def _ruling(self, site: Site) -> Ruling | None:
        """What Explicit mode says of the result's sharding; None where it has no say."""
        scope = site.scope
        if not scope.is_explicit or self.out_sharding is not None:
            return None
        shardings = [x.sharding for x in site.operands if x.sharding is not None]
        if len(shardings) < len(site.operands) or not scope.is_all_explicit:
            return Ruling(UNSETTLED, None)
        shapes = [x.shape for x in site.operands]
        return explicit_ruling(OPS[site.step.op], shapes, shardings, **self.params)

    def _result_types(self, site: Site) -> tuple[ArrayType, ...]:
        operands = [ArrayType(x.shape, x.dtype) for x in site.operands]
        try:
            return OPS[site.step.op].result_types(operands, self.params)
        except rs.ShardingError as error:
            raise MalformedCase(str(error)) from None

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        op, scope, to = site.step.op, site.scope, self.out_sharding
        if any(x.holds_terms for x in operands):
            raise InvalidCase(f"{op} takes no unreduced operand in per-device code")
        if any(x.pending for x in operands) and not _places_outputs(scope):
            raise InvalidCase(f"{op} may leave a reduction pending, so outputs need shardings")
        if DESCRIPTIONS[op].pulls_back and scope.checked and len({x.varying for x in operands}) > 1:
            raise InvalidCase(f"under check_vma, {op}'s cotangent must vary as its argument does")
        found = self._result_types(site)
        explicit = scope.meshes[0].are_all_axes_explicit and not scope.per_device
        if to is not None and not (DESCRIPTIONS[op].takes_out_sharding and explicit):
            raise InvalidCase(f"out_sharding is for Explicit axes, and ops that take it, not {op}")
        if (ruling := self._ruling(site)) and ruling.rule != UNSETTLED:
            if ruling.dims is None:
                raise rs.ShardingError(ruling.rule, f"{op} has no sharding: {ruling.why}")
            to = sharding_of(ruling.dims)
        varying = frozenset().union(*(x.varying for x in operands))
        results = [ValueType(shape, dtype, varying=varying) for shape, dtype in found]
        return results if to is None else [scope.placed(each, to) for each in results]

    def _apply(self, site: Site, blocks: Sequence[Bounded]) -> Sequence[Bounded]:
        op = site.step.op
        if site.scope.probing:
            return list(map(Bounded, OPS[op].apply([each.value for each in blocks], self.params)))
        if any(has_subnormals(each.value) for each in blocks):
            raise InvalidCase(f"a backend may flush the subnormal numbers that {op} is given")
        return DESCRIPTIONS[op].evaluate(blocks, self.params)

    def values(self, site: Site, *operands: Value) -> list[Value]:
        points, rounds = range(site.scope.points), DESCRIPTIONS[site.step.op].rounds
        operands = tuple(
            _outcome(x, rounds) if kind.pending else x
            for kind, x in zip(site.operands, operands, strict=True)
        )
        at_each = [self._apply(site, [x.blocks[point] for x in operands]) for point in points]
        return [Value(blocks) for blocks in zip(*at_each, strict=True)]

    def note(self, site: Site, notes: Notes) -> None:
        op = site.step.op
        note_computation(notes, OPS[op].rule)
        for operands in site.evaluations:
            for point in range(site.scope.points):
                arrays = [x.blocks[point].value for x in operands]
                notes.tag_traits(
                    dict.fromkeys(DESCRIPTIONS[op].features(arrays, self.params), True)
                )
        # An earlier op's result counts as split, since the compiler may split it.
        for number, x in enumerate(site.operands if site.scope.free_axes else ()):
            if x.shape and not (x.sharding is not None and x.sharding.is_fully_replicated):
                notes.tag(f"{op}:split-operand-{number}")
        if len(site.results) > 1 and not _all_alike(site):
            notes.tag(f"{op}:unlike-shardings")
        if site.scope.per_device:
            notes.tag(f"{op}:per-device")
        for shape, dtype in self._result_types(site):
            notes.needs.add(f"dtype:{dtype}")
            if 0 in shape:
                notes.tag(EMPTY)
        self._note_sharding(site, notes)
        if any(x.pending for x in site.operands):
            notes.needs.add("program:pending")
            notes.tag(f"{op}:pending-operand")
            notes.allow_refusal("SPECIAL-9")
            notes.define_by("SPECIAL-9")
        if any(x.memory not in (None, "device") for x in site.operands):
            notes.tag(f"{op}:host-operand")
            notes.allow_refusal("SPECIAL-10")

    def _note_sharding(self, site: Site, notes: Notes) -> None:
        to, ruling = self.out_sharding, self._ruling(site)
        if ruling is not None:
            if all(x.sharding is not None for x in site.operands) and site.scope.is_all_explicit:
                notes.tag(f"explicit:{ruling.rule}")
            if ruling.rule == UNSETTLED:
                notes.allow_refusal(UNSETTLED)
            elif ruling.dims is not None:
                notes.define_by(ruling.rule)
                to = sharding_of(ruling.dims)
        elif to is not None:
            notes.tag_traits({"out-sharding": True, "unreduced": to.unreduced})
            notes.define_by("OP-19" if to.unreduced else "EXPL-11")
            if to.unreduced and not self._stays_unreduced(site, to.unreduced):
                notes.allow_refusal(UNSETTLED)
        if to is not None:
            note_layout(notes, site.scope, self._result_types(site)[0].shape, to)
            note_blocks(notes, *(each.layout for each in site.results))

    def _stays_unreduced(self, site: Site, axes: Sequence[str]) -> bool:
        """Whether it is an einsum that splits each label alike, the contracted over these axes."""
        if site.step.op != "einsum" or any(x.sharding is None for x in site.operands):
            return False
        columns: dict[int, list[tuple[Any, ...]]] = {}
        for x, labels in zip(site.operands, self.params["inputs"], strict=True):
            for label, split in zip(labels, explicit_dims(x), strict=True):
                columns.setdefault(label, []).append(split)
        contracted = [each for label, each in columns.items() if label not in self.params["output"]]
        return (
            all(len(set(column)) == 1 for column in columns.values())
            and all(len(column) == 2 for column in contracted)
            and {axis for column in contracted for axis in column[0]} == set(axes)
        )


class _Constrained(Definition):
    """A result under a hint, which need not divide its shape, and fixes no placement."""

    to: Sharding

    def constrained(self, site: Site, x: ValueType) -> list[ValueType]:
        scope, to = site.scope, self.to
        if not scope.question.jit or scope.is_explicit or to.unreduced or to.reduced:
            raise InvalidCase("a sharding constraint needs jit and Auto axes")
        if scope.per_device and not (scope.free_axes and set(to.axes) <= set(scope.free_axes)):
            raise InvalidCase("a sharding constraint in per-device code names the axes left free")
        scope.sharding(to).layout(x.shape, "pad")
        return [x.unplaced()]

    def note(self, site: Site, notes: Notes) -> None:
        note_computation(notes, "OP-15")
        note_sharding(notes, site.scope, self.to)
        for result in site.results:
            layout = site.scope.sharding(self.to).layout(result.shape, "pad")
            note_blocks(notes, layout)
            if any(n % ways for n, ways in zip(result.shape, layout.tiles, strict=True)):
                notes.tag("with_sharding_constraint:uneven")
                if not _places_outputs(site.scope):
                    notes.allow_refusal("OP-21")


class WithShardingConstraint(_Constrained, ops="with_sharding_constraint"):
    """``x``, with a hint that it should lie as ``to`` says, which need not divide its shape."""

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        return self.constrained(site, x)

    def values(self, site: Site, x: Value) -> list[Value]:
        return [Value(x.blocks)]


class WithAbstractConstraint(WithShardingConstraint, ops="with_abstract_constraint"):
    """``with_sharding_constraint`` on the abstract mesh: its axes and sizes, without devices."""

    stands = "outside"

    def note(self, site: Site, notes: Notes) -> None:
        super().note(site, notes)
        notes.define_by("SPECIAL-11")
        if not any(each.sharding for each in site.scope.question.inputs):
            notes.allow_refusal("SPECIAL-11")


class RandomBitsXor(_Constrained, ops="random_bits_xor"):
    """Bits drawn under the constraint ``to``, xor those that the backend draws on one device."""

    seed: int
    shape: tuple[int, ...]
    dtype: str

    def types(self, site: Site) -> list[ValueType]:
        if np.dtype(self.dtype).kind != "u" or min(self.shape, default=0) < 0:
            raise InvalidCase("random bits are an array of unsigned integers")
        return self.constrained(site, ValueType(self.shape, np.dtype(self.dtype)))

    def values(self, site: Site) -> list[Value]:
        return [Value.exactly(*[np.zeros(self.shape, self.dtype)] * site.scope.points)]

    def note(self, site: Site, notes: Notes) -> None:
        super().note(site, notes)
        notes.needs.add(f"dtype:{self.dtype}")
        notes.define_by("OP-18")
