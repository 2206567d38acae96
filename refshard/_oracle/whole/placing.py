"""Giving every tensor of a model a sharding, and noting what is amiss."""

from __future__ import annotations

import difflib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from refshard._core.dtype_names import itemsize
from refshard._core.errors import ShardingError
from refshard._core.layout import Layout
from refshard._core.mesh import AnyMesh, AxisType
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec, entry_axes
from refshard._notation.axes import is_whole, ways
from refshard._notation.jax import from_named
from refshard._notation.parsed import ParsedSharding, dims_at, required_mesh
from refshard._oracle.whole.rules import Rules, mesh_spec
from refshard._oracle.whole.tensors import Tensor


@dataclass(frozen=True)
class Problem:
    """Something that is probably a slip. ``subject`` is a tensor's name, or a rule."""

    kind: str  # one of no-rule, unused-rule, indivisible, rank
    subject: str
    message: str


@dataclass(frozen=True, eq=False)
class Placed:
    """A tensor under a sharding. ``rule`` is the pattern that named it, if one did."""

    tensor: Tensor
    sharding: ParsedSharding
    rule: str | None = None
    role: str = "model"  # or gradients, optimizer, master weights

    @functools.cached_property
    def tiles(self) -> tuple[int, ...]:
        return tuple(ways(dim.parts) for dim in dims_at(self.sharding, self.tensor.shape))

    @property
    def bytes_per_device(self) -> int:
        """On the fullest device. Where a dimension does not divide, that has the longest piece."""
        pieces = (-(-n // tiles) for n, tiles in zip(self.tensor.shape, self.tiles, strict=True))
        return math.prod(pieces) * itemsize(self.tensor.dtype)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for tensors that cost each device the same, as the layers of a model do."""
        sharding = self.sharding
        order = id(sharding._order) if sharding._order is not None else None
        return self.tensor.shape, self.tensor.dtype, sharding.mesh, sharding._roles, order

    def layout(self) -> Layout:
        uneven = self.sharding.uneven
        return self.sharding.layout(self.tensor.shape, "pad" if uneven == "reject" else uneven)


def bytes_by_role(tensors: Sequence[Placed]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for each in tensors:
        totals[each.role] += each.bytes_per_device
    return totals


def spec_of(sharding: ParsedSharding) -> PartitionSpec | None:
    """The spec, if the sharding is one: of whole named axes in the mesh's own order of devices."""
    mesh, roles = required_mesh(sharding), sharding._roles
    plain = sharding._named and sharding._order is None and not (roles.unreduced or roles.manual)
    if not plain or not all(is_whole(mesh, part) for part in roles.placing):
        return None
    return PartitionSpec(*([mesh.axis_names[p.axis] for p in dim.parts] for dim in roles.dims))


def sharding_text(sharding: ParsedSharding) -> str:
    spec = spec_of(sharding)
    return sharding.text if spec is None else f"P({', '.join(map(repr, spec))})"


@dataclass
class Plan:
    """Each tensor's spec and the rule that gave it, before any mesh is chosen.

    A spec of None keeps the sharding that the model records.
    """

    tensors: Sequence[Tensor]
    specs: list[PartitionSpec | None] = field(default_factory=list)
    rules: list[str | None] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # Logical rules name every axis that any mesh might have, so one that is absent has size 1.
    from_logical_rules: bool = False
    has_rules: bool = False

    @property
    def axes(self) -> list[Any]:
        """The mesh axes that the specs use."""
        entries = (entry for spec in dict.fromkeys(self.specs) for entry in spec or ())
        return list(dict.fromkeys(axis for entry in entries for axis in entry_axes(entry)))


def _unused_patterns(rules: Rules, used: set[int | None]) -> Iterator[Problem]:
    for number, (regex, _) in enumerate(rules.patterns):
        if number not in used:
            cause = "names no tensor, or only those that an earlier rule took"
            yield Problem("unused-rule", regex.pattern, cause)


def _unmapped_axes(rules: Rules, names: set[Any]) -> Iterator[Problem]:
    """A logical rule that no tensor uses is no slip: the same rules also serve activations."""
    ruled = {rule.name for rule in rules.logical}
    if not ruled:
        return
    for name in sorted(name for name in names - ruled if isinstance(name, str)):
        cause = "is a logical axis that no rule maps, so it is not split"
        if close := difflib.get_close_matches(name, ruled - names, n=1, cutoff=0.75):
            cause += f"; is the rule for {close[0]!r} meant for it?"
        yield Problem("no-rule", name, cause)


def resolve(tensors: Sequence[Tensor], rules: Rules, keep_recorded: bool) -> Plan:
    """MODEL-2. Without rules, recorded shardings are kept, or else their specs are."""
    has_rules = bool(rules.patterns or rules.logical)
    plan = Plan(tensors, from_logical_rules=bool(rules.logical), has_rules=has_rules)
    resolved = functools.cache(lambda names: mesh_spec(names, rules.logical))
    used, logical_names = set[int | None](), set[Any]()
    for tensor in tensors:
        number, names = rules.first_match(tensor), tensor.logical_axes
        used.add(number)
        if number is not None:
            names = tuple(rules.patterns[number].spec)
        spec: PartitionSpec | None = PartitionSpec()
        if tensor.sharding is not None and not has_rules:
            spec = None if keep_recorded else _recorded_spec(tensor.name, tensor.sharding)
        elif names is None:
            cause = "no rule names it" if has_rules else "it has no sharding"
            if tensor.shape:  # a scalar, such as a count of steps, can only be replicated
                cause += ", so it is replicated"
                plan.problems.append(Problem("no-rule", tensor.name, cause))
        elif len(names) > len(tensor.shape):
            cause = f"it has rank {len(tensor.shape)}, too low for {names}, so it is replicated"
            plan.problems.append(Problem("rank", tensor.name, cause))
        else:
            logical_names.update(names)
            spec = resolved(names) if rules.logical else PartitionSpec(*names)
        plan.specs.append(spec)
        plan.rules.append(None if number is None else rules.patterns[number].regex.pattern)
    if rules.logical and not rules.patterns and not logical_names:
        raise ShardingError(
            "MODEL-3",
            "this model records no logical axes; name them by patterns under `rules`, as in "
            '[["mlp.*kernel", ["embed", "mlp"]]]',
        )
    plan.problems += [*_unused_patterns(rules, used), *_unmapped_axes(rules, logical_names)]
    return plan


def _recorded_spec(name: str, sharding: ParsedSharding) -> PartitionSpec:
    spec = spec_of(sharding)
    if spec is None and sharding._roles.placing:
        raise ShardingError(
            "MODEL-2", f"{name} lies as {sharding}, which names no axes of another mesh; give rules"
        )
    return spec or PartitionSpec()


def place(plan: Plan, mesh: AnyMesh) -> list[Placed]:
    auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    shardings: dict[PartitionSpec, ParsedSharding] = {}
    placed = []
    for tensor, spec, rule in zip(plan.tensors, plan.specs, plan.rules, strict=True):
        if spec is not None and spec not in shardings:
            entries = [entry_axes(entry) for entry in spec]
            if plan.from_logical_rules:
                entries = [tuple(axis for axis in axes if axis in mesh.shape) for axes in entries]
            try:
                shardings[spec] = from_named(NamedSharding(auto, PartitionSpec(*entries)))
            except ShardingError as error:
                source = tensor.name if rule is None else f"rule {rule!r}"
                raise ShardingError(error.rule, f"{source}: {error.message}") from None
        sharding = tensor.sharding if spec is None else shardings[spec]
        assert sharding is not None
        placed.append(Placed(tensor, sharding, rule))
    return placed


def indivisible(placed: Sequence[Placed]) -> Iterator[Problem]:
    for each in placed:
        for dim, (extent, tiles) in enumerate(zip(each.tensor.shape, each.tiles, strict=True)):
            if extent % tiles:
                cause = (
                    f"dimension {dim} has extent {extent}, which {sharding_text(each.sharding)} "
                    f"cuts {tiles} ways; JAX refuses that, and torch pads as is counted here"
                )
                yield Problem("indivisible", each.tensor.name, cause)
