"""A whole question on the model: its meshes, then its inputs, steps and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from refshard_backends import Question, Step
from refshard_conformance._case import features
from refshard_conformance._case.errors import MalformedCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Function, Site, numbered
from refshard_conformance._expect.steps import load_steps
from refshard_conformance._expect.steps.placement import PlaceInput, PlaceOutput
from refshard_conformance._expect.types import Scope, ValueType, model_mesh
from refshard_conformance._expect.values import ModelValue, Value, in_model


class Run:
    """The three passes over one question. `check` reads no data, so its inputs need have none."""

    def __init__(self, question: Question, processes: Sequence[int] = ()) -> None:
        load_steps()
        self.question = question
        self.processes = processes
        self.inputs: list[Site] = []
        self.outputs: list[Site] = []
        self.function = Function(question.body, Scope(question, ()))
        self.types: list[ValueType] = []  # of the inputs, then of each step's results

    def _check_end(
        self, sites: list[Site], op: str, definition: Definition, value: ValueType
    ) -> ValueType:
        sites.append(Site(Step(op), definition, self.function.scope, [value]))
        (result,) = sites[-1].results = definition.types(sites[-1], value)
        return result

    def check(self) -> list[ValueType]:
        """The types of what one call reports: its outputs, then the inputs that it keeps."""
        question = self.question
        _check_calls(question)
        meshes = tuple(model_mesh(mesh, self.processes) for mesh in question.meshes)
        self.function.scope = Scope(question, meshes, self.processes)
        arguments = []
        for each in question.inputs:
            given = ValueType(each.value.shape, np.dtype(each.value.dtype))
            definition = PlaceInput(to=each.sharding)
            arguments.append(self._check_end(self.inputs, "input", definition, given))
        self.types = self.function.all_types(arguments)
        return [
            self._check_end(
                self.outputs,
                "output",
                PlaceOutput(to=each.sharding),
                numbered(self.types, each.value),
            )
            for each in question.wanted
        ] + [arguments[number] for number in question.kept]

    def all_values(self, inputs: Sequence[Value]) -> list[Value]:
        placed = [site.evaluate([x])[0] for site, x in zip(self.inputs, inputs, strict=True)]
        return self.function.all_values(placed)

    def evaluate(self, inputs: Sequence[Value]) -> list[Value]:
        """The values that one call reports, after `check`."""
        values = self.all_values(inputs)
        pairs = zip(self.outputs, self.question.wanted, strict=True)
        outputs = [site.evaluate([values[each.value]])[0] for site, each in pairs]
        return outputs + [values[number] for number in self.question.kept]

    def notes(self) -> Iterator[Notes]:
        """Those of the question as a whole, then of each step that `check` reached."""
        yield _question_notes(self.question)
        for number, site in enumerate(self.inputs):
            yield from site.notes((number,))
        yield from self.function.notes()
        for number, site in enumerate(self.outputs):
            yield from site.notes((number,))


def _check_calls(question: Question) -> None:
    for each in question.inputs:
        if each.later and len(each.later) + 1 != question.calls:
            raise MalformedCase(f"an input has one fill, or one for each of {question.calls} calls")
        if (each.donated or each.kept) and each.sharding is None:
            raise MalformedCase("an input that is donated or kept has a sharding")
        if each.donated and (each.kept or not question.jit):
            raise MalformedCase("an input that is donated needs jit, and cannot be kept")


def input_values(question: Question, call: int = 0) -> list[Value]:
    return [Value.exactly(each.in_call(call).value.numpy()) for each in question.inputs]


def model_outputs(question: Question, processes: Sequence[int] = ()) -> list[ModelValue]:
    """What the model answers. It refuses by raising `ShardingError`."""
    run = Run(question, processes)
    run.check()
    outputs: list[ModelValue] = []
    for call in range(question.calls):
        values = run.evaluate(input_values(question, call))
        kinds = [
            site.results[0] for site in (*run.outputs, *(run.inputs[n] for n in question.kept))
        ]
        outputs += map(in_model, kinds, values)
    return outputs


def _question_notes(question: Question) -> Notes:
    notes = Notes("question", needs=features.needs_of(question))
    notes.tag("jit" if question.jit else "eager")
    if "program:calls" in notes.needs:
        notes.cite("CALL-1")
    if "program:donation" in notes.needs:
        notes.cite("CALL-2")
    if len(question.steps) > 1:
        notes.tag("chain")
    if question.jit and len({mesh.devices for mesh in question.meshes}) > 1:
        notes.allow_refusal("RESHARD-3")
    for mesh in question.meshes:
        notes.tag(*features.mesh_corners(mesh))
        grid = np.reshape(mesh.devices, mesh.sizes)
        if any((np.diff(grid, axis=axis) < 0).any() for axis in range(grid.ndim)):
            notes.tag("mesh:unsorted-axis")
    if features.PERMUTED in notes.features:
        notes.cite("MESH-7")
    return notes
