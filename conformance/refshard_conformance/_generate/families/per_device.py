"""shard_map, pmap and each collective: alone, in short chains, and where they must be refused."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np

from refshard._internals import REDUCTIONS, ArrayType, kind_of
from refshard_backends import Body, Mesh, Output, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS, EMPTY, ODD_MESH, PERMUTED
from refshard_conformance._case.ids import parse_id
from refshard_conformance._case.values import exact_limit, make_values
from refshard_conformance._expect.steps.collectives import SUMS
from refshard_conformance._generate.directed_collectives import directed_collective
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.kinds import with_every_kind
from refshard_conformance._generate.programs import with_outputs
from refshard_conformance._generate.sampling import (
    ALL_DTYPES,
    mesh_of,
    random_mesh,
    random_rank,
    random_sharding,
    random_split_mesh,
    sharding_for,
    whole_shape,
)
from refshard_conformance._generate.sampling_per_device import (
    COLLECTIVES,
    BodyBuilder,
    accepts,
    out_specs_of,
    random_axes,
    random_groups,
    random_shard_map,
    randomly_nested,
)

_COMMON_DTYPES = ("float32", "int32", "float32", "int32", "int8", "bfloat16", "float64", "int64")


def _random_block(rng: Random, mesh: Mesh, ops: Sequence[str]) -> tuple[int, ...]:
    """Extents that some group can cut. One in twenty blocks is empty, and some are one element."""
    rank = random_rank(rng) or rng.choice((0, 1, 1))
    if rng.random() < 0.1:
        return (1,) * rank
    block = [rng.choice((1, 2, 2, 3)) for _ in range(rank)]
    if rank and {"psum_scatter", "all_to_all", "pswapaxes"}.intersection(ops):
        block[rng.randrange(rank)] = mesh.ways(random_axes(rng, mesh.shape)) * rng.choice((1, 1, 2))
    if rank and rng.random() < 0.05:
        block[rng.randrange(rank)] = 0
    return tuple(block)


def _fill(
    rng: Random, dtype: str, shape: tuple[int, ...], ops: Sequence[str]
) -> str | tuple[float, ...]:
    """Values that tell the devices apart, and on which the ops are exact."""
    adds = any(op in SUMS or op.startswith("axis_") for op in ops)
    kind, count = kind_of(np.dtype(dtype)), math.prod(shape)
    if not adds and not set(ops).intersection(REDUCTIONS):
        return rng.choice(("position", "edge"))
    if kind == "f" and 0 < count <= 24 and rng.random() < 0.3:
        values = make_values(dtype, (count,), "small", 0).astype(float).tolist()
        values[rng.randrange(count)] = math.nan
        return tuple(values)
    if kind in "iu" and rng.random() < 0.3 and "pmean" not in ops:
        return "edge"  # sums wrap, and the extremes tell signed from unsigned
    roomy = kind in "iub" or exact_limit(np.dtype(dtype)) >= 8 * count
    return rng.choice(("shuffled", "shuffled", "small")) if roomy or not adds else "small"


def _case_of(mesh: Mesh, inputs: Sequence[Operand], step: Step) -> Case:
    """One compiled shard_map, whose results must lie as its specs say."""
    outputs = [Output(*pair) for pair in enumerate(out_specs_of(step), len(inputs))]
    return with_outputs(Case((mesh,), tuple(inputs), (step,), jit=True), outputs)


def _mapped(
    rng: Random,
    mesh: Mesh,
    dtype: str,
    ops: Sequence[str],
    automatic: Sequence[str] = (),
    two_results: bool = False,
) -> Case | None:
    """One shard_map of these ops, compiled, on an input that already lies as it asks."""
    block = _random_block(rng, mesh, ops)
    spec = random_sharding(rng, mesh, len(block), automatic)
    shape = whole_shape(mesh, spec, block)
    step = random_shard_map(
        rng,
        mesh,
        shape,
        dtype,
        ops=ops,
        in_spec=spec,
        partial=bool(automatic),
        two_results=two_results,
    )
    if step is None:
        return None
    operand = Operand(dtype, shape, spec, _fill(rng, dtype, shape, ops))
    return _case_of(mesh, [operand], step)


def _mesh(rng: Random, target: Target) -> Mesh:
    return random_mesh(rng, target.devices, rng.choice(("auto", "auto", "explicit")))


def _collectives(target: Target) -> Sequence[str]:
    return target.declared_ops(COLLECTIVES) or COLLECTIVES


def _single(op: str, rng: Random, target: Target) -> Case | None:
    dtype = rng.choice(ALL_DTYPES if rng.random() < 0.7 else _COMMON_DTYPES)
    return _mapped(rng, _mesh(rng, target), dtype, [op])


def _position(rng: Random, target: Target) -> Case | None:
    op = rng.choice(("axis_index", "axis_index", "axis_size"))
    return _mapped(rng, _mesh(rng, target), "int32", [op])


def _chain(rng: Random, target: Target) -> Case | None:
    ops = rng.choices((*_collectives(target), "axis_index"), k=rng.choice((2, 2, 3)))
    case = _mapped(rng, _mesh(rng, target), rng.choice(_COMMON_DTYPES), ops)
    return case if case and sum(op in COLLECTIVES for op in ops) > 1 else None


def _ragged(rng: Random, target: Target) -> Case:
    mesh = random_mesh(rng, target.devices)
    axes = tuple(rng.sample(list(mesh.shape), len(mesh.shape)))
    devices, per_peer = mesh.ways(axes), rng.choice((1, 1, 2))
    groups = random_groups(rng, devices) if rng.random() < 0.35 else None
    entries = per_peer * (len(groups[0]) if groups else devices)
    # Input offsets, send sizes, output offsets and receive sizes, by axis index and entry.
    tables = np.zeros((4, devices, entries), np.int64)
    for group in groups or [range(devices)]:
        for slot, receiver in enumerate(group):
            # Each slice has two rows of the output to itself.
            for entry, room in enumerate(rng.sample(range(entries), entries)):
                member, turn = divmod(entry, per_peer)
                size = tables[3, receiver, entry] = rng.randint(0, 2)
                sent = rng.randint(0, 3 - size), size, 2 * room + rng.randint(0, 2 - size)
                tables[:3, group[member], slot * per_peer + turn] = sent
    dtype, row, spec = rng.choice(ALL_DTYPES), rng.choice(((), (2,))), Sharding((axes,))
    inputs = [Operand(dtype, (devices * rows, *row), spec) for rows in (3, 2 * entries)]
    inputs += [Operand("int32", (t.size,), spec, tuple(t.ravel().tolist())) for t in tables]
    grouped = {"groups": groups} if groups else {}
    body = Body((Step("ragged_all_to_all", (*range(6),), {"axes": axes, **grouped}),))
    params = {"body": body, "in_specs": (spec,) * 6, "out_spec": spec, "check_vma": False}
    return Case((mesh,), tuple(inputs), (Step("shard_map", (*range(6),), params),), spec, jit=True)


def _directed_ragged(target: Target) -> Iterator[Case]:
    if target.profile != "smoke" and target.declares("op:ragged_all_to_all"):
        rng = Random("directed/ragged_all_to_all")
        for dtype in ("float32", "int32") * 2:
            case = _ragged(rng, target)
            data = (replace(each, dtype=dtype) for each in case.inputs[:2])
            typed = case.replace(inputs=(*data, *case.inputs[2:]))
            yield from with_every_kind(typed, target, moves=True)


def _unreduced_output(rng: Random, target: Target) -> Case | None:
    mesh = random_mesh(rng, target.devices, "explicit")
    spec = random_sharding(rng, mesh, rng.choice((1, 2)))
    if not spec.axes:
        return None
    axes = tuple(
        a for a in mesh.shape if a == spec.axes[0] or (a in spec.axes and rng.random() < 0.5)
    )
    kept = tuple(tuple(axis for axis in entry or () if axis not in axes) for entry in spec.spec)
    params = {
        "body": Body((Step("pcast", (0,), {"axes": axes}),)),
        "in_specs": (spec,),
        "out_spec": Sharding(kept, unreduced=axes),
    }
    operand = Operand("float32", tuple(2 * mesh.ways(entry) for entry in spec.spec), spec)
    return Case((mesh,), (operand,), (Step("shard_map", (0,), params),), jit=True)


def _two_inputs(rng: Random, target: Target) -> Case:
    """Blocks under two specs, added once the second is made to vary like the first."""
    mesh, block = _mesh(rng, target), [rng.choice((1, 2)) for _ in range(rng.choice((1, 2)))]
    specs = [random_sharding(rng, mesh, len(block)) for _ in range(2)]
    inputs = [Operand("int32", whole_shape(mesh, spec, block), spec) for spec in specs]
    varying = frozenset(specs[0].axes + specs[1].axes)
    builder = BodyBuilder(mesh.shape, tuple(block), "int32", varying, varying, arity=2)
    if lacking := tuple(axis for axis in specs[0].axes if axis not in specs[1].axes):
        builder.steps.append(Step("pvary", (1,), {"axes": lacking}))
    builder.steps.append(Step("block_add", (0, builder.last)))
    return _case_of(mesh, inputs, builder.finish(rng, (0, 1), specs))


def _matmul(rng: Random, target: Target) -> Case | None:
    """A product whose contracted dimension is split, and the collective that sums its terms."""
    mesh, dtype = random_split_mesh(rng, target.devices), rng.choice(("float32", "int32"))
    axes = random_axes(rng, mesh.shape)
    rows, columns = random_sharding(rng, mesh, 2, skip=axes).spec
    scattered = rng.choice((None, 0, 1))
    n, m = (rng.choice((1, 2, 3)) * (mesh.ways(axes) if dim == scattered else 1) for dim in (0, 1))
    k = rng.choice((1, 2, 3))
    blocks, specs = [(n, k), (k, m)], [Sharding((rows, axes)), Sharding((axes, columns))]
    varying = frozenset(specs[0].axes + specs[1].axes)
    builder = BodyBuilder(mesh.shape, (k, m), dtype, varying, varying, arity=2)
    types = [ArrayType(block, np.dtype(dtype)) for block in blocks]
    builder.add_op("dot_general", types, {"dimension_numbers": (((1,), (0,)), ((), ()))})
    if scattered is None:
        builder.append("psum", axes, None, {})
    else:
        builder.append("psum_scatter", axes, None, {"scatter_dimension": scattered, "tiled": True})
    inputs = [
        Operand(dtype, whole_shape(mesh, spec, block), spec, "shuffled")
        for spec, block in zip(specs, blocks, strict=True)
    ]
    return _case_of(mesh, inputs, builder.finish(rng, (0, 1), specs))


def _nested(rng: Random, target: Target) -> Case | None:
    """The inner body's collective may be over the axes of either shard_map, or of both."""
    mesh = random_split_mesh(rng, target.devices)
    case = _mapped(rng, mesh, rng.choice(("float32", "int32")), [rng.choice(_collectives(target))])
    if case is None or len(mesh.shape) < 2:
        return None
    return case.replace(steps=(randomly_nested(rng, mesh, *case.steps),))


