"""Transforms: of each op, of collectives, of each other, and in Explicit mode."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from random import Random

from refshard_backends import Mesh
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.features import SIZE_1_AXIS
from refshard_conformance._expect.expectation import expect
from refshard_conformance._generate.family import Family, Target, mixed_family
from refshard_conformance._generate.programs import ProgramBuilder
from refshard_conformance._generate.sampling import mesh_of, random_split_mesh
from refshard_conformance._generate.sampling_per_device import COLLECTIVES, random_shard_map
from refshard_conformance._generate.transforming import (
    TRANSFORMS,
    is_nonlinear,
    small_operand,
    transformed,
    with_random_outputs,
)
from refshard_conformance._ops import DESCRIPTIONS

# What transforms are tried on. It is a fixed list, so that a new op changes no case here.
_COMMON_OPS = (
    *("add", "mul", "mul", "max", "rev", "transpose", "reshape", "broadcast_in_dim"),
    *("concatenate", "reduce_sum", "reduce_max", "cumsum", "dot_general"),
)
_PLAIN = ("vmap", "scan", "cond", "while_loop", "remat", "vjp", "jvp")
_CLIPPED_EXTREMA = {"scatter_max:out-of-range", "scatter_min:out-of-range"}
_MOST_ELEMENTS = 16  # in the first input
_Sampler = Callable[[str, Random, Target], Case]


def _chain(rng: Random, mesh: Mesh, ops: Sequence[str], *, constrained: bool = False) -> Case:
    program, rank = ProgramBuilder(rng, mesh), rng.choice(DESCRIPTIONS[ops[0]].ranks)
    x = program.add_input(small_operand(rng, mesh, "float32", rank, _MOST_ELEMENTS))
    for name in ops:
        if not (results := program.add_op(name, x)):
            raise InvalidCase(f"{name} does not suit the value")
        x = results[-1]
    if not x.array.size:
        raise InvalidCase("an empty result shows nothing of a transform")
    if constrained:
        (x,) = program.add_constraint(x, program.sharding(x.array.shape))
    return program.case([x])


def _of_op(transform: str, name: str, rng: Random, target: Target) -> Case:
    case = _chain(rng, random_split_mesh(rng, target.devices), [name])
    # On one device too, JAX's derivative of such an update is infinite.
    if transform == "vjp" and expect(case).features & _CLIPPED_EXTREMA:
        raise InvalidCase("the scatter is out of range")
    return transformed(rng, case, transform)


def _composed(names: str, rng: Random, target: Target) -> Case:
    """``names`` are transforms, the innermost first, joined by plus signs."""
    mesh, ops = random_split_mesh(rng, target.devices), rng.sample(_COMMON_OPS, rng.choice((1, 2)))
    case = _chain(rng, mesh, ops, constrained=names.startswith("spmd-vmap"))
    return transformed(rng, case, *names.split("+"))


def _of_collective(names: str, rng: Random, target: Target) -> Case:
    """``names`` are a collective and a transform of its shard_map, joined by a plus sign."""
    op, transform = names.split("+")
    mesh = random_split_mesh(rng, min(target.devices, 6))
    x = small_operand(rng, mesh, "float32", rng.choice((1, 2)), 12)
    step = random_shard_map(rng, mesh, x.shape, x.dtype, ops=[op], in_spec=x.sharding, edge=False)
    if step is None:
        raise InvalidCase(f"{op} does not suit the value")
    return transformed(rng, Case((mesh,), (x,), (step,), jit=True), transform)


def _explicit_mesh(rng: Random, target: Target) -> Mesh:
    """Half the time with an axis of size 1, as when a job is tried on fewer devices."""
    if target.devices < 2 or rng.random() < 0.5:
        return random_split_mesh(rng, target.devices, "explicit")
    return mesh_of(rng.choice(((1, 2), (2, 1))), "explicit")


def _explicit(names: str, rng: Random, target: Target) -> Case:
    """A chain whose shardings are settled. ``names`` are transforms, or an op that begins it."""
    transforms = [name for name in names.split("+") if name in TRANSFORMS]
    ops = [name for name in names.split("+") if name in DESCRIPTIONS]
    ops += rng.sample(_COMMON_OPS, (1 if transforms else 3) - min(len(ops), 1))
    case = _chain(rng, _explicit_mesh(rng, target), ops)
    if expect(case).may_refuse or not case.inputs[0].sharding.axes:  # type: ignore[union-attr]
        raise InvalidCase("the chain may be refused, or splits nothing")
    return transformed(rng, case, *transforms)


def _family(
    name: str, sample: _Sampler, parts: Iterable[str], *covers: str, each: int = 1
) -> Family:
    def finished(part: str, rng: Random, target: Target) -> Case | None:
        with contextlib.suppress(InvalidCase):
            return with_random_outputs(rng, sample(part, rng, target))
        return None

    return mixed_family(name, finished, dict.fromkeys(parts, each), frozenset(covers))


def _joined(*choices: Sequence[str]) -> list[str]:
    return ["+".join(each) for each in itertools.product(*choices)]


_NONLINEAR = list(filter(is_nonlinear, DESCRIPTIONS))
_SPECIAL = [name for name, each in DESCRIPTIONS.items() if each.covers and "f" in each.op.kinds]
_EXPLICIT_GRADIENTS = ("broadcast_in_dim", "reshape", "dot_general", "conv_general_dilated", "sort")

FAMILIES = [
    _family(
        "gradient-nonlinear", functools.partial(_of_op, "vjp"), _NONLINEAR, "vjp:dense-max-pool"
    ),
    _family("vmap-op", functools.partial(_of_op, "vmap"), _SPECIAL),
    _family(
        "transform",
        _composed,
        [name for name in TRANSFORMS if name != "shard_map"],
        *("vmap:unmapped-operand", "vmap:inner-dimension"),
        *("scan:carry", "scan:outputs", "scan:reverse"),
        each=3,
    ),
    _family(
        "transform-nested",
        _composed,
        [
            *_joined(_PLAIN, ("vmap", "jvp", "shard_map")),
            *_joined(("vmap", "scan", "cond", "remat", "jvp", "shard_map"), ("vjp", "scan")),
            *("vjp+vjp", "remat+scan+vjp", "scan+shard_map+vjp", "shard_map+remat+vjp"),
            *("shard_map+spmd-vmap", "shard_map+cond", "shard_map+while_loop"),
        ],
    ),
    _family(
        "transform-collective",
        _of_collective,
        [
            *_joined(COLLECTIVES, ["vmap"]),
            *_joined([op for op in COLLECTIVES if op not in ("pmax", "pmin")], ["vjp"]),
            *_joined(("psum", "all_gather", "psum_scatter", "ppermute"), ("jvp", "spmd-vmap")),
        ],
    ),
    _family(
        "explicit-chain",
        _explicit,
        [*_PLAIN, *_EXPLICIT_GRADIENTS, *_joined(_EXPLICIT_GRADIENTS, ["vjp"]), "vjp+vmap"],
        SIZE_1_AXIS,
    ),
]
