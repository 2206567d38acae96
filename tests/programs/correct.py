"""Correct programs of real shape, at tiny sizes. `check` must raise no alarm on any of them.

Each takes a seed, and returns what ``refshard check`` asks for.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCABULARY, WIDTH, HEADS, BATCH, LENGTH = 32, 16, 4, 4, 8


def program(build):
    """Marks a function for the survey."""
    return build


def mesh_of(kind=AxisType.Auto):
    return Mesh(
        np.array(jax.devices()[:8]).reshape(2, 4), ("data", "model"), axis_types=(kind,) * 2
    )


def on(*spec):
    return NamedSharding(mesh_of(), P(*spec))


def fsdp(x):
    """The first dimension that all the devices can share."""
    fitting = [at for at, extent in enumerate(np.shape(x)) if extent % 8 == 0]
    return on(*[None] * fitting[0], ("data", "model")) if fitting else on()


def tensor_parallel(x):
    """The last dimension that the model axis divides, of each matrix."""
    fitting = [at for at, extent in enumerate(np.shape(x)) if extent % 4 == 0]
    return on(*[None] * fitting[-1], "model") if fitting and np.ndim(x) > 1 else on()


def placed(tree, rule):
    return jax.tree.map(lambda x: jax.device_put(x, rule(x)), tree)


def normal(seed, shape, *spec, dtype=jnp.float32):
    values = np.random.default_rng([seed, *shape]).normal(size=shape) / np.sqrt(shape[-1]) * 2
    return jax.device_put(values.astype(dtype), on(*spec))


def tokens(seed):
    values = np.random.default_rng(seed).integers(0, VOCABULARY, (BATCH, LENGTH), np.int32)
    return jax.device_put(values, on("data"))


def cross_entropy(logits, batch):
    logits = logits[:, :-1].astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


class Layer(nn.Module):
    dtype: object = jnp.float32
    dropout: float = 0.0
    decode: bool = False

    @nn.compact
    def __call__(self, x, _=None):
        mask = None if self.decode else nn.make_causal_mask(x[..., 0])
        attention = nn.MultiHeadDotProductAttention(HEADS, dtype=self.dtype, decode=self.decode)
        x = x + attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask)
        h = nn.gelu(nn.Dense(2 * WIDTH, dtype=self.dtype)(nn.RMSNorm(dtype=self.dtype)(x)))
        h = lax.with_sharding_constraint(h, on("data", None, "model"))
        h = nn.Dropout(self.dropout, deterministic=False)(h)
        return x + nn.Dense(WIDTH, dtype=self.dtype)(h), None


class Transformer(nn.Module):
    dtype: object = jnp.float32
    dropout: float = 0.0
    decode: bool = False
    scanned: bool = False
    layers: int = 1

    @nn.compact
    def __call__(self, batch):
        embed = nn.Embed(VOCABULARY, WIDTH, dtype=self.dtype)
        x, options = embed(batch), (self.dtype, self.dropout, self.decode)
        if self.scanned:
            stack = nn.scan(
                nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            x, _ = stack(*options)(x, None)
        else:
            for _ in range(self.layers):
                x, _ = Layer(*options)(x)
        return embed.attend(nn.LayerNorm(dtype=self.dtype)(x))


def initialised(model, seed, *inputs):
    """Seeded weights of the model's shapes, which cost no compile. Biases start at zero."""
    rng = np.random.default_rng(seed)

    def fill(path, x):
        name = path[-1].key
        if name in ("kernel", "embedding"):
            return (rng.normal(size=x.shape) / 4).astype(x.dtype)
        return np.full(x.shape, name in ("scale", "var"), x.dtype)

    return jax.tree_util.tree_map_with_path(
        fill, jax.eval_shape(model.init, jax.random.key(0), *inputs)
    )


def train_step(model, optimizer, rule, seed):
    batch = tokens(seed)
    params = initialised(model, seed, batch)
    state = placed(TrainState.create(apply_fn=model.apply, params=params, tx=optimizer), rule)

    def step(state, batch, key):
        def loss(params):
            return cross_entropy(state.apply_fn(params, batch, rngs={"dropout": key}), batch)

        value, gradients = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=gradients), value

    shardings = jax.tree.map(rule, state)
    jitted = jax.jit(
        step,
        in_shardings=(shardings, on("data"), None),
        out_shardings=(shardings, on()),
        donate_argnums=0,
    )
    return jitted, (state, batch, jax.random.key(seed))