def _two_results(rng: Random, target: Target) -> Case | None:
    ops = rng.choices(_collectives(target), k=rng.choice((1, 2)))
    return _mapped(rng, _mesh(rng, target), rng.choice(_COMMON_DTYPES), ops, two_results=True)


def _shard_map(rng: Random, target: Target) -> Case | None:
    kind = rng.choice(
        ("plain", "moved", "eager", "partial", "partial", "unreduced", "two", "twice")
    )
    if kind in ("unreduced", "two"):
        return (_two_inputs if kind == "two" else _unreduced_output)(rng, target)
    mesh, dtype = random_mesh(rng, target.devices), rng.choice(_COMMON_DTYPES)
    ops = rng.choices(_collectives(target), k=0 if kind == "plain" else 1)
    automatic = [rng.choice(list(mesh.shape))] if kind == "partial" else []
    case = _mapped(rng, mesh, dtype, ops, automatic)
    if case is None or kind in ("plain", "partial"):
        return case
    (operand,) = case.inputs
    if kind == "eager":
        return case.replace(out=None, jit=False)
    if kind == "moved":
        placed = sharding_for(rng, mesh, operand.shape)
        return case.replace(inputs=(replace(operand, sharding=placed),))
    first = (
        sharding_for(rng, mesh, operand.shape) if operand.shape else random_sharding(rng, mesh, 0)
    )
    identity = Step("shard_map", (0,), {"body": Body(), "in_specs": (first,), "out_spec": first})
    return case.replace(steps=(identity, replace(case.steps[0], args=(1,))))


