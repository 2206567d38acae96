"""`vmap`, `smap`, and `shard_map` over some of the axes, beside JAX."""

import jax
import pytest

import refshard
from model.programs.sides import X, assert_same, cases, on_both


def over_x(s, body, **specs):
    return s.jax.shard_map(body, axis_names={"x"}, **{"out_specs": s.P("x"), **specs})


def free_axes(s):
    def body(block):
        assert s.jax.typeof(block * 2).sharding.spec == s.P(None, "y")
        ring = s.lax.ppermute(block, "x", [(0, 1), (1, 0)])
        moved = s.jax.reshard(block, s.P())
        return ring, block.T, s.lax.transpose(block, (1, 0)), block.sum(1), moved

    inner = s.jax.shard_map(lambda b: b - b.max(), out_specs=s.P(None, "y"), axis_names={"y"})
    return over_x(s, body)(s.tiles), over_x(s, inner)(s.tiles)


def vmapped(s):
    vmap, np_ = s.jax.vmap, s.np
    doubled = s.jax.shard_map(lambda b: b - b.max(), out_specs=s.P("y"))
    return [
        vmap(np_.sum)(s.tiles),
        vmap(lambda r, w: (np_.outer(r, w), w), (1, None), (2, None))(s.tiles, np_.arange(3.0)),
        vmap(lambda tree, k: tree["a"] * k)({"a": s.rows}, k=s.rows[:, 0]),
        vmap(lambda: np_.ones(2), axis_size=3)(),
        vmap(doubled, axis_name="rows")(s.tiles),
        s.jax.shard_map(vmap(lambda r: s.lax.psum(r, "y") * r.sum()), out_specs=s.P("x", "y"))(
            s.tiles
        ),
        vmap(lambda r: s.lax.psum(r, "i") * s.lax.axis_index("i"), axis_name="i")(s.whole),
    ]


def smapped(s):
    def centred(x):
        return s.jax.smap(lambda b: b - b.max(), in_axes=1, out_axes=1, axis_name="y")(x)

    total = s.jax.smap(out_axes=(None, 0), axis_name="x")(lambda b: (s.lax.psum(b, "x"), b))
    return (
        centred(s.columns),
        total(s.rows),
        s.jax.smap(centred, out_axes=0, axis_name="x")(s.tiles),
    )


@cases(free_axes=free_axes, vmapped=vmapped, smapped=smapped)
@pytest.mark.rule("JIT-5")
def test_maps(snippet):
    pairs = on_both(snippet, jit=True, our_numpy=refshard.numpy)
    assert_same(pairs)
    assert [ours.dtype for _, ours in pairs] == [theirs.dtype for theirs, _ in pairs]


@pytest.mark.parametrize("package", [jax, refshard])
@pytest.mark.rule("JIT-5")
def test_vmap_refuses_two_sizes_and_an_unmapped_result_that_varies(package):
    with pytest.raises(ValueError, match="size"):
        package.vmap(lambda a, b: a)(X, X[:3])
    with pytest.raises(ValueError, match="out_axes"):
        package.vmap(lambda a: a, out_axes=None)(X)
