"""Turning a question into DTensor calls, on a stage that either runs or records them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as installed_tf
from numpy.typing import NDArray

from refshard_backends._protocol.question import Input, Mesh, Question, Sharding, Step
from refshard_backends._record.stage import Stage, entry_for, within

# An entry is called as `entry(program, *values, **params)` and returns a tensor.
STEPS: dict[str, Callable[..., Any]] = {}
# The steps that take an unsharded input from the host. Others get it replicated.
_PLACING = ("reshard", "from_buffers")

step = functools.partial(entry_for, STEPS)


def computes(question: Question) -> bool:
    return any(each.op not in _PLACING for each in question.steps)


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
        entries = [axes[0] if axes else "unsharded" for axes in sharding.spec]
        entries += ["unsharded"] * (rank - len(entries))
        return self.dtensor.Layout(entries, self.meshes[sharding.mesh])

    def relayout(self, x: Value, to: Sharding) -> Any:
        source = x.sharding or Sharding()
        meshes = self.question.meshes[source.mesh], self.question.meshes[to.mesh]
        if meshes[0] != meshes[1]:
            within("across-meshes", not (source.axes or to.axes))
            within("across-meshes", len(meshes[0].devices) == len(meshes[1].devices))
        return self.dtensor.relayout(x.tensor, self.layout(to, x.rank))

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

    def _value(self, tensor: Any, made_by: Step, operands: Sequence[Value]) -> Value:
        return Value(tensor, tuple(tensor.shape), tensor.dtype.name, made_by.params.get("to"))

    def evaluate(self, steps: Sequence[Step], arguments: Sequence[Value]) -> Value:
        values = list(arguments)
        for each in steps:
            operands = [values[arg] for arg in each.args]
            tensor = STEPS[each.op](self, *operands, **each.params)
            values.append(self._value(self.stage.let(f"v{len(values)}", tensor), each, operands))
        return values[-1]

    def inputs(self) -> list[Value]:
        return [self._input(*pair) for pair in enumerate(self.question.inputs)]

    def function(self, inputs: Sequence[Value]) -> Any:
        """The steps and the move to ``out``, to call on the inputs' tensors under `context`."""
        question = self.question

        def program(*tensors: Any) -> Any:
            pairs = zip(inputs, tensors, strict=True)
            last = self.evaluate(question.steps, [replace(x, tensor=each) for x, each in pairs])
            return last.tensor if question.out is None else self.relayout(last, question.out)

        if not question.jit:
            return program
        function = self.stage.function("program", len(inputs), program)
        return self.tf.function(function, autograph=False)

    def context(self) -> Any:
        # Constants and ops with no operand need to be told their mesh.
        if computes(self.question):
            return self.dtensor.default_mesh(self.meshes[0])
        return contextlib.nullcontext()

    def result(self) -> Any:
        inputs = self.inputs()
        with self.context():
            run = self.function(inputs)
            return self.stage.let("result", run(*(value.tensor for value in inputs)))


class RecordedProgram(Program):
    """A recorded tensor has no shape or dtype, so each step is also built in a scratch graph."""

    def _value(self, tensor: Any, made_by: Step, operands: Sequence[Value]) -> Value:
        if made_by.op == "replica_reduce":  # it needs a real DTensor, and ends its program
            return Value(tensor, (), operands[0].dtype)
        if made_by.op in _PLACING:
            shape = made_by.params.get("shape", operands[0].shape)
            return Value(tensor, shape, operands[0].dtype, made_by.params["to"])
        plain = Program(Stage(), self.question, self.device_type)
        with installed_tf.Graph().as_default():
            placeholder = installed_tf.compat.v1.placeholder
            blanks = [replace(x, tensor=placeholder(x.dtype, x.shape)) for x in operands]
            sketch = plain.evaluate([replace(made_by, args=tuple(range(len(blanks))))], blanks)
        return replace(sketch, tensor=tensor)
