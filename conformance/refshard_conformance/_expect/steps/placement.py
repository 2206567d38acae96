"""Steps that build, move and describe arrays."""

from __future__ import annotations

import numpy as np

import refshard as rs
from refshard._internals import Array, buffers_of
from refshard_backends import Sharding
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.comparison import NUMBERS
from refshard_conformance._expect.evaluation import Evaluation, step


@step("reshard")
def reshard(run: Evaluation, x: rs.ShardedArray | Array, to: Sharding) -> rs.ShardedArray:
    return run.move(x, to)


@step("from_callback")
def from_callback(run: Evaluation, x: Array, to: Sharding) -> rs.ShardedArray:
    """Builds the host array ``x`` by giving each device the slice that the backend asks for."""
    run.test("ARRAY-2")
    return run.place(x, to)


@step("from_buffers")
def from_buffers(
    run: Evaluation, stacked: Array, shape: tuple[int, ...], to: Sharding
) -> rs.ShardedArray:
    """Gives row k of the host array ``stacked`` to the k-th device in mesh order."""
    run.test("ARRAY-2")
    run.note_layout(shape, to)
    built = rs.make_array_from_single_device_arrays(shape, run.sharding(to), list(stacked))
    run.note_blocks(built.layout)
    return built


@step("from_terms")
def from_terms(run: Evaluation, stacked: rs.ShardedArray, to: Sharding) -> rs.ShardedArray:
    """Reads each device's one row of ``stacked`` as its term. No data moves."""
    target = run.sharding(to)
    pending = tuple(axis for axis in target.mesh.axis_names if axis in to.unreduced)
    if (
        stacked.sharding.spec != rs.P(pending, *target.spec)
        or stacked.shape[0] != stacked.layout.tiles[0]
    ):
        raise InvalidCase("from_terms takes one row a term, sharded over the unreduced axes")
    shape = stacked.shape[1:]
    uneven = run.note_layout(shape, to)
    rows = [np.asarray(buffer[0]) for buffer in buffers_of(stacked)]
    built = rs.make_array_from_single_device_arrays(shape, target, rows, uneven=uneven)
    run.test("UNRED-1")
    run.compare(NUMBERS)
    run.terms_given = True
    layout = run.reducing(built.layout, to.reduction, built.dtype)
    return rs.ShardedArray(target, layout, buffers=buffers_of(built))


@step("to_hlo")
def to_hlo(run: Evaluation, sharding: Sharding, rank: int) -> dict[str, str]:
    run.test("TEXT-1")
    return {"hlo": run.sharding(sharding).to_hlo(rank)}


@step("to_sdy")
def to_sdy(run: Evaluation, sharding: Sharding, rank: int) -> dict[str, str]:
    """The attribute from its dimensions on: the mesh's symbol is the backend's to name."""
    run.test("TEXT-2")
    text = run.sharding(sharding).to_sdy(rank)
    return {"sdy": text.removeprefix("#sdy.sharding<@mesh, ").removesuffix(">")}
