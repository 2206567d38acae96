"""Causal ring attention: each device keeps its queries, and keys and values go round the ring.

`run()` uses refshard. `run(jax, jax.numpy, jax.jit)` runs the same code on 4 JAX devices.
"""

import numpy as np

import refshard as rs

LENGTH, WIDTH = 16, 4
Q, K, V = np.random.default_rng(0).normal(size=(3, LENGTH, WIDTH)).astype(np.float32)


def run(framework=rs, xp=np, jit=lambda function: function):
    lax, tokens = framework.lax, framework.P("sequence", None)
    mesh = framework.make_mesh((4,), ("sequence",))

    @jit
    @framework.shard_map(mesh=mesh, in_specs=tokens, out_specs=tokens)
    def attention(q, k, v):
        n, me = lax.axis_size("sequence"), lax.axis_index("sequence")
        offsets = xp.arange(len(q))
        # A running softmax. It starts with the device's own keys, so no row is ever all masked.
        peak, mass, total = -np.inf, 0, 0
        for turn in range(n):
            if turn:
                k, v = lax.ppermute((k, v), "sequence", [(i, (i + 1) % n) for i in range(n)])
            visible = ((me - turn) % n * len(q) + offsets) <= (me * len(q) + offsets)[:, None]
            scores = xp.where(visible, q @ k.T / WIDTH**0.5, -np.inf)
            new_peak = xp.maximum(peak, scores.max(axis=1, keepdims=True))
            weights, decay = xp.exp(scores - new_peak), xp.exp(peak - new_peak)
            peak = new_peak
            mass = mass * decay + weights.sum(axis=1, keepdims=True)
            total = total * decay + weights @ v
        return total / mass

    return attention(*framework.device_put((Q, K, V), framework.NamedSharding(mesh, tokens)))


def unsharded():
    weights = np.tril(np.exp(Q @ K.T / WIDTH**0.5))
    return weights / weights.sum(axis=1, keepdims=True) @ V


if __name__ == "__main__":
    with rs.trace_collectives() as trace:
        result = np.asarray(run())
    print(trace)
    print(f"largest difference from plain attention: {np.abs(result - unsharded()).max():.1e}")
