"""Each collective against values worked out from docs/spec/collectives.md."""

from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest

import refshard as rs
from refshard import lax
from refshard._per_device import collectives

# Device ids are out of order, to show that only coordinates count.
MESH = rs.Mesh([[5, 2], [0, 7]], ("x", "y"))
XY, YX = ("x", "y"), ("y", "x")
ONE = [1, 2, 4, 8]
TWO = [[1, 2], [3, 4], [5, 6], [7, 8]]
FOUR = np.arange(16).reshape(4, 4)
nan = np.nan


def each_device(function, *blocks):
    """Row k of each argument, and of the result, belongs to the k-th device in mesh order."""

    def body(*rows):
        return np.asarray(function(*(row[0, ...] for row in rows)))[None]

    mapped = rs.shard_map(body, mesh=MESH, in_specs=rs.P(XY), out_specs=rs.P(XY))
    return np.asarray(mapped(*map(np.asarray, blocks)))


def grouped(*groups):
    return {"axis_index_groups": groups}


@pytest.mark.parametrize(
    ("function", "blocks", "expected"),
    [
        (lambda v: lax.psum(v, "x"), ONE, [5, 10, 5, 10]),
        (lambda v: lax.psum(v, "y"), ONE, [3, 3, 12, 12]),
        (lambda v: lax.psum(v, ["y", "x"]), ONE, [15] * 4),
        (lambda v: lax.psum(v, ()), ONE, ONE),
        (lambda v: lax.all_gather(v, ()), ONE, ONE),
        (lambda v: lax.ppermute(v, (), []), ONE, [0] * 4),
        (lambda v: lax.all_to_all(v[None], (), 0, 1), TWO, np.reshape(TWO, (4, 2, 1))),
        (lambda v: lax.psum(v, 0), TWO, [3, 7, 11, 15]),
        (lambda v: lax.psum(v > 1, (0, "x")), TWO, [3, 4, 3, 4]),
        (lambda v: lax.psum(v[:0], 0), TWO, [0] * 4),
        (lambda v: lax.pmax(v, ("y", -1)), TWO, [4, 4, 8, 8]),
        (lambda v: lax.pmin(v, 0), TWO, [1, 3, 5, 7]),
        (lambda v: lax.psum(v, XY, **grouped([3, 0], [1, 2])), ONE, [9, 6, 6, 9]),
        (lambda v: lax.psum(v, YX, **grouped([0, 1], [2, 3])), ONE, [5, 10, 5, 10]),
        (lambda v: lax.psum(v, "x"), [3] * 4, [6] * 4),
        (lambda v: lax.pmean(v, "y"), ONE, [1.5, 1.5, 6, 6]),
        (lambda v: lax.pmean(v, XY, **grouped([3], [0, 1, 2])), [0, 1, 2, 3], [1, 1, 1, 3]),
        (lambda v: lax.pmax(v, "x"), [1, 9, 4, 8], [4, 9, 4, 9]),
        (lambda v: lax.pmin(v, "x"), [1, 9, 4, 8], [1, 8, 1, 8]),
        (lambda v: lax.pmax(v, "y"), [nan, 1, 2, 3], [nan, nan, 3, 3]),
        (lambda v: lax.pmin(v, "y"), [1, nan, 2, 3], [nan, nan, 2, 2]),
        (lambda v: lax.all_gather(v, YX), ONE, [[1, 4, 2, 8]] * 4),
        (
            lambda v: lax.all_gather(v, XY, **grouped([3, 0], [2, 1])),
            ONE,
            [[8, 1], [4, 2], [4, 2], [8, 1]],
        ),
        (lambda v: lax.all_gather(v, "x", tiled=True), TWO, [[1, 2, 5, 6], [3, 4, 7, 8]] * 2),
        (lambda v: lax.all_gather(v, "x", axis=-1), TWO, [[[1, 5], [2, 6]], [[3, 7], [4, 8]]] * 2),
        (lambda v: lax.all_gather(v, "x", tiled=True), np.zeros((4, 0)), np.zeros((4, 0))),
        (lambda v: lax.psum_scatter(v, "x"), TWO, [6, 10, 8, 12]),
        (lambda v: lax.psum_scatter(v, YX, tiled=True), FOUR, [[24], [32], [28], [36]]),
        (
            lambda v: lax.psum_scatter(v, "y", scatter_dimension=-1, **grouped([1, 0])),
            TWO,
            [6, 4, 14, 12],
        ),
        (lambda v: lax.all_to_all(v, "y", 0, 0), TWO, [[1, 3], [2, 4], [5, 7], [6, 8]]),
        (
            lambda v: lax.all_to_all(v, YX, -1, -1),
            FOUR,
            [[0, 8, 4, 12], [2, 10, 6, 14], [1, 9, 5, 13], [3, 11, 7, 15]],
        ),
        (
            lambda v: lax.all_to_all(v.reshape(2, 2), "x", 1, 0, tiled=True)[:, 0],
            FOUR,
            [[0, 2, 8, 10], [4, 6, 12, 14], [1, 3, 9, 11], [5, 7, 13, 15]],
        ),
        (
            lambda v: lax.all_to_all(v.reshape(2, 2), "x", 0, 1).ravel(),
            FOUR,
            [[0, 8, 1, 9], [4, 12, 5, 13], [2, 10, 3, 11], [6, 14, 7, 15]],
        ),
        (lambda v: lax.pswapaxes(v, "x", 0), TWO, [[1, 5], [3, 7], [2, 6], [4, 8]]),
        (lambda v: lax.ppermute(v, "y", zip([0], [1], strict=True)), ONE, [0, 1, 0, 4]),
        (lambda v: lax.ppermute(v, "y", []), ONE, [0] * 4),
        (
            lambda v: lax.ppermute(lax.axis_index(YX), YX, [(k, (k + 1) % 4) for k in range(4)]),
            ONE,
            [3, 1, 0, 2],
        ),
        (lambda v: lax.pshuffle(v, XY, np.array([1, 2, 3, 0])), ONE, [2, 4, 8, 1]),
        (lambda v: lax.pbroadcast(v, "x", 1), ONE, [4, 8, 4, 8]),
        (lambda v: lax.pbroadcast(v, YX, 1), ONE, [4] * 4),
        (lambda v: lax.axis_index(YX), ONE, [0, 2, 1, 3]),
        (lambda v: lax.axis_index("y"), ONE, [0, 1, 0, 1]),
        (lambda v: [lax.axis_size("x"), lax.axis_size(XY), lax.psum(1, XY)], ONE, [[2, 4, 4]] * 4),
        (lambda v: lax.pcast(lax.pvary(v, "x"), "y", to="varying"), ONE, ONE),
    ],
)
def test_values(function, blocks, expected):
    result = each_device(function, blocks)
    assert result.shape == np.shape(expected)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("name", "dtype", "blocks", "value", "result_dtype"),
    [
        ("psum", bool, [1, 1, 0, 1], 3, np.int32),
        ("psum", np.int8, [100, 100, 0, 0], -56, np.int8),
        ("psum", ml_dtypes.bfloat16, [256, 1, 1, 0], 258, ml_dtypes.bfloat16),
        ("psum", ml_dtypes.uint4, [9, 9, 0, 0], 2, ml_dtypes.uint4),
        ("pmean", bool, [1, 1, 0, 1], 0.75, np.float32),
        ("pmean", np.int32, ONE, 3.75, np.float32),
        ("pmean", np.int64, ONE, 3.75, np.float64),
        ("pmean", np.float16, ONE, 3.75, np.float16),
        ("pmean", np.complex64, [1j, 1j, 2, 2], 1 + 0.5j, np.complex64),
        ("pmax", bool, [0, 0, 1, 0], True, bool),
        ("pmin", np.uint64, [2**63, 2**64 - 1, 2**63 + 1, 2**63], 2**63, np.uint64),
    ],
)
def test_result_dtypes(name, dtype, blocks, value, result_dtype):
    result = each_device(lambda v: getattr(lax, name)(v, XY), np.array(blocks, dtype))
    assert result.dtype == result_dtype
    assert result.tolist() == [value] * 4


