"""Steps that build, move and describe arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import refshard as rs
from refshard._internals import value_of
from refshard_backends import Sharding
from refshard_conformance._case import features
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.types import FACTS, UNEVEN_RULES, Scope, ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops.bounds import Bounded, is_floating, ulps


def note_sharding(notes: Notes, scope: Scope, sharding: Sharding) -> bool:
    """Notes a sharding's corners. Returns whether it is one at all, or is refused on sight."""
    notes.tag(*features.sharding_corners(scope.question.meshes[sharding.mesh], sharding))
    try:
        scope.sharding(sharding)
    except rs.ShardingError:
        return False
    if sharding.memory:
        notes.needs.add(f"memory:{sharding.memory}")
    return True


def note_layout(notes: Notes, scope: Scope, shape: Sequence[int], sharding: Sharding) -> None:
    """Notes the rules and corners of laying an array of this shape out under a sharding."""
    if not note_sharding(notes, scope, sharding):
        return
    mesh = scope.question.meshes[sharding.mesh]
    applies = {
        "LAYOUT-1": True,
        "LAYOUT-2": any(len(axes or ()) > 1 for axes in sharding.spec),
        "LAYOUT-3": features.UNUSED_AXIS in notes.features,
        "LAYOUT-4": not sharding.unreduced,
        "LAYOUT-8": sharding.logical_ids,
        "MEM-1": sharding.memory,
        "UNRED-5": sharding.reduced,
    }
    notes.cite(*(rule for rule, holds in applies.items() if holds))
    pairs = zip(shape, sharding.spec, strict=False)
    if indivisible := [axes for extent, axes in pairs if extent % mesh.ways(axes)]:
        if any(features.out_of_order(mesh, axes) for axes in indivisible):
            notes.tag("uneven:out-of-order")
        notes.needs.add(f"uneven:{sharding.uneven}")
        notes.cite(UNEVEN_RULES[sharding.uneven])


def note_blocks(notes: Notes, *layouts: rs.Layout | None) -> None:
    """Notes the corners that depend on the sizes of shards."""
    for layout in filter(None, layouts):
        sizes = layout.stops - layout.starts
        if (sizes == 0).any():
            notes.tag(features.EMPTY)
        if any(ways > 1 and 1 in sizes[:, dim] for dim, ways in enumerate(layout.tiles)):
            notes.tag(features.ONE_ELEMENT)


def _splits_into_terms(before: ValueType, to: Sharding) -> bool:
    """Whether the move leaves a reduction pending along an axis where it was not."""
    kept = before.unreduced_axes if before.pending in (None, to.reduction) else frozenset()
    return not kept.issuperset(to.unreduced)


def _kinds_of_move(source: rs.NamedSharding, to: Sharding) -> set[str]:
    """What becomes of each split dimension: its axes are replaced, move to a whole one, or go."""
    before = [e if isinstance(e, tuple) else (e,) if e else () for e in source.spec]
    pairs = list(itertools.zip_longest(before, to.spec, fillvalue=()))
    arriving = {new for old, new in pairs if not old}
    return {
        "move:replace" if new else "move:axis" if old in arriving else "move:gather"
        for old, new in pairs
        if old and old != new
    }


def _note_departure(notes: Notes, scope: Scope, before: ValueType, to: Sharding) -> None:
    """Notes how a value that is already on devices leaves them."""
    if before.sharding is None:
        return
    same_mesh = before.sharding.mesh == scope.meshes[to.mesh]
    notes.define_by("RESHARD-1" if same_mesh else "RESHARD-2")
    if same_mesh:
        notes.tag(*_kinds_of_move(before.sharding, to))
    if before.pending:
        notes.define_by("UNRED-2")
        if not scope.question.jit:
            notes.allow_refusal("UNRED-4")


class _Move(Definition):
    """The same value under ``to``, from the host or from another sharding. None moves nothing."""

    stands = "outside"
    to: Sharding | None

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        return [x if self.to is None else site.scope.placed(x, self.to)]

    def values(self, site: Site, x: Value) -> list[Value]:
        if self.to is None:
            return [x]
        block, layout = x.whole, site.results[0].layout
        terms = layout.num_terms if layout else 1
        shared_out = _splits_into_terms(site.operands[0], self.to) or self.to.reduction == "mean"
        if shared_out and terms.bit_count() > 1 and is_floating(block.value.dtype):
            # A backend may give each term an equal share, which is rounded.
            block = Bounded(block.value, block.margin + ulps(block.value, terms))
        return [Value([block])]

    def note(self, site: Site, notes: Notes) -> None:
        if self.to is None:
            return
        (before,) = site.operands
        _note_departure(notes, site.scope, before, self.to)
        note_layout(notes, site.scope, before.shape, self.to)
        for after in site.results:
            note_blocks(notes, after.layout)
            notes.as_numbers = bool(before.pending or after.pending)
            if _splits_into_terms(before, self.to):
                notes.allow_refusal("UNRED-3")
                notes.define_by("UNRED-3")
                notes.tag("unreduced:split")
                if not before.shape:
                    notes.tag("unreduced:split-scalar")


