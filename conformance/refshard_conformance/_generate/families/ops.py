"""A family for each op, and those for Explicit mode, constraints, loops, gradients and bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from refshard._internals import OPS, kind_of
from refshard_backends import Body, Sharding, Step
from refshard_backends._protocol.question import numpy_dtype
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS, EMPTY
from refshard_conformance._case.ids import parse_id
from refshard_conformance._generate.directed import directed_cases
from refshard_conformance._generate.family import Family, Target, mixed_family
from refshard_conformance._generate.programs import ProgramBuilder, Variable, vjp_params
from refshard_conformance._generate.sampling import (
    random_sharding,
    random_split_mesh,
    shape_for,
    sharding_for,
)
from refshard_conformance._ops import DESCRIPTIONS, draw

_DTYPES = (*("float32", "int32") * 4, "float64", "int64", "bfloat16", "uint32", "complex64", "bool")
_EXPLICIT_RULES = tuple(f"EXPL-{number}" for number in range(1, 9))
_ALONG = "EXPL-5"  # the rule of the ops along a dimension, which padding would mislead
_REFUSING = ("EXPL-1", "EXPL-3", "EXPL-4", "EXPL-6", "EXPL-7", "EXPL-8")


def _start(program: ProgramBuilder, name: str, dtype: str | None = None) -> Variable:
    """An input that suits the op."""
    rng, description = program.rng, DESCRIPTIONS[name]
    dtype = dtype or rng.choice([d for d in _DTYPES if kind_of(numpy_dtype(d)) in OPS[name].kinds])
    rank = rng.choice(description.ranks)
    fill = "position" if description.moves else rng.choice(description.fills)
    return program.random_input(dtype, rank, fill)


def splits_an_operand(case: Case) -> bool:
    """Whether an input or a constraint splits something. On one device nothing can."""
    (mesh,) = case.meshes
    shardings = [x.sharding for x in case.inputs] + [step.params.get("to") for step in case.steps]
    return any(each and mesh.ways(each.axes) > 1 for each in shardings) or len(mesh.devices) == 1


def _finish(program: ProgramBuilder, results: Sequence[Variable]) -> Case | None:
    """The case that has all these results as outputs, most of them under a sharding.

    There is none if no input is split, since each device could then compute all on its own.
    """
    shardings = [
        program.sharding(each.array.shape) if program.rng.random() < 0.85 else None
        for each in results
    ]
    case = program.case(results, shardings) if results else None
    return case if case and splits_an_operand(case) else None


def _one_op(name: str, rng: Random, target: Target) -> Case | None:
    program = ProgramBuilder(rng, random_split_mesh(rng, target.devices))
    return _finish(program, program.add_op(name, _start(program, name)))


def _sort_with_indices(rng: Random, target: Target) -> Case | None:
    """How frameworks give sorted values and their indices together."""
    program = ProgramBuilder(rng, random_split_mesh(rng, target.devices))
    keys = _start(program, "sort_key_val")
    shape, dimension = keys.array.shape, rng.randrange(keys.array.ndim)
    indices = program.apply("iota", dtype="int32", shape=shape, dimension=dimension)
    return _finish(program, program.apply("sort_key_val", keys, *indices, dimension=dimension))


def _explicit(name: str, rng: Random, target: Target) -> Case | None:
    """No sharding is asked for: a result must lie where its type says."""
    program = ProgramBuilder(rng, random_split_mesh(rng, target.devices, "explicit"))
    results = program.add_op(name, _start(program, name, rng.choice(("float32", "int32"))))
    return program.case(results) if results else None


def _refused_reshape(target: Target) -> list[Case]:
    """A split that would move elements between devices. Few draws give one."""
    return [parse_id("explicit/x=4:e/f32[8,3]@P(x,_)/reshape(v0,new_sizes=(2,4,3))/jit")]


def _explicit_asked(rng: Random, target: Target) -> Case:
    """A product or a lookup that would be refused, but for the sharding asked of its result."""
    mesh = random_split_mesh(rng, target.devices, "explicit")
    axes, rows, columns = (dims or () for dims in random_sharding(rng, mesh, 3).spec)
    k, n, m = shape_for(rng, 3, [mesh], [Sharding((axes, rows, columns))], empty=0)
    params: dict[str, object] = {"out_sharding": sharding_for(rng, mesh, (n, m))}
    weights = Operand("float32", (k, m), Sharding((axes, columns)))
    if rng.random() < 0.5:
        other = Operand("int32", (n,), Sharding((rows,)), tuple(rng.choices(range(k), k=n)))
        step = Step("take", (0, 1), {**params, "axis": 0})
    else:
        other = Operand("float32", (n, k), Sharding((rows, axes)), "small")
        step = Step(
            "dot_general", (1, 0), {**params, "dimension_numbers": (((1,), (0,)), ((), ()))}
        )
    return Case((mesh,), (weights, other), (step,), jit=True)


def _constraint(name: str, rng: Random, target: Target) -> Case | None:
    """An op on a value whose constraint may leave padding in the last shards."""
    program = ProgramBuilder(rng, random_split_mesh(rng, target.devices))
    shape = tuple(draw.extent(rng) for _ in range(rng.choice(DESCRIPTIONS[name].ranks)))
    if math.prod(shape) > 256:
        return None
    dtype, fill = rng.choice(("float32", "int32")), rng.choice(("position", "shuffled"))
    x = program.add_input(Operand(dtype, shape, program.sharding(shape), fill))
    return _finish(program, program.add_op(name, *program.add_constraint(x)))


def _loop(rng: Random, target: Target) -> Case:
    """Each turn writes a row at the turn's number, rolls the carry, or both, then adds to it."""
    program = ProgramBuilder(rng, random_split_mesh(rng, target.devices))
    carry = program.random_input(rng.choice(("float32", "int32")), rng.choice((1, 2, 2)))
    shape, dtype = carry.array.shape, carry.array.dtype.name
    dim = rng.randrange(len(shape))
    row = (*shape[:dim], min(1, shape[dim]), *shape[dim + 1 :])
    fixed = [
        program.add_input(Operand(dtype, each, program.sharding(each))) for each in (row, shape)
    ]
    starts = tuple(None if at == dim else 0 for at in range(len(shape)))
    # The body's values are the number, the carry, the row, the addend, then its own.
    choices = (
        Step("dynamic_update_slice", (2, 0), {"start_indices": starts}),
        Step("roll", (), {"shift": rng.choice((-1, 1, 2)), "axis": dim}),
        Step("add", (3,)),
        Step(
            "with_sharding_constraint", (), {"to": random_sharding(rng, program.mesh, len(shape))}
        ),
    )
    chosen = enumerate(rng.sample(choices, rng.randint(2, 4)))
    body = Body(tuple(replace(s, args=(3 + at if at else 1, *s.args)) for at, s in chosen))
    count = rng.choice((0, 1, 3, shape[dim], shape[dim]))
    results = program.add_step("fori_loop", [carry, *fixed], [carry.array], count=count, body=body)
    return program.case(results, [program.sharding(shape)])


