import inspect
import pickle
import types

import jax
import numpy as np
import pytest

import refshard as rs
from refshard import P, lax

X = np.arange(6, dtype=np.int32).reshape(2, 3)


@rs.pmap
def doubled(x, scale=2):
    """Doubles."""
    return x * scale


def total(x):
    return lax.psum(x, "i")


@pytest.mark.parametrize(
    ("options", "args", "kwargs"),
    [
        ({}, (X, X), {}),
        ({"in_axes": (1, None), "out_axes": 1}, (X, X[:, 0]), {}),
        ({"in_axes": 0, "out_axes": {"own": 1, "sum": None}}, (X,), {"b": X}),
        ({"static_broadcasted_argnums": 1, "in_axes": (1, None)}, (X, 7), {}),
        ({"devices": [5, 2], "axis_size": 2, "backend": "cpu"}, (X, X), {}),
    ],
)
def test_each_device_holds_what_it_does_in_jax(options, args, kwargs):
    def run(framework, **changes):
        def body(a, b):
            return {"own": a + b, "sum": framework.lax.psum(a * b, "i")}

        result = framework.pmap(body, "i", **options | changes)(*args, **kwargs)
        return {
            name: [(s.device.id, s.index, s.data.tolist()) for s in array.addressable_shards]
            for name, array in result.items()
        }

    devices = (
        {"devices": [jax.devices()[k] for k in options["devices"]]} if "devices" in options else {}
    )
    assert run(rs) == run(jax, **devices)


def test_axes_can_be_trees_and_negative():
    mapped = rs.pmap(lambda t: t["a"] + t["b"], in_axes=({"a": -1, "b": None},), out_axes=-1)
    assert mapped({"a": X, "b": 10}).tolist() == (X + 10).tolist()


@pytest.mark.rule("PMAP-4")
def test_a_static_argument_arrives_as_it_is():
    mapped = rs.pmap(lambda names, x: x + len(names), static_broadcasted_argnums=(0,))
    assert mapped(("a", "b"), X).tolist() == (X + 2).tolist()


def test_a_donated_array_is_deleted():
    kept, given = doubled(X), doubled(X)
    assert rs.pmap(np.add, donate_argnums=1)(kept, given).tolist() == (4 * X).tolist()
    assert (kept.is_deleted(), given.is_deleted()) == (False, True)
    with pytest.raises(rs.ShardingError, match="deleted or donated"):
        doubled(given)


def test_nested_maps():
    def body(v):
        return lax.psum(v, "i"), lax.psum(v, "j"), lax.axis_index(("j", "i"))

    with rs.trace_collectives() as trace:
        outer, inner, index = rs.pmap(rs.pmap(body, "j"), "i")(X)
    assert outer.tolist() == [[3, 5, 7]] * 2
    assert inner.tolist() == [[3] * 3, [12] * 3]
    assert index.tolist() == [[0, 2, 4], [1, 3, 5]]
    assert trace[0].groups == ((0, 3), (1, 4), (2, 5))
    assert rs.pmap(rs.pmap(total, "i"), "i")(X).tolist() == inner.tolist()


@pytest.mark.rule("PMAP-6")
def test_each_process_gives_and_gets_its_own_part():
    def body(v, offset):
        return lax.psum(v, "i") + offset, lax.axis_index("i")

    devices = [rs.Device(0, 0), rs.Device(1, 1), rs.Device(2, 0), rs.Device(3, 1)]
    inputs = rs.HostLocal([[1, 2], [10, 20]]), rs.HostLocal([0, 100])
    for given, indices in ((devices, [[0, 2], [1, 3]]), (None, [[0, 1], [2, 3]])):
        mapped = rs.pmap(body, "i", in_axes=(0, None), devices=given, axis_size=4)
        sums, index = mapped(*inputs)
        assert [each.tolist() for each in sums.values()] == [[33, 33], [133, 133]]
        assert [each.tolist() for each in index.values()] == indices


def test_it_keeps_the_signature_and_pickles():
    assert str(inspect.signature(doubled)) == "(x, scale=2)"
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Doubles.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    copy = pickle.loads(pickle.dumps(rs.pmap(total, "i", in_axes=1, out_axes=None)))
    assert copy(X).tolist() == [3, 12]


def test_it_binds_as_a_method():
    class Scaler:
        factor = 3
        apply = rs.pmap(lambda self, x: self.factor * x, static_broadcasted_argnums=0)

    assert Scaler().apply(X).tolist() == (3 * X).tolist()


def test_lower_needs_only_shapes():
    mapped = rs.pmap(
        pytest.fail,
        "i",
        in_axes=(1, 0, None),
        out_axes=(0, None),
        static_broadcasted_argnums=1,
        donate_argnums=0,
        devices=[4, 2, 0],
    )
    lowered = mapped.lower(types.SimpleNamespace(shape=(5, 3)), "text", X, k=X.T)
    assert lowered == rs.PmapLowering(
        rs.Mesh([4, 2, 0], "i"), (P(None, "i"), None, P()), {"k": P("i")}, (P("i"), P()), (0,)
    )
    assert "donate_argnums: (0,)" in lowered.as_text()


@pytest.mark.parametrize(
    ("options", "args", "rule"),
    [
        ({"in_axes": None}, (X,), "PMAP-3"),
        ({}, (1.0,), "PMAP-3"),
        ({}, (X, X.T), "PMAP-3"),
        ({"devices": [0]}, (X,), "PMAP-3"),
        ({"devices": []}, (X,), "PMAP-3"),
        ({"axis_size": 3}, (X,), "PMAP-3"),
        ({"out_axes": 2}, (X,), "PMAP-3"),
        ({"static_broadcasted_argnums": 1}, (X,), "PMAP-4"),
        ({"static_broadcasted_argnums": 1, "donate_argnums": 1}, (X, 1), "PMAP-4"),
        ({}, (X[:0],), "PMAP-5"),
        ({"global_arg_shapes": ((2, 3),)}, (X,), "PMAP-5"),
        ({"devices": [rs.Device(0, 0), rs.Device(1, 1)]}, (X[:1],), "PMAP-6"),
        ({}, (rs.HostLocal([X, X[:, :2]]),), "PMAP-6"),
        ({"in_axes": (0, 0)}, (X,), "USE-2"),
        ({"in_axes": "0"}, (X,), "USE-1"),
        ({}, (np.zeros(4097),), "LIMIT-3"),
    ],
)
def test_refusals(options, args, rule):
    with pytest.raises(rs.ShardingError) as caught:
        rs.pmap(lambda x, *_: x, **options)(*args)
    assert caught.value.rule == rule
