import json
import os
import pickle
import random
import subprocess

import numpy as np
import pytest

import refshard as rs
from refshard import Chunked, NoSharding, Replicated, ShardedAxis, ShardingSpec, Unstacked

# Rows unstacked, columns halved, and the mesh in another order than the factors.
SPEC = ShardingSpec([Unstacked(2), Chunked([2])], [ShardedAxis(1), Replicated(2), ShardedAxis(0)])
X = np.arange(8).reshape(2, 4)
LEFT, RIGHT = slice(0, 2), slice(2, 4)


def random_specs(count):
    rng = random.Random(0)
    for _ in range(count):
        sharding, shape, factors = [], [], 0
        for _ in range(rng.randint(0, 3)):
            chunks = rng.choices((1, 2, 2, 3), k=rng.choice((0, 1, 1, 2)))
            stacked = len(chunks) == 1 and rng.random() < 0.5
            sharding.append(
                Unstacked(*chunks) if stacked else Chunked(chunks) if chunks else NoSharding()
            )
            shape.append(int(np.prod(chunks)) * (1 if stacked else rng.randint(1, 2)))
            factors += len(chunks)
        mapping = [*map(ShardedAxis, range(factors)), *map(Replicated, (2, 3)[: rng.randint(0, 2)])]
        yield ShardingSpec(sharding, rng.sample(mapping, len(mapping))), tuple(shape)


@pytest.mark.rule("PMAP-7")
def test_indices_walk_the_mesh_row_major():
    assert SPEC.mesh_shape == SPEC.indices(X.shape).shape == (2, 2, 2)
    expected = [(0, LEFT), (1, LEFT)] * 2 + [(0, RIGHT), (1, RIGHT)] * 2
    assert list(rs.spec_to_indices(X.shape, SPEC)) == expected
    assert SPEC.to_named_sharding(axis_names=("a", "b", "c")).spec == rs.P("c", "a")
    assert SPEC.to_hlo() == "{devices=[2,2,2]<=[4,2]T(1,0) last_tile_dim_replicate}"
    assert pickle.loads(pickle.dumps(SPEC)) in {SPEC}


def test_conversions_keep_the_layout():
    for spec, shape in random_specs(80):
        layout = spec.layout(shape)
        named = spec.to_named_sharding()
        assert ShardingSpec.from_named_sharding(named, len(shape)).layout(shape) == layout
        assert ShardingSpec.from_layout(layout).layout(shape) == layout
        assert (
            ShardingSpec.from_hlo(spec.to_hlo(), len(shape), spec.num_devices).layout(shape)
            == layout
        )


def test_a_sharded_device_array_has_both_surfaces():
    given = [X[index] for index in rs.spec_to_indices(X.shape, SPEC)]
    array = rs.ShardedDeviceArray(X.shape, SPEC, given, devices=range(10, 18))
    assert array.tolist() == X.tolist()
    assert (array.sharding_spec, array.indices[5]) == (SPEC, (1, RIGHT))
    assert array.device_buffers[5].tolist() == [6, 7]
    assert array.global_shards[5].data.tolist() == [[6, 7]]
    assert array.global_shards[5].device.id == 15
    assert array.one_replica_buffer_indices == [0, 1, 4, 5]
    array.delete()
    with pytest.raises(rs.ShardingError, match="deleted"):
        _ = array.device_buffers


@pytest.mark.rule("PMAP-9")
def test_shards_are_stacked_in_device_order():
    tree = rs.device_put_sharded([{"a": row} for row in X], [3, 1])
    assert tree["a"].tolist() == X.tolist()
    assert [shard.device.id for shard in tree["a"].global_shards] == [3, 1]
    assert rs.device_put_replicated(5, [0, 1, 2]).tolist() == [5, 5, 5]
    assert rs.pmap(np.negative)(tree["a"]).sharding_spec == tree["a"].sharding_spec


