"""Requests that break one rule each, on otherwise valid random meshes and shardings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from random import Random

from refshard_backends import Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS, EMPTY, ONE_ELEMENT
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import (
    block_shape,
    random_mesh,
    random_sharding,
    shape_for,
)

_Shape = tuple[int, ...]
_Break = Callable[[Mesh, Sharding, _Shape], Case | None]


def _put(mesh: Mesh, sharding: Sharding, shape: _Shape) -> Case:
    return Case((mesh,), (Operand("float32", shape, sharding),))


def _with_entry(
    mesh: Mesh, sharding: Sharding, shape: _Shape, entry: tuple[str, ...] | None
) -> Case:
    """One more dimension, which the entry divides, so that the entry alone is at fault."""
    return _put(mesh, replace(sharding, spec=(*sharding.spec, entry)), (*shape, mesh.ways(entry)))


def _explicit(mesh: Mesh) -> Mesh:
    return replace(mesh, types=("explicit",) * len(mesh.sizes))


def _unused(mesh: Mesh, sharding: Sharding) -> tuple[str, ...]:
    return tuple(name for name in mesh.shape if name not in sharding.axes)[:1]


def _indivisible(mesh: Mesh, sharding: Sharding, shape: _Shape) -> Case | None:
    if mesh.ways(sharding.spec[0]) == 1:
        return None
    return _put(mesh, sharding, (shape[0] + 1, *shape[1:]))


def _indivisible_move(mesh: Mesh, sharding: Sharding, shape: _Shape) -> Case | None:
    if mesh.ways(sharding.spec[0]) == 1:
        return None
    return _put(mesh, Sharding(), (shape[0] + 1, *shape[1:])).replace(out=sharding, jit=True)


def _misshapen_buffers(mesh: Mesh, sharding: Sharding, shape: _Shape) -> Case:
    block = [extent + 1 for extent in block_shape(mesh, sharding, shape)]
    step = Step("from_buffers", (0,), {"shape": shape, "to": sharding})
    return Case((mesh,), (Operand("float32", (len(mesh.devices), *block)),), (step,))


_BREAKS: list[tuple[str, _Break]] = [
    ("MESH-1", lambda m, s, n: _put(replace(m, names=m.names[:-1]), Sharding(), n)),
    ("MESH-2", lambda m, s, n: _put(replace(m, names=(*m.names[:-1], None)), Sharding(), n)),
    ("MESH-3", lambda m, s, n: _put(replace(m, names=("x",) * len(m.names)), Sharding(), n)),
    ("MESH-6", lambda m, s, n: _put(replace(m, types=(*m.types, "explicit")), s, n)),
    ("SPEC-2", lambda m, s, n: _with_entry(m, s, n, s.axes[:1])),
    ("SPEC-2", lambda m, s, n: _with_entry(m, s, n, _unused(m, s) * 2)),
    ("SPEC-3", lambda m, s, n: _with_entry(m, s, n, ("absent",))),
    ("SPEC-3", lambda m, s, n: _put(_explicit(m), replace(s, unreduced=("absent",)), n)),
    ("SPEC-5", lambda m, s, n: _with_entry(_explicit(m), s, n, None)),
    ("SPEC-6", lambda m, s, n: _put(_explicit(m), replace(s, reduced=s.axes[:1]), n)),
    ("SPEC-7", lambda m, s, n: _put(m, replace(s, reduced=_unused(m, s)), n)),
    ("SPEC-8", lambda m, s, n: _put(m, s, n[:-1])),
    ("MEM-2", lambda m, s, n: _put(m, replace(s, memory="no_such_memory"), n)),
    ("LAYOUT-5", _indivisible),
    ("LAYOUT-5", _indivisible_move),
    ("ARRAY-2", _misshapen_buffers),
    ("ARRAY-4", lambda m, s, n: _put(m, s, n).replace(out=Sharding((None,)), jit=True)),
]


def _rejection(rng: Random, target: Target) -> Case | None:
    mesh, rank = random_mesh(rng, target.devices), rng.choice((1, 2, 2))
    sharding = random_sharding(rng, mesh, rank)
    _, build = rng.choice(_BREAKS)
    return build(mesh, sharding, shape_for(rng, rank, [mesh], [sharding], empty=0))


FAMILIES = [
    Family(
        "rejection",
        _rejection,
        110,
        covers=CORNERS - {EMPTY, ONE_ELEMENT} | {f"refusal:{rule}" for rule, _ in _BREAKS},
    )
]
