"""A library call as a subject: on plain tensors, and on real or simulated ranks."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from refshard_backends._protocol.backend import Description, Rejected
from refshard_backends._protocol.subject import (
    CannotCheck,
    Held,
    Key,
    Outline,
    Subject,
    Way,
    nudged,
)
from refshard_backends._torch.check import portable
from refshard_backends._torch.check.call import DTYPES, Call, Operand, namespace
from refshard_backends._torch.check.outputs import (
    as_tensor,
    held,
    is_refusal,
    on_one_device,
    on_real_ranks,
    pieces,
)
from refshard_backends._torch.check.simpler import simpler_calls
from refshard_backends._torch.plain import simulate_ranks
from refshard_backends._torch.script import ForScript

_UNINITIALISED = re.compile(r"empty|resize_|resize_as_")
_SMALLER = 12  # simpler calls that `check` may try
_FLOAT64 = 2.0**-52

_ABOUT = "# Runs f on plain tensors and on DTensors, and fails if a rank holds a wrong value.\n"
_RUN = """

def run(mesh):
    operands = [
{operands}    ]
    return outputs(operands, mesh)


def main(rank, store):
    compare(run, {mesh}, rank, store, tolerance={tolerance:.0e})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            main, (folder + "/store",), {ranks}, start_method="fork"
        )
    print("right on every rank")
