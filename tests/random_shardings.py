"""Seeded meshes, specs and shapes for the tests of the model."""

import itertools
import math

import numpy as np

import refshard as rs

GRIDS = [(1,), (2,), (4,), (6,), (2, 2), (2, 3), (4, 2), (1, 4), (2, 2, 2), (2, 1, 3)]


def random_mesh(rng, grids=GRIDS, pool=10):
    """An Explicit mesh over some of the devices 0 to ``pool`` - 1, shuffled half of the time."""
    grid = rng.choice(grids)
    count = math.prod(grid)
    ids = rng.sample(range(pool), count) if rng.random() < 0.5 else range(count)
    return rs.make_mesh(grid, tuple("xyzw"[: len(grid)]), devices=np.array(ids))


def random_spec(rng, names, rank, pending=False):
    """Gives each axis to a dimension, to ``unreduced`` if ``pending``, or to nothing."""
    entries, unreduced = [[] for _ in range(rank)], []
    for name in rng.sample(names, len(names)):
        rng.choice([*entries, [], *[unreduced] * (2 * pending)]).append(name)
    return rs.P(*entries, unreduced=set(unreduced))


def random_sharding(rng, rank, pending=False, mesh=None):
    mesh = mesh or random_mesh(rng)
    return rs.NamedSharding(mesh, random_spec(rng, mesh.axis_names, rank, pending))


def every_spec(names, rank):
    """Every way to hand some of the axes, in any order, to the dimensions."""
    for count in range(len(names) + 1):
        for used in itertools.permutations(names, count):
            for dims in itertools.combinations_with_replacement(range(rank), count):
                pairs = list(zip(used, dims, strict=True))
                yield tuple(tuple(a for a, at in pairs if at == dim) for dim in range(rank))


def counting(shape, dtype=np.int32):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


def with_terms(shape, sharding, uneven="reject"):
    """An array whose terms all differ, and those terms."""
    layout = sharding.layout(shape, uneven)
    terms = [counting(shape) + 1000 * term for term in range(layout.num_terms)]
    rows = zip(layout.term_ids, layout.indices, strict=True)
    buffers = [np.asarray(terms[term], np.int32)[(*index, ...)] for term, index in rows]
    return rs.make_array_from_single_device_arrays(shape, sharding, buffers, uneven=uneven), terms
