"""Directed cases of an op: a few uses that pair its parameters with each kind of trouble.

Many uses are drawn from the op's description, with no knowledge of the op itself. Those are kept
that have the most pairs of traits, and each is then called on every kind of values. A few more
then bring together each edge or flag of the op and each hazard that it has not yet met.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np

from refshard._internals import Array, kind_of
from refshard_backends import Mesh, Sharding
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.values import make_values
from refshard_conformance._generate.covering import by_coverage
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.kinds import with_every_kind
from refshard_conformance._generate.programs import ProgramBuilder, Variable
from refshard_conformance._generate.sampling import divides, mesh_of, random_sharding, sharding_for
from refshard_conformance._generate.work import Probe
from refshard_conformance._ops import DESCRIPTIONS, OpDescription, bounds
from refshard_conformance._ops.description import Role, Wanted, named

# What every op is to meet, in company with each of its other traits.
KINDS = (
    *("float", "integer", "boolean", "even", "uneven"),
    *("rank-4", "followed", "once:before-cast", "once:before-op", "far-forward", "far-backward"),
)

_MESHES = ((2,), (3,), (4,), (4,), (5,), (8,), (2, 2), (2, 2), (2, 3), (4, 2), (2, 2, 2))
_DTYPES = (
    *("float32", "int32") * 3,
    *("float64", "bfloat16", "float16", "int64", "uint32", "int8", "bool", "complex64"),
)
_CLASSES = {"f": "float", "i": "integer", "u": "integer"}
# By the kind of a result's dtype: what it is cast to, and the ops that take any of its values.
_CASTS = {
    "f": ("float64", "float64", "float32", "bfloat16"),
    "i": ("float32", "int8", "int64", "int32"),
    "u": ("float32", "int8", "int64", "int32"),
    "b": ("float32", "int32"),
    "c": ("complex128",),
}
_CONSUMERS = {"f": ("neg", "add", "mul", "reduce_sum"), "i": ("rev", "neg", "reshape")}
_CANDIDATES = 12  # for each case that is kept
_FURTHER_DRAWS = 150  # in search of the pairs of an edge and a hazard that are still missing
_MOST_FURTHER = 5  # cases for those pairs
_MOST_ELEMENTS = 400  # in an operand, unless it is a long one
_MOST_LITERALS = 64  # in an operand that the id writes out
_LONG = 70  # the least extent of a long shard: more than a vector register or a small tile holds


@dataclass(frozen=True)
class _Candidate:
    """A use of the op. An operand whose sharding does not divide it is split unevenly."""

    mesh: Mesh
    operands: tuple[Operand, ...]
    params: dict[str, Any]
    takes_operands: bool  # if not, the op makes an array like the one operand, to add to it
    follower: str  # what takes its result: a "cast", another "op", or nothing
    seed: float  # for the choices that are left until the program is built


def _draw_mesh(rng: Random, devices: int) -> Mesh:
    sizes = rng.choice([each for each in _MESHES if math.prod(each) <= devices] or [(1,)])
    order = rng.sample(range(devices), math.prod(sizes)) if rng.random() < 0.15 else None
    return mesh_of(sizes, devices=order)


def _draw_shape(rng: Random, ways: Sequence[int], uneven: bool) -> tuple[int, ...]:
    """Extents for these splits. Each has room for a part of it, which an op can then single out."""
    shape = [n * rng.choice((1, 2, 2, 3)) if n > 1 else rng.choice((1, 2, 2, 3, 4)) for n in ways]
    if math.prod(shape) > _MOST_ELEMENTS:
        shape = [max(n, 2) for n in ways]
    if len(ways) <= 3 and rng.random() < 0.08:
        shape = [max(n, 2) if len(ways) < 3 else n for n in ways]
        shape[ways.index(max(ways))] *= rng.randint(_LONG, 2 * _LONG)
    if uneven:
        return tuple(
            n + rng.randrange(1, w) if w > 1 else n for n, w in zip(shape, ways, strict=True)
        )
    return tuple(shape)


def _uneven_policy(target: Target) -> str | None:
    """How the backend can split an input unevenly; "reject" if it takes a constraint to do so."""
    for policy in ("pad", "nested") if target.features is not None else ():
        if target.declares(f"uneven:{policy}"):
            return policy
    return "reject" if target.declares("op:with_sharding_constraint") else None


def _allowed(target: Target, sharding: Sharding) -> Sharding:
    """The sharding, with one axis to a dimension if the backend takes no more."""
    if target.declares("spec:tuple"):
        return sharding
    return replace(sharding, spec=tuple(axes and axes[:1] for axes in sharding.spec))


def _draw(description: OpDescription, rng: Random, target: Target) -> _Candidate | None:
    declared = [each for each in _DTYPES if target.declares(f"dtype:{each}")]
    dtypes = [each for each in declared if kind_of(np.dtype(each)) in description.op.kinds]
    if "bool" in dtypes and "f" not in description.op.kinds:
        dtypes += ["bool"] * len(dtypes)
    if not dtypes:
        return None
    mesh, dtype = _draw_mesh(rng, target.devices), np.dtype(rng.choice(dtypes))
    rank = rng.choice((*description.ranks, 4, 4))
    sharding = _allowed(target, random_sharding(rng, mesh, rank))
    uneven = rng.random() < 0.45 and _uneven_policy(target) is not None
    if not sharding.axes:
        return None
    shape = _draw_shape(rng, [mesh.ways(axes) for axes in sharding.spec], uneven)
    use = description.sample(rng, shape, dtype)
    if use is None or any(len(each.values or ()) > _MOST_LITERALS for each in use.further):
        return None

    def further(wanted: Wanted) -> Operand:
        if wanted.shape == shape and rng.random() < 0.5:
            own = sharding
        elif uneven and wanted.values is None and rng.random() < 0.5:
            own = random_sharding(rng, mesh, len(wanted.shape))
        else:
            own = sharding_for(rng, mesh, wanted.shape)
        fill = "positive" if wanted.values is None else wanted.values
        return Operand(wanted.dtype.name, wanted.shape, _allowed(target, own), fill)

    x = Operand(dtype.name, shape, sharding, "shuffled")
    operands = tuple(use.arrange(x, [further(each) for each in use.further]))
    follower = rng.choice(("cast", "op", "", "", ""))
    return _Candidate(mesh, operands or (x,), use.params, bool(operands), follower, rng.random())


def _number_traits(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, tuple):
        for at, each in enumerate(value):
            yield from _number_traits(f"{name}.{at}", each)
    elif isinstance(value, int | float):
        yield f"{name}={'many' if value > 1 else 'negative' if value < 0 else value}"


def _param_traits(
    description: OpDescription, params: dict[str, Any], rank: int, dims: Sequence[int]
) -> Iterator[str]:
    """Flags, modes, and the signs of numbers. Of those given for each dimension, only ``dims``'."""
    for name, value in params.items():
        role = description.roles.get(name)
        if isinstance(value, bool | str):
            yield f"{'once:' if 'dtype' in name else ''}{name}={value}"
        elif role is Role.DIMENSIONS:
            for dim in value if isinstance(value, tuple) else [value]:
                yield f"{name}={'first' if dim == 0 else 'last' if dim == rank - 1 else 'inner'}"
        elif role is not None and not isinstance(value, tuple):
            yield from _number_traits(name, value)
        elif role is not None:
            for each in [value[dim] for dim in dims] if len(value) == rank else value:
                yield from _number_traits(name, each)


