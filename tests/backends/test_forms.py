"""Several results and nested bodies on each adapter, against outputs worked out here in NumPy."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from refshard_backends import Body, Buffer, Input, Mesh, Options, Output, Question, Sharding, Step
from refshard_backends._protocol.timing import digest
from refshard_backends._protocol.wire import answer_from_json
from refshard_conformance import Launch
from refshard_conformance._workers.session import Session

MESH = Mesh(("x", "y"), (2, 2), (0, 1, 2, 3), ("auto", "auto"))
A = np.array([[3, 1, 3, 0], [2, 5, 2, -1], [0, 0, 4, 1], [7, -2, 1, 1]], np.float32)
B = np.arange(16, dtype=np.float32).reshape(4, 4)
MATMUL = {"dimension_numbers": (((1,), (0,)), ((), ()))}


def P(*entries):
    """A spec. Each letter of an entry is an axis."""
    return Sharding(tuple(tuple(entry) for entry in entries))


def body(arguments, *steps, results):
    return Body(steps, arguments, results)


def shard_map(args, inner, in_specs, out_specs, **options):
    params = {"body": inner, "in_specs": in_specs, "out_specs": out_specs, **options}
    return Step("shard_map", args, params, len(out_specs))


def question(step, *outputs, jit=True):
    """One step on the inputs A and B."""
    inputs = Input(Buffer.of(A), P("x", "y")), Input(Buffer.of(B), P("y"))
    return Question((MESH,), inputs, (step,), jit=jit, outputs=outputs)


_ORDER = np.argsort(A, axis=1, kind="stable")
_SCATTERED_MATMUL = body(
    2,
    Step("dot_general", (0, 1), MATMUL),
    Step("psum_scatter", (2,), {"axes": ("y",), "scatter_dimension": 1, "tiled": True}),
    results=(3,),
)
_SUM_AND_NEGATION = body(2, Step("psum", (0,), {"axes": ("y",)}), Step("neg", (1,)), results=(2, 3))
_SUM_OVER_Y = body(1, Step("psum", (0,), {"axes": ("y",)}), results=(1,))
_NESTED = body(
    1,
    shard_map((0,), _SUM_OVER_Y, (P("", "y"),), (P(),), axis_names=("y",)),
    Step("psum", (1,), {"axes": ("x",)}),
    results=(2,),
)
_CONSTRAINED = body(1, Step("with_sharding_constraint", (0,), {"to": P("", "y")}), results=(1,))
_SWAP_AND_ADD = body(3, Step("add", (1, 2)), results=(2, 3))
_LOOPED = body(
    2, shard_map((1,), body(1, Step("neg", (0,)), results=(1,)), (P("x"),), (P("x"),)), results=(2,)
)
_PRODUCT_AND_SUM = body(2, Step("mul", (0, 1)), Step("add", (2, 0)), results=(2, 3))
_MAPPED_MATMUL = shard_map((0, 1), _SCATTERED_MATMUL, (P("x", "y"), P("y")), (P("x", "y"),))
_NEGATE_FIRST = body(2, Step("neg", (0,)), results=(2,))
_SQUARE = body(1, Step("mul", (0, 0)), results=(1,))
_GRADIENT_OF_SQUARE = body(2, Step("vjp", (1, 0), {"body": _SQUARE, "wrt": 0}), results=(2,))
_HALVES = A[:, :2] + A[:, 2:]

# Each form's question, and the whole value of each of its outputs.
FORMS = {
    "outputs": (
        question(Step("neg", (0,)), Output(2, P("y")), Output(1), Output(2)),
        [-A, B, -A],
    ),
    "eager outputs": (
        question(Step("neg", (0,)), Output(1, P("", "x")), Output(2), jit=False),
        [B, -A],
    ),
    "one listed output": (question(Step("neg", (0,)), Output(2, P("y"))), [-A]),
    "sort_key_val": (
        question(Step("sort_key_val", (0, 1), {"dimension": 1}, 2), Output(2), Output(3, P("x"))),
        [np.take_along_axis(A, _ORDER, 1), np.take_along_axis(B, _ORDER, 1)],
    ),
    "matmul in shard_map": (question(_MAPPED_MATMUL), [A @ B]),
    "shard_map of two results": (
        question(
            shard_map((0, 1), _SUM_AND_NEGATION, (P("x", "y"), P("y")), (P("x"), P("y"))),
            Output(2),
            Output(3),
        ),
        [_HALVES, -B],
    ),
    "nested shard_map": (
        question(shard_map((0,), _NESTED, (P("x"),), (P(),), axis_names=("x",))),
        [_HALVES[:2] + _HALVES[2:]],
    ),
    "constraint in shard_map": (
        question(shard_map((0,), _CONSTRAINED, (P("x"),), (P("x"),), axis_names=("x",))),
        [A],
    ),
    "loop of two carries": (
        question(
            Step("fori_loop", (0, 1), {"count": 3, "body": _SWAP_AND_ADD}, 2), Output(2), Output(3)
        ),
        [A + 2 * B, 2 * A + 3 * B],
    ),
    "shard_map in a loop": (question(Step("fori_loop", (0,), {"count": 3, "body": _LOOPED})), [-A]),
    "vjp of two results": (
        question(
            Step("vjp", (0, 1, 0, 1), {"body": _PRODUCT_AND_SUM, "wrt": (1, 0)}, 2),
            Output(2),
            Output(3),
        ),
        [(A + B) * A, (A + B) * B + B],
    ),
    "vjp of an unused argument": (
        question(Step("vjp", (0, 0, 1), {"body": _NEGATE_FIRST, "wrt": 1}), Output(2, P("x"))),
        [np.zeros_like(B)],
    ),
    "vjp of vjp": (
        question(Step("vjp", (1, 0, 1), {"body": _GRADIENT_OF_SQUARE, "wrt": 0})),
        [2 * B * B],
    ),
    "vjp of shard_map": (
        question(
            Step("vjp", (1, 0, 1), {"body": body(2, _MAPPED_MATMUL, results=(2,)), "wrt": (0,)})
        ),
        [B @ B.T],
    ),
    "pmap of two results": (
        Question(
            (Mesh(("y",), (4,), (0, 1, 2, 3), ("auto",)),),
            (Input(Buffer.of(A)), Input(Buffer.of(B))),
            (Step("pmap", (0, 1), {"body": _SUM_AND_NEGATION, "in_axes": (0, 0)}, 2),),
            outputs=(Output(2), Output(3)),
        ),
        [np.tile(A.sum(0), (4, 1)), -B],
    ),
}

# What an adapter that declares a form's ops still declines, and under which limit.
DECLINED = {("torch", "vjp of shard_map"): "nesting", ("torch", "vjp of vjp"): "nesting"}
PARTIAL = {"nested shard_map", "constraint in shard_map"}


def on(backend, environment=None, **options):
    name = "-".join([environment or backend, *map(str, options.values())])
    marks = [pytest.mark.environments] if environment else []
    return pytest.param((backend, environment, options), id=name, marks=marks)


@pytest.fixture(
    scope="module",
    params=[
        on("jax"),
        on("jax", processes=2),
        on("jax", "jax-0.6.2"),
        on("jax", "jax-0.12.1"),
        on("torch", "torch"),
        on("torch", "torch", mode="local"),
        on("tensorflow", "tensorflow"),
    ],
)
def session(request, interpreter):
    backend, environment, options = request.param
    python = environment and interpreter(environment)
    with Session(Launch(backend, python, Options(devices=4, **options))) as session:
        yield session


def declared_forms(backend):
    def needs(name):
        ops = {f"op:{step.op}" for step in FORMS[name][0].all_steps()}
        return ops | {"shard_map:partial"} if name in PARTIAL else ops

    return [name for name in FORMS if needs(name) <= backend.features]


def check(name, outputs):
    """``outputs`` has a list of (device, slices, buffer) for each of the form's outputs."""
    asked, expected = FORMS[name]
    for shards, whole, wanted in zip(outputs, expected, asked.wanted, strict=True):
        assert sorted(shard[0] for shard in shards) == [0, 1, 2, 3], name
        covered = np.zeros(whole.shape, bool)
        for _, index, data, *_ in shards:
            np.testing.assert_array_equal(data, whole[index], name, strict=True)
            covered[index] = True
            for dim, axes in enumerate(wanted.sharding.spec if wanted.sharding else ()):
                assert data.shape[dim] * MESH.ways(axes) == whole.shape[dim], name
        assert covered.all(), name


