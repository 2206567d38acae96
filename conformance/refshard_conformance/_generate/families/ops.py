"""A family for each op, and those for Explicit mode, constraints, loops, gradients and bits."""

from __future__ import annotations

import functools
from dataclasses import replace
from random import Random

from refshard._internals import OPS, Op, draw, kind_of
from refshard_backends import Body, Mesh, Sharding, Step
from refshard_backends._protocol.question import numpy_dtype
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS, EMPTY
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.programs import Draft, Value
from refshard_conformance._generate.sampling import (
    random_mesh,
    random_sharding,
    shape_for,
    sharding_for,
)

_DTYPES = (*("float32", "int32") * 4, "float64", "int64", "bfloat16", "uint32", "complex64", "bool")
_LINEAR = tuple(name for name, op in OPS.items() if op.moves or op.linear)
# Partitioners have the most code for these ops, so they get the most cases, with these edges.
_INDEXING = ("out-of-range", "batched", "indexed-window", "mode-clip")
_SLIDING = ("wide-halo", "strided", "negative-padding", "base-dilation", "window-dilation")
_INTRICATE = {
    "reshape": ("splitting", "merging"),
    "concatenate": ("unequal-parts", "empty-operand"),
    "slice": ("strided", "empty-result"),
    "pad": ("negative-padding", "interior-padding"),
    "dynamic_slice": ("out-of-range", "negative-index", "run-time-index"),
    "dynamic_update_slice": ("out-of-range", "negative-index", "run-time-index"),
    "gather": (*_INDEXING, "repeated-indices", "mode-fill"),
    "scatter": (*_INDEXING, "mode-drop"),
    "scatter_add": (*_INDEXING, "repeated-indices", "mode-drop"),
    "dot_general": ("batched", "several-contractions", "outer-product"),
    "einsum": ("batched", "several-contractions", "outer-product"),
    "reduce_window": (*_SLIDING, "window-add", "window-max"),
    "conv_general_dilated": (*_SLIDING, "feature-groups", "batch-groups"),
}
# The ops of each Explicit-mode rule.
_RULED = {
    "EXPL-1": ("add", "max", "lt", "neg", "convert_element_type"),
    "EXPL-2": ("transpose", "broadcast_in_dim"),
    "EXPL-3": ("concatenate", "select", "dynamic_update_slice"),
    "EXPL-4": ("rev", "roll", "slice", "pad", "dynamic_slice", "reduce_window"),
    "EXPL-5": ("reduce_sum", "reduce_max", "argmax", "cumsum", "sort", "top_k"),
    "EXPL-6": ("reshape",),
    "EXPL-7": ("dot_general", "einsum"),
    "EXPL-8": ("take", "gather"),
}
_REFUSING = ("EXPL-1", "EXPL-3", "EXPL-4", "EXPL-6", "EXPL-7", "EXPL-8")


def _mesh(rng: Random, target: Target, kind: str = "auto") -> Mesh:
    """A mesh of several devices, unless the target has only one."""
    meshes = [random_mesh(rng, target.devices, kind) for _ in range(3)]
    return next((mesh for mesh in meshes if len(mesh.devices) > 1), meshes[0])


def _start(draft: Draft, op: Op, dtype: str | None = None) -> Value:
    """An input that suits the op."""
    rng = draft.rng
    dtype = dtype or rng.choice([d for d in _DTYPES if kind_of(numpy_dtype(d)) in op.kinds])
    rank = rng.choice((3, 3, 4) if op.name == "conv_general_dilated" else (1, 1, 2, 2, 2, 3))
    ordered = op.rule in ("OP-10", "OP-11", "OP-12")  # ascending data would hide their faults
    fills = ("shuffled", "small") if ordered else ("position", "position", "small")
    return draft.random_input(dtype, rank, "position" if op.moves else rng.choice(fills))


def _finish(draft: Draft, result: Value | None) -> Case | None:
    if result is None:
        return None
    return draft.case(draft.sharding(result.array.shape) if draft.rng.random() < 0.85 else None)


