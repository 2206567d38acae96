"""The same code runs on JAX and on the model, and must give the same values and shardings."""

import collections
import dataclasses
import functools
import importlib
import inspect
import types

import jax
import numpy as np
import pytest

import refshard

X = (np.arange(64, dtype=np.float32) * 7 % 23 - 9).reshape(8, 8)
ROWS = np.array([[1], [7], [9]], np.int32)


def side(package, numpy, axis_type):
    """One library's names, and X under several specs on its mesh."""
    kind = package.sharding.AxisType[axis_type]
    mesh = package.make_mesh((2, 4), ("x", "y"), (kind, kind))

    def on(*entries):
        return package.NamedSharding(mesh, package.P(*entries))

    def experimental(name):
        return importlib.import_module(f"{package.__name__}.experimental.{name}")

    specs = {"tiles": ("x", "y"), "rows": ("x",), "columns": (None, "y"), "whole": ()}
    arrays = {name: package.device_put(X, on(*spec)) for name, spec in specs.items()}
    names = {"jax": package, "lax": package.lax, "P": package.P, "np": numpy, "mesh": mesh}
    return types.SimpleNamespace(on=on, experimental=experimental, **names, **arrays)


def on_both(snippet, axis_type="Explicit", jit=False, our_numpy=np):
    results = []
    for package, numpy in ((jax, jax.numpy), (refshard, our_numpy)):
        s = side(package, numpy, axis_type)

        def run(arrays, s=s):
            return snippet(types.SimpleNamespace(**{**vars(s), **arrays}))

        arrays = {name: getattr(s, name) for name in ("tiles", "rows", "columns", "whole")}
        with package.set_mesh(s.mesh):
            results.append(package.tree.leaves((package.jit(run) if jit else run)(arrays)))
    return list(zip(*results, strict=True))


def assert_same(pairs, placed=True):
    assert pairs
    for theirs, ours in pairs:
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-4, atol=1e-4)
        if placed:
            assert ours.sharding.is_equivalent_to(
                refshard.NamedSharding(theirs.sharding.mesh, theirs.sharding.spec), ours.ndim
            ), (ours.sharding.spec, theirs.sharding.spec)


def cases(**snippets):
    return pytest.mark.parametrize("snippet", snippets.values(), ids=snippets)


NUMPY = cases(
    elementwise=lambda s: [
        s.rows + s.columns,
        2 - s.tiles,
        -s.rows,
        s.np.sin(s.tiles),
        s.rows > 0,
        X * s.rows,
        s.np.where(s.rows > 0, s.columns, 1),
        s.tiles.astype(np.int32),
        s.np.clip(s.tiles, 0, 3),
    ],
    reductions=lambda s: [
        s.tiles.sum(0),
        s.np.mean(s.tiles, axis=-1),
        s.tiles.max(1, keepdims=True),
        s.rows.argmax(1),
        s.np.cumsum(s.rows, 1),
    ],
    shapes=lambda s: [
        s.tiles.T,
        s.np.swapaxes(s.tiles, 0, 1),
        s.rows.reshape(8, 2, 4),
        s.rows.reshape(-1),
        s.np.expand_dims(s.tiles, 1),
        s.np.moveaxis(s.tiles[None], 0, 2),
        s.tiles[None].squeeze(),
        s.np.broadcast_to(s.tiles, (3, 8, 8)),
    ],
    joins=lambda s: [
        s.np.stack([s.tiles, s.tiles], 1),
        s.np.concatenate([s.rows, s.rows], 1),
        *s.np.split(s.rows, 2, 1),
    ],
    products=lambda s: [
        s.rows @ s.columns,
        X @ s.columns,
        s.np.dot(s.rows, X[0]),
        s.np.einsum("ab,bc->ca", s.rows, s.columns),
        s.np.einsum("...b,bc", s.rows, s.columns),
        s.np.tensordot(s.rows, s.columns, 1),
    ],
    indexing=lambda s: [
        s.rows[:, 1],
        s.rows[..., None, 2:6],
        s.columns[3],
        s.rows.at[:, 2].set(5.0),
        s.whole.at[np.array([1, 1])].add(2.0),
    ],
)


@NUMPY
@pytest.mark.rule("JIT-3")
def test_numpy_on_explicit_axes(snippet):
    inside = on_both(snippet, jit=True)
    assert_same(inside)
    s = side(refshard, np, "Explicit")
    for (theirs, ours), eager in zip(inside, snippet(s), strict=True):
        assert (
            str(refshard.typeof(ours)).partition("[")[2]
            == str(jax.typeof(theirs)).partition("[")[2]
        )
        assert eager.sharding == ours.sharding and np.array_equal(eager, ours)


