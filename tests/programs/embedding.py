"""Each wrong value that is listed for a backend, set inside a larger program.

That is a function of defects.py or torch_defects.py if one names it. Otherwise it is made from the
script of the entry's witness, with other work put in the place of the script's own call.
"""

import ast
import re
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from refshard_conformance import load_known_failures
from refshard_conformance._case.ids import parse_id
from refshard_conformance._run.remote import Remote

HERE = Path(__file__).parent

LEFT_OUT = {
    "jax-empty-output-replicated": "an empty output has no value to be wrong",
    "jax-pmap-empty-output-replicated": "an empty output has no value to be wrong",
    "torch-flattened-uneven-gather": "it needs private API, and eight ranks",
    "torch-strided-uneven-placement": "it needs private API, and six ranks",
}
_CALL = re.compile(
    r"^( +)result.* = jax\.jit\(program(, .*)?\)\(((?:v\d+(?:, )?)*)\)$", re.MULTILINE
)
_SET_MESH = re.compile(r"with jax\.(sharding\.use|set)_mesh\(mesh\):")
_CALLS = {  # as a script writes an op
    "select_and_scatter_add": "reduce_window",
    "variadic_reduce_window": "reduce_window",
    "iota": "broadcasted_iota",
}
_AROUND = ("with_sharding_constraint", "vjp", "vmap", "shard_map", "peek")
_LARGER = """

def larger(mesh, program, args, out_shardings=None, **options):
    import jax.numpy as jnp

    def step(weights, *args):
        h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), weights[0], weights)
        sane = jnp.abs(h).max() <= 1
        pin = jax.lax.with_sharding_constraint if 'Auto' in str(mesh) else lambda x, _: x
        args = [pin(jnp.where(sane, x, jnp.zeros_like(x)), s) for x, s in zip(args, shardings)]
        return jax.tree.map(lambda y: jnp.where(sane, y, jnp.zeros_like(y)), program(*args)), h

    shardings = [x.sharding for x in args]
    weights = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
    return jax.jit(step, out_shardings=(out_shardings, None), **options), (weights, *args)
"""
_JAX_CALL = """
def build():
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(inputs, specs)]
    return larger(mesh, run, placed, out_shardings)
"""
_TORCH_CALL = """
def outputs(operands, mesh):
    return operands


def build():
    import contextlib
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.parallel import loss_parallel

    mesh = dist.device_mesh.init_device_mesh("cpu", {mesh})
    operands = [x.detach().requires_grad_(at in {wrt}) for at, x in enumerate(run(mesh))]
    w = distribute_tensor(torch.randn(4, 4), mesh, [Shard(0)] * mesh.ndim).requires_grad_()

    def step(w, *operands):
        h = torch.tanh(torch.tanh(w @ w) @ w)
        copies = [x.clone() for x in operands]
        with {context}():
            results = f(*copies)
        return h.square().sum(), results, {afterwards}

    return step, (w, *operands)
"""


class Defect(NamedTuple):
    """``function`` of ``file`` builds the program, and ``lines`` are those that may be blamed."""

    name: str
    file: Path
    function: str
    lines: set[int]


def file_of(backend, kind):
    return HERE / (f"torch_{kind}.py" if backend.name == "torch" else f"{kind}.py")


def functions_of(file):
    return [each for each in ast.parse(file.read_text()).body if isinstance(each, ast.FunctionDef)]


def _written_out(backend):
    """A docstring begins with the entry's name, and perhaps the releases that get a wrong value."""
    file = file_of(backend, "defects")
    lines = file.read_text().splitlines()
    for function in functions_of(file):
        named = re.match(r"([\w-]+)(?: ([<>=]\S+))?(?:: |$)", ast.get_docstring(function) or "")
        if named and backend.version in SpecifierSet(named[2] or ""):
            own = range(function.lineno, function.end_lineno + 1)
            yield Defect(named[1], file, function.name, {n for n in own if "  # " in lines[n - 1]})


def _lines_with(source, pattern):
    return {n for n, text in enumerate(source.splitlines(), 1) if re.search(pattern, text)}


def _from_case(session, entry):
    question = parse_id(entry.witness).question
    source, calls = _CALL.subn(
        r"\1return larger(mesh, program, [\3]\2)", session.script(question).source
    )
    assert calls, f"{entry.name} is no jitted function: write it out in a file of defects"
    source = _SET_MESH.sub("if [jax.sharding.set_mesh(mesh)]:", source)
    ops = {_CALLS.get(step.op, step.op) for step in question.all_steps() if step.op not in _AROUND}
    named = {op for op in ops if any(op in feature for feature in entry.features)} or ops
    return source + _LARGER, "run", _lines_with(source, rf"\b({'|'.join(named)})\(")


def _from_library_call(session, entry):
    target = {"kind": "library", "id": entry.witness, "screening": False}
    source = Remote.in_session(session, target).script()
    (line,) = _lines_with(source, r"^def f\(")
    if entry.backend != "torch":
        return source.partition("\nplaced = [")[0] + _LARGER + _JAX_CALL, "build", {line + 1}
    _, mesh, _, _, *ways = entry.witness.split("/")
    wrt = [int(at) for each in re.findall(r"grad=([\d+]+)", str(ways)) for at in each.split("+")]
    source += _TORCH_CALL.format(
        mesh=tuple(map(int, mesh.split("x"))),
        wrt=wrt,
        context="loss_parallel" if "loss_parallel" in str(ways) else "contextlib.nullcontext",
        afterwards=None if wrt else "copies",
    )
    return source, "build", {line + 1}


def defects(session, folder, names):
    backend = session.description
    written = {each.name: each for each in _written_out(backend)}
    for entry in load_known_failures():
        if not entry.holds_for(backend) or (names and entry.name not in names):
            continue
        if entry.name in written:
            yield written[entry.name]
        elif entry.name in LEFT_OUT:
            print(f"{entry.name}: left out, since {LEFT_OUT[entry.name]}")
        elif entry.kind == "silent":
            make = _from_case if entry.has_case else _from_library_call
            source, function, lines = make(session, entry)
            file = folder / f"{entry.name.replace('-', '_')}.py"
            file.write_text(source)
            yield Defect(entry.name, file, function, lines)
