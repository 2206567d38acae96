"""Layouts beside JAX's index computation, and plans beside layouts."""

import jax
import numpy as np
import pytest
from jax._src import named_sharding, op_shardings, sharding

import refshard as rs

AXES = ("x", "y", "z")
SHAPE = (2**16, 2**16)
SPEC = (("z", "x"), "y")


@pytest.mark.parametrize("sharding_is", ["new", "known"])
def test_layout_of_8_devices(compare, sharding_is):
    """Neither side remembers the result. Of a known sharding, JAX remembers how it is tiled."""
    ours = rs.NamedSharding(rs.make_mesh((2, 2, 2), AXES), rs.P(*SPEC))
    theirs = jax.NamedSharding(jax.make_mesh((2, 2, 2), AXES), jax.P(*SPEC))

    def uncached():
        if sharding_is == "new":
            named_sharding.named_sharding_to_xla_hlo_sharding.cache_clear()
        sharding._common_shard_shape.cache_clear()
        return sharding.common_devices_indices_map.__wrapped__(theirs, SHAPE)

    peer = compare.peer("JAX's uncached devices_indices_map", uncached, within=2)
    assert compare(lambda: ours.layout(SHAPE), peer).indices == tuple(uncached().values())


def test_layout_of_65536_devices(compare):
    grid = (64, 32, 32)
    ours = rs.NamedSharding(rs.make_mesh(grid, AXES), rs.P(*SPEC))
    theirs = jax.NamedSharding(jax.sharding.AbstractMesh(grid, AXES), jax.P(*SPEC))

    def uncached():
        return op_shardings.op_sharding_to_indices(theirs._to_xla_hlo_sharding(2), SHAPE, 2**16)

    peer = compare.peer("JAX's uncached indices", uncached, faster=75)
    assert compare(lambda: ours.layout(SHAPE), peer).indices == uncached()


def test_layout_of_a_million_devices_with_its_mesh(compare):
    def layout():
        return rs.NamedSharding(rs.make_mesh((256, 64, 64), AXES), rs.P(*SPEC)).layout(SHAPE)

    def fill():
        return np.full((2**20, 2), 1), np.full((2**20, 2), 2)

    compare(layout, compare.peer("filling starts and stops", fill, within=3))
    compare.figure("peak memory, MB", compare.peak(layout) / 1e6, at_most=200)


def move(grid, shuffled=False):
    mesh = rs.make_mesh(grid, AXES)
    ids = np.random.default_rng(0).permutation(mesh.size) if shuffled else None
    other = rs.make_mesh(grid, AXES, devices=ids)
    return rs.NamedSharding(mesh, rs.P("y", "x")), rs.NamedSharding(other, rs.P(*SPEC))


def totals(source, target, shape=SHAPE):
    plan = rs.plan_reshard(shape, source, target, np.float32)
    return plan.bytes_received, plan.bytes_sent


@pytest.mark.parametrize("meshes", ["one mesh", "shuffled devices"])
def test_plan_totals_of_65536_devices(compare, meshes):
    """Both layouts, and the bytes that each device receives and sends.

    Run alone, this is slower: until a process has freed a larger array, glibc gives these few
    megabytes back to the system after every plan, though not after every layout.
    """
    source, target = move((64, 32, 32), meshes != "one mesh")
    peer = compare.peer("layout()", lambda: target.layout(SHAPE), within=20)
    received, sent = compare(lambda: totals(source, target), peer)
    assert received.sum() == sent.sum() > 0


def test_plan_totals_at_ten_times_the_devices(compare):
    small, large, shape = move((64, 32, 32)), move((640, 32, 32)), (10 * 2**16,) * 2
    tenth = compare.peer("a tenth", lambda: totals(*small, shape), within=12)
    compare(lambda: totals(*large, shape), tenth)
    peaks = [compare.peak(lambda pair=pair: totals(*pair, shape)) for pair in (large, small)]
    compare.figure("peak memory / a tenth", peaks[0] / peaks[1], at_most=10.5)
