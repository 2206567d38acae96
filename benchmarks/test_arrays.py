"""The data path, on 128 MiB over 8 devices, beside one plain copy and beside JAX.

An array that was *placed* whole keeps one buffer, of which its shards are views, so gathering or
resharding it copies nothing. An array *built* from a buffer for each device has to be assembled
first. That is the path to set beside a copy; the other is here to show that it is free.
"""

import copy

import jax
import numpy as np
import pytest

import refshard as rs

AXES = ("x", "y")
SOURCE, TARGET = ("x", "y"), (None, ("y", "x"))


def on(spec, grid=(4, 2), module=rs):
    return module.NamedSharding(module.make_mesh(grid, AXES), module.P(*spec))


def build(value, sharding):
    return rs.make_array_from_callback(value.shape, sharding, value.__getitem__)


@pytest.fixture(scope="module")
def value():
    return np.arange(2**25, dtype=np.int32).reshape(2**13, 2**12)


@pytest.fixture(scope="module")
def jax_array(value):
    return jax.device_put(value, on(SOURCE, module=jax)).block_until_ready()


def beside_copy_and_jax(compare, value, subject, jax_call):
    result = compare(
        subject,
        compare.peer("a plain copy", value.copy, within=1.5),
        compare.peer("JAX", jax_call, faster=1),
    )
    compare.figure("peak memory / data", compare.peak(subject) / value.nbytes, at_most=1.2)
    return result


def assert_shards(shards, value):
    assert all(np.array_equal(shard.data, value[shard.index]) for shard in shards)


@pytest.mark.parametrize("spec", [SOURCE, ("y",)], ids=["split", "4 replicas"])
def test_device_put(compare, value, spec):
    ours, theirs = on(spec), on(spec, module=jax)
    shards = beside_copy_and_jax(
        compare,
        value,
        lambda: rs.device_put(value, ours).addressable_shards,
        # Without may_alias, JAX on a CPU can keep a pointer to the source instead of a copy.
        lambda: jax.device_put(value, theirs, may_alias=False).block_until_ready(),
    )
    assert_shards(shards, value)


@pytest.mark.parametrize("spec", [SOURCE, ("y",)], ids=["split", "4 replicas"])
def test_building_from_blocks(compare, value, spec):
    """This also compares the replicas, so its time grows with them. Its memory must not."""
    compare(lambda: build(value, on(spec)), compare.peer("a plain copy", value.copy))
    peak = compare.peak(lambda: build(value, on(spec)))
    compare.figure("peak memory / data", peak / value.nbytes, at_most=1.2)


@pytest.mark.parametrize("make", [rs.device_put, build], ids=["placed", "built"])
def test_gather(compare, value, jax_array, make):
    # Both libraries remember a gather, so each call gets a new array over the same buffers.
    array, buffers = make(value, on(SOURCE)), [shard.data for shard in jax_array.addressable_shards]

    def jax_gather():
        fresh = jax.make_array_from_single_device_arrays(value.shape, jax_array.sharding, buffers)
        return np.asarray(fresh)

    result = beside_copy_and_jax(compare, value, lambda: np.asarray(copy.copy(array)), jax_gather)
    assert np.array_equal(result, value)


@pytest.mark.parametrize("make", [rs.device_put, build], ids=["placed", "built"])
def test_reshard(compare, value, jax_array, make):
    array, target = make(value, on(SOURCE)), on(TARGET)
    compiled = jax.jit(lambda x: x, out_shardings=on(TARGET, module=jax))
    shards = beside_copy_and_jax(
        compare,
        value,
        lambda: rs.reshard(copy.copy(array), target).addressable_shards,
        lambda: compiled(jax_array).block_until_ready(),
    )
    assert_shards(shards, value)


def test_carrying_out_a_sum(compare, value):
    """Four terms of 32 MiB, beside adding them with NumPy."""
    terms = np.split(value, 4)
    pending = rs.NamedSharding(rs.make_mesh((4,), ("x",)), rs.P(unreduced={"x"}))
    array = rs.make_array_from_single_device_arrays(terms[0].shape, pending, terms)

    def reduce():
        return rs.reshard(copy.copy(array), on(TARGET)).addressable_shards

    assert_shards(compare(reduce, compare.peer("NumPy's sum", lambda: sum(terms))), sum(terms))
    compare.figure("peak memory / terms", compare.peak(reduce) / value.nbytes, at_most=1.2)


@pytest.mark.parametrize(
    ("shape", "grid", "grown"),
    [
        ((2**13, 2**12), (4, 2), (4, 2)),
        ((2**13, 2**12), (4, 2), (40, 2)),
        ((2**10, 2**10), (256, 4), (2560, 4)),
    ],
    ids=["data", "data and 80 devices", "data and 10,240 devices"],
)
def test_growth_at_ten_times(compare, shape, grid, grown):
    """Builds an array from blocks, then reshards it. Linear growth is 1; 1.2 allows for noise.

    The peer is ten runs of a tenth that keep both arrays. Otherwise they would reuse each other's
    memory with no page fault, and end before Python's collector starts: the whole can do neither.
    """

    def job(rows, grid):
        value = np.ones((rows, shape[1]), np.int8)
        source, target = on(SOURCE, grid), on([("y", "x")], grid)

        def run():
            built = build(value, source)
            return built, rs.reshard(built, target).addressable_shards

        return run

    tenth, whole = job(shape[0], grid), job(10 * shape[0], grown)
    tenths = compare.peer("ten tenths", lambda: [tenth() for _ in range(10)], within=1.2)
    compare(whole, tenths, rounds=5)
    compare.figure("peak memory / a tenth", compare.peak(whole) / compare.peak(tenth), at_most=10.5)
