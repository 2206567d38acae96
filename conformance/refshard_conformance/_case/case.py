"""A case is data, and its id is that data written out: see `_ids` for the way back."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from refshard_backends import Body, Buffer, Input, Mesh, Output, Question, Sharding, Step
from refshard_conformance._case.values import DTYPES, Fill, make_values

CONSTANTS = {"true": True, "false": False, "none": None}
MARKS = ("donated", "kept")  # the fields of `Operand` that an id writes after its sharding
NAME = r"[A-Za-z_][A-Za-z0-9_-]*"

_SHORT_DTYPES = {long: short for short, long in DTYPES.items()}
_PLAIN_SHARDING = vars(Sharding())


@dataclass(frozen=True)
class Operand:
    """An `Input`. A fill is a name in `values.FILLS`, or the values in row-major order.

    ``later`` has a fill for each further call.
    """

    dtype: str
    shape: tuple[int, ...]
    sharding: Sharding | None = None
    fill: Fill = "position"
    later: tuple[Fill, ...] = ()
    donated: bool = False
    kept: bool = False

    def as_input(self, buffer_of: Callable[[Fill], Buffer]) -> Input:
        first, *later = map(buffer_of, (self.fill, *self.later))
        return Input(first, self.sharding, tuple(later), self.donated, self.kept)

    def outline(self) -> Input:
        return self.as_input(lambda _: Buffer(self.dtype, self.shape, b""))

    def filled(self, number: int) -> Input:
        """The input with its data, as the case's input of this number."""
        return self.as_input(lambda f: Buffer.of(make_values(self.dtype, self.shape, f, number)))


@dataclass(frozen=True)
class Case:
    """A `Question` whose inputs are described, not given, and the family that it counts under."""

    meshes: tuple[Mesh, ...]
    inputs: tuple[Operand, ...] = ()
    steps: tuple[Step, ...] = ()
    out: Sharding | None = None
    jit: bool = False
    config: Mapping[str, str] = field(default_factory=dict)
    family: str = "case"
    outputs: tuple[Output, ...] = ()

    def replace(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)

    @cached_property
    def outline(self) -> Question:
        """The question with no data in its inputs, which is enough to work out its types."""
        inputs = tuple(each.outline() for each in self.inputs)
        return Question(
            self.meshes, inputs, self.steps, self.out, self.jit, self.config, self.outputs
        )

    @cached_property
    def question(self) -> Question:
        inputs = tuple(each.filled(number) for number, each in enumerate(self.inputs))
        return dataclasses.replace(self.outline, inputs=inputs)

    def only_calls(self, *calls: int) -> Case:
        """The case with only the calls of these numbers, in this order."""

        def narrowed(operand: Operand) -> Operand:
            first, *later = ((operand.fill, *operand.later)[call] for call in calls)
            return dataclasses.replace(operand, fill=first, later=tuple(later))

        return self.replace(inputs=tuple(narrowed(x) if x.later else x for x in self.inputs))

    def plain_call(self, call: int) -> Case:
        """One call alone, which neither donates nor reports an input."""
        inputs = self.only_calls(call).inputs
        plain = (dataclasses.replace(each, donated=False, kept=False) for each in inputs)
        return self.replace(inputs=tuple(plain))

    @property
    def devices_needed(self) -> int:
        return 1 + max((device for mesh in self.meshes for device in mesh.devices), default=0)

    @cached_property
    def id(self) -> str:
        options = ["jit"] if self.jit else []
        options += map(_output_text, self.outputs)
        options += _keywords({"out": self.out} if self.out else {})
        options += _keywords(dict(sorted(self.config.items())))
        sections = [
            self.family,
            ";".join(map(_mesh_text, self.meshes)),
            ";".join(map(_operand_text, self.inputs)),
            ";".join(map(_step_text, self.steps)),
            ",".join(options),
        ]
        return "/".join(sections).rstrip("/")


def _joined(values: Iterable[Any]) -> str:
    return ",".join(map(_text, values))


def _keywords(given: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_text(value)}" for name, value in given.items()]


def _value_names(numbers: Iterable[int]) -> list[str]:
    return [f"v{number}" for number in numbers]


def _body_text(body: Body) -> str:
    """``{v0,v1|add(v0,v1)|v2}``: the arguments, steps and results; or only the steps."""
    steps = ";".join(map(_step_text, body.steps))
    if body.results is None:
        return f"{{{steps}}}"
    arguments, results = _value_names(range(body.arguments or 0)), _value_names(body.results)
    return f"{{{','.join(arguments)}|{steps}|{','.join(results)}}}"


def _text(value: Any) -> str:
    if isinstance(value, Sharding):
        return sharding_text(value)
    if isinstance(value, Body):
        return _body_text(value)
    if isinstance(value, tuple):
        return f"({_joined(value)})"
    if isinstance(value, str):
        bare = re.fullmatch(NAME, value) and value not in (*CONSTANTS, "_", "P", "nan", "inf")
        return value if bare else json.dumps(value)
    if value is None or isinstance(value, bool | int | float):
        return str(value).lower()
    raise TypeError(f"a case holds plain data only, not {value!r}")


def sharding_text(sharding: Sharding) -> str:
    """``P(x,_,(y,z),?)``: one axis, none, several, and an open dimension."""
    entries = [
        "?" if axes is None else _text(axes[0] if len(axes) == 1 else axes) if axes else "_"
        for axes in sharding.spec
    ]
    changed = {
        name: value
        for name, value in vars(sharding).items()
        if name != "spec" and value != _PLAIN_SHARDING[name]
    }
    return f"P({','.join(entries + _keywords(changed))})"


def _mesh_text(mesh: Mesh) -> str:
    names = [f"{'_' if name is None else _text(name)}=" for name in mesh.names]
    names += [""] * (len(mesh.sizes) - len(names))
    text = ",".join(f"{name}{size}" for name, size in zip(names, mesh.sizes, strict=True)) or "()"
    if mesh.types != ("auto",) * len(mesh.sizes):
        text += ":" + "".join(kind[0] for kind in mesh.types)
    if mesh.devices != tuple(range(len(mesh.devices))):
        text += f"@{_joined(mesh.devices)}"
    return text


def _operand_text(operand: Operand) -> str:
    fills = "+".join(map(_text, (operand.fill, *operand.later)))
    fill = "" if fills == "position" else f":{fills}"
    marks = "".join(f":{mark}" for mark in MARKS if getattr(operand, mark))
    sharding = "" if operand.sharding is None else f"@{sharding_text(operand.sharding)}"
    return f"{_SHORT_DTYPES[operand.dtype]}[{_joined(operand.shape)}]{fill}{sharding}{marks}"


def _step_text(step: Step) -> str:
    given = _value_names(step.args) + _keywords(dict(sorted(step.params.items())))
    results = "" if step.results == 1 else f":{step.results}"
    return f"{step.op}({','.join(given)}){results}"


def _output_text(output: Output) -> str:
    sharding = "" if output.sharding is None else f"@{sharding_text(output.sharding)}"
    return f"v{output.value}{sharding}"