def test_a_python_number_stays_weak():
    result = each_device(lambda v: v / lax.psum(1, "x"), np.float16(ONE))
    assert (result.dtype, result.tolist()) == (np.float16, [0.5, 1, 2, 4])


@pytest.mark.parametrize(
    "passed",
    [
        lambda rate: lax.psum(rate, "x") / 2,
        lambda rate: lax.pvary(rate, "x"),
        lambda rate: lax.pbroadcast(rate, "x", 0),
        lambda rate: lax.pshuffle(0.5, "x", [1, 0]),
    ],
)
def test_a_weak_value_stays_weak_through_a_collective(passed):
    scale = rs.shard_map(
        lambda v, rate: v * passed(rate), mesh=MESH, in_specs=rs.P(), out_specs=rs.P()
    )
    result = scale(np.float16(ONE), 0.5)
    assert (result.dtype, result.tolist()) == (np.float16, [0.5, 1, 2, 4])


def test_reductions_over_no_axis_need_no_devices():
    assert lax.psum(np.array(TWO), 0).tolist() == [16, 20]
    assert lax.psum(np.array([True]), ()).dtype == bool
    mean = lax.pmean(np.int32(ONE), ())
    assert (mean.dtype, mean.tolist()) == (np.float32, ONE)


@pytest.mark.parametrize(
    "collective",
    [
        lambda v: lax.pcast(v, "x", to="varying"),
        lambda v: lax.pvary(v, "x"),
        lambda v: lax.psum(v, ()),
        lambda v: lax.all_gather(v, ()),
        lambda v: lax.pmax(v, XY),
        lambda v: lax.all_gather(v, XY)[0],
        lambda v: lax.psum_scatter(np.tile(v, 4), XY, tiled=True),
        lambda v: lax.all_to_all(v, XY, 0, 0),
        lambda v: lax.ppermute(v, XY, [(0, 0), (1, 2)]),
        lambda v: lax.pbroadcast(v, XY, 3),
    ],
)
def test_a_result_is_its_devices_own(collective):
    zeros = np.zeros(4, int)

    def body(v):
        result = collective(zeros)
        result += v
        lax.psum(1, XY)  # by now every device has written
        return result

    assert each_device(body, ONE).tolist() == [[v] * 4 for v in ONE]
    assert not zeros.any()


