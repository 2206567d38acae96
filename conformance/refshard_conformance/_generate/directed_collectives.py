"""Directed cases of a collective or a reshard: every kind of values, rank 4, and large shards."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from refshard._internals import REDUCTIONS
from refshard_backends import Body, Mesh, Output, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._expect.steps.collectives import SUMS
from refshard_conformance._generate.covering import by_coverage
from refshard_conformance._generate.family import Target, expect_generated
from refshard_conformance._generate.kinds import with_every_kind
from refshard_conformance._generate.programs import with_outputs
from refshard_conformance._generate.sampling import (
    mesh_of,
    random_sharding,
    random_split_mesh,
    shape_for,
    whole_shape,
)
from refshard_conformance._generate.sampling_per_device import (
    BodyBuilder,
    out_specs_of,
    random_axes,
)

LARGE_SHARD = 300 * 1024  # bytes: past the sizes at which libraries change their algorithm

_KINDS = ("float", "integer", "rank:4-or-more", "followed")
_DTYPES = (*("float32", "int32") * 2, "float64", "bfloat16", "int64", "uint32")
_CASTS = ("float32", "float64", "bfloat16")
_COUNT = 8
_CANDIDATES = 8  # for each case that is kept
_LARGE_MESHES = ((2,), (2, 2), (3,))
# A negative axis shows only if it is not the first. A new one counts from the result's rank.
_NEGATIVE_AXES = [
    f"case/x=2/s32[4,3]@P(x,_)/shard_map(v0,body={{all_gather(v0,axes=(x),axis=-1,tiled={tiled})}},"
    "in_specs=(P(x,_)),out_spec=P(x))/jit"
    for tiled in ("true", "false")
]


def _followed(case: Case, rng: Random, target: Target) -> Case:
    """The case with the collective's result fed to a sum and a cast, if those are declared."""
    (step,), (operand,) = case.steps, case.inputs
    steps = list(step.params["body"].steps)
    casts = [to for to in _CASTS if to != operand.dtype and target.declares(f"dtype:{to}")]
    if target.declares("op:block_add") and rng.random() < 0.5:
        steps.append(Step("block_add", (len(steps), len(steps))))
    body, after = Body(tuple(steps)), []
    if casts and target.declares("op:convert_element_type"):
        cast = Step("convert_element_type", (1,), {"new_dtype": rng.choice(casts)})
        if target.declares("program:bodies") and rng.random() < 0.7:
            body = Body((*steps, replace(cast, args=(len(steps),))), 1, (len(steps) + 1,))
        else:
            after.append(cast)
    return case.replace(steps=(replace(step, params={**step.params, "body": body}), *after))


def _mapped(op: str, rng: Random, mesh: Mesh, dtype: str, rank: int) -> Case | None:
    """One collective on blocks that differ along every axis."""
    block = [rng.choice((1, 2, 2, 3)) for _ in range(rank)]
    if op in ("psum_scatter", "all_to_all", "pswapaxes"):
        block[rng.randrange(rank)] = mesh.ways(random_axes(rng, mesh.shape)) * rng.choice((1, 2))
    spec = random_sharding(rng, mesh, rank)
    axes = frozenset(spec.axes)
    builder = BodyBuilder(mesh.shape, tuple(block), dtype, axes, axes)
    if not builder.add_collective(rng, op):
        return None
    step = builder.finish(rng, [0], [spec])
    operand = Operand(dtype, whole_shape(mesh, spec, block), spec, "small")
    case = Case((mesh,), (operand,), (step,), jit=True)
    return with_outputs(case, [Output(1, *out_specs_of(step))])


def _telling(op: str, case: Case | None, target: Target) -> Expectation | None:
    """The expectation, if the backend must answer and the devices of a group hold other data."""
    found = case and expect_generated(case, target)
    if not found or found.may_refuse or not target.declares(*found.needs):
        return None
    return found if f"{op}:shows-{found.case.inputs[0].dtype}" in found.features else None


def _dtypes(target: Target) -> list[str]:
    return [each for each in _DTYPES if target.declares(f"dtype:{each}")]


def _candidates(op: str, rng: Random, target: Target) -> Iterator[tuple[set[str], Case]]:
    for _ in range(8 * _CANDIDATES * _COUNT):
        mesh, dtype = random_split_mesh(rng, target.devices), rng.choice(_dtypes(target))
        found = _telling(op, _mapped(op, rng, mesh, dtype, rng.choice((1, 2, 3, 4, 4))), target)
        if found is None:
            continue
        shared = (each for each in found.features if dtype not in each and ":size-" not in each)
        traits = {each for each in shared if each.startswith((op, "rank:")) and "size-" not in each}
        traits |= {"float" if "float" in dtype else "integer", f"once:{dtype}"}
        if rng.random() < 0.4:
            yield traits | {"followed"}, _followed(found.case, rng, target)
        else:
            yield traits, found.case