def filled_in_turn(s):
    @s.jax.shard_map(in_specs=s.P("x"), out_specs=s.P("x"))
    def fill(block):
        rows = s.np.zeros((2, 8))
        for k in range(2):
            rows = (rows + 1).at[k].add(s.lax.psum(block[k], "x"))
        return rows, s.np.asarray(block).at[0, 1].set(5.0)

    return fill(s.rows)


def aliased(s):
    def added(block):
        before = after = s.np.arange(8.0) + 1
        after += block
        return before * block, after

    return [*added(s.rows), *s.jax.shard_map(added, in_specs=s.P("x"), out_specs=s.P("x"))(s.rows)]


def blocks_of_its_arrays(s):
    """What is placed, mapped, sent or scanned from such an array is one too."""

    def body(block):
        before = after = block
        after += 1
        total = s.lax.psum(block, "x").at[0].add(s.lax.axis_index("x"))
        _, sums = s.lax.scan(lambda carry, row: (carry, row.sum()), 0, block)
        half = s.lax.axis_index("x") / 2 + block.sum() * 0.5
        return before * half, total + after, sums.at[0].set(7), s.lax.div(block - 9, 4)

    placed = s.jax.device_put(s.np.arange(16).reshape(8, 2), s.on("x"))
    mapped = s.jax.shard_map(body, in_specs=s.P("x"), out_specs=s.P("x"))(placed)
    return [placed / 2, placed.sum(0), *mapped, mapped[1] / 3]


def arguments_of_jit(s):
    counts = s.jax.device_put(X.astype(np.int32), s.on("x"))
    first = s.jax.shard_map(lambda b: b.at[0].set(1), in_specs=s.P("x"), out_specs=s.P("x"))
    return s.jax.jit(lambda x, rate: (x * rate, x.mean(1), first(x), x.sort()))(counts, 0.5)


def operands_of_loops(s):
    def body(carry, row):
        return carry.at[0].add(row), row * 0.5

    return s.lax.scan(body, np.zeros(2, np.int32), np.arange(4, dtype=np.int32))


def hinted(s):
    scaled = s.jax.tree_util.Partial(s.np.multiply, s.rows)
    with s.jax.named_scope("layer"):
        return s.jax.jit(s.jax.checkpoint(lambda f, x: f(x), prevent_cse=False))(scaled, s.tiles)


@pytest.mark.parametrize("jit", [False, True])
@cases(
    made=lambda s: [
        s.np.arange(8.0),
        s.np.arange(8, out_sharding=s.P("y")),
        s.np.ones((8, 8), s.np.bfloat16, out_sharding=s.P("x", "y")),
        s.np.zeros(4).at[1].set(2.0),
        s.np.array([[1, 2], [3, 4]]),
        s.np.asarray(s.tiles, s.np.int32),
        s.np.zeros_like(s.rows) + s.np.eye(8),
        s.lax.full((2, 4), 1.5, sharding=s.jax.typeof(s.rows).sharding),
    ],
    products=lambda s: [
        s.np.dot(s.columns, s.columns.T, out_sharding=s.P("y")),
        s.np.einsum("ab,cb->ac", s.tiles, s.tiles, out_sharding=s.P(None, "x")),
        s.np.matmul(s.rows, X, precision=s.lax.Precision.HIGHEST),
        s.np.dot(s.rows.astype(np.int8), 9 * X.astype(np.int8), preferred_element_type=np.int32),
    ],
    others=lambda s: [
        s.np.reshape(s.rows, (4, 16), out_sharding=s.P(None, "y")),
        s.np.argmax(s.rows, 1),
        s.np.add.outer(X[0], X[1]),
        s.np.sum(s.tiles),
        s.np.ones(3).max(),
        s.np.argsort(np.arange(64, dtype=np.int32) % 3),
        (s.np.arange(64) % 3).argsort().astype(np.int32),
        s.lax.add(s.np.arange(4) / 2, s.np.ones(4)),
        s.lax.dynamic_update_index_in_dim(s.np.zeros(4), 1.5, 2, 0),
        s.whole.at[1].mul(3.0).at[2].divide(2.0).at[3].power(2.0).diagonal(),
        s.np.sum(s.rows > 0, 1),
        *s.np.split(s.rows, 2, 1),
        s.lax.reduce(s.rows, 0.0, s.np.add, (1,)),
    ],
    filled_in_turn=filled_in_turn,
    hinted=hinted,
    aliased=aliased,
    operands_of_loops=operands_of_loops,
    blocks_of_its_arrays=blocks_of_its_arrays,
    arguments_of_jit=arguments_of_jit,
)
def test_the_stand_in_for_jax_numpy(snippet, jit):
    pairs = on_both(snippet, jit=jit, our_numpy=refshard.numpy)
    assert_same(pairs)
    assert [ours.dtype for _, ours in pairs] == [theirs.dtype for theirs, _ in pairs]