def _one_op(op: Op, rng: Random, target: Target) -> Case | None:
    draft = Draft(rng, _mesh(rng, target))
    x = _start(draft, op)
    result = draft.add_op(op.name, x)
    if op.name == "iota" and result is not None:
        total = OPS["add"](x.array, result.array)
        result = draft.add_step("add", [x, result], total)
    return _finish(draft, result)


def _explicit(rng: Random, target: Target) -> Case | None:
    """No ``out``: the result must lie where its type says."""
    op = OPS[rng.choice(rng.choice(list(_RULED.values())))]
    draft = Draft(rng, _mesh(rng, target, "explicit"))
    result = draft.add_op(op.name, _start(draft, op, rng.choice(("float32", "int32"))))
    return None if result is None else draft.case()


def _explicit_asked(rng: Random, target: Target) -> Case:
    """A product or a lookup that would be refused, but for the sharding asked of its result."""
    mesh = _mesh(rng, target, "explicit")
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


def _constraint(rng: Random, target: Target) -> Case | None:
    """An op on a value whose constraint may leave padding in the last shards."""
    draft = Draft(rng, _mesh(rng, target))
    shape = tuple(draw.extent(rng) for _ in range(rng.choice((1, 2, 2))))
    dtype, fill = rng.choice(("float32", "int32")), rng.choice(("position", "shuffled"))
    x = draft.add_input(Operand(dtype, shape, draft.sharding(shape), fill))
    return _finish(
        draft, draft.add_random_op(draft.add_constraint(x), [*_INTRICATE, *_RULED["EXPL-5"]])
    )


def _loop(rng: Random, target: Target) -> Case:
    """Each turn writes a row at the turn's number, rolls the carry, or both, then adds to it."""
    draft = Draft(rng, _mesh(rng, target))
    carry = draft.random_input(rng.choice(("float32", "int32")), rng.choice((1, 2, 2)))
    shape, dtype = carry.array.shape, carry.array.dtype.name
    dim = rng.randrange(len(shape))
    row = (*shape[:dim], min(1, shape[dim]), *shape[dim + 1 :])
    fixed = [draft.add_input(Operand(dtype, each, draft.sharding(each))) for each in (row, shape)]
    starts = tuple(None if at == dim else 0 for at in range(len(shape)))
    # The body's values are the number, the carry, the row, the addend, then its own.
    choices = (
        Step("dynamic_update_slice", (2, 0), {"start_indices": starts}),
        Step("roll", (), {"shift": rng.choice((-1, 1, 2)), "axis": dim}),
        Step("add", (3,)),
        Step("with_sharding_constraint", (), {"to": random_sharding(rng, draft.mesh, len(shape))}),
    )
    chosen = enumerate(rng.sample(choices, rng.randint(2, 4)))
    body = Body(tuple(replace(s, args=(3 + at if at else 1, *s.args)) for at, s in chosen))
    count = rng.choice((0, 1, 3, shape[dim], shape[dim]))
    draft.add_step("fori_loop", [carry, *fixed], carry.array, count=count, body=body)
    return draft.case(draft.sharding(shape))


def _vjp(op: str, count: int, wrt: int, **params: object) -> dict[str, object]:
    return {"body": Body((Step(op, tuple(range(count)), params),)), "wrt": wrt}


def _gradient(rng: Random, target: Target) -> Case | None:
    op, draft = OPS[rng.choice(_LINEAR)], Draft(rng, _mesh(rng, target))
    drawn = draft.draw_use(op, _start(draft, op, "float32"))
    if drawn is None:
        return None
    operands, params = drawn
    wrt = rng.choice(op.data_positions(len(operands)))
    if not op.moves and operands[wrt].array.size > 64:  # the model takes a pass for each element
        return None
    shape = op.result_shape(*(each.array.shape for each in operands), **params)
    cotangent = draft.add_input(Operand("float32", shape, draft.sharding(shape)))
    step = _vjp(op.name, len(operands), wrt, **params)
    return _finish(
        draft, draft.add_step("vjp", [cotangent, *operands], operands[wrt].array, **step)
    )


