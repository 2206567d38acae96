import copy
import pickle
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import refshard as rs
from random_shardings import counting, random_mesh, random_sharding, with_terms
from refshard import P

MESH = rs.make_mesh((2, 2), ("x", "y"), devices=[3, 1, 0, 70])
VALUE = counting((4, 4))


def on(*entries, mesh=MESH, **roles):
    return rs.NamedSharding(mesh, P(*entries, **roles))


def from_blocks(value, sharding):
    return rs.make_array_from_callback(value.shape, sharding, lambda at: value[(*at, ...)].copy())


def blocks(array):
    return [shard.data.tolist() for shard in array.addressable_shards]


ML_DTYPES = [
    kind
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]


@pytest.mark.rule("ARRAY-1", "ARRAY-2", "RESHARD-1")
@pytest.mark.parametrize(
    "dtype", [*ML_DTYPES, *"bHqefdD", ">f4", "M8[s]", "m8[D]", "S2", "V3", "i1,f4"], ids=str
)
def test_every_bit_pattern_survives(dtype):
    value = np.frombuffer(bytes(range(256)) * np.dtype(dtype).itemsize, dtype).reshape(16, 16)
    for array in (rs.device_put(value, on("x")), from_blocks(value, on("x"))):
        moved = rs.reshard(array, on(None, ("y", "x")))
        assert moved.dtype == value.dtype
        assert np.asarray(moved).tobytes() == value.tobytes()
        assert moved.addressable_shards[1].data.tobytes() == value[:, 8:12].tobytes()


@pytest.mark.rule("ARRAY-3")
@pytest.mark.parametrize(
    ("dtype", "first", "second"),
    [
        (float, 0.0, -0.0),
        (complex, complex(np.nan, 1), complex(np.nan, 2)),
        (ml_dtypes.bfloat16, np.nan, np.inf),
        (ml_dtypes.int4, -8, 7),
        (bool, False, True),
        ("U3", "a", "ab"),
        (np.dtypes.StringDType(), "a" * 40, "b" * 40),
        ("M8[Y]", "NaT", "2020"),
        ("i1,2f4", (1, (np.nan, 2)), (1, (np.nan, 3))),
        (object, np.arange(3), None),
        (object, float("nan"), {}),
    ],
)
@pytest.mark.parametrize("shape", [(), (3, 2**13)], ids=["scalar", "large"])
def test_replicas_that_differ_are_named(dtype, first, second, shape):
    if np.dtype(dtype).hasobject:
        shape = shape[:1]
    buffers = [np.empty(shape, dtype) for _ in range(4)]
    for buffer in buffers:
        buffer.fill(copy.deepcopy(first))
    assert rs.make_array_from_single_device_arrays(shape, on(), buffers).dtype == dtype
    buffers[3].reshape(-1)[-1] = second
    with pytest.raises(rs.ShardingError, match=r"(?s)devices 3 and 70 .*ARRAY-3"):
        rs.make_array_from_single_device_arrays(shape, on(), buffers)


def test_nans_with_other_payloads_are_equal_replicas():
    buffers = [np.uint32([0x7FC00000 + k]).view(np.float32) for k in range(4)]
    assert np.isnan(rs.make_array_from_single_device_arrays((1,), on(), iter(buffers)).item())


@pytest.mark.parametrize("shape", [(), (0,), (4, 0), (1,) * 64])
def test_scalars_zero_sizes_and_the_highest_rank(shape):
    value = counting(shape)
    for array in (from_blocks(value, on()), rs.device_put(value, on(unreduced={"x", "y"}))):
        moved = rs.reshard(rs.reshard(array, on(unreduced={"y"})), on())
        np.testing.assert_equal(
            (moved.shape, np.asarray(moved).tobytes()), (shape, value.tobytes())
        )


@pytest.mark.rule("ARRAY-5")
@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("build", [rs.device_put, from_blocks])
def test_nothing_changes_a_shard(build, clone):
    source = VALUE.copy()
    array = clone(build(source, on("x")))
    source[:] = 0
    for data in (np.asarray(array), array.addressable_data(1), array[:2]):
        with pytest.raises(ValueError, match="WRITEABLE"):
            data.setflags(write=True)
        data.dtype = np.float32
    np.array(array)[:] = 0
    assert array.tolist() == VALUE.tolist()
    assert blocks(array) == [VALUE[:2].tolist()] * 2 + [VALUE[2:].tolist()] * 2


@pytest.mark.parametrize("shape", [(1, 1026, 2050), (2, 2**20 + 2)])
def test_copies_large_enough_for_threads(shape):
    value, sharding = counting(shape[::-1]).T, on(None, "y")
    for array in (rs.device_put(value, sharding), from_blocks(value, sharding)):
        assert np.array_equal(array, value)