def test_an_operand_counts_as_it_was_when_sent():
    scratch = np.zeros(1, int)

    def body(v):
        scratch[0] = v
        return lax.all_gather(scratch, XY, tiled=True)

    assert each_device(body, ONE).tolist() == [ONE] * 4


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ml_dtypes.bfloat16])
def test_blocks_of_many_chunks_reduce_as_small_ones_do(dtype):
    blocks = np.random.default_rng(0).integers(-100, 100, (4, 3, 7001))
    for collective, expected in ((lax.psum, blocks.sum(0)), (lax.pmin, blocks.min(0))):
        result = each_device(lambda v, f=collective: f(v, XY), blocks.astype(dtype))
        assert (result == expected.astype(dtype)).all()


def test_dicts_come_back_in_the_order_of_their_keys_as_in_jax():
    result = each_device(lambda v: [*lax.psum({"b": v, "a": -v}, XY).values()], ONE)
    assert result.tolist() == [[-15, 15]] * 4
    mapped = rs.pmap(lambda tree: next(iter(tree.values())))
    assert mapped({"b": np.ones(2), "a": np.zeros(2)}).tolist() == [0, 0]
    assert mapped(OrderedDict(b=np.ones(2), a=np.zeros(2))).tolist() == [1, 1]
    assert list(rs.device_put({"b": 1, 0: 2})) == ["b", 0]


def test_a_pytree_is_one_collective():
    def body(v):
        summed = lax.psum({"a": v, "b": [None, np.stack([v, -v])]}, "x")
        assert summed["b"][0] is None
        return [summed["a"], *summed["b"][1]]

    with rs.trace_collectives() as trace:
        assert each_device(body, ONE).tolist() == [[5, 5, -5], [10, 10, -10]] * 2
    assert [(record.name, record.operand_bytes) for record in trace] == [("psum", 24)]


def ragged(reads, sizes, writes, received):
    """Over y; the two rows of the mesh use the same tables."""
    operand = [[1, 2, 3], [4, 5, 6], [11, 12, 13], [14, 15, 16]]
    tables = (table * 2 for table in (reads, sizes, writes, received))
    return each_device(
        lambda *given: lax.ragged_all_to_all(*given, axis_name="y"),
        operand,
        np.full((4, 4), -1),
        *tables,
    )


TABLES = [[0, 1], [2, 0]], [[1, 2], [1, 1]], [[3, 0], [0, 2]], [[1, 1], [2, 1]]