def _arrays(use: _Candidate) -> list[Array]:
    return [make_values(x.dtype, x.shape, x.fill, at) for at, x in enumerate(use.operands)]


def _hazard_pairs(description: OpDescription, use: _Candidate) -> set[tuple[str, str]]:
    """The use's edges and flags, each with every hazard of its first split data operand."""
    operands, mesh = use.operands, use.mesh
    data = description.op.data_positions(len(operands)) if use.takes_operands else ()
    split = [(operands[at], operands[at].sharding or Sharding()) for at in data]
    split = [(x, sharding) for x, sharding in split if mesh.ways(sharding.axes) > 1]
    if not split:
        return set()
    x, sharding = split[0]
    dtype, ways = np.dtype(x.dtype), map(mesh.ways, sharding.spec)
    hazards = named(
        uneven=not divides(mesh, sharding, x.shape),
        rank_4=len(x.shape) > 3,
        wide_integer=dtype.kind in "iu" and dtype.itemsize >= 4,
        wide_float=dtype.kind == "f" and dtype.itemsize >= 4,
    )
    edges = {"any", *description.features(_arrays(use), use.params)}
    edges |= {
        f"{name}={value}"
        for name, value in use.params.items()
        if isinstance(value, bool | str) and "dtype" not in name
    }
    is_long = any(count > 1 and n >= _LONG * count for n, count in zip(x.shape, ways, strict=False))
    return set(itertools.product(edges, hazards)) | ({("any", "long")} if is_long else set())


