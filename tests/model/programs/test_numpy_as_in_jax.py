"""NumPy's functions, and the stand-in for ``jax.numpy``, beside JAX."""

import jax
import numpy as np
import pytest

import refshard
from model.programs.sides import X, assert_same, cases, on_both, side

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


def types_of(s, snippet):
    """Those of the snippet's results inside `jit`. JAX only traces, which is quick."""
    found = []

    def note(rows, tiles):
        found.extend(str(s.jax.typeof(each)) for each in s.jax.tree.leaves(snippet(s, rows, tiles)))

    with s.jax.set_mesh(s.mesh):
        s.jax.eval_shape(note, s.rows, s.tiles)
    return found


@cases(
    permuting=lambda s, rows, x: [s.np.matrix_transpose(x), s.np.rot90(x), s.np.rollaxis(x, 1)],
    joining=lambda s, rows, x: [
        *(getattr(s.np, name)([x, x]) for name in ("hstack", "vstack", "dstack", "array")),
        s.np.column_stack([rows[:, 0], rows[:, 1]]),
        s.np.vstack([rows[:, 0], rows[:, 1]]),
        s.np.atleast_3d(x),
        s.np.array(x, ndmin=3),
        s.np.tile(x, (3, 1, 1)),
    ],
    along_an_axis=lambda s, rows, x: [
        s.np.repeat(rows, 2, 1),
        s.np.diff(rows),
        s.np.take_along_axis(rows, rows[:, :2].astype(np.int32) * 0, 1),
        s.np.hsplit(x, 2),
        s.np.unstack(rows[:, :2], axis=1),
        x.view(np.int32),
    ],
    reducing=lambda s, rows, x: [
        *(getattr(s.np, name)(x, 1) for name in ("nanmax", "ptp", "count_nonzero", "average")),
        s.np.linalg.norm(x, axis=0, keepdims=True),
        s.np.quantile(rows, 0.5, 1),
        s.np.add.reduce(x),
    ],
    products=lambda s, rows, x: [
        s.np.outer(rows[:, 0], X[0]),
        s.np.inner(rows, X),
        s.np.vecdot(rows, X[0]),
    ],
)
@pytest.mark.rule("JIT-3")
def test_rarer_functions_have_the_types_of_jax(snippet):
    theirs, ours = side(jax, jax.numpy, "Explicit"), side(refshard, refshard.numpy, "Explicit")
    assert types_of(ours, snippet) == types_of(theirs, snippet)


def test_short_floats_are_promoted_and_summed_as_in_jax():
    def snippet(s):
        short, counts = s.rows.astype(s.np.bfloat16), s.np.arange(8)
        ones = s.np.ones(1024, s.np.bfloat16)  # a sum in bfloat16 would stop at 256
        return [
            *(short * 0.5, short * counts, short.astype(np.float16) + counts, short + s.rows),
            *(short * (1 / s.np.sqrt(4)), short * s.np.float32(2), s.np.where(X > 0, short, 0.0)),
            *(ones.sum(), s.np.mean(ones), ones @ ones, s.np.einsum("i,i", ones, ones)),
            s.np.sqrt(counts.astype(np.int8)),
            *(short * s.jax.jit(lambda rate: 1 - rate)(0.5), 3),
        ]

    pairs = on_both(snippet, jit=True, our_numpy=refshard.numpy)
    assert [ours.dtype for _, ours in pairs] == [theirs.dtype for theirs, _ in pairs]
    assert_same([[np.asarray(each, np.float32) for each in pair] for pair in pairs], placed=False)


def test_modes_of_at():
    def snippet(s):
        x, at = s.whole, np.array([-9, -2, 3, 8], np.int32)
        return [
            x.at[..., at].get(mode="fill"),
            x.astype(np.int32).at[at, None, 9].get(mode="fill"),
            x.at[1:3, at].get(mode="fill", fill_value=7, wrap_negative_indices=False),
            x.at[at, at].get(mode="clip"),
            x.at[:, at].add(X[0, :4], mode="drop"),
            x.at[at].set(1.5, mode=s.lax.GatherScatterMode.CLIP),
        ]

    assert_same(on_both(snippet, jit=True))
    with pytest.raises(IndexError):
        refshard.numpy.ones(3).at[3].set(0)


def test_rows_and_shards_are_arrays_too():
    def snippet(s):
        x = s.jax.device_put(s.np.asarray(X), s.on(None, "y"))
        with s.jax.set_mesh(None):
            shards = [shard.data for shard in x.addressable_shards]
            again = s.jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)
            lone = s.np.arange(3).to_device(s.jax.devices()[2])
        first, *_ = x
        facts = [data.device.id for data in shards], x.on_device_size_in_bytes(), x.is_ready()
        text = repr(lone), lone.device.id, repr(s.np.empty(2, np.int32))
        kinds = isinstance(first, s.jax.Array), (again.astype(int) / 2).dtype
        x.delete()
        with pytest.raises(RuntimeError, match="deleted"):
            x + 1
        return str(facts), str(text), str(kinds)

    assert all(theirs == ours for theirs, ours in on_both(snippet, our_numpy=refshard.numpy))
