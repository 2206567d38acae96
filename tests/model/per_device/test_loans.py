"""Large blocks are shared until written to, and behave as each device's own copy all the same."""

import pickle

import numpy as np
import pytest

import refshard as rs

MESH = rs.make_mesh((2,), ("x",))
VALUE = np.arange(2**19, dtype=np.float32).reshape(1024, 512)[::-1] % 977  # 1 MiB a device


def mapped(body, out=rs.P("x")):  # noqa: B008
    return rs.shard_map(body, mesh=MESH, in_specs=rs.P("x"), out_specs=out)


def through_view(x):
    x.T[3] = 7


def through_rows(x):
    for row in x:
        row[0] = -1


def reshaped_in_place(x):
    x.shape = (-1,)
    x[5] = 1
    x.shape = (512, 512)


HOOKED = {
    "item": lambda x: x.__setitem__(0, 5),
    "operator": lambda x: x.__iadd__(1),
    "out": lambda x: np.negative(x, out=x),
    "at": lambda x: np.add.at(x, [0, 0], 1),
    "method": lambda x: x.sort(axis=0),
    "slice": lambda x: x[2:].fill(3),
    "view": through_view,
    "rows": through_rows,
    "shape": reshaped_in_place,
}
UNHOOKED = {
    "asarray": lambda x: np.asarray(x).fill(2),
    "copyto": lambda x: np.copyto(x, 4),
    "shuffle": lambda x: np.random.default_rng(0).shuffle(x),
    "generator": lambda x: np.random.default_rng(0).random(out=x, dtype=np.float32),
}


@pytest.mark.parametrize("name", [*HOOKED, *UNHOOKED])
def test_a_write_changes_that_block_alone(name):
    write, starts = {**HOOKED, **UNHOOKED}[name], []

    def body(x):
        starts.append(1)
        total = rs.lax.psum(x, "x")
        if rs.lax.axis_index("x") == 0:
            write(x)
            write(total)
        return x, total

    placed = rs.device_put(VALUE, rs.NamedSharding(MESH, rs.P("x")))
    with rs.trace_collectives() as trace:
        blocks, totals = mapped(body)(placed)
    first, second = np.split(VALUE.copy(), 2)
    total, changed = first + second, first + second
    write(first)
    write(changed)
    assert np.array_equal(blocks, np.concatenate([first, second]))
    assert np.array_equal(totals, np.concatenate([changed, total]))
    assert np.array_equal(placed, VALUE)
    assert len(trace) == 1
    assert len(starts) == 2 or name in UNHOOKED


def test_replicas_of_an_untouched_result_share_their_memory():
    result = mapped(lambda x: rs.lax.pmax(x, "x"), rs.P())(VALUE)
    first, second = (shard.data for shard in result.addressable_shards)
    assert np.shares_memory(first, second)
    assert np.array_equal(first, np.maximum(*np.split(VALUE, 2)))


def test_a_later_write_to_a_returned_block_changes_no_result():
    kept = []
    result = mapped(lambda x: kept.append(x) or x)(VALUE)
    kept[0][:] = 0
    assert np.array_equal(result, VALUE)


def test_what_is_computed_from_a_large_block_is_plain():
    def body(x):
        made = [x + 1, x[1:], x.T, x @ x, x.astype(int), pickle.loads(pickle.dumps(x))]
        assert {type(each) for each in made} == {np.ndarray}
        assert type(np.sum(x)) is np.float32
        assert repr(x).startswith("array(")
        return np.concatenate([x, np.where(x > 3, x, 0)])

    expected = [[half, np.where(half > 3, half, 0)] for half in np.split(VALUE, 2)]
    assert np.array_equal(mapped(body)(VALUE), np.reshape(expected, (-1, 512)))