def test_auto_axes_get_what_xla_chooses_for_the_plain_cases():
    def snippet(s):
        lower = s.jax.device_put(X, s.on("y"))
        alike = s.np.zeros_like(s.tiles), s.np.copy(s.rows)
        return [s.np.sin(s.tiles), s.rows + 1, s.tiles.sum(0), s.tiles.T, s.tiles @ lower, *alike]

    pairs = on_both(snippet, "Auto")
    assert_same(pairs)
    assert [tuple(ours.sharding.spec) for _, ours in pairs] == [
        tuple(theirs.sharding.spec) for theirs, _ in pairs
    ]


@cases(
    conflict=lambda s: s.rows + s.rows.T,
    contraction=lambda s: s.columns @ s.columns.T,
    reshape=lambda s: s.rows.reshape(4, 16),
    lookup=lambda s: s.rows[np.array([1, 2])],
    concatenate=lambda s: s.lax.concatenate([s.rows, s.columns], 0),
)
def test_explicit_mode_refuses_what_jax_refuses(snippet):
    theirs, ours = side(jax, jax.numpy, "Explicit"), side(refshard, np, "Explicit")
    with jax.set_mesh(theirs.mesh), pytest.raises(Exception, match=r"(?i)shard"):
        jax.eval_shape(lambda: snippet(theirs))
    with pytest.raises(refshard.ShardingError, match="EXPL-"):
        refshard.jit(lambda: snippet(ours))()


def gathers(s, x):
    numbers = s.lax.GatherDimensionNumbers((1,), (0,), (0,))
    modes = [{}, {"mode": "clip"}, {"mode": "fill"}, {"mode": "fill", "fill_value": 3}]
    return [s.lax.gather(x, ROWS, numbers, (1, 8), **mode) for mode in modes]


def scatters(s, x):
    numbers = s.lax.ScatterDimensionNumbers((1,), (0,), (0,))
    names = ["scatter", "scatter_add", "scatter_mul", "scatter_max", "scatter_min"]
    clipped = s.lax.scatter_add(x, ROWS, X[:3], numbers, mode=s.lax.GatherScatterMode.CLIP)
    return [clipped, *(getattr(s.lax, name)(x, ROWS, X[:3], numbers) for name in names)]