@program
def linen_fsdp_adamw(seed=0):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    return train_step(Transformer(dropout=0.1), optimizer, fsdp, seed)


@program
def linen_tensor_parallel_bfloat16(seed=0):
    return train_step(Transformer(jnp.bfloat16), optax.adam(1e-3), tensor_parallel, seed)


@program
def linen_scanned_remat_lion(seed=0):
    """Lion takes the sign of the key bias's gradient, which is nothing but rounding."""
    return train_step(Transformer(scanned=True), optax.lion(1e-3), fsdp, seed)


@program
def linen_seeded_structs(seed=0):
    step, args = train_step(Transformer(), optax.adam(1e-3), tensor_parallel, seed)
    return step, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)


class NnxTransformer(nnx.Module):
    def __init__(self, dtype, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, dtype=dtype, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(WIDTH, WIDTH, dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, batch):
        x = self.embed(batch)
        x = x + self.attention(self.norm(x), mask=nnx.make_causal_mask(batch))
        return self.embed.attend(x + self.dropout(nnx.silu(self.up(x))))


def nnx_step(dtype, rule, seed):
    """It changes the model and the optimiser in place, and returns only the loss."""
    model = NnxTransformer(dtype, nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
    nnx.update((model, optimizer), placed(nnx.state((model, optimizer)), rule))

    @nnx.jit
    def step(model, optimizer, batch):
        loss, gradients = nnx.value_and_grad(lambda model: cross_entropy(model(batch), batch))(
            model
        )
        optimizer.update(model, gradients)
        return loss

    return step, (model, optimizer, tokens(seed))


@program
def nnx_fsdp(seed=0):
    return nnx_step(jnp.float32, fsdp, seed)


@program
def nnx_tensor_parallel_bfloat16(seed=0):
    return nnx_step(jnp.bfloat16, tensor_parallel, seed)


def experts(top, dtype, seed):
    def loss(params, x):
        router, up, down = (each.astype(dtype) for each in params)
        x = x.astype(dtype)
        weights, chosen = lax.top_k(jax.nn.softmax(x @ router), top)
        gates = (jax.nn.one_hot(chosen, 4, dtype=dtype) * weights[..., None]).sum(1)
        gates = gates * (jnp.cumsum(gates > 0, 0) <= 20 * top)  # each expert's capacity
        h = jax.nn.relu(jnp.einsum("td,edf->etf", x, up))
        out = jnp.einsum("etf,efd,te->td", h, down, gates)
        return (out.astype(jnp.float32) ** 2).mean(), (out, chosen)

    params = (
        normal(seed, (WIDTH, 4), "model"),
        normal(seed, (4, WIDTH, 8), "model"),
        normal(seed, (4, 8, WIDTH), "model"),
    )
    return jax.value_and_grad(loss, has_aux=True), (
        params,
        normal(seed, (64, WIDTH), "data", "model"),
    )


@program
def experts_top_1_bfloat16(seed=0):
    return experts(1, jnp.bfloat16, seed)


@program
def experts_top_2(seed=0):
    return experts(2, jnp.float32, seed)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (8, 16):
            x = nn.BatchNorm(use_running_average=False)(nn.Conv(features, (3, 3))(x))
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(4)(x.mean((1, 2)))


@program
def conv_net_batch_norm(seed=0):
    """A bias before a batch norm has a gradient of zero, but for rounding."""
    images, optimizer = normal(seed, (8, 8, 8, 3), ("data", "model")), optax.adam(1e-2)
    variables = placed(initialised(ConvNet(), seed, images), lambda x: on())

    def step(variables, state, images):
        def loss(params):
            logits, updated = ConvNet().apply(
                {**variables, "params": params}, images, mutable="batch_stats"
            )
            return -jax.nn.log_softmax(logits)[:, 0].mean(), updated

        gradients, updated = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables["params"], updates), updated, state

    return step, (variables, optimizer.init(variables["params"]), images)


@program
def decoding_with_a_cache(seed=0):
    model, prompt = Transformer(jnp.bfloat16, decode=True), tokens(seed)
    variables = placed(initialised(model, seed, prompt), tensor_parallel)

    @jax.jit
    def generate(variables, prompt, key):
        def turn(state):
            at, text, cache = state
            last = lax.dynamic_slice_in_dim(text, at, 1, 1)
            logits, new = model.apply({**variables, "cache": cache}, last, mutable="cache")
            token = jax.random.categorical(jax.random.fold_in(key, at), logits[:, 0] * 4)
            return at + 1, text.at[:, at + 1].set(token), new["cache"]

        return lax.while_loop(
            lambda state: state[0] < LENGTH - 1, turn, (0, prompt, variables["cache"])
        )

    return generate, (variables, prompt, jax.random.PRNGKey(seed))


def mlp(up, down, x):
    return jax.nn.gelu(x @ up) @ down


@program
def shard_map_mlp_with_reference(seed=0):
    @functools.partial(
        jax.shard_map,
        mesh=mesh_of(),
        in_specs=(P("data", "model"), P("model"), P("data")),
        out_specs=P("data", "model"),
    )
    def parallel(up, down, x):
        partial = mlp(lax.all_gather(up, "data", tiled=True), down, x)
        return lax.psum_scatter(partial, "model", scatter_dimension=1, tiled=True)

    def gradient(forward):
        return jax.value_and_grad(lambda *args: (forward(*args) ** 2).mean(), (0, 1))

    args = (
        normal(seed, (WIDTH, 32), "data", "model"),
        normal(seed, (32, WIDTH), "model"),
        normal(seed, (8, WIDTH), "data"),
    )
    return gradient(parallel), args, gradient(mlp)


@program
def ring_attention(seed=0):
    def ring(q, k, v):
        def turn(carry, _):
            k, v, total, weight = carry
            scores = jnp.exp(q @ k.mT)
            k, v = lax.ppermute((k, v), "model", [(n, (n + 1) % 4) for n in range(4)])
            return (k, v, total + scores @ carry[1], weight + scores.sum(-1, keepdims=True)), None

        (_, _, total, weight), _ = lax.scan(turn, (k, v, q * 0, q[..., :1] * 0), length=4)
        return lax.all_to_all(total / weight, "model", 2, 1, tiled=True)

    attend = jax.shard_map(
        ring, mesh=mesh_of(), in_specs=P("data", "model"), out_specs=P("data", None, "model")
    )
    args = tuple(normal(seed + n, (2, 8, 4), "data", "model", dtype=jnp.bfloat16) for n in range(3))
    return jax.value_and_grad(lambda *qkv: (attend(*qkv) ** 2).sum(), (0, 1, 2)), args


@program
def explicit_axes(seed=0):
    mesh = mesh_of(AxisType.Explicit)

    def put(shape, *spec):
        return jax.device_put(np.asarray(normal(seed, shape)), NamedSharding(mesh, P(*spec)))

    def loss(up, down, x):
        def layer(x, weights):
            h = jnp.tanh(jnp.einsum("bd,df->bf", x, weights[0], out_sharding=P("data", "model")))
            return x + jnp.einsum("bf,fd->bd", h, weights[1], out_sharding=P("data", None)), None

        return jax.nn.logsumexp(lax.scan(layer, x, (up, down))[0], -1).mean()

    args = (
        put((2, WIDTH, 8), None, None, "model"),
        put((2, 8, WIDTH), None, "model"),
        put((8, WIDTH), "data"),
    )
    jax.sharding.set_mesh(mesh)
    return jax.jit(jax.value_and_grad(loss, (0, 1))), args


@jax.custom_vjp
def quantised(x):
    scale = jnp.abs(x).max() / 127
    return jnp.round(x / scale).astype(jnp.int8) * scale


quantised.defvjp(lambda x: (quantised(x), None), lambda _, cotangent: (cotangent,))


@program
def accumulation_with_quantisation(seed=0):
    """Several steps of an optimiser that branches, on weights that are rounded to int8."""
    optimizer = optax.MultiSteps(optax.apply_if_finite(optax.adafactor(1e-2, 8), 3), 2)
    params = normal(seed, (WIDTH, 32), None, "model"), normal(seed, (32, WIDTH), "model")

    def step(carry, x):
        params, state = carry
        gradients = jax.grad(lambda p: (mlp(*map(quantised, p), quantised(x)) ** 2).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), optax.tree.norm(gradients)

    def steps(params, batches):
        return lax.scan(step, (params, optimizer.init(params)), batches)

    return steps, (params, normal(seed, (4, 8, WIDTH), None, "data"))


@program
def sharded_initialisation(seed=0):
    """Its one input is a key, so there is no number to nudge."""

    def initialise(key):
        weights = jax.random.truncated_normal(key, -2, 2, (64, WIDTH), jnp.bfloat16)
        weights = lax.with_sharding_constraint(weights, on("data", "model"))
        scores = weights @ weights.T - 99 * jnp.eye(64, dtype=jnp.bfloat16)
        return weights[scores.argmax(1)], (weights - weights.mean(0)).sum(0)

    return initialise, (jax.random.key(seed),)


@program
def least_squares_and_spectrum(seed=0):
    def fit(x, y):
        centred = x - x.mean(0)
        weights = jnp.linalg.solve(centred.T @ centred + 1e-3 * jnp.eye(8), centred.T @ y)
        residual = y - centred @ weights
        return (
            weights,
            jnp.abs(jnp.fft.rfft(residual, axis=1)),
            jnp.sort(residual, 0),
            centred.sum(),
        )

    return fit, (normal(seed, (32, 8), ("data", "model")), normal(seed, (32, 4), "data"))


@program
def chaotic_recurrence(seed=0):
    """Errors grow at each step, until nothing is left of the native runs' agreement."""

    def run(weights, h):
        return lax.scan(lambda h, _: (jnp.sin(3 * h @ weights),) * 2, h, length=12)

    return run, (normal(seed, (WIDTH, WIDTH), "model"), normal(seed, (4, WIDTH), "data", "model"))


@program
def nnx_captured_batch_norm(seed=0):
    """The step captures its model and its optimiser, and changes them in place."""
    jax.sharding.set_mesh(mesh_of())
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(
        nnx.Linear(8, WIDTH, rngs=rngs),
        lambda h: lax.with_sharding_constraint(h, P("data", "model")),
        nnx.BatchNorm(WIDTH, rngs=rngs),
        nnx.relu,
        nnx.Linear(WIDTH, 4, rngs=rngs),
    )
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    nnx.update((model, optimizer), placed(nnx.state((model, optimizer)), tensor_parallel))

    def step(x, y):
        loss, gradients = nnx.value_and_grad(lambda net: optax.l2_loss(net(x), y).mean())(model)
        optimizer.update(model, gradients)
        return loss

    return step, (normal(seed, (8, 8), "data"), normal(seed, (8, 4), "data"))


@program
def pipeline_with_reference(seed=0):
    def stages(weights, batches):
        stage, zeros = lax.axis_index("model"), batches * weights[0, 0, 0] * 0

        def tick(at, state):
            h = jnp.where(stage == 0, batches[jnp.minimum(at, 3)], state[0])
            h = jnp.tanh(h @ weights[0])
            passed = lax.ppermute(h, "model", [(n, (n + 1) % 4) for n in range(4)])
            return passed, state[1].at[jnp.maximum(at - 3, 0)].set(h)

        _, done = lax.fori_loop(0, 7, tick, (zeros[0], zeros))
        return lax.psum(jnp.where(stage == 3, done, 0), "model")

    def whole(weights, batches):
        return functools.reduce(lambda h, w: jnp.tanh(h @ w), weights, batches)

    def gradient(forward):
        return jax.value_and_grad(lambda *args: (forward(*args) ** 2).sum())

    spec = P(None, "data")
    piped = jax.shard_map(stages, mesh=mesh_of(), in_specs=(P("model"), spec), out_specs=spec)
    args = normal(seed, (4, 8, 8), "model"), normal(seed, (4, 2, 8), None, "data")
    return gradient(piped), args, gradient(whole)


@program
def experts_sorted_by_token(seed=0):
    def loss(params, x):
        chosen = jnp.argmax(x @ params[0], -1)
        order = jnp.argsort(chosen)
        h = lax.ragged_dot(x[order], params[1], jnp.bincount(chosen, length=4))
        return (jnp.zeros_like(h).at[order].set(h) * x).mean()

    params = normal(seed, (8, 4)), normal(seed, (4, 8, 8), "model")
    return jax.value_and_grad(loss), (params, normal(seed, (16, 8), "data"))


@program
def loss_scaling_with_float8(seed=0):
    def step(w, x):
        def loss(w):
            h = x.astype(jnp.float8_e4m3fn).astype(jnp.float16) @ w.astype(jnp.float16)
            return (jnp.tanh(h).astype(jnp.float32) ** 2).sum() * 2.0**8

        gradient = jax.grad(loss)(w)
        is_finite = jnp.isfinite(gradient).all()
        return jnp.where(is_finite, w - gradient / 2.0**8, w), is_finite

    return step, (normal(seed, (WIDTH, 8), "model"), normal(seed, (64, WIDTH), "data"))