def test_every_output_is_right_on_every_device(session):
    backend = session.description
    assert {"program:results", "program:bodies"} <= backend.features
    for name in declared_forms(backend):
        asked = FORMS[name][0]
        reply = session.ask("run", question=asked)
        if limit := DECLINED.get((backend.name, name)):
            assert (reply["type"], reply["limit"]) == ("unsupported", limit)
            continue
        assert reply["type"] == "answer", (name, reply)
        outputs = [[] for _ in asked.wanted]
        for shard in answer_from_json(reply).shards:
            index = tuple(slice(*bounds) for bounds in shard.index)
            outputs[shard.output].append((shard.device, index, shard.data.numpy()))
        check(name, outputs)


@pytest.mark.parametrize("phase", ["place", "steps", "gather"])
def test_each_timed_phase_leaves_the_right_blocks(session, phase):
    if phase != "steps" and session.description.mode == "local":
        pytest.skip("simulated ranks time the whole question")
    asked = question(Step("neg", (0,)), Output(2, P("y")), Output(1, P()))
    once = {"warmup": 1, "runs": 1, "seconds": 0}
    reply = session.ask("time", question=asked, phase=phase, schedule=once)
    # The other two phases are of the last input, whose rows are split along y.
    outputs = [[-A[:2], -A[2:]] * 2, [B] * 4] if phase == "steps" else [[B[:2], B[2:]] * 2]
    assert sorted((shard["device"], shard["digest"]) for shard in reply["shards"]) == sorted(
        (device, digest(block)) for blocks in outputs for device, block in enumerate(blocks)
    )


# Runs scripts in one process, which spares each the import of its framework.
RUN_SCRIPTS = """
import pickle, sys, types
for path in sys.argv[1:]:
    script = sys.modules["script"] = types.ModuleType("script")
    exec(open(path).read(), vars(script))
    with open(path + ".pickle", "wb") as file:
        pickle.dump(script.run(), file)
"""


def test_a_script_returns_the_shards_of_each_listed_output(session, tmp_path):
    backend = session.description
    names = [name for name in declared_forms(backend) if (backend.name, name) not in DECLINED]
    # One is enough if each script starts processes. JAX 0.6.2 sets its device count only once.
    if backend.devices[-1].process or backend.version == "0.6.2":
        names = ["shard_map of two results"]
    paths = [tmp_path / f"{name}.py" for name in names]
    for name, path in zip(names, paths, strict=True):
        path.write_text(session.script(FORMS[name][0]).source)
    python = session.launch.python or sys.executable
    done = subprocess.run([python, "-c", RUN_SCRIPTS, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for name, path in zip(names, paths, strict=True):
        returned = pickle.loads(path.with_suffix(".py.pickle").read_bytes())
        check(name, returned if FORMS[name][0].outputs else [returned])
