"""A training step of a small Flax transformer whose layers are scanned, sharded as in Megatron."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, BATCH, LENGTH, WIDTH, HEADS, HIDDEN = 3, 4, 8, 32, 4, 128
DATA, MODEL = 2, 4
SPECS = {
    "qkv": P(None, None, "model"),
    "out": P(None, "model"),
    "up": P(None, None, "model"),
    "down": P(None, "model"),
}


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        def dense(name, size):
            return nn.Dense(size, use_bias=False, name=name)

        norm = nn.RMSNorm(use_scale=False)
        qkv = dense("qkv", 3 * WIDTH)(norm(x)).reshape(BATCH, LENGTH, HEADS, 3, -1)
        mixed = nn.dot_product_attention(*(qkv[:, :, :, part] for part in range(3)))
        x += dense("out", WIDTH)(mixed.reshape(x.shape))
        x += dense("down", WIDTH)(nn.gelu(dense("up", HIDDEN)(norm(x))))
        return x, None


def compiled_step():
    """The text of one step of Adam, compiled for data=2,model=4."""
    mesh = Mesh(np.array(jax.devices()).reshape(DATA, MODEL), ("data", "model"))
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model, optimizer = nn.scan(Layer, length=LAYERS, **axes)(), optax.adam(1e-3)

    def start(x):
        weights = model.init(jax.random.key(0), x, None)
        return weights, optimizer.init(weights)

    def step(state, x):
        weights, moments = state
        loss, gradients = jax.value_and_grad(lambda w: jnp.sum(model.apply(w, x, None)[0] ** 2))(
            weights
        )
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    def sharding_of(path, leaf):
        return NamedSharding(mesh, SPECS[path[-2].key] if leaf.ndim else P())

    x = jax.ShapeDtypeStruct((BATCH, LENGTH, WIDTH), "float32")
    state = jax.eval_shape(start, x)
    shardings = jax.tree.map_with_path(sharding_of, state)
    step = jax.jit(
        step,
        in_shardings=(shardings, NamedSharding(mesh, P("data"))),
        out_shardings=(shardings, None),
    )
    return step.lower(state, x).compile().as_text()