def _pmap(rng: Random, target: Target) -> Case | None:
    count = rng.randint(1, target.devices)
    order = rng.sample(range(target.devices), count) if rng.random() < 0.5 else None
    mesh, dtype = mesh_of((count,), devices=order, names="i"), rng.choice(_COMMON_DTYPES)
    ops = rng.choices(_collectives(target), k=rng.choice((0, 1, 1, 1, 2)))
    block = _random_block(rng, mesh, ops)
    in_axes: list[int | None] = [rng.randint(0, len(block))]
    second_axis = rng.choice((None, rng.randint(0, len(block))))
    if rng.random() < 0.35:
        in_axes.append(second_axis)
    both = frozenset("i")
    builder = BodyBuilder(mesh.shape, block, dtype, both, both, arity=len(in_axes))
    if len(in_axes) == 2:
        builder.steps.append(Step("block_add", (0, 1)))
    if not all(builder.add_collective(rng, op) for op in ops):
        return None
    out_axis = (
        rng.randint(0, len(builder.shape)) if builder.differing or rng.random() < 0.5 else None
    )
    shapes = [block if axis is None else (*block[:axis], count, *block[axis:]) for axis in in_axes]
    adding = [*ops, "psum"] if len(in_axes) == 2 else ops
    inputs = tuple(Operand(dtype, s, None, _fill(rng, dtype, s, adding)) for s in shapes)
    params = {"body": builder.body, "in_axes": tuple(in_axes), "out_axis": out_axis}
    if order is None and rng.random() < 0.5:
        params["default_devices"] = True
    return Case((mesh,), inputs, (Step("pmap", (*range(len(inputs)),), params),))