def _grown(operand: Operand, mesh: Mesh, dim: int, *others: Sharding) -> Operand:
    """The operand, made so long in one dimension that its shards are large."""
    ways = max(mesh.ways(each.axes) for each in (operand.sharding or Sharding(), *others))
    size = math.prod(operand.shape) * 4 // ways
    factor = -(-LARGE_SHARD // size) | 1  # odd, so that a chunk of any power of two leaves a rest
    shape = tuple(n * factor if at == dim else n for at, n in enumerate(operand.shape))
    return replace(operand, shape=shape, fill="position")


def _large_choices(target: Target) -> Iterator[tuple[Mesh, str]]:
    meshes = [mesh_of(each) for each in _LARGE_MESHES if math.prod(each) <= target.devices]
    dtypes = [each for each in ("float32", "int32") if target.declares(f"dtype:{each}")]
    return zip(meshes, itertools.cycle(dtypes))


def _large(op: str, rng: Random, target: Target) -> Iterator[Case]:
    for mesh, dtype in itertools.islice(_large_choices(target), 2):
        for _ in range(100):
            found = _telling(op, _mapped(op, rng, mesh, dtype, 2), target)
            if found is None or found.case.steps[0].params["in_specs"][0].axes != mesh.names:
                continue
            options = found.case.steps[0].params["body"].steps[0].params
            cut = [options.get(name) for name in ("scatter_dimension", "split_axis", "axis")]
            dim = next(dim for dim in (1, 0) if dim not in cut)
            yield found.case.replace(inputs=(_grown(found.case.inputs[0], mesh, dim),))
            break


def directed_collective(op: str, target: Target) -> Iterator[Case]:
    """The collective's directed cases. They are the same at every seed, and `smoke` has none."""
    declared = target.declares(f"op:{op}", "op:shard_map") and _dtypes(target)
    if target.profile == "smoke" or target.devices < 2 or not declared:
        return
    rng = Random(f"directed/{op}")
    candidates = list(itertools.islice(_candidates(op, rng, target), _CANDIDATES * _COUNT))
    moves = op not in (*REDUCTIONS, *SUMS)
    apart = ["nans"] if op in ("pmax", "pmin") else []  # they are known to lose NaN
    for case in itertools.islice(by_coverage(candidates, _KINDS), _COUNT):
        configured = case.replace(config=target.config(rng))
        yield from with_every_kind(configured, target, moves=moves, apart=apart)
    yield from _large(op, rng, target)
    if op == "all_gather":
        yield from map(parse_id, _NEGATIVE_AXES)


def _move(rng: Random, mesh: Mesh, dtype: str, rank: int, jit: bool, target: Target) -> Case:
    """A move from a sharding that splits the array to another that the backend can write."""
    while True:
        source, to = (random_sharding(rng, mesh, rank) for _ in range(2))
        tuples = any(len(axes or ()) > 1 for axes in (*source.spec, *to.spec))
        splits = mesh.ways(source.axes) > 1
        if splits and source != to and (not tuples or target.declares("spec:tuple")):
            break
    operand = Operand(dtype, shape_for(rng, rank, [mesh], [source, to], empty=0), source)
    if jit:
        return Case((mesh,), (operand,), out=to, jit=True)
    return Case((mesh,), (operand,), (Step("reshard", (0,), {"to": to}),))


def directed_reshards(jit: bool, target: Target) -> Iterator[Case]:
    """Moves of every kind of values at rank 4, and of large shards: gathered, cut and exchanged."""
    if target.profile == "smoke" or target.devices < 2:
        return
    rng = Random(f"directed/reshard/{jit}")
    for dtype in _dtypes(target):
        mesh = mesh_of((2, 2) if target.devices >= 4 else (2,))
        yield from with_every_kind(_move(rng, mesh, dtype, 4, jit, target), target, moves=True)
    for mesh, dtype in _large_choices(target):
        rows, columns, both = (
            Sharding((("x",),)),
            Sharding(((), ("x",))),
            Sharding((("x",), ("y",))),
        )
        pairs = [(rows, Sharding()), (Sharding(), columns), (rows, columns)]
        if len(mesh.sizes) > 1:
            pairs = [(both, Sharding((("y",), ("x",)))), (both, columns)]
        for source, to in pairs[-1:] if 3 in mesh.sizes else pairs:
            operand = _grown(Operand(dtype, (6, 6), source), mesh, 1, to)
            steps = () if jit else (Step("reshard", (0,), {"to": to}),)
            yield Case((mesh,), (operand,), steps, to if jit else None, jit)
