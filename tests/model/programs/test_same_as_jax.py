"""The same program runs on JAX and on the model, and must give the same values and shardings."""

import collections
import dataclasses
import functools

import jax
import numpy as np
import pytest

import refshard
from model.programs.sides import X, assert_same, cases, on_both, side


def ring_matmul(s):
    lax = s.lax

    @s.jax.shard_map(in_specs=(s.P("x"), s.P("x")), out_specs=s.P("x"))
    def product(lhs, rhs):
        size, index = lax.axis_size("x"), lax.axis_index("x")

        def turn(i, carry):
            total, block = carry
            total += lax.dynamic_slice_in_dim(lhs, (index + i) % size * 4, 4, 1) @ block
            return total, lax.ppermute(block, "x", [(k, (k - 1) % size) for k in range(size)])

        return lax.fori_loop(0, size, turn, (lhs * 0, rhs))[0]

    return product(s.rows, s.rows)


def loops(s):
    def step(carry, row):
        carry += row
        return carry, {"seen": carry}

    lax, zeros = s.lax, s.columns[0] * 0
    return [
        *(lax.scan(step, zeros, s.columns, reverse=reverse) for reverse in (False, True)),
        lax.scan(lambda c, _: (c * 2, c), s.tiles, length=3),
        lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, s.tiles))[1],
        lax.cond(s.tiles.sum() > 0, lambda x: x + 1, lambda x: x - 1, s.rows),
        lax.switch(7, [lambda x: x, lambda x: -x], s.rows),
        lax.fori_loop(0, 3, lambda i, c: c + i.astype(c.dtype), s.rows),
        lax.map(lambda row: row * 2, s.columns),
    ]


def switched_axes(s):
    @s.jax.sharding.auto_axes
    def add(a, b):
        assert s.jax.sharding.get_abstract_mesh().are_all_axes_auto
        return s.jax.sharding.explicit_axes(lambda c: c * 2)(a + b, in_sharding=s.P("y"))

    product = s.lax.dot(s.columns, s.columns.T, out_sharding=s.P("y"))
    return [add(s.rows, s.rows.T, out_sharding=s.P(None, "x")), product]


def other_axes(s):
    sharding = s.jax.sharding
    with sharding.use_abstract_mesh(
        sharding.AbstractMesh((8,), ("z",), sharding.AxisType.Explicit)
    ):
        return s.jax.reshard(s.tiles, s.P(None, "z")) * 2


@cases(ring_matmul=ring_matmul, loops=loops, switched_axes=switched_axes, other_axes=other_axes)
def test_programs(snippet):
    assert_same(on_both(snippet, jit=True))


def test_jit_places_donates_and_counts():
    def snippet(s):
        @functools.partial(
            s.jax.jit,
            in_shardings=(s.on("y"), None),
            out_shardings={"a": s.P(None, "x"), "b": None},
            static_argnames="n",
            donate_argnums=2,
        )
        def f(x, n, y):
            return {"a": x * len(n), "b": s.lax.with_sharding_constraint(y + 1, s.P("y", "x"))}

        results = [f(X, "abc", s.rows), f(X, "ab", s.tiles)]
        assert s.rows.is_deleted() and f._cache_size() == 2
        return results, s.jax.jit(lambda x, k: x * k)(s.columns, 2), s.jax.jit(lambda: X)()

    assert_same(on_both(snippet, "Auto"))


def test_older_and_rarer_ways_in():
    def snippet(s):
        with s.jax.set_mesh(None):
            rows = s.jax.pmap(lambda x: x.at[0].set(3) / 2)(s.np.ones((4, 2), int))
            with s.jax.sharding.use_abstract_mesh(s.mesh.abstract_mesh):
                moved = s.jax.jit(lambda x: s.lax.with_sharding_constraint(x, s.P("y")))(s.tiles)
            with s.mesh:
                older = s.experimental("pjit").pjit(abs, s.P("x"), s.P(None, "y"))(X)
            lone = s.np.arange(3)
        specs = tuple(moved.sharding.spec), tuple(older.sharding.spec)
        facts = rows.dtype, specs, older.committed, lone.committed, lone.device.id
        return [str(rows), str(older), str(facts)]

    with pytest.warns(DeprecationWarning):
        assert all(
            theirs == ours for theirs, ours in on_both(snippet, "Auto", False, refshard.numpy)
        )


def test_devices_and_processes():
    def snippet(s):
        multihost = s.experimental("multihost_utils")
        grid = s.experimental("mesh_utils").create_device_mesh((4, 2))
        one = s.jax.device_put(X, s.jax.devices()[3]).sharding
        assert isinstance(one, s.jax.sharding.SingleDeviceSharding)
        assert one == s.jax.sharding.SingleDeviceSharding(s.jax.devices()[3])
        assert isinstance(s.rows + 1, s.jax.Array) and not isinstance(X, s.jax.Array)
        return [
            [device.id for device in (*grid.flat, *s.jax.local_devices())],
            [s.jax.device_count(), s.jax.local_device_count(), s.jax.process_count()],
            [multihost.process_allgather(x, tiled) for x in (X, s.rows, 1) for tiled in (0, 1)],
            s.jax.make_array_from_process_local_data(s.on("y"), X).addressable_data(1),
            s.jax.eval_shape(lambda x: x[:, :3].T, s.jax.ShapeDtypeStruct((4, 5), np.int32)).shape,
        ]

    assert_same(on_both(snippet, "Auto"), placed=False)


def test_pytrees():
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Layer:
        weight: object
        name: str = dataclasses.field(metadata={"static": True})

    def described(package):
        trees, util = package.tree, package.tree_util
        util.register_dataclass(Layer)
        tree = {"b": [Layer(1, "one"), None], "a": Pair((2,), 3)}
        leaves, structure = trees.flatten(tree)
        return [
            (leaves, structure.num_leaves, trees.unflatten(structure, "xyz")),
            [(util.keystr(path), repr(path)) for path, _ in trees.leaves_with_path(tree)],
            trees.map(lambda a, b: a * b, tree, tree),
            trees.map(str, tree, is_leaf=lambda x: x is None or isinstance(x, Pair)),
            (trees.reduce(max, tree), trees.reduce(max, tree, 9), trees.all(tree)),
            trees.structure(Layer(1, "one")) == trees.structure(Layer(1, "two")),
            repr(trees.structure({"b": [1, None], "a": (2,)})),
        ]

    assert described(refshard) == described(jax)


def test_jax_takes_the_model_s_arrays_as_data():
    rows = side(refshard, np, "Explicit").rows
    for value in (rows, rows + 0):
        assert np.array_equal(jax.numpy.asarray(value), X)
    assert np.array_equal(jax.device_put(rows + 0), X)