def _gradient(name: str, rng: Random, target: Target) -> Case | None:
    program = ProgramBuilder(rng, random_split_mesh(rng, target.devices))
    return _finish(program, program.add_gradient(name, _start(program, name, "float32")))


def _pending(rng: Random, target: Target) -> Case:
    """A product or a gradient that stays unreduced, and often the reshard that sums it."""
    mesh = random_split_mesh(rng, target.devices, "explicit")
    axes = tuple(rng.sample(list(mesh.shape), rng.randint(1, min(2, len(mesh.shape)))))
    marked = tuple(name for name in mesh.shape if name in axes)
    rows, columns = (dims or () for dims in random_sharding(rng, mesh, 2, skip=axes).spec)
    n, k, m = shape_for(rng, 3, [mesh], [Sharding((rows, axes, columns))], empty=0)

    def matrix(
        shape: tuple[int, ...], *spec: tuple[str, ...], reduced: tuple[str, ...] = ()
    ) -> Operand:
        return Operand("float32", shape, Sharding(spec, reduced=reduced), "small")

    kind = rng.choice(("einsum", "einsum", "einsum-gradient", "take-gradient"))
    product = {"inputs": ((0, 1), (1, 2)), "output": (0, 2)}
    if kind == "einsum":
        inputs = [matrix((n, k), rows, axes), matrix((k, m), axes, columns)]
        pending = Sharding((rows, columns), unreduced=marked)
        step = Step("einsum", (0, 1), {**product, "out_sharding": pending})
    else:
        # Weights of [n, m], replicated over the axes that split a batch of k.
        result = Sharding((axes, columns))
        inputs = [matrix((k, m), axes, columns), matrix((n, m), (), columns, reduced=marked)]
        if kind == "take-gradient":
            indices = tuple(rng.choices(range(n), k=k))
            inputs.append(Operand("int32", (k,), Sharding((axes,)), indices))
            step = Step("vjp", (0, 1, 2), vjp_params("take", 2, 0, axis=0, out_sharding=result))
        else:
            inputs.append(matrix((k, n), axes, ()))
            step = Step(
                "vjp", (0, 2, 1), vjp_params("einsum", 2, 1, **product, out_sharding=result)
            )
    steps = [step, Step("reshard", (len(inputs),), {"to": sharding_for(rng, mesh, (n, m))})]
    kept = tuple(steps[: rng.choice((1, 2, 2))])
    # Under GSPMD, JAX 0.10 cannot lower an unreduced result even for one device.
    return Case((mesh,), tuple(inputs), kept, jit=True, config={"partitioner": "shardy"})