def windows(s, x):
    lax, image, kernel = s.lax, X.reshape(2, 4, 4, 2), X[:3].reshape(2, 3, 2, 2)
    letters = ("NHWC", "HWIO", "NHWC")
    return [
        lax.reduce_window(x, -np.inf, lax.max, (2, 3), (2, 2), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME_LOWER", window_dilation=(3, 1)),
        lax.conv_general_dilated(image, kernel, (1, 2), "SAME", dimension_numbers=letters),
        lax.conv_general_dilated(image, X.reshape(4, 4, 2, 2), (1, 1), [(1, 0), (0, 2)], (2, 1)),
    ]


def factors(s, x):
    lax, square = s.lax, X @ X.T + 100 * np.eye(8, dtype=np.float32)
    spectrum = lax.fft(x, lax.FftType.RFFT, (8,))
    return [
        *(spectrum, lax.fft(spectrum, lax.FftType.IRFFT, (9,)), lax.fft(spectrum, "fft", (8, 5))),
        *(
            lax.linalg.cholesky(square),
            lax.linalg.cholesky(np.tril(square), symmetrize_input=False),
        ),
        lax.linalg.triangular_solve(square, x, left_side=True, lower=True),
        lax.ragged_dot(x, X.reshape(2, 8, 4), np.array([3, 5], np.int32)),
    ]


OPS = {
    "arithmetic": lambda s, x: [
        s.lax.add(x, 1.0),
        s.lax.sub(x, x),
        s.lax.mul(2.0, x),
        s.lax.div(x, 4.0),
        s.lax.max(x, 0.0),
        s.lax.min(x, 0.0),
        s.lax.neg(x),
        s.lax.abs(x),
        s.lax.exp(x),
        s.lax.log(x * x + 1),
        s.lax.rsqrt(x * x + 1),
        s.lax.eq(x, 3.0),
        s.lax.select(s.lax.lt(x, 0.0), x, -x),
        s.lax.convert_element_type(x, np.int8),
        s.lax.bitcast_convert_type(x, np.int32),
    ],
    "by way of NumPy": lambda s, x: [
        *(getattr(s.lax, name)(x / 4) for name in ("sin", "cos", "tanh", "expm1", "floor", "ceil")),
        *(getattr(s.lax, name)(x * x) for name in ("sqrt", "log1p", "square", "is_finite")),
        *(getattr(s.lax, name)(x, 2.0) for name in ("gt", "ge", "le", "ne", "pow", "rem")),
        *(getattr(s.lax, f"bitwise_{name}")(x > 0, x < 5) for name in ("and", "or", "xor")),
        s.lax.bitwise_not(x > 0),
        s.lax.clamp(-1.0, x, 3.0),
        s.lax.full_like(x, 3, np.int8),
        s.lax.broadcast(x, (2,)),
        s.lax.squeeze(s.lax.expand_dims(x, (1, -1)), (1,)),
        s.lax.optimization_barrier((s.lax.stop_gradient(x), [-x])),
    ],
    "reductions": lambda s, x: [
        s.lax.reduce_sum(x, (1,)),
        s.lax.reduce_prod(x, (1,)),
        s.lax.reduce_max(x, (0,)),
        s.lax.reduce_min(x, (0, 1)),
        s.lax.reduce_and(x > -9, (1,)),
        s.lax.reduce_or(x > 9, (1,)),
        s.lax.argmax(x, 1, np.int16),
        s.lax.argmin(x, 1, np.int32),
        s.lax.reduce(x, np.float32(12), s.lax.max, (1,)),
        s.lax.cumsum(x, 1),
        s.lax.cumprod(x, 1),
        s.lax.cummax(x, 1, True),
        s.lax.cummin(x, 1),
    ],
    "sorts": lambda s, x: [
        s.lax.sort(x),
        s.lax.sort((x // 4, -x), num_keys=2),
        s.lax.sort_key_val(x // 4, x),
        s.lax.top_k(x, 3),
    ],
    "products": lambda s, x: [s.lax.dot(x, X), s.lax.dot_general(x, X, (((1,), (1,)), ((), ())))],
    "shapes": lambda s, x: [
        s.lax.transpose(x, (1, 0)),
        s.lax.reshape(x, (x.shape[0], 2, 4)),
        s.lax.broadcast_in_dim(x, (2, *x.shape), (1, 2)),
        s.lax.broadcast_in_dim(x[:, :2, None], (len(x), 3, 2), (0, 2, 1)),
        s.lax.rev(x, (1,)),
        s.lax.concatenate([x, x], 1),
        s.lax.pad(x, 2.0, [(0, 0, 0), (1, -1, 1)]),
    ],
    "slices": lambda s, x: [
        s.lax.slice(x, (0, 1), x.shape, (1, 2)),
        s.lax.slice_in_dim(x, -5, None, 2, -1),
        s.lax.index_in_dim(x, -1, 1, False),
        s.lax.dynamic_slice(x, (0, 7), (x.shape[0], 3)),
        s.lax.dynamic_slice_in_dim(x, -3, 2, 1),
        s.lax.dynamic_slice_in_dim(x, 3, 2, 1, allow_negative_indices=False),
        s.lax.dynamic_index_in_dim(x, 20, 1, False),
        s.lax.dynamic_update_slice(x, x[:, :2], (0, 7)),
        s.lax.dynamic_update_slice_in_dim(x, x[:, :2], 3, 1),
        s.lax.dynamic_update_index_in_dim(x, x[:, 0], 5, 1),
    ],
}


@cases(**OPS)
def test_ops_on_sharded_arrays_and_inside_shard_map(snippet):
    def both_ways(s):
        def body(block):
            return [s.np.atleast_1d(each) for each in s.jax.tree.leaves(snippet(s, block))]

        mapped = s.jax.shard_map(body, out_specs=s.P("x"), check_vma=False)
        return snippet(s, s.rows), mapped(s.rows)

    pairs = on_both(both_ways, jit=True)
    assert_same(pairs)
    assert [ours.dtype for _, ours in pairs] == [theirs.dtype for theirs, _ in pairs]


@cases(
    gathers=gathers,
    scatters=scatters,
    windows=windows,
    factors=factors,
    iota=lambda s, x: [s.lax.iota(np.int32, 3), s.lax.broadcasted_iota(np.float32, (2, 3), 1)],
)
def test_ops_on_auto_axes_and_plain_arrays(snippet):
    pairs = on_both(lambda s: snippet(s, s.rows), "Auto", jit=True)
    assert_same(pairs, placed=False)
    plain = snippet(side(refshard, np, "Auto"), X)
    assert {each.sharding.num_devices for each in plain} == {1}
    assert_same([(theirs, ours) for (theirs, _), ours in zip(pairs, plain, strict=True)], False)


def test_lax_has_the_parameters_of_jax():
    differing = set()
    for ours, theirs in ((refshard.lax, jax.lax), (refshard.lax.linalg, jax.lax.linalg)):
        for name in ours.__all__:
            if inspect.isfunction(getattr(ours, name)) and name != "pvary":  # JAX has dropped it
                mine, other = (
                    inspect.signature(getattr(m, name)).parameters for m in (ours, theirs)
                )
                public = [each for each in other if not each.startswith("_")]
                if list(mine)[: len(public)] != public:
                    differing.add(name)
    assert differing == set()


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
