"""The vectorised Layout against the naive definition, and against literal values."""

import itertools
import math
import pickle
import random

import numpy as np
import pytest

import naive
import refshard as rs
from random_shardings import every_spec, random_mesh, random_spec
from refshard import P

POLICIES = ["reject", "pad", "nested"]


def assert_naive(sharding, shape, uneven):
    spec = [() if e is None else e if isinstance(e, tuple) else (e,) for e in sharding.spec]
    try:
        expected = naive.holdings(
            shape,
            dict(sharding.mesh.shape),
            spec,
            uneven,
            sharding.spec.unreduced,
            sharding.logical_device_ids,
        )
    except ValueError:
        with pytest.raises(rs.IndivisibleError, match="LAYOUT-5"):
            sharding.layout(shape, uneven)
        return
    layout = sharding.layout(shape, uneven)
    assert layout.starts.tolist() == [[r.start for r in each.ranges] for each in expected]
    assert layout.stops.tolist() == [[r.stop for r in each.ranges] for each in expected]
    assert layout.term_ids.tolist() == [each.term for each in expected]
    assert layout.replica_ids.tolist() == [each.replica_id for each in expected]
    for index, each in zip(layout.indices, expected, strict=True):
        assert tuple(range(n)[cut] for n, cut in zip(shape, index, strict=True)) == each.ranges


@pytest.mark.rule("LAYOUT-1", "LAYOUT-2", "LAYOUT-3", "LAYOUT-4", "LAYOUT-6", "LAYOUT-7", "MESH-8")
@pytest.mark.parametrize("uneven", POLICIES)
@pytest.mark.parametrize("grid", [(2, 3, 2), (3, 1, 4)])
def test_every_small_spec(grid, uneven):
    mesh = rs.AbstractMesh(grid, ("x", "y", "z"))
    for spec in every_spec(mesh.axis_names, 2):
        for shape in [(12, 24), (10, 7), (0, 1)]:
            assert_naive(rs.NamedSharding(mesh, P(*spec)), shape, uneven)


@pytest.mark.rule("LAYOUT-8", "UNRED-1", "MESH-7")
@pytest.mark.parametrize("uneven", POLICIES)
def test_random_shardings(uneven):
    rng = random.Random(uneven)
    for _ in range(250):
        mesh, shape = random_mesh(rng), [rng.randrange(13) for _ in range(rng.randrange(4))]
        order = rng.choice([None, rng.sample(range(mesh.size), mesh.size)])
        spec = random_spec(rng, mesh.axis_names, len(shape), pending=rng.random() < 0.3)
        sharding = rs.NamedSharding(mesh, spec, logical_device_ids=order)
        assert_naive(sharding, shape, uneven)
        assert sharding.layout(shape, "pad").device_ids.tolist() == [
            d.id for d in mesh.devices.flat
        ]


@pytest.mark.parametrize(
    ("uneven", "lengths"), [("pad", [2, 2, 2, 2, 2, 0, 0, 0]), ("nested", [2, 2, 1, 0, 2, 2, 1, 0])]
)
def test_ten_rows_over_eight_devices(uneven, lengths):
    layout = rs.NamedSharding(rs.make_mesh((2, 4), ("x", "y")), P(("x", "y"))).layout([10], uneven)
    assert (layout.stops - layout.starts).ravel().tolist() == lengths
    assert layout.shard_shape == (2,)


@pytest.mark.rule("LIMIT-1")
@pytest.mark.parametrize("count", [14, 40, 64])
def test_many_axes(count):
    names = [f"a{axis}" for axis in range(count)]
    sizes = [2 if axis in (0, 5, 6, count - 1) else 1 for axis in range(count)]
    mesh = rs.make_mesh(sizes, names, devices=range(15, -1, -1))
    sharding = rs.NamedSharding(mesh, P(names[:5:-1], names[0], unreduced={names[5]}))
    assert_naive(sharding, (7, 2), "nested")
    array = rs.device_put(np.ones((4, 2)), sharding)
    assert [shard.device.id for shard in array.addressable_shards] == list(range(15, -1, -1))
    assert rs.reshard(array, sharding.update(spec=P())).tolist() == [[1, 1]] * 4
    assert mesh.local_mesh is mesh
    assert len(sharding.devices_indices_map((4, 2))) == len(mesh.local_devices) == 16
    assert sharding.update(logical_device_ids=range(16)).to_hlo(2).startswith("{devices=[4,2,2]")


def test_a_dozen_real_axes():
    names = [f"a{axis}" for axis in range(12)]
    layout = rs.NamedSharding(rs.make_mesh([2] * 12, names), P(names[::-1])).layout([4096])
    assert layout.starts.ravel().tolist() == [int(f"{row:012b}"[::-1], 2) for row in range(4096)]


@pytest.mark.rule("LIMIT-2")
@pytest.mark.parametrize("extent", [2**63 - 1, 2**63 - 2, 2**63 - 8, 2**62 + 1])
@pytest.mark.parametrize("grid", [(2, 3), (7, 1), (5, 11)])
def test_the_largest_extents(extent, grid):

    def cut(start, stop, ways):
        room = -((start - stop) // ways)
        return itertools.pairwise(min(start + k * room, stop) for k in range(ways + 1))

    sharding = rs.NamedSharding(rs.AbstractMesh(grid, ("x", "y")), P(("x", "y")))
    expected = {
        "pad": list(cut(0, extent, math.prod(grid))),
        "nested": [box for piece in cut(0, extent, grid[0]) for box in cut(*piece, grid[1])],
    }
    for uneven, boxes in expected.items():
        assert [(s.start, s.stop) for (s,) in sharding.layout([extent], uneven).indices] == boxes


def test_equality_ignores_the_order_of_rows():
    def layout(ids, *spec):
        return rs.NamedSharding(rs.Mesh(ids, ("x", "y")), P(*spec)).layout((4,))

    first, second = layout([[0, 1], [2, 3]], "x"), layout([[0, 2], [1, 3]], "y")
    assert first == second == pickle.loads(pickle.dumps(first))
    assert hash(first) == hash(second)
    assert first != layout([[0, 1], [2, 3]], "y")


def test_a_layout_copies_what_it_is_given():
    ids, starts = np.array([7], np.int32), np.array([[0]])
    layout = rs.Layout([2], [1], ids, starts, [[2]])
    ids[0] = starts[0, 0] = 1
    assert layout == rs.NamedSharding(rs.Mesh([7], "x"), P()).layout((2,))
