"""Known defects of JAX, each set inside a larger program.

A docstring names the known failure, and a comment marks the guilty line.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh_of(**sizes):
    devices = jax.devices()[: np.prod(list(sizes.values()))]
    return Mesh(np.array(devices).reshape(*sizes.values()), tuple(sizes))


def normal(mesh, shape, *spec, dtype="float32"):
    values = np.random.default_rng(list(shape)).normal(size=shape).astype(dtype)
    return jax.device_put(values, NamedSharding(mesh, P(*spec)))


def constrained(x, mesh, *spec):
    return lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))


def max_pool_gradient_in_scan():
    """jax-max-pool-gradient"""
    mesh = mesh_of(data=2, model=4)

    @jax.checkpoint
    def layer(h, w):
        h = constrained(jnp.tanh(h @ w), mesh, "data", "model")
        h = lax.reduce_window(h, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME")  # pool
        return h, h.mean()

    def loss(weights, x):
        return (lax.scan(layer, x, weights)[0] ** 2).mean()

    args = normal(mesh, (3, 4, 4)), normal(mesh, (2, 16, 4), "data", "model")
    return jax.jit(jax.value_and_grad(loss)), args


def maximum_of_nan():
    """jax-extreme-loses-nan"""
    mesh = mesh_of(x=2)

    def fn(x):
        logs = jnp.log(x + jnp.abs(x).max() * 0.9)
        largest = jnp.max(logs)  # maximum
        return largest * 2, jnp.tanh(x)

    return fn, (jax.device_put(np.float32([1, 2, 3, -9]), NamedSharding(mesh, P("x"))),)


def strided_slice_gradient():
    """jax-strided-slice-gradient"""
    mesh = mesh_of(x=2)

    def loss(x, weights):
        h = jnp.sin(x)
        picked = lax.slice(h, (0,), (5,), (2,))  # strided
        return (picked * weights).sum()

    fn = jax.jit(jax.grad(loss), out_shardings=NamedSharding(mesh, P("x")))
    return fn, (normal(mesh, (6,), "x"), normal(mesh, (3,)))


def cropping_pad():
    """jax-pad-interior-crop"""
    mesh = mesh_of(x=4)

    def fn(x):
        h = constrained(jnp.exp(x), mesh)
        h = lax.pad(h, -1.0, [(-4, -11, 1)])  # crop
        return jnp.tanh(constrained(h, mesh, "x")) + x.sum()

    return jax.jit(fn, out_shardings=NamedSharding(mesh, P())), (normal(mesh, (9,)),)


def shift_by_updates():
    """jax-scatter-of-shifted-slice"""
    mesh = mesh_of(x=2)

    def fn(x):
        h = jnp.tanh(x)
        h = h.at[:-1].set(h[1:]).at[-1].set(0)  # shift
        return h * 3 + x

    return fn, (normal(mesh, (4,), "x"),)


def update_past_the_end_in_while():
    """jax-update-slice-not-clamped"""
    mesh = mesh_of(x=8)

    def fn(cache, token):
        def turn(state):
            at, cache = state
            cache = lax.dynamic_update_slice(cache, jnp.sin(token * at), (at,))  # update
            return at + 1, cache

        return lax.while_loop(lambda state: state[0] < 18, turn, (14, cache))

    return fn, (normal(mesh, (16,), "x"), normal(mesh, (1,)))


def permutation_over_two_axes():
    """jax-ppermute-axis-order"""
    mesh = mesh_of(x=2, y=2)

    def body(block):
        block = jnp.tanh(block)
        block = lax.ppermute(block, ("y", "x"), [(0, 1), (1, 2), (2, 3), (3, 0)])  # permute
        return block * 2

    spec = P(("x", "y"))
    shifted = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
    return lambda x: shifted(x + 1) - x, (normal(mesh, (8,), ("x", "y")),)


def shifting_pad_in_cond():
    """jax-pad-shift-ignored"""
    mesh = mesh_of(x=2)

    def shifted(h):
        h = lax.pad(constrained(h, mesh), 0.0, [(1, -1, 0)])  # shifting
        return constrained(h, mesh, "x")

    def fn(x):
        h = lax.cond(x.sum() < 100, shifted, jnp.cos, jnp.exp(x))
        return constrained(h, mesh, "x") * 2

    return fn, (normal(mesh, (4,)),)


def abort():
    """jax-pad-negative-interior-abort"""
    mesh = mesh_of(x=2)

    def fn(x, w):
        h = constrained(jnp.tanh(w @ x), mesh, "x")
        h = lax.pad(h, 0.0, [(-1, 2, 1)])  # abort
        return jnp.cumsum(constrained(h * 2, mesh, "x"))

    return fn, (normal(mesh, (4,), "x"), normal(mesh, (4, 4)))


def internal_error():
    """jax-reduce-own-monoid"""
    mesh = mesh_of(x=2)

    def fn(x, w):
        h = constrained(jnp.tanh(w @ x), mesh, "x")
        total = lax.reduce(h, 0.0, lambda a, b: a + b + a * b, (0,))  # monoid
        return jnp.cumsum(x) * total

    return fn, (normal(mesh, (4,), "x"), normal(mesh, (4, 4)))


def long_iota():
    """jax-long-iota-wraps"""
    jax.config.update("jax_enable_x64", True)
    mesh = mesh_of(x=4)
    firsts = jax.shard_map(lambda block: block[:1], mesh=mesh, in_specs=P("x"), out_specs=P("x"))

    def fn(offset):
        positions = lax.iota(np.int64, 2**32)  # iota
        return firsts(positions) + offset

    return fn, (jax.device_put(np.arange(4), NamedSharding(mesh, P("x"))),)


def update_with_enzymes_option():
    """jax-enzyme-update-slice"""
    mesh = mesh_of(x=2, y=2)

    def fn(cache, new):
        cache, new = constrained(jnp.tanh(cache), mesh, "y"), constrained(new * 2, mesh, "y")
        cache = lax.dynamic_update_slice(cache, new, (2,))  # update
        return jnp.cumsum(constrained(cache, mesh, "x"))

    step = jax.jit(fn, compiler_options={"xla_enable_enzyme_comms_opt": True})
    return step, (normal(mesh, (4,), "y"), normal(mesh, (2,), "y"))


def depthwise_gradient():
    """jax-convolution-counts-replicas"""
    mesh = mesh_of(data=2, model=4)

    def loss(kernel, w, x):
        layout = "NWC", "WIO", "NWC"
        h = lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, layout, 8)  # depthwise
        return (jax.nn.gelu(jax.nn.standardize(h) @ w) ** 2).mean()

    kernel, w = normal(mesh, (3, 1, 8), None, None, "model"), normal(mesh, (8, 8), None, "model")
    asked = NamedSharding(mesh, P()), kernel.sharding
    step = jax.jit(jax.value_and_grad(loss), out_shardings=asked)
    return step, (kernel, w, normal(mesh, (4, 6, 8), "data"))


def reduced_gradient():
    """jax-reduced-gradient-counted-again"""
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",), axis_types=(AxisType.Explicit,))

    def loss(w, x):
        v = jax.sharding.reshard(w, P(reduced={"x"}))
        return (v + v).sum() + jnp.tanh(x).sum()  # doubled

    return jax.value_and_grad(loss), (normal(mesh, (2,)), normal(mesh, (4,), "x"))


def exchange_gradient():
    """jax-untiled-all-to-all-gradient <0.7: JAX's rule is wrong on one device too."""
    mesh = mesh_of(x=2)

    def body(block):
        return lax.all_to_all(block, "x", 0, 1)  # exchange

    def whole(x):
        return x.reshape(2, 2, 3).transpose(1, 2, 0).reshape(6, 2)

    def gradient(exchange):
        return jax.grad(lambda x, w: (jnp.tanh(exchange(x)) * w).sum())

    exchange = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    args = normal(mesh, (4, 3), "x"), normal(mesh, (6, 2), "x")
    return gradient(exchange), args, gradient(whole)


def mapped_scatter():
    """jax-vmap-of-untiled-psum-scatter: JAX's rule is wrong on one device too."""
    mesh = mesh_of(x=2)

    def body(block):
        return lax.psum_scatter(block, "x")  # scatter

    def whole(x):
        return x.reshape(2, 4, 2).sum(0)

    def mapped(scatter):
        return lambda x: jnp.tanh(jax.vmap(scatter, 1)(jnp.sin(x)))

    scatter = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    return mapped(scatter), (normal(mesh, (4, 2, 2, 2), "x"),), mapped(whole)
