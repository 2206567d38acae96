"""Random numbers and activations, beside JAX's."""

import jax
import numpy as np
import pytest

import refshard
from model.programs.sides import assert_same, cases, on_both


def keys(s):
    random = s.jax.random
    new = random.fold_in(random.split(random.key(-7), (2, 3))[1, 2], 2**31 + 5)
    _, old = random.split(random.PRNGKey(42))
    drawn = s.jax.shard_map(lambda k: random.bits(k[0], (2,)), out_specs=s.P("y"))
    placed = s.jax.device_put(random.split(new, 4), s.on("y"))
    return random.key_data(new), old, drawn(placed), random.bits(random.wrap_key_data(old))


def integers(s):
    random, key = s.jax.random, s.jax.random.key(3)
    return [
        random.bits(key, (2**15 + 3,)),
        random.bits(key, (5,), np.uint8),
        random.randint(key, (4, 8), -5, np.arange(8, dtype=np.int32) * 30001 - 5),
        random.randint(key, (8,), 0, 256, np.uint8, out_sharding=s.P("y")),
        random.bernoulli(key, 0.3, (64,)),
        random.permutation(key, 2000),
    ]


@cases(keys=keys, integers=integers)
def test_random_bits_are_those_of_jax(snippet):
    for theirs, ours in on_both(snippet, jit=True):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)


def floats(s):
    random, key = s.jax.random, s.jax.random.key(11)
    return [
        random.uniform(key, (8, 8), minval=-2, maxval=5, out_sharding=s.P("x", "y")),
        random.uniform(key, (64,), "bfloat16").astype(np.float32),
        random.normal(key, (2**14,)),
        random.normal(key),
    ]


def activations(s):
    nn, x = s.jax.nn, s.tiles / 3
    plain = "relu leaky_relu sigmoid tanh silu softplus gelu softmax log_softmax logsumexp"
    return [
        *(getattr(nn, name)(x) for name in plain.split()),
        *(nn.gelu(x, approximate=False), nn.softmax(x * 99, 0), nn.logsumexp(x * 99, 1)),
        nn.one_hot(s.rows[:, 0].astype(np.int32), 5, axis=0),
    ]


@cases(floats=floats, activations=activations)
def test_floats_are_close_to_those_of_jax(snippet):
    pairs = on_both(snippet, jit=True)
    assert_same(pairs)
    assert [ours.dtype for _, ours in pairs] == [theirs.dtype for theirs, _ in pairs]


def test_numbers_of_64_bits():
    def drawn(random):
        key = random.key(2**40 + 1)
        return random.uniform(key, (3,)), random.randint(key, (3,), -5, 2**40)

    with jax.enable_x64():
        expected = list(map(np.asarray, drawn(jax.random)))
    refshard.config.update("jax_enable_x64", True)
    try:
        assert [x.tobytes() for x in drawn(refshard.random)] == [x.tobytes() for x in expected]
    finally:
        refshard.config.update("jax_enable_x64", False)


def test_what_would_give_other_numbers_is_refused():
    from refshard.random import key, normal, split

    with pytest.raises(refshard.ShardingError, match="one key"):
        normal(split(key(0)))
    with pytest.raises(refshard.ShardingError, match="must be a key"):
        normal(np.zeros(2))
    refshard.config.update("jax_threefry_partitionable", False)
    try:
        with pytest.raises(refshard.ShardingError, match="partitionable"):
            normal(key(0))
    finally:
        refshard.config.update("jax_threefry_partitionable", True)
