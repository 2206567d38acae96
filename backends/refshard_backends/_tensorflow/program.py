"""Turning a question into DTensor calls, on a stage that either runs or records them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as installed_tf
from numpy.typing import NDArray

from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Buffer, Input, Mesh, Question, Sharding, Step
from refshard_backends._record.program import BaseProgram, packed
from refshard_backends._record.stage import Stage
from refshard_backends._record.steps import Steps, within
from refshard_backends._tensorflow.shards import shards_of

_LIMITS = {
    "mesh-without-axes": "a DTensor mesh has at least one axis",
    "surplus-entries": "DTensor does not check the rank of a layout that splits nothing",
    "across-meshes": "DTensor moves only replicated tensors, between meshes of one size",
    "uneven-hint": "a layout is never a mere hint, so it must divide the shape",
    "pack": "pack runs eagerly, and takes no global shape to check its buffers against",
    "dtype": "TensorFlow has no kernel or collective for this op in this dtype",
    "layout": "DTensor says that it has not implemented this op for these layouts",
    "padding": "TensorFlow has no negative or interior padding",
    "bitwise-reduction": "TensorFlow reduces with `and` and `or` over booleans only",
    "windows": "gather_nd and the scatters take whole slices at a list of indices, unbatched",
    "stray-indices": "TensorFlow neither drops nor fills at an index that is out of range",
    "convolution": "convolutions are plain: one or two dimensions, no groups, no dilation",
}

# An entry takes `Typed` operands, and returns plain tensors.
STEPS = Steps(_LIMITS)
step = STEPS.step

# The steps that take an unsharded input from the host. Others get it replicated.
_PLACING = ("reshard", "from_buffers")


def computes(question: Question) -> bool:
    return any(each.op not in _PLACING for each in question.steps)


@dataclass(frozen=True)
class Typed:
    """A tensor, and what adapter code may know of it even while a script is being written."""

    tensor: Any
    shape: tuple[int, ...]
    dtype: str
    sharding: Sharding | None = None  # if the question states it
    given: NDArray[Any] | None = None  # the elements of an input that is the same in every call

    @property
    def rank(self) -> int:
        return len(self.shape)


class Program(BaseProgram):
    """One question's meshes, and TensorFlow's modules as the stage provides them."""

    steps = STEPS

    def __init__(self, stage: Stage, question: Question, device_type: str) -> None:
        super().__init__(stage, question)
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

    def relayout(self, x: Typed, to: Sharding) -> Any:
        source = x.sharding or Sharding()
        meshes = self.question.meshes[source.mesh], self.question.meshes[to.mesh]
        if meshes[0] != meshes[1]:
            within("across-meshes", not (source.axes or to.axes))
            within("across-meshes", len(meshes[0].devices) == len(meshes[1].devices))
        return self.dtensor.relayout(x.tensor, self.layout(to, x.rank))

    def input(self, number: int, given: Input) -> Typed:
        users = {each.op for each in self.question.steps if number in each.args}
        sharding = given.sharding
        if sharding is None and not (users and users.issubset(_PLACING)):
            sharding = Sharding()
        tensor = self.tf.constant(self.stage.array(given.value))
        if sharding is not None:
            tensor = self.dtensor.relayout(tensor, self.layout(sharding, len(given.value.shape)))
        tensor = self.stage.let(f"v{number}", tensor)
        elements = None if given.later else given.value.numpy()
        return Typed(tensor, given.value.shape, given.value.dtype, sharding, elements)

    def apply(self, step: Step, operands: Sequence[Typed], names: Sequence[str]) -> list[Typed]:
        return self._typed(super().apply(step, operands, names), step, operands)

    def _typed(self, tensors: list[Any], made_by: Step, operands: Sequence[Typed]) -> list[Typed]:
        return [Typed(x, tuple(x.shape), x.dtype.name, made_by.params.get("to")) for x in tensors]

    def shards(self, array: Any) -> list[Shard]:
        return [
            Shard(device, Buffer.of(data), tuple((part.start, part.stop) for part in index))
            for device, index, data in shards_of(array)
        ]

    def function(self, inputs: Sequence[Typed]) -> Any:
        """The steps and the outputs' moves, to call on the inputs' tensors under `context`."""
        question = self.question

        def program(*tensors: Any) -> Any:
            arguments = [replace(x, tensor=each) for x, each in zip(inputs, tensors, strict=True)]
            moved = [
                x.tensor if wanted.sharding is None else self.relayout(x, wanted.sharding)
                for x, wanted in zip(
                    self.evaluate(question.body, arguments), question.wanted, strict=True
                )
            ]
            return packed(moved)

        if not question.jit:
            return program
        function = self.stage.function("program", len(inputs), program)
        return self.tf.function(function, autograph=False)

    def context(self) -> Any:
        # Constants and ops with no operand need to be told their mesh.
        if computes(self.question):
            return self.dtensor.default_mesh(self.meshes[0])
        return contextlib.nullcontext()

    def outputs(self) -> list[Any]:
        """All that each call reports."""
        calls = self.inputs_of_calls()
        tensors = [[value.tensor for value in inputs] for inputs in calls]
        with self.context():
            run = self.function(calls[0])
            if self.question.jit and len(calls) > 1:
                run = self.stage.let("compiled", run)
            return [x for each in tensors for x in self.named_outputs(run(*each)) + self.kept(each)]


class RecordedProgram(Program):
    """A recorded tensor has no shape or dtype, so each step is also built in a scratch graph."""

    def _typed(self, tensors: list[Any], made_by: Step, operands: Sequence[Typed]) -> list[Typed]:
        if made_by.op == "replica_reduce":  # it needs a real DTensor, and ends its program
            return [Typed(tensors[0], (), operands[0].dtype)]
        if made_by.op in _PLACING:
            shape = made_by.params.get("shape", operands[0].shape)
            return [Typed(tensors[0], shape, operands[0].dtype, made_by.params["to"])]
        scratch = Program(Stage(), self.question, self.device_type)
        with installed_tf.Graph().as_default():
            placeholder = installed_tf.compat.v1.placeholder
            blanks = [replace(x, tensor=placeholder(x.dtype, x.shape)) for x in operands]
            sketches = scratch.apply(made_by, blanks, ["sketch" for _ in tensors])
        return [replace(each, tensor=x) for each, x in zip(sketches, tensors, strict=True)]
