"""One gradient step of a two-layer MLP: tensor-parallel over "model", data-parallel over "data".

The gradient is written out, so that each collective of the backward pass can be seen.
`run()` uses refshard. `run(jax, jax.numpy, jax.jit)` runs the same code on 8 JAX devices.
"""

import numpy as np

import refshard as rs

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(2, 8, 6)).astype(np.float32)
WEIGHTS = {
    "up": rng.normal(size=(6, 16)).astype(np.float32) / 3,
    "down": rng.normal(size=(16, 6)).astype(np.float32) / 4,
}
RATE = 0.1


def gradient_step(xp, weights, x, y, sum_over_model, mean_over_data):
    hidden = xp.tanh(x @ weights["up"])
    error = sum_over_model(hidden @ weights["down"]) - y
    d_output = 2 * error / error.size
    d_hidden = (d_output @ weights["down"].T) * (1 - hidden**2)
    gradients = mean_over_data({"up": x.T @ d_hidden, "down": hidden.T @ d_output})
    updated = {name: weights[name] - RATE * gradients[name] for name in weights}
    return updated["up"], updated["down"], mean_over_data(xp.mean(error**2))


def run(framework=rs, xp=np, jit=lambda function: function):
    lax, P = framework.lax, framework.P
    mesh = framework.make_mesh((2, 4), ("data", "model"))
    specs, batch = {"up": P(None, "model"), "down": P("model", None)}, P("data", None)

    @jit
    @framework.shard_map(
        mesh=mesh, in_specs=(specs, batch, batch), out_specs=(specs["up"], specs["down"], P())
    )
    def step(weights, x, y):
        return gradient_step(
            xp, weights, x, y, lambda v: lax.psum(v, "model"), lambda v: lax.pmean(v, "data")
        )

    def place(value, spec):
        return framework.device_put(value, framework.NamedSharding(mesh, spec))

    weights = {name: place(WEIGHTS[name], specs[name]) for name in specs}
    return step(weights, place(X, batch), place(Y, batch))


def unsharded():
    return gradient_step(np, WEIGHTS, X, Y, lambda v: v, lambda v: v)


if __name__ == "__main__":
    with rs.trace_collectives() as trace:
        up, down, loss = run()
    print(trace)
    print(f"loss {float(loss):.4f}, and {unsharded()[2]:.4f} on one device")