"""


@dataclass(frozen=True)
class Ranks:
    """The ranks that a worker has: so many processes, or so many simulated in this one."""

    count: int
    simulated: bool = False
    device_type: str = "cpu"

    @classmethod
    def of(cls, backend: Description) -> Ranks:
        device_type = "cpu" if backend.platform == "cpu" else "cuda"
        return cls(len(backend.devices), backend.mode == "local", device_type)

    def mesh(self, shape: tuple[int, ...]) -> Any:
        """Real ranks that a mesh leaves over form copies of it, so that all run the same code."""
        size = math.prod(shape)
        if self.simulated:
            simulate_ranks(size)
            return DeviceMesh(self.device_type, torch.arange(size).reshape(shape))
        return _real_mesh(self, shape)


@functools.cache
def _real_mesh(ranks: Ranks, shape: tuple[int, ...]) -> Any:
    copies = torch.arange(ranks.count).reshape(-1, *shape)
    meshes = [DeviceMesh(ranks.device_type, each) for each in copies]
    return meshes[dist.get_rank() // math.prod(shape)]


def epsilon_of(tensors: Sequence[Any]) -> float:
    floats = (x.dtype for x in tensors if x.is_floating_point() or x.is_complex())
    return float(max((torch.finfo(dtype).eps for dtype in floats), default=0.0))


def nudged_tensor(x: Any, way: Way, epsilon: float) -> Any:
    if not way.nudge or not x.is_floating_point():
        return x
    return torch.from_numpy(nudged(x.double().cpu().numpy(), way, epsilon)).to(x)


def _elements(call: Call) -> int:
    return sum(math.prod(each.shape) for each in call.operands)


def _definitions(call: Call) -> str:
    """The source of ``outputs(operands, mesh)``, which the worker and the script both run."""
    function = "compiled(f)" if "compile" in call.ways else "f"
    run = f"forward({function}, operands)"
    if call.wrt:
        run = f"gradients({function}, operands, {call.wrt})"
    body = f"return {run}"
    if "loss_parallel" in call.ways:
        body = f"with in_loss_parallel(mesh):\n        {body}"
    return (
        f"def f({', '.join(call.arguments)}):\n    return {ast.unparse(ast.parse(call.expression))}"
        f"\n\n\ndef outputs(operands, mesh):\n    {body}\n"
    )


def _placed_source(operand: Operand) -> str:
    dtype, shape = DTYPES[operand.dtype], list(operand.shape)
    flat = f"torch.arange(1, {math.prod(shape) + 1}).to({dtype})"
    if operand.values is not None:
        flat = f"torch.tensor({list(operand.values)}, dtype={dtype})"
    names = {"R": "Replicate()", "S": "Shard({})", "P": "Partial({!r})"}
    placements = ", ".join(names[each[0]].format(each[1:]) for each in operand.placements)
    return f"placed({flat}.reshape({shape}), mesh, [{placements}])"


def _with_helpers(body: str) -> str:
    """The source, after its imports and a copy of each function of `portable` that it needs."""
    known = {**portable.IMPORTS, "inf": "from math import inf", "nan": "from math import nan"}
    imports, copies, unread = set(), {}, [ast.parse(body)]
    while unread:
        for name in {node.id for node in ast.walk(unread.pop()) if isinstance(node, ast.Name)}:
            if name in known:
                imports.add(known[name])
            elif inspect.isfunction(helper := vars(portable).get(name)) and name not in copies:
                unread.append(ForScript().visit(ast.parse(inspect.getsource(helper))))
                copies[name] = ast.unparse(unread[-1])
    header = "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    return "\n\n\n".join([header, *map(copies.__getitem__, sorted(copies)), body])


class CallSubject(Subject):
    def __init__(self, call: Call, ranks: Ranks) -> None:
        self.call, self._ranks = call, ranks
        self._inputs = [each.tensor().to(ranks.device_type) for each in call.operands]
        names = {**vars(portable), **namespace()}
        exec(_definitions(call), names)  # noqa: S102  (`parse_call` vets the expression)
        self._outputs = names["outputs"]
        self._sharded: list[Held] | None = None

    def _plain(self, way: Way, epsilon: float) -> dict[str, Any]:
        operands = [nudged_tensor(x, way, epsilon).clone() for x in self._inputs]
        return {path: as_tensor(x) for path, x in self._outputs(operands, None).items()}

    @functools.cached_property
    def _first(self) -> dict[str, Any]:
        """The plain run. Raises `CannotCheck` if it is no yardstick for the sharded one."""
        if any(map(_UNINITIALISED.search, self.call.functions())):
            raise CannotCheck("its result is uninitialised")
        state = torch.get_rng_state()
        try:
            outputs = self._plain(Way("plain"), 0.0)
        except Exception as error:
            raise CannotCheck(f"it fails on plain tensors: {str(error)[:300]}") from None
        if not torch.equal(state, torch.get_rng_state()):
            raise CannotCheck("its result is random")
        if any(
            x.layout != torch.strided or x.dtype not in DTYPES.values() for x in outputs.values()
        ):
            raise CannotCheck("its result is sparse, or of a dtype that is not compared")
        return outputs

    @property
    def _epsilon(self) -> float:
        return epsilon_of([*self._inputs, *self._first.values()])

    def outline(self) -> Outline:
        size, count = math.prod(self.call.mesh), self._ranks.count
        if count % size:
            raise CannotCheck(f"a mesh of {size} ranks does not divide the {count} that there are")
        return Outline(self._epsilon, smaller=tuple(range(_SMALLER)))

    def variant(self, key: Key) -> Subject:
        """A simpler call, by its number. An op from a real model needs smaller operands first."""
        simpler = sorted(simpler_calls(self.call), key=_elements)
        if key >= len(simpler):
            raise CannotCheck("there is no simpler call")
        return CallSubject(simpler[key], self._ranks)

    def _unchecked(self, x: Any) -> str:
        """Terms of opposite signs give NaN where their sum gives an infinity, and nobody minds."""
        pending = any("P" in "".join(each.placements) for each in self.call.operands)
        return "it is infinite, from pending terms" if pending and x.isinf().any() else ""

    def _run_sharded(self) -> list[Held]:
        size, mesh = math.prod(self.call.mesh), self._ranks.mesh(self.call.mesh)
        _clear_sharding_prop_cache()  # or else a verdict could depend on earlier calls

        def outputs() -> dict[str, Any]:
            pairs = zip(self._inputs, self.call.operands, strict=True)
            operands = [portable.placed(x, mesh, each.torch_placements()) for x, each in pairs]
            return dict(self._outputs(operands, mesh))

        if not self._ranks.simulated:
            return on_real_ranks(outputs(), size)
        with LocalTensorMode(size):
            found = {path: pieces(x, list(range(size))) for path, x in outputs().items()}
        return [held(path, *each) for path, each in found.items()]

    def run(self, way: Way) -> Sequence[Held]:
        if way.wide and self._epsilon > _FLOAT64:
            raise CannotCheck("a call keeps its dtypes")
        if way.side != "sharded":
            outputs = self._plain(way, self._epsilon) if way.nudge else self._first
            return [on_one_device(path, x, self._unchecked(x)) for path, x in outputs.items()]
        if self._sharded is None or not way.wide:  # in float64 already, it need not run again
            try:
                self._sharded = self._run_sharded()
            except Exception as error:
                if is_refusal(error):
                    raise Rejected(f"{type(error).__name__}: {error}") from None
                raise
        return self._sharded

    def script(self) -> str:
        call, tolerance = self.call, max(1e-9, 16 * self._epsilon)
        operands = "".join(f"        {_placed_source(each)},\n" for each in call.operands)
        run = _RUN.format(
            operands=operands, mesh=call.mesh, tolerance=tolerance, ranks=math.prod(call.mesh)
        )
        return _ABOUT + _with_helpers(_definitions(call) + run)