def _in_shard_map(body: str, dtype: str = "s32") -> str:
    """Blocks of shape [2,3] over a 2x2 mesh, unchecked, so that only the body is at fault."""
    specs = "check_vma=false,in_specs=(P((x,y))),out_spec=P((x,y))"
    return f"x=2,y=2/{dtype}[8,3]@P((x,y))/shard_map(v0,body={{{body}}},{specs})/jit"


_BAD_BODIES = (
    "psum(v0,axes=(q))",
    "all_gather(v0,axes=(q))",
    "psum(v0,axes=(x,y),groups=((0,1),(1,2)))",
    "pmax(v0,axes=(x,y),groups=((1,2,3)))",
    "all_gather(v0,axes=(x,y),groups=((0,1),(2,4)))",
    "all_gather(v0,axes=(x),axis=2,tiled=true)",
    "all_gather(v0,axes=(x),axis=3)",
    "psum_scatter(v0,axes=(x),scatter_dimension=1,tiled=true)",
    "psum_scatter(v0,axes=(x),scatter_dimension=1)",
    "all_to_all(v0,axes=(x),concat_axis=0,split_axis=1,tiled=true)",
    "all_to_all(v0,axes=(x,y),concat_axis=0,split_axis=0)",
    "pswapaxes(v0,axes=(y),axis=1)",
    "ppermute(v0,axes=(x),perm=((0,1),(1,1)))",
    "ppermute(v0,axes=(x),perm=((0,0),(0,1)))",
    "pshuffle(v0,axes=(x),perm=(1,1))",
)
_BAD_MAPS = (
    _in_shard_map("psum_scatter(v0,axes=(x),tiled=true)", "bool"),
    "x=2/s32[3]/shard_map(v0,body={},in_specs=(P(x)),out_spec=P(x))/jit",
    "x=2/s32[2]/shard_map(v0,body={},in_specs=(P(x,_)),out_spec=P(x))/jit",
    "x=2/s32[2]/shard_map(v0,body={block_reshape(v0,shape=())},in_specs=(P(x)),out_spec=P(x))/jit",
    "x=2/s32[2]/shard_map(v0,body={},in_specs=(P(x)),out_spec=P())/jit",
    "x=2,y=2/s32[4]/shard_map(v0,body={psum(v0,axes=(x))},in_specs=(P((x,y))),out_spec=P())/jit",
    "x=2/s32[2]/shard_map(v0,body={all_gather(v0,axes=(x))},in_specs=(P(x)),out_spec=P())/jit",
    "x=2,y=2/s32[4]/shard_map(v0,axis_names=(x),body={},in_specs=(P(y)),out_spec=P(x))/jit",
    "x=2,y=2/s32[4]/shard_map(v0,axis_names=(x),body={},in_specs=(P(x)),out_spec=P((x,y)))/jit",
    "x=2/s32[4]/shard_map(v0,axis_names=(q),body={},in_specs=(P()),out_spec=P())/jit",
    "x=2:e/s32[2,2]@P(_,x)/shard_map(v0,body={},in_specs=(P(x)),out_spec=P(x))/jit",
    "i=2/s32[2]/pmap(v0,body={},in_axes=(none))",
    "i=2/s32[2];s32[1]/pmap(v0,v1,body={},in_axes=(0,0))",
    "i=2/s32[3]/pmap(v0,body={},in_axes=(0))",
    "i=2/s32[2]/pmap(v0,axis_size=3,body={},in_axes=(0))",
    "i=3@2,0,1/s32[2]/pmap(v0,body={},in_axes=(0))",
)


