"""Running a question on the model, noting on the way what it exercises and what it allows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

import refshard as rs
from refshard._internals import Array, Layout, Uneven, filler, kind_of, value_of
from refshard_backends import Mesh, Question, Sharding, Step
from refshard_conformance._case import features
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.comparison import BITS, NUMBERS, Comparison, within_ulps

# An ndarray is on the host, or wherever the backend chooses. A dict holds a query's facts.
Value = rs.ShardedArray | Array | dict[str, Any]

# A meaning is called as `meaning(evaluation, *args, **params)` and returns a Value.
STEPS: dict[str, Callable[..., Any]] = {}

_Meaning = TypeVar("_Meaning", bound=Callable[..., Any])
_UNEVEN_RULES = {"reject": "LAYOUT-5", "pad": "LAYOUT-6", "nested": "LAYOUT-7"}


def step(op: str) -> Callable[[_Meaning], _Meaning]:
    def register(meaning: _Meaning) -> _Meaning:
        STEPS[op] = meaning
        return meaning

    return register


def whole(value: rs.ShardedArray | Array) -> Array:
    """The global value, with any pending reduction carried out."""
    return value_of(value) if isinstance(value, rs.ShardedArray) else np.asarray(value)


def is_pending(value: object) -> bool:
    return isinstance(value, rs.ShardedArray) and value.layout.reduction is not None


def _unreduced_axes(value: rs.ShardedArray | Array) -> frozenset[Any]:
    return value.sharding.spec.unreduced if isinstance(value, rs.ShardedArray) else frozenset()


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


class Evaluation:
    """One run of the model. Model devices have the positions of the backend's as their ids.

    A step's meaning refuses by raising the model's `ShardingError`, whose rule then decides
    whether a backend must refuse too. It raises `InvalidCase` when the model has no answer.
    """

    def __init__(self, question: Question, processes: Sequence[int] = ()) -> None:
        self.question = question
        self.processes = processes  # the owner of each position; empty for a single process
        self.meshes: list[rs.Mesh] = []
        self.rules: set[str] = set()
        self.rule = "ARRAY-1"  # the one that a wrong result breaks
        self.needs = features.needs_of(question)
        self.features: set[str] = set()
        self.comparison = BITS
        self.may_refuse = False
        self.terms_given = False  # whether the result's terms are fixed, not just their sum
        self.computes = False  # whether an unsharded run of the backend is a second opinion

    def cite(self, *rules: str) -> None:
        """Notes rules that the case exercises."""
        self.rules.update(rules)

    def test(self, rule: str) -> None:
        """Notes the rule that a wrong result would break. The last one counts."""
        self.cite(rule)
        self.rule = rule

    def tag(self, *labels: str) -> None:
        self.features.update(labels)

    def compare(self, comparison: Comparison) -> None:
        self.comparison = max(self.comparison, comparison)

    def allow_refusal(self, rule: str) -> None:
        """Notes that, by this implementation-defined rule, a backend may refuse the case."""
        self.cite(rule)
        self.may_refuse = True

    def _mesh(self, mesh: Mesh) -> rs.Mesh:
        corners = features.mesh_corners(mesh)
        self.tag(*corners)
        if features.PERMUTED in corners:
            self.cite("MESH-7")
            grid = np.reshape(mesh.devices, mesh.sizes)
            if any((np.diff(grid, axis=axis) < 0).any() for axis in range(grid.ndim)):
                self.tag("mesh:unsorted-axis")
        devices: Sequence[Any] = mesh.devices
        if self.processes:
            devices = [rs.Device(at, self.processes[at]) for at in mesh.devices]
        types = tuple(rs.AxisType[kind.title()] for kind in mesh.types)
        return rs.Mesh(np.array(devices).reshape(mesh.sizes), mesh.names, types)

    def spec(self, sharding: Sharding) -> rs.PartitionSpec:
        self.tag(*features.sharding_corners(self.question.meshes[sharding.mesh], sharding))
        entries = (rs.UNCONSTRAINED if axes is None else axes for axes in sharding.spec)
        return rs.P(*entries, unreduced=set(sharding.unreduced), reduced=set(sharding.reduced))

    def sharding(self, sharding: Sharding) -> rs.NamedSharding:
        named = rs.NamedSharding(
            self.meshes[sharding.mesh],
            self.spec(sharding),
            memory_kind=sharding.memory,
            logical_device_ids=sharding.logical_ids,
        )
        if sharding.memory:
            self.needs.add(f"memory:{sharding.memory}")
        return named

    def note_layout(self, shape: Sequence[int], sharding: Sharding) -> Uneven:
        """Notes the rules and corners of this placement, and returns its uneven policy."""
        if sharding.uneven not in _UNEVEN_RULES:
            raise InvalidCase(f"there is no uneven policy {sharding.uneven!r}")
        mesh = self.question.meshes[sharding.mesh]
        applies = {
            "LAYOUT-1": True,
            "LAYOUT-2": any(len(axes or ()) > 1 for axes in sharding.spec),
            "LAYOUT-3": features.UNUSED_AXIS in self.features,
            "LAYOUT-4": not sharding.unreduced,
            "LAYOUT-8": sharding.logical_ids,
            "MEM-1": sharding.memory,
            "UNRED-5": sharding.reduced,
        }
        self.cite(*(rule for rule, holds in applies.items() if holds))
        pairs = zip(shape, sharding.spec, strict=False)
        if indivisible := [axes for extent, axes in pairs if extent % mesh.ways(axes)]:
            if any(features.out_of_order(mesh, axes) for axes in indivisible):
                self.tag("uneven:out-of-order")
            self.needs.add(f"uneven:{sharding.uneven}")
            self.cite(_UNEVEN_RULES[sharding.uneven])
        return sharding.uneven  # type: ignore[return-value]

    def note_blocks(self, layout: Layout) -> None:
        """Notes the corners that depend on the sizes of shards."""
        sizes = layout.stops - layout.starts
        if (sizes == 0).any():
            self.tag(features.EMPTY)
        if any(ways > 1 and 1 in sizes[:, dim] for dim, ways in enumerate(layout.tiles)):
            self.tag(features.ONE_ELEMENT)

    def reducing(self, layout: Layout, reduction: Any, dtype: np.dtype[Any]) -> Layout:
        """The layout with another reduction pending. A spec alone can only say "sum"."""
        kinds = {"product": "iufc", "mean": "fc", "max": "iuf", "min": "iuf"}
        if reduction != "sum" and kind_of(dtype) not in kinds.get(reduction, ""):
            raise InvalidCase(f"there is no pending {reduction} of {dtype}")
        if reduction == "mean" and layout.num_terms.bit_count() > 1:
            self.compare(within_ulps(2))
        rows = layout.device_ids, layout.starts, layout.stops, layout.term_ids
        return Layout(layout.shape, layout.tiles, *rows, layout.reduction and reduction)

    def place(self, value: rs.ShardedArray | Array, sharding: Sharding) -> rs.ShardedArray:
        """A value under a sharding, from the host or from another sharding."""
        named = self.sharding(sharding)
        uneven = self.note_layout(value.shape, sharding)
        placed: rs.ShardedArray = rs.device_put(value, named, uneven=uneven)
        if sharding.unreduced and sharding.reduction != "sum":
            layout = self.reducing(placed.layout, sharding.reduction, placed.dtype)
            first = whole(placed)
            terms = [first, *[filler(first, layout.reduction or "sum")] * (layout.num_terms - 1)]
            placed = rs.ShardedArray(named, layout, terms=terms)
        self.note_blocks(placed.layout)
        if is_pending(value) or is_pending(placed):
            self.compare(NUMBERS)
            self.terms_given = False
        pending_before = _unreduced_axes(value)
        if is_pending(value) and value.layout.reduction != sharding.reduction:  # type: ignore[union-attr]
            pending_before = frozenset()
        if set(sharding.unreduced).difference(pending_before):
            self.allow_refusal("UNRED-3")
            self.test("UNRED-3")
            if placed.layout.num_terms.bit_count() > 1 and kind_of(placed.dtype) in "fc":
                self.compare(within_ulps(placed.layout.num_terms))  # equal shares are rounded
            self.tag("unreduced:split")
            if not value.shape:
                self.tag("unreduced:split-scalar")
        return placed

    def move(self, value: rs.ShardedArray | Array, sharding: Sharding) -> rs.ShardedArray:
        """`place`, for a value that is already on devices."""
        if isinstance(value, rs.ShardedArray):
            same_mesh = value.sharding.mesh == self.meshes[sharding.mesh]
            self.cite("RESHARD-1" if same_mesh else "RESHARD-2")
            if same_mesh:
                self.tag(*_kinds_of_move(value.sharding, sharding))
            if not self.computes and self.rule.startswith(("ARRAY", "RESHARD", "UNRED")):
                self.test(
                    "UNRED-2" if is_pending(value) else "RESHARD-1" if same_mesh else "RESHARD-2"
                )
            if is_pending(value) and not self.question.jit:
                self.allow_refusal("UNRED-4")
        return self.place(value, sharding)

    def run(self, steps: Sequence[Step], arguments: Sequence[Any]) -> Any:
        """The last value of these steps, which are a program's or a body's."""
        values = list(arguments)
        for each in steps:
            if each.op not in STEPS:
                raise InvalidCase(f"there is no op {each.op!r}")
            values.append(STEPS[each.op](self, *(values[arg] for arg in each.args), **each.params))
        if any(getattr(value, "ndim", 0) > 3 for value in values):
            self.tag("rank:4-or-more")
        return values[-1]

    def result(self) -> Value:
        question = self.question
        self.meshes = [self._mesh(mesh) for mesh in question.meshes]
        self.tag("jit" if question.jit else "eager")
        if len(question.steps) > 1:
            self.tag("chain")
        if question.jit and len({mesh.devices for mesh in question.meshes}) > 1:
            self.allow_refusal("RESHARD-3")
        inputs: list[Value] = []
        for each in question.inputs:
            value = each.value.numpy()
            if each.sharding is not None:
                self.cite("ARRAY-1")
            inputs.append(value if each.sharding is None else self.place(value, each.sharding))
        result: Value = self.run(question.steps, inputs)
        if self.computes:
            self.tag("computes")
        if question.out is None:
            return result
        if isinstance(result, dict):
            raise InvalidCase("a query's facts have no sharding")
        if _unreduced_axes(result) not in (set(), set(question.out.unreduced)):
            self.allow_refusal("UNRED-4")
        return self.move(result, question.out)
