"""A Flax ConvNeXt block whose loss is exact and whose gradient is not, on JAX before 0.12.1.

refshard check examples/convnext.py:build
"""

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        channels = x.shape[-1]
        h = nn.Conv(channels, (7, 7), feature_group_count=channels, name="depthwise")(x)
        h = nn.Dense(4 * channels, name="up")(nn.LayerNorm()(h))
        return x + nn.Dense(channels, name="down")(nn.gelu(h))


def loss(params, images):
    return (Block().apply(params, images) ** 2).mean()


def build():
    """The step and its arguments: the batch is split over `data`, and channels over `model`."""
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))

    def split_channels(x):
        spec = P(*[None] * (x.ndim - 1), "model") if x.ndim > 1 else P()
        return jax.device_put(x, NamedSharding(mesh, spec))

    images = np.random.default_rng(0).normal(size=(4, 8, 8, 16)).astype(np.float32)
    params = jax.jit(Block().init)(jax.random.key(0), images)
    images = jax.device_put(images, NamedSharding(mesh, P("data")))
    return jax.jit(jax.value_and_grad(loss)), (jax.tree.map(split_channels, params), images)