def _rejections(target: Target) -> Iterator[Case]:
    texts = (*map(_in_shard_map, _BAD_BODIES), *_BAD_MAPS)
    for text in texts[:: 6 if target.profile == "smoke" else 1]:
        yield parse_id(f"case/{text}")


def _covers(op: str, traits: str, thorough: bool = True) -> frozenset[str]:
    """A fault may show for one dtype, group size or order of axes alone."""
    shown = ["axis-order", *(f"size-{count}" for count in range(2, 9))]
    shown += [dtype for dtype in ALL_DTYPES if accepts(op, dtype)] if thorough else []
    wanted = [*traits.split(), "size-1", *(f"shows-{each}" for each in shown)]
    return CORNERS | {f"{op}:{trait}" for trait in wanted}


_GROUPS = "strided-groups shows-grouping shows-group-order"
_REDUCING = "strided-groups shows-grouping unequal-groups scalar empty nan replicas"
_CUTTING = f"{_GROUPS} tiled untiled empty nan"

# For each collective: its sampled cases in `quick`, the traits they cover, and whether every dtype.
_SINGLES = {
    "psum": (10, f"{_REDUCING} shows-overflow", True),
    "pmean": (10, _REDUCING, True),
    "pmax": (10, _REDUCING, True),
    "pmin": (10, _REDUCING, True),
    "all_gather": (10, f"{_CUTTING} scalar negative-dimension", True),
    "psum_scatter": (10, f"{_CUTTING} shows-overflow", True),
    "all_to_all": (10, _CUTTING, True),
    "pswapaxes": (4, _GROUPS, False),
    "ppermute": (10, "scalar empty nan", True),
    "pshuffle": (4, "scalar", False),
    "pbroadcast": (10, "scalar empty nan", True),
}
_RAGGED = {f"ragged_all_to_all:{trait}" for trait in f"{_GROUPS} shows-axis-order".split()}
_POSITIONS = {"axis_index:out-of-order", "axis_index:size-1", "axis_size:tuple", PERMUTED, ODD_MESH}
_MAPS = {"shard_map:partial", "shard_map:unchecked", "spec:unreduced", "op:pvary", "eager", "chain"}
_SOLID = CORNERS - {EMPTY}
_PMAPS = {f"pmap:{side}-axis-{axis}" for side in ("in", "out") for axis in (0, 1, 2, "none")}

FAMILIES = [
    *(
        Family(
            op,
            partial(_single, op),
            count,
            partial(directed_collective, op),
            _covers(op, traits, thorough),
            pooled=True,
            needs=(f"op:{op}",),
        )
        for op, (count, traits, thorough) in _SINGLES.items()
    ),
    Family(
        "ragged_all_to_all", _ragged, 10, _directed_ragged, covers=frozenset(_RAGGED), pooled=True
    ),
    Family("axis_index", _position, 10, covers=frozenset(_POSITIONS), pooled=True),
    Family("collective-chain", _chain, 16, pooled=True),
    Family("shard_map", _shard_map, 20, covers=CORNERS | _MAPS, pooled=True),
    Family(
        "matmul-collective",
        _matmul,
        6,
        covers=_SOLID | {"op:psum", "op:psum_scatter"},
        pooled=True,
    ),
    Family("shard_map-nested", _nested, 6, covers=_SOLID, pooled=True),
    Family("shard_map-results", _two_results, 6, covers=_SOLID, pooled=True),
    Family("pmap", _pmap, 20, covers=frozenset({*_PMAPS, PERMUTED, ODD_MESH}), pooled=True),
    Family("per-device-rejection", listed=_rejections, covers=frozenset()),
]
