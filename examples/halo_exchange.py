"""A five-point stencil on a grid that is cut both ways: neighbours exchange their edges.

`run()` uses refshard. `run(jax, jax.numpy, jax.jit)` runs the same code on 8 JAX devices.
"""

import numpy as np

import refshard as rs

GRID = np.arange(8 * 12, dtype=np.float32).reshape(8, 12) ** 2 % 17


def laplacian(padded):
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return around - 4 * padded[1:-1, 1:-1]


def run(framework=rs, xp=np, jit=lambda function: function):
    lax, tiles = framework.lax, framework.P("x", "y")
    mesh = framework.make_mesh((2, 4), ("x", "y"))

    def with_halo_rows(block, axis):
        # Nobody sends to the devices at the ends, so they get zeros: the boundary condition.
        onward = [(k, k + 1) for k in range(lax.axis_size(axis) - 1)]
        above = lax.ppermute(block[-1:], axis, onward)
        below = lax.ppermute(block[:1], axis, [(b, a) for a, b in onward])
        return xp.concatenate([above, block, below])

    @jit
    @framework.shard_map(mesh=mesh, in_specs=tiles, out_specs=tiles)
    def stencil(block):
        return laplacian(with_halo_rows(with_halo_rows(block, "x").T, "y").T)

    return stencil(framework.device_put(GRID, framework.NamedSharding(mesh, tiles)))


def unsharded():
    return laplacian(np.pad(GRID, 1))


if __name__ == "__main__":
    with rs.trace_collectives() as trace:
        result = np.asarray(run())
    print(trace)
    print(f"equal to the stencil on the whole grid: {np.array_equal(result, unsharded())}")