def test_ragged_all_to_all():
    expected = [[6, -1, -1, 1], [2, 3, 4, -1], [16, -1, -1, 11], [12, 13, 14, -1]]
    assert ragged(*TABLES).tolist() == expected


@pytest.mark.parametrize(
    ("which", "table", "words"),
    [
        (0, [[0, 2], [2, 0]], "runs outside"),
        (2, [[3, 0], [0, 1]], "overlaps"),
        (3, [[1, 1], [1, 1]], "recv_sizes of 1"),
        (3, [[1, 1, 1], [1, 1, 1]], "one length"),
    ],
)
def test_inconsistent_ragged_slices_are_refused(which, table, words):
    with pytest.raises(rs.ShardingError, match=f"{words}.*COLL-24"):
        ragged(*TABLES[:which], table, *TABLES[which + 1 :])


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda v: lax.psum(v, "q"), "COLL-2"),
        (lambda v: lax.axis_index("q"), "COLL-2"),
        (lambda v: lax.pvary(v, "q"), "COLL-2"),
        (lambda v: lax.psum(v, ("x", "x")), "COLL-3"),
        (lambda v: lax.psum(v, XY, **grouped([0, 1], [1, 2])), "COLL-5"),
        (lambda v: lax.psum(v, "x", **grouped([0, 1], [])), "COLL-5"),
        (lambda v: lax.all_gather(v, XY, **grouped([0], [1, 2, 3])), "COLL-7"),
        (lambda v: lax.ppermute(v, "x", [(0, 1), (1, 1)]), "COLL-14"),
        (lambda v: lax.ppermute(v, "x", [(0, 1, 1)]), "COLL-14"),
        (lambda v: lax.pshuffle(v, "x", [1, 1]), "COLL-15"),
        (lambda v: lax.all_gather(v[0], "x", tiled=True), "COLL-18"),
        (lambda v: lax.all_gather(v, "x", axis=2), "COLL-18"),
        (lambda v: lax.psum_scatter(v, XY, tiled=True), "COLL-18"),
        (lambda v: lax.all_to_all(v, XY, 0, 0), "COLL-18"),
        (lambda v: lax.pmax(v * 1j, "x"), "COLL-20"),
        (lambda v: lax.psum_scatter(v > 0, "x"), "COLL-20"),
        (lambda v: lax.ppermute(v, "x", [(0, -1)]), "COLL-21"),
        (lambda v: lax.pbroadcast(v, "x", 2), "COLL-21"),
        (lambda v: lax.psum(v, 1), "COLL-18"),
        (lambda v: lax.psum(v, (0, -1)), "COLL-3"),
        (lambda v: lax.pmean(v, 0), "COLL-25"),
        (lambda v: lax.pmax(v[:0], 0), "COLL-25"),
        (lambda v: lax.psum(v, (0, "x"), **grouped([0], [1])), "COLL-25"),
        (lambda v: lax.psum(np.ma.masked_less(v, 2), "x"), "USE-1"),
        (lambda v: lax.all_gather(v, "x", axis=0.5), "USE-1"),
        (lambda v: lax.psum(v, "x", axis_index_groups=[0, 1]), "USE-1"),
        (lambda v: lax.psum(v, {"x"}), "USE-1"),
        (lambda v: lax.pcast(v, "x", to="sideways"), "USE-1"),
    ],
)
def test_refusals_come_from_the_callers_line(function, rule):
    with pytest.raises(rs.ShardingError) as caught:
        each_device(function, TWO)
    assert caught.value.rule == rule
    assert "<lambda>" in [entry.name for entry in caught.traceback]


def test_a_collective_needs_per_device_code():
    with pytest.raises(rs.ShardingError, match="outside per-device code"):
        lax.psum(1, "x")


@pytest.mark.parametrize("name", ["psum", "all_gather"])
def test_a_collective_is_computed_once_for_each_group(name, monkeypatch):
    kernel, sizes = collectives.KERNELS[name], []

    def counted(blocks, **options):
        sizes.append(len(blocks))
        return kernel(blocks, **options)

    monkeypatch.setitem(collectives.KERNELS, name, counted)
    each_device(lambda v: getattr(lax, name)(v, "x"), ONE)
    assert sizes == [2, 2]