def test_a_callback_may_reuse_its_buffer():
    scratch = np.empty((2, 4), np.int32)

    def fill(index):
        scratch[:] = VALUE[index]
        return scratch

    assert rs.make_array_from_callback((4, 4), on("y"), fill).tolist() == VALUE.tolist()


def test_donation_deletes_only_what_is_donated():
    kept, given = rs.device_put((VALUE, VALUE), on("x"))
    moved = rs.device_put((kept, given), on("y"), donate=(False, True))
    assert (kept.is_deleted(), given.is_deleted()) == (False, True)
    assert moved[1].tolist() == VALUE.tolist()
    with pytest.raises(rs.ShardingError, match="ARRAY-5"):
        np.asarray(given)


@pytest.mark.rule("RESHARD-2", "RESHARD-3")
def test_a_reshard_keeps_the_value():
    """RESHARD-2, RESHARD-3 (the model takes any device list), UNRED-1, UNRED-2, UNRED-3"""
    rng = random.Random(0)
    for _ in range(200):
        shape, mesh = [rng.randrange(7) for _ in range(rng.randrange(3))], random_mesh(rng)
        array, terms = with_terms(shape, random_sharding(rng, len(shape), True, mesh), "nested")
        target = random_sharding(rng, len(shape), True, rng.choice([mesh, None]))
        total = np.zeros(shape, np.int32)
        for shard in rs.reshard(array, target, uneven="pad").addressable_shards:
            total[shard.index] += shard.data * (shard.replica_id == 0)
        assert np.array_equal(total, sum(terms))


def test_only_the_axes_that_leave_are_summed():
    array, _ = with_terms((), on(unreduced={"x", "y"}))
    assert blocks(array) == [1, 1001, 2001, 3001]
    half = rs.reshard(array, on(unreduced={"y"}))
    assert blocks(half) == [2002, 4002, 2002, 4002]
    assert blocks(rs.reshard(half, array.sharding)) == [2002, 4002, 0, 0]
    assert blocks(rs.reshard(half, on(unreduced={"x"}))) == [6004, 6004, 0, 0]


@pytest.mark.parametrize(
    ("dtype", "terms", "total"),
    [(np.int8, [100, 100, 1, 0], -55), (ml_dtypes.bfloat16, [256, 1, 1, 0], 258)],
)
def test_sums_wrap_or_round_once(dtype, terms, total):
    buffers = [np.full((5, 5000), term, dtype) for term in terms]
    array = rs.make_array_from_single_device_arrays((5, 5000), on(unreduced={"x", "y"}), buffers)
    assert (np.asarray(rs.reshard(array, on())) == total).all()


@pytest.mark.rule("UNRED-5", "MEM-1")
def test_reduced_axes_and_memory_kinds_change_no_block():
    marked = rs.device_put(VALUE, on("x", reduced={"y"}).with_memory_kind("pinned_host"))
    assert blocks(marked) == blocks(rs.device_put(VALUE, on("x")))
    assert marked.sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize("build", [rs.device_put, from_blocks])
def test_replicas_take_no_memory(build):
    value, mesh = np.ones(2**20, np.int8), rs.make_mesh((2, 16), ("x", "y"))
    tracemalloc.start()
    try:
        array = build(value, on("x", mesh=mesh))
        assert len(array.addressable_shards) == 32
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.2 * value.nbytes  # the copy, and two blocks that the callback itself makes
    assert len(pickle.dumps(array)) < 1.1 * value.nbytes


TWO_HOSTS = rs.Mesh([[0, 1], [rs.Device(2048, 1), rs.Device(2049, 1)]], ("x", "y"))


@pytest.mark.rule("PROC-2")
def test_a_process_sees_its_own_shards():
    array = rs.device_put(VALUE, on("y", mesh=TWO_HOSTS))
    with rs.as_process(1):
        shards = array.addressable_shards
        assert [(shard.device.id, shard.replica_id) for shard in shards] == [(2048, 1), (2049, 1)]
        assert array.sharding.addressable_devices == {shard.device for shard in shards}
        assert not array.is_fully_addressable
    with rs.as_process(2):
        assert not array.sharding.has_addressable_devices


@pytest.mark.rule("PROC-3")
@pytest.mark.parametrize(
    ("spec", "second", "whole"),
    [
        (P("x"), [3, 4], [1, 2, 3, 4]),
        (P(("y", "x")), [3, 4], [1, 3, 2, 4]),
        (P("y"), [1, 2], [1, 2]),
    ],
)
def test_host_local_to_global_and_back(spec, second, whole):
    array = rs.host_local_array_to_global_array(rs.HostLocal([[1, 2], second]), TWO_HOSTS, spec)
    assert array.tolist() == whole
    back = rs.global_array_to_host_local_array(array, TWO_HOSTS, spec)
    assert [back[0].tolist(), back[1].tolist()] == [[1, 2], second]


