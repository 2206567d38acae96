"""A collective matmul: weights travel round a ring, so that no device ever holds them whole.

`run()` uses refshard. `run(jax, jax.numpy, jax.jit)` runs the same code on 4 JAX devices.
"""

import numpy as np

import refshard as rs

rng = np.random.default_rng(0)
A = rng.normal(size=(8, 16)).astype(np.float32)
W = rng.normal(size=(16, 6)).astype(np.float32)


def run(framework=rs, xp=np, jit=lambda function: function):
    lax, rows = framework.lax, framework.P("x", None)
    mesh = framework.make_mesh((4,), ("x",))

    @jit
    @framework.shard_map(mesh=mesh, in_specs=(rows, rows), out_specs=rows)
    def matmul(a, w):
        n, me = lax.axis_size("x"), lax.axis_index("x")
        columns = a.reshape(len(a), n, -1)  # columns[:, k] meets device k's rows of w
        total = xp.dot(columns[:, me], w)
        for turn in range(1, n):
            w = lax.ppermute(w, "x", [(k, (k - 1) % n) for k in range(n)])
            total += xp.dot(columns[:, (me + turn) % n], w)
        return total

    return matmul(*framework.device_put((A, W), framework.NamedSharding(mesh, rows)))


def unsharded():
    return A @ W


if __name__ == "__main__":
    with rs.trace_collectives() as trace:
        result = np.asarray(run())
    print(trace)
    print(f"largest difference from A @ W: {np.abs(result - unsharded()).max():.1e}")
