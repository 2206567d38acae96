"""Turning a question into DTensor calls, on a stage that either runs or records them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import tensorflow as installed_tf
from numpy.typing import NDArray

from refshard_backends._backend import Unsupported
from refshard_backends._question import Input, Mesh, Question, Sharding
from refshard_backends._stage import Stage

# An entry is called as `entry(program, *values, **params)` and returns a tensor.
STEPS: dict[str, Callable[..., Any]] = {}
# The steps that take an unsharded input from the host. Others get it replicated.
_PLACING = ("reshard", "from_buffers")

_Entry = TypeVar("_Entry", bound=Callable[..., Any])


def step(op: str) -> Callable[[_Entry], _Entry]:
    def register(entry: _Entry) -> _Entry:
        STEPS[op] = entry
        return entry

    return register


def within(limit: str, holds: object) -> None:
    if not holds:
        raise Unsupported(limit)


@dataclass(frozen=True)
class Value:
    """A tensor, and what adapter code may know of it even while a script is being written."""

    tensor: Any
    shape: tuple[int, ...]
    dtype: str
    sharding: Sharding | None = None  # if the question states it
    given: NDArray[Any] | None = None  # the elements of an input

    @property
    def rank(self) -> int:
        return len(self.shape)


class Program:
    """One question's meshes, and TensorFlow's modules as the stage provides them."""

    def __init__(self, stage: Stage, question: Question, device_type: str) -> None:
        self.stage = stage
        self.question = question
        self.device_type = device_type
        self.tf = stage.module("tensorflow", "tf")
        self.dtensor = stage.member("tensorflow.experimental", "dtensor")
        self.meshes = [stage.let("mesh", self._mesh(mesh)) for mesh in question.meshes]

    def _mesh(self, mesh: Mesh) -> Any:
        within("mesh-without-axes", mesh.sizes)
        if len(mesh.names) != len(mesh.sizes):  # which `create_mesh` cannot be asked
            ids = self.stage.module("numpy", "np").arange(len(mesh.devices)).reshape(mesh.sizes)
            return self.dtensor.Mesh(list(mesh.names), ids, [], [])
        devices = [f"{self.device_type}:{at}" for at in mesh.devices]
        return self.dtensor.create_mesh(
            list(zip(mesh.names, mesh.sizes, strict=True)), devices=devices
        )

    def layout(self, sharding: Sharding, rank: int) -> Any:
        within("surplus-entries", sharding.axes or len(sharding.spec) <= rank)
        return self.dtensor.Layout(entries(sharding, rank), self.meshes[sharding.mesh])

    def relayout(self, x: Value, to: Sharding) -> Any:
        source = x.sharding or Sharding()
        meshes = self.question.meshes[source.mesh], self.question.meshes[to.mesh]
        if meshes[0] != meshes[1] and (source.axes or to.axes):
            alike = meshes[0].shape == meshes[1].shape
            within("across-meshes", alike and entries(source, x.rank) == entries(to, x.rank))
        return self.dtensor.relayout(x.tensor, self.layout(to, x.rank))

    def dtype(self, name: str) -> Any:
        return getattr(self.tf, name) if hasattr(installed_tf, name) else self.stage.dtype(name)

    def _input(self, number: int, given: Input) -> Value:
        users = {each.op for each in self.question.steps if number in each.args}
        sharding = given.sharding
        if sharding is None and not (users and users.issubset(_PLACING)):
            sharding = Sharding()
        tensor = self.tf.constant(self.stage.array(given.value))
        if sharding is not None:
            tensor = self.dtensor.relayout(tensor, self.layout(sharding, len(given.value.shape)))
        tensor = self.stage.let(f"v{number}", tensor)
        return Value(tensor, given.value.shape, given.value.dtype, sharding, given.value.numpy())

    def _value(self, number: int, tensor: Any) -> Value:
        return Value(tensor, tuple(tensor.shape), tensor.dtype.name)

    def _evaluate(self, inputs: Sequence[Value]) -> Any:
        values = list(inputs)
        for each in self.question.steps:
            tensor = STEPS[each.op](self, *(values[arg] for arg in each.args), **each.params)
            value = self._value(len(values), self.stage.let(f"v{len(values)}", tensor))
            values.append(replace(value, sharding=each.params.get("to")))
        out = self.question.out
        return values[-1].tensor if out is None else self.relayout(values[-1], out)

    def result(self) -> Any:
        question, stage = self.question, self.stage
        inputs = [self._input(*pair) for pair in enumerate(question.inputs)]

        def program(*tensors: Any) -> Any:
            pairs = zip(inputs, tensors, strict=True)
            return self._evaluate([replace(value, tensor=tensor) for value, tensor in pairs])

        # Constants and ops with no operand need to be told their mesh.
        computes = any(each.op not in _PLACING for each in question.steps)
        with self.dtensor.default_mesh(self.meshes[0]) if computes else contextlib.nullcontext():
            if not question.jit:
                return stage.let("result", self._evaluate(inputs))
            traced = self.tf.function(
                stage.function("program", len(inputs), program), autograph=False
            )
            return stage.let("result", traced(*(value.tensor for value in inputs)))


def entries(sharding: Sharding, rank: int) -> list[str]:
    """A layout has an entry for every dimension, and one axis in each at most."""
    given = [axes[0] if axes else "unsharded" for axes in sharding.spec]
    return given + ["unsharded"] * (rank - len(given))


class RecordedProgram(Program):
    """A recorded tensor has no shape or dtype, so each step is also built in a scratch graph."""

    def _evaluate(self, inputs: Sequence[Value]) -> Any:
        question = self.question
        self._sketches = list(inputs)
        with installed_tf.Graph().as_default():
            for each in question.steps:
                operands = [self._sketches[arg] for arg in each.args]
                if each.op in _PLACING:
                    shape = each.params.get("shape", operands[0].shape)
                    self._sketches.append(replace(operands[0], shape=shape, given=None))
                    continue
                plain = Program(Stage(), question, self.device_type)
                tensor = STEPS[each.op](plain, *map(_placeholder, operands), **each.params)
                self._sketches.append(plain._value(0, tensor))
        return super()._evaluate(inputs)

    def _value(self, number: int, tensor: Any) -> Value:
        return replace(self._sketches[number], tensor=tensor)


def _placeholder(value: Value) -> Value:
    return replace(value, tensor=installed_tf.compat.v1.placeholder(value.dtype, value.shape))