def _pending(rng: Random, target: Target) -> Case:
    """A product or a gradient that stays unreduced, and often the reshard that sums it."""
    mesh = _mesh(rng, target, "explicit")
    axes = tuple(rng.sample(list(mesh.shape), rng.randint(1, min(2, len(mesh.shape)))))
    marked = tuple(name for name in mesh.shape if name in axes)
    rows, columns = (dims or () for dims in random_sharding(rng, mesh, 2, skip=axes).spec)
    n, k, m = shape_for(rng, 3, [mesh], [Sharding((rows, axes, columns))], empty=0)

    def matrix(shape: tuple[int, ...], *spec: tuple[str, ...], reduced: bool = False) -> Operand:
        return Operand("float32", shape, Sharding(spec, reduced=marked * reduced), "small")

    kind = rng.choice(("einsum", "einsum", "einsum-gradient", "take-gradient"))
    product = {"inputs": ((0, 1), (1, 2)), "output": (0, 2)}
    if kind == "einsum":
        inputs = [matrix((n, k), rows, axes), matrix((k, m), axes, columns)]
        pending = Sharding((rows, columns), unreduced=marked)
        step = Step("einsum", (0, 1), {**product, "out_sharding": pending})
    else:
        # Weights of [n, m], replicated over the axes that split a batch of k.
        result = Sharding((axes, columns))
        inputs = [matrix((k, m), axes, columns), matrix((n, m), (), columns, reduced=True)]
        if kind == "take-gradient":
            indices = tuple(rng.choices(range(n), k=k))
            inputs.append(Operand("int32", (k,), Sharding((axes,)), indices))
            step = Step("vjp", (0, 1, 2), _vjp("take", 2, 0, axis=0, out_sharding=result))
        else:
            inputs.append(matrix((k, n), axes, ()))
            step = Step("vjp", (0, 2, 1), _vjp("einsum", 2, 1, **product, out_sharding=result))
    steps = [step, Step("reshard", (len(inputs),), {"to": sharding_for(rng, mesh, (n, m))})]
    kept = tuple(steps[: rng.choice((1, 2, 2))])
    # Under GSPMD, JAX 0.10 cannot lower an unreduced result even for one device.
    return Case((mesh,), tuple(inputs), kept, jit=True, config={"partitioner": "shardy"})


def _random_bits(rng: Random, target: Target) -> Case:
    mesh, rank = _mesh(rng, target), rng.choice((1, 2, 2))
    to = random_sharding(rng, mesh, rank)
    shape = draw.seldom(rng, shape_for(rng, rank, [mesh], [to]), (5, 3)[:rank])
    dtype = rng.choice(("uint8", "uint32", "uint32", "uint64"))
    params = {"seed": rng.randrange(100), "shape": shape, "dtype": dtype, "to": to}
    steps = (Step("random_bits_xor", (), params),)
    return Case((mesh,), (), steps, sharding_for(rng, mesh, shape), jit=True)


_family = functools.partial(Family, covers=CORNERS - {EMPTY}, pooled=True)


def _op_family(op: Op) -> Family:
    edges = {f"{op.name}:{edge}" for edge in _INTRICATE.get(op.name, ())}
    covers = CORNERS | edges if edges else CORNERS - {EMPTY}
    sample = functools.partial(_one_op, op)
    return _family(f"op-{op.name}", sample, 16 if edges else 5, covers=covers)


FAMILIES = [
    *map(_op_family, OPS.values()),
    _family(
        "explicit",
        _explicit,
        80,
        covers=CORNERS
        | {f"explicit:{rule}" for rule in _RULED}
        | {f"refusal:{rule}" for rule in _REFUSING},
    ),
    _family("explicit-out", _explicit_asked, 8),
    _family("constraint", _constraint, 30, covers=CORNERS | {"with_sharding_constraint:uneven"}),
    _family("loop", _loop, 12),
    _family("gradient", _gradient, 40),
    _family(
        "op-unreduced",
        _pending,
        20,
        covers=CORNERS - {EMPTY} | {"einsum:unreduced", "vjp:unreduced"},
    ),
    _family("random-bits", _random_bits, 5),
]