def _traits(description: OpDescription, use: _Candidate) -> set[str] | None:
    """What is notable about the use; None if it is one that could hardly fail."""
    mesh, operands, arrays = use.mesh, use.operands, _arrays(use)
    position = next((at for at, x in enumerate(operands) if x.fill == "shuffled"), 0)
    x, split = operands[position], [each.sharding or Sharding() for each in operands]
    ways = {dim: mesh.ways(axes) for dim, axes in enumerate(split[position].spec) if axes}
    reaches = {}
    found: set[str] = set()
    if use.takes_operands:
        probe, data = Probe(description.name, arrays, use.params), description.op.data_positions
        empty = 0 in probe.result_shape or not all(each.size for each in arrays)
        if empty or not ways or any(map(probe.ignores, data(len(arrays)))):
            return None
        reaches = {dim: probe.reach(position, dim, count) for dim, count in ways.items()}
        found |= description.features(arrays, use.params)
    crossed = [dim for dim, reach in reaches.items() if max(reach)]
    dims = crossed or list(ways)
    classes = _CLASSES if "f" in description.op.kinds else {**_CLASSES, "b": "boolean"}
    found |= {f"once:{x.dtype}", classes.get(kind_of(np.dtype(x.dtype)), f"once:{x.dtype}")}
    found.add(f"once:before-{use.follower}")
    found |= set(_param_traits(description, use.params, len(x.shape), dims))
    for at, (operand, sharding) in enumerate(zip(operands, split, strict=True)):
        if at != position and operand.shape:
            how = "uneven" if not divides(mesh, sharding, operand.shape) else bool(sharding.axes)
            found.add(f"split-{at}={how}")
    return found | named(
        crosses=crossed,
        uneven=any(x.shape[dim] % ways[dim] for dim in dims),
        even=not any(x.shape[dim] % ways[dim] for dim in ways),
        rank_4=len(x.shape) > 3,
        followed=use.follower,
        far_forward=any(reach.forward > 1 for reach in reaches.values()),
        far_backward=any(reach.backward > 1 for reach in reaches.values()),
        several_splits=len(ways) > 1,
        several_axes_to_a_split=any(len(split[position].spec[dim] or ()) > 1 for dim in dims),
        odd_split=any(ways[dim].bit_count() > 1 for dim in dims),
        long=any(x.shape[dim] >= _LONG * ways[dim] for dim in dims),
    )


def _place(program: ProgramBuilder, operand: Operand, target: Target, shift: bool) -> Variable:
    """Adds an input. With ``shift``, its padding is not zero, which a sum would not notice."""
    to = operand.sharding or Sharding()
    if divides(program.mesh, to, operand.shape):
        return program.add_input(operand)
    if (policy := _uneven_policy(target)) in ("pad", "nested"):
        return program.add_input(replace(operand, sharding=replace(to, uneven=policy)))
    x = program.add_input(replace(operand, sharding=Sharding()))
    if shift:
        one = program.add_input(Operand(operand.dtype, (), Sharding(), (1,)))
        (x,) = program.apply("add", x, one) or [x]
    return program.add_constraint(x, to)[0]