def build(buffers, **options):
    return rs.make_array_from_single_device_arrays((4,), on("x"), buffers, **options)


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("ARRAY-2", lambda: build([np.ones(2)] * 3)),
        ("ARRAY-2", lambda: build([np.ones(2), np.ones(3)] * 2)),
        ("ARRAY-2", lambda: build([np.ones(2), np.ones(2, int)] * 2)),
        ("ARRAY-2", lambda: build(dict.fromkeys(range(4), np.ones(2)))),
        ("ARRAY-4", lambda: rs.device_put(VALUE, on(P.UNCONSTRAINED, mesh=TWO_HOSTS))),
        ("UNRED-1", lambda: rs.device_put(np.array(["a"]), on(unreduced={"x"}))),
        ("UNRED-3", lambda: rs.device_put(ml_dtypes.float8_e8m0fnu(1), on(unreduced={"x"}))),
        ("UNRED-4", lambda: np.asarray(rs.device_put(VALUE, on(unreduced={"x"})))),
        ("PROC-3", lambda: rs.host_local_array_to_global_array(VALUE, TWO_HOSTS, P())),
        ("USE-1", lambda: build(None)),
        ("USE-1", lambda: build([[1, [2]]] * 4)),
        ("USE-1", lambda: build([np.ones(2)] * 4, dtype="real")),
        ("USE-1", lambda: rs.make_array_from_callback((4,), on(), None)),
        ("USE-1", lambda: rs.device_put(VALUE, MESH)),
        ("USE-2", lambda: rs.device_put([VALUE, VALUE], [on()])),
    ],
)
def test_refusals(rule, call):
    with pytest.raises(rs.ShardingError) as refusal:
        call()
    assert refusal.value.rule == rule


def test_arithmetic_reads_the_whole_value_and_changes_no_array():
    x = y = rs.device_put(VALUE, on("x", "y"))
    y += 1
    assert np.array_equal(y, VALUE + 1) and np.array_equal(x, VALUE)
    assert np.array_equal(1 - x @ x.T, 1 - VALUE @ VALUE.T)
    assert (x == rs.reshard(x, on("y"))).all() and (x != VALUE[0, 0]).sum() == 15
    assert x.sum(axis=0).tolist() == VALUE.sum(axis=0).tolist()
    assert f"{rs.device_put(1 / 3, on()):.2f}" == "0.33" and f"{x}" == repr(x)
    with pytest.raises(rs.ShardingError, match="UNRED-4"):
        rs.device_put(VALUE, on(mesh=rs.make_mesh((2,), ("x",)), unreduced={"x"})) * 2


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: rs.device_put(rs.HostLocal([VALUE, VALUE])), "PROC-3"),
        (lambda: rs.shard_map(abs, mesh=MESH, out_specs=P())(rs.HostLocal([1, 2])), "PROC-3"),
        (lambda: rs.device_put(np.ma.masked_less(VALUE, 3)), "USE-1"),
        (lambda: rs.device_put_replicated(VALUE, 2), "USE-1"),
        (lambda: rs.make_array_from_single_device_arrays((), on(), np.zeros(())), "USE-1"),
        (lambda: rs.explicit_sharding("neg", [(4,)], on()), "USE-1"),
        (lambda: rs.pmap(abs, devices=2), "USE-1"),
    ],
)
def test_what_is_not_plain_data_or_a_sequence_is_refused(call, rule):
    with pytest.raises(rs.ShardingError, match=rule):
        call()


def test_host_local_arrays_compare_by_value():
    assert rs.HostLocal([VALUE, VALUE]) == rs.HostLocal({1: VALUE, 0: VALUE.copy()})
    assert rs.HostLocal([VALUE]) != rs.HostLocal([VALUE + 1])
    assert rs.HostLocal([VALUE]) != rs.HostLocal({1: VALUE})


@pytest.mark.parametrize("at", [0, 2**17 + 5, -1])
def test_one_differing_bit_in_large_replicas_is_found(at):
    blocks = np.zeros((4, 2**18 + 3), np.float32)
    blocks[:, 7] = np.nan
    blocks[1, 7] = -np.nan
    rs.make_array_from_single_device_arrays(blocks.shape[1:], on(), blocks)
    blocks[2, at] = -0.0
    with pytest.raises(rs.ShardingError, match="devices 3 and 0"):
        rs.make_array_from_single_device_arrays(blocks.shape[1:], on(), blocks)


def test_device_get_gathers_each_array_of_a_tree():
    rows = rs.NamedSharding(rs.make_mesh((2,), ("x",)), P("x"))
    stacked = rs.device_put_sharded([np.array([1]), np.array([2])], [0, 1])
    host = rs.device_get({"w": [rs.device_put(np.arange(4), rows), stacked], "step": 3, "no": None})
    assert [type(each) for each in host["w"]] == [np.ndarray] * 2
    assert [each.tolist() for each in host["w"]] == [[0, 1, 2, 3], [[1], [2]]]
    assert (host["step"], host["no"]) == (3, None)