def named(spec, **options):
    return rs.NamedSharding(rs.make_mesh((4,), "x"), spec, **options)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: Chunked([0]), "PMAP-7"),
        (lambda: Chunked(2), "USE-1"),
        (lambda: ShardingSpec([Chunked([2, 2])], [ShardedAxis(0)]), "PMAP-7"),
        (lambda: ShardingSpec([ShardedAxis(0)], []), "USE-1"),
        (lambda: ShardingSpec([], [Replicated(2**25)]), "LIMIT-1"),
        (lambda: SPEC.layout((4, 4)), "PMAP-7"),
        (lambda: SPEC.layout((2,)), "PMAP-7"),
        (lambda: SPEC.layout((2, 3)), "LAYOUT-5"),
        (lambda: SPEC.layout((2, 4), devices=range(9)), "PMAP-7"),
        (lambda: ShardingSpec.from_named_sharding(named(rs.P(unreduced={"x"})), 1), "PMAP-8"),
        (lambda: ShardingSpec.from_layout(named(rs.P("x")).layout((6,), "pad")), "PMAP-8"),
        (lambda: ShardingSpec.from_hlo("{devices=[4]0,1,3,2}"), "PMAP-8"),
        (lambda: rs.ShardedDeviceArray(X.shape, SPEC, [X[:1, :2]] * 8), "ARRAY-2"),
        (lambda: rs.ShardedDeviceArray(X.shape, SPEC, np.arange(16).reshape(8, 2)), "ARRAY-3"),
        (lambda: rs.device_put_sharded([X], [0, 1]), "PMAP-9"),
        (lambda: rs.device_put_sharded([X, X.T], [0, 1]), "PMAP-9"),
    ],
)
def test_refusals(call, rule):
    with pytest.raises(rs.ShardingError) as caught:
        call()
    assert caught.value.rule == rule


IN_OLD_JAX = """
import json, sys
import jax, numpy as np
from jax._src import sharding_specs as old

def build(entries):
    return [getattr(old, name)(*fields) for name, fields in entries]

specs = [(old.ShardingSpec(build(a), build(b)), shape) for a, b, shape in json.load(sys.stdin)]
x, devices = np.arange(8).reshape(2, 4), [jax.devices()[k] for k in (3, 1)]
arrays = [
    jax.device_put_sharded(list(x), devices),
    jax.device_put_replicated(x, devices),
    jax.pmap(lambda v: v, devices=devices)(x),
    jax.pmap(lambda v: v, out_axes=1)(x),
]
print(json.dumps([
    [[repr(spec), repr(old.spec_to_indices(shape, spec))] for spec, shape in specs],
    [
        [repr(a.sharding.sharding_spec)]
        + [[s.device.id, repr(s.index), s.data.tolist()] for s in a.addressable_shards]
        for a in arrays
    ],
]))
"""


@pytest.mark.environments
def test_against_the_last_jax_that_had_it(interpreter):
    def plain(entries):
        return [(type(entry).__name__, list(vars(entry).values())) for entry in entries]

    specs = list(random_specs(300))
    answer = subprocess.run(
        [interpreter("jax-0.6.2"), "-c", IN_OLD_JAX],
        input=json.dumps([(plain(s.sharding), plain(s.mesh_mapping), shape) for s, shape in specs]),
        stdout=subprocess.PIPE,
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "4"},
        text=True,
        check=True,
    )
    indices, arrays = json.loads(answer.stdout)
    assert indices == [[repr(s), repr(rs.spec_to_indices(shape, s))] for s, shape in specs]
    ours = [
        rs.device_put_sharded(list(X), [3, 1]),
        rs.device_put_replicated(X, [3, 1]),
        rs.pmap(lambda v: v, devices=[3, 1])(X),
        rs.pmap(lambda v: v, out_axes=1)(X),
    ]
    for array, theirs in zip(ours, arrays, strict=True):
        rows = zip(array.global_shards, array.indices, array.device_buffers, strict=True)
        shards = [[shard.device.id, repr(index), data.tolist()] for shard, index, data in rows]
        assert [repr(array.sharding_spec), *shards] == theirs