class PlaceInput(_Move):
    def note(self, site: Site, notes: Notes) -> None:
        if self.to is not None:
            notes.cite("ARRAY-1")
        super().note(site, notes)


class PlaceOutput(_Move):
    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        if x is FACTS and self.to is not None:
            raise InvalidCase("a query's facts have no sharding")
        return super().types(site, x)

    def note(self, site: Site, notes: Notes) -> None:
        pending = site.operands[0].unreduced_axes
        if self.to is not None and pending not in (set(), set(self.to.unreduced)):
            notes.allow_refusal("UNRED-4")
        super().note(site, notes)


class Reshard(_Move, ops="reshard"):
    """Moves ``x`` to the sharding ``to``, on any mesh."""

    to: Sharding


class FromCallback(_Move, ops="from_callback"):
    """Builds the host array ``x`` by giving each device the slice that the backend asks for."""

    to: Sharding

    def note(self, site: Site, notes: Notes) -> None:
        notes.define_by("ARRAY-2")
        super().note(site, notes)


class FromBuffers(Definition, ops="from_buffers"):
    """Builds an array by giving row k of the host array ``stacked`` to device k of the mesh."""

    stands = "outside"
    shape: tuple[int, ...]
    to: Sharding

    def types(self, site: Site, stacked: ValueType) -> list[ValueType]:
        if not stacked.shape or self.to.uneven != "reject" or self.to.reduction != "sum":
            raise InvalidCase("from_buffers takes equal rows, for an even layout")
        return [site.scope.placed(ValueType(self.shape, stacked.dtype), self.to)]

    def values(self, site: Site, stacked: Value) -> list[Value]:
        if stacked.whole.error is not None:
            raise InvalidCase("from_buffers takes buffers that were not rounded")
        sharding, rows = site.scope.sharding(self.to), list(stacked.whole.value)
        built = rs.make_array_from_single_device_arrays(self.shape, sharding, rows)
        return [Value.exactly(value_of(built))]

    def note(self, site: Site, notes: Notes) -> None:
        notes.define_by("ARRAY-2")
        note_layout(notes, site.scope, self.shape, self.to)
        note_blocks(notes, *(each.layout for each in site.results))


class FromTerms(Definition, ops="from_terms"):
    """Reads each device's one row of ``stacked`` as its term under ``to``. No data moves."""

    stands = "outside"
    to: Sharding

    def types(self, site: Site, stacked: ValueType) -> list[ValueType]:
        target = site.scope.sharding(self.to)
        pending = tuple(axis for axis in target.mesh.axis_names if axis in self.to.unreduced)
        if (
            stacked.sharding is None
            or stacked.layout is None
            or stacked.sharding.spec != rs.P(pending, *target.spec)
            or stacked.shape[0] != stacked.layout.tiles[0]
        ):
            raise InvalidCase("from_terms takes one row a term, sharded over the unreduced axes")
        return [site.scope.placed(ValueType(stacked.shape[1:], stacked.dtype), self.to)]

    def values(self, site: Site, stacked: Value) -> list[Value]:
        terms = [stacked.whole.part([row]) for row in range(site.operands[0].shape[0])]
        return [Value.of_terms(terms, self.to.reduction)]

    def note(self, site: Site, notes: Notes) -> None:
        notes.define_by("UNRED-1")
        notes.as_numbers = True
        note_layout(notes, site.scope, site.operands[0].shape[1:], self.to)


class ToText(Definition, ops=("to_hlo", "to_sdy")):
    """A query: the sharding's text for an array of this rank, as the fact ``hlo`` or ``sdy``.

    Shardy's attribute is given from its dimensions on: the mesh's symbol is the backend's to name.
    """

    stands = "outside"
    sharding: Sharding
    rank: int

    def types(self, site: Site) -> list[ValueType]:
        self.values(site)  # no data is involved
        return [FACTS]

    def values(self, site: Site) -> list[Value]:
        named = site.scope.sharding(self.sharding)
        if site.step.op == "to_hlo":
            return [Value(facts={"hlo": named.to_hlo(self.rank)})]
        text = named.to_sdy(self.rank).removeprefix("#sdy.sharding<@mesh, ").removesuffix(">")
        return [Value(facts={"sdy": text})]

    def note(self, site: Site, notes: Notes) -> None:
        notes.define_by("TEXT-1" if site.step.op == "to_hlo" else "TEXT-2")
        note_sharding(notes, site.scope, self.sharding)