def _follow(program: ProgramBuilder, result: Variable, how: str, target: Target) -> Variable:
    """Appends a cast of the result or another op on it, if the backend has one, and gives that."""
    rng, dtype = program.rng, result.array.dtype
    kind, found = kind_of(dtype), []
    casts = [to for to in _CASTS[kind] if to != dtype.name and target.declares(f"dtype:{to}")]
    ops = target.declared_ops(_CONSUMERS.get(kind, ("rev",)))
    if how == "cast" and casts and target.declares("op:convert_element_type"):
        found = program.apply("convert_element_type", result, new_dtype=rng.choice(casts))
    elif how and ops:
        found = program.add_op(rng.choice(ops), result) or program.add_op(ops[0], result)
    return found[0] if found else result


def _cases(
    description: OpDescription, use: _Candidate, target: Target, crosses: bool
) -> list[Case]:
    name, rng = description.name, Random(use.seed)
    program = ProgramBuilder(rng, use.mesh)
    sums = description.linear and target.declares("op:add") and rng.random() < 0.35
    # It is built on mild values, so that it is not lost to an overflow, unless ties have no answer.
    fill = "shuffled" if description.fills == ("shuffled",) else "ties"
    mild = [replace(x, fill=fill) if isinstance(x.fill, str) else x for x in use.operands]
    operands = [_place(program, each, target, bool(sums)) for each in mild]
    if use.takes_operands:
        results = program.apply(name, *operands, **use.params)
    else:
        made = program.apply(name, **use.params)
        results = made and program.apply("add", *operands, *made)
    if not results:
        return []
    results[-1] = _follow(program, results[-1], use.follower, target)
    groups = [results] if target.declares("program:results") else [[each] for each in results]
    # A maximum across devices is known to lose NaN.
    apart = ["nans"] if description.bound is bounds.extremum and crosses else []
    found = []
    for outputs in groups:
        shardings = [_allowed(target, program.sharding(each.array.shape)) for each in outputs]
        shardings = [replace(each, uneven="reject") for each in shardings]
        case = program.case(outputs, shardings).replace(config=target.config(rng))
        found += with_every_kind(case, target, moves=description.moves, apart=apart)
    return found


def _further_cases(
    description: OpDescription, kept: Sequence[_Candidate], target: Target, crosses: bool
) -> Iterator[list[Case]]:
    """The cases of each use that adds the most pairs of an edge and a hazard to those kept."""
    rng = Random(f"directed/further/{description.name}")
    drawn = filter(None, (_draw(description, rng, target) for _ in range(_FURTHER_DRAWS)))
    met = set().union(*(_hazard_pairs(description, use) for use in kept))
    left = [(_hazard_pairs(description, use), use) for use in drawn]
    while left := [(pairs - met, use) for pairs, use in left if pairs - met]:
        pairs, use = left.pop(max(range(len(left)), key=lambda at: len(left[at][0])))
        traits = _traits(description, use)
        if traits and (cases := _cases(description, use, target, crosses and "crosses" in traits)):
            met |= pairs
            yield cases


def directed_cases(name: str, target: Target) -> Iterator[Case]:
    """The op's directed cases. They are the same at every seed, and `smoke` has none."""
    description = DESCRIPTIONS[name]
    if target.profile == "smoke" or target.devices < 2 or not target.declares(f"op:{name}"):
        return
    count = 5 + min(description.weight, 8) + 2 * bool(description.roles or description.kin)
    rng = Random(f"directed/{name}")
    drawn = (_draw(description, rng, target) for _ in range(4 * _CANDIDATES * count))
    traits = ((_traits(description, use), use) for use in drawn if use)
    notable = ((own, use) for own, use in traits if own)
    candidates = list(itertools.islice(notable, _CANDIDATES * count))
    # If the op can make data cross between shards, a split that does not leaves it little to do.
    crossing = [each for each in candidates if "crosses" in each[0]]
    crosses = len(crossing) >= 2 * count
    ordered = by_coverage(crossing if crosses else candidates, KINDS)
    built = ((use, _cases(description, use, target, crosses)) for use in ordered)
    kept = list(itertools.islice(((use, cases) for use, cases in built if cases), count))
    further = _further_cases(description, [use for use, _ in kept], target, crosses)
    for cases in (*(cases for _, cases in kept), *itertools.islice(further, _MOST_FURTHER)):
        yield from cases