def _random_bits(rng: Random, target: Target) -> Case:
    mesh, rank = random_split_mesh(rng, target.devices), rng.choice((1, 2, 2))
    to = random_sharding(rng, mesh, rank)
    shape = draw.seldom(rng, shape_for(rng, rank, [mesh], [to]), (5, 3)[:rank])
    dtype = rng.choice(("uint8", "uint32", "uint32", "uint64"))
    params = {"seed": rng.randrange(100), "shape": shape, "dtype": dtype, "to": to}
    steps = (Step("random_bits_xor", (), params),)
    return Case((mesh,), (), steps, sharding_for(rng, mesh, shape), jit=True)


_family = functools.partial(Family, covers=CORNERS - {EMPTY}, pooled=True)


def _op_family(name: str) -> Family:
    edges = {f"{name}:{edge}" for edge in DESCRIPTIONS[name].covers}
    covers = CORNERS | edges if edges else CORNERS - {EMPTY}
    sample = functools.partial(_one_op, name)
    directed = functools.partial(directed_cases, name)
    count = 2 if edges else 1
    return _family(f"op-{name}", sample, count, directed, covers=covers, needs=(f"op:{name}",))


def families_of_ops() -> list[Family]:
    """The families that grow with the table of ops. An op of more weight gets more cases."""
    every = DESCRIPTIONS.values()
    rules = {f"explicit:{rule}" for rule in _EXPLICIT_RULES} | {
        f"refusal:{rule}" for rule in _REFUSING
    }
    return [
        *(_op_family(each.name) for each in every),
        mixed_family(
            "explicit",
            _explicit,
            {each.name: 1 + each.weight // 2 for each in every if each.explicit},
            frozenset(rules),
            _refused_reshape,
        ),
        mixed_family(
            "constraint",
            _constraint,
            {each.name: 1 for each in every if each.covers or each.explicit == _ALONG},
            frozenset({"with_sharding_constraint:uneven"}),
        ),
        mixed_family(
            "gradient",
            _gradient,
            {each.name: 1 for each in every if each.moves or each.linear},
            frozenset(),
        ),
    ]


FAMILIES = [
    *families_of_ops(),
    _family("sort-indices", _sort_with_indices, 4, covers=CORNERS | {"sort_key_val:ties"}),
    _family("explicit-out", _explicit_asked, 8),
    _family("loop", _loop, 8),
    _family(
        "op-unreduced",
        _pending,
        14,
        covers=CORNERS - {EMPTY} | {"einsum:unreduced", "vjp:unreduced"},
    ),
    _family("random-bits", _random_bits, 3),
]
