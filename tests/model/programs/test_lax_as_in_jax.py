"""The ops of ``lax``, beside JAX's."""

import inspect

import jax
import numpy as np

import refshard
from model.programs.sides import X, assert_same, cases, on_both, side

ROWS = np.array([[1], [7], [9]], np.int32)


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
        *(getattr(s.lax, name)(x / 16) for name in ("erf", "logistic", "sign", "tan")),
        s.lax.integer_pow(x, 3),
        s.lax.shift_left(x.astype(np.int32), np.int32(2)),
        s.lax.split(x, (3, 5), 1),
        s.lax.associative_scan(lambda a, b: (a[0] + b[0], b[1]), (x, -x), True, 1),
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
