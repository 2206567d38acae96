"""A case is data, and its id is that data written out: see `_ids` for the way back."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from refshard_backends import Body, Buffer, Input, Mesh, Question, Sharding, Step
from refshard_conformance._case.values import DTYPES, make_values

CONSTANTS = {"true": True, "false": False, "none": None}
NAME = r"[A-Za-z_][A-Za-z0-9_-]*"

_SHORT_DTYPES = {long: short for short, long in DTYPES.items()}
_PLAIN_SHARDING = vars(Sharding())


@dataclass(frozen=True)
class Operand:
    """An input. ``fill`` is a name in `_values.FILLS`, or the values in row-major order."""

    dtype: str
    shape: tuple[int, ...]
    sharding: Sharding | None = None
    fill: str | tuple[Any, ...] = "position"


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

    def replace(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)

    @cached_property
    def question(self) -> Question:
        inputs = tuple(
            Input(Buffer.of(make_values(each.dtype, each.shape, each.fill, number)), each.sharding)
            for number, each in enumerate(self.inputs)
        )
        return Question(self.meshes, inputs, self.steps, self.out, self.jit, self.config)

    @property
    def devices_needed(self) -> int:
        return 1 + max((device for mesh in self.meshes for device in mesh.devices), default=0)

    @cached_property
    def id(self) -> str:
        options = ["jit"] * self.jit + _keywords(
            {"out": self.out} if self.out else {}, dict(sorted(self.config.items()))
        )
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


def _keywords(*groups: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_text(value)}" for group in groups for name, value in group.items()]


def _text(value: Any) -> str:
    if isinstance(value, Sharding):
        return sharding_text(value)
    if isinstance(value, Body):
        return f"{{{';'.join(map(_step_text, value.steps))}}}"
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
    fill = "" if operand.fill == "position" else f":{_text(operand.fill)}"
    sharding = "" if operand.sharding is None else f"@{sharding_text(operand.sharding)}"
    return f"{_SHORT_DTYPES[operand.dtype]}[{_joined(operand.shape)}]{fill}{sharding}"


def _step_text(step: Step) -> str:
    given = [f"v{arg}" for arg in step.args] + _keywords(dict(sorted(step.params.items())))
    return f"{step.op}({','.join(given)})"
