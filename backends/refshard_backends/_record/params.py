"""Reading the operands and parameters of the steps that several adapters have."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

from refshard_backends._protocol.question import Body, Sharding

Ints = Sequence[int]


def result_count(body: Body) -> int:
    return 1 if body.results is None else len(body.results)


def output_specs(out_spec: Sharding | None, out_specs: Sequence[Sharding]) -> Sequence[Sharding]:
    """A spec for each result of a ``shard_map``, whichever of its two parameters gives them."""
    return out_specs if out_spec is None else (out_spec,)


def equation(inputs: Sequence[Ints], output: Ints) -> str:
    """The text of an ``einsum`` whose labels are numbers: ``ab,bc->ac``."""
    *given, wanted = ("".join(string.ascii_lowercase[n] for n in at) for at in (*inputs, output))
    return f"{','.join(given)}->{wanted}"


class Pullback:
    """The operands of a ``vjp``: a cotangent for each result of its body, then the arguments.

    ``primals`` are the arguments that ``wrt`` numbers. The step gives a gradient for each.
    """

    def __init__(self, operands: Sequence[Any], body: Body, wrt: int | Ints) -> None:
        count = result_count(body)
        self.cotangents, self._arguments = operands[:count], operands[count:]
        self._wrt = (wrt,) if isinstance(wrt, int) else wrt
        self.primals = [self._arguments[number] for number in self._wrt]

    def arguments(self, primals: Sequence[Any]) -> list[Any]:
        """The body's arguments, with the primals replaced by these, which the framework tracks."""
        tracked = dict(zip(self._wrt, primals, strict=True))
        return [tracked.get(number, given) for number, given in enumerate(self._arguments)]

    def results(self, gradients: Any) -> Any:
        """What the step's entry returns, given the framework's sequence of gradients."""
        return gradients[0] if len(self._wrt) == 1 else gradients
