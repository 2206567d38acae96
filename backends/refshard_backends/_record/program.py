"""The interpreter of steps and bodies, which each adapter's program extends."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from numpy.typing import NDArray

from refshard_backends._protocol.backend import Answer, Shard
from refshard_backends._protocol.question import Body, Buffer, Input, Question, Step
from refshard_backends._record.stage import Stage
from refshard_backends._record.steps import Steps


def packed(values: Sequence[Any]) -> Any:
    """Results as a Python function returns them: one bare, several in a tuple.

    `Stage.unpack` is the inverse.
    """
    return values[0] if len(values) == 1 else tuple(values)


class BaseProgram(abc.ABC):
    """One question, turned into a framework's calls on a stage that runs or records them."""

    steps: ClassVar[Steps]

    def __init__(self, stage: Stage, question: Question) -> None:
        self.stage = stage
        self.question = question

    @abc.abstractmethod
    def input(self, number: int, given: Input) -> Any:
        """The value of an input, placed as it asks and named ``v{number}``."""

    @abc.abstractmethod
    def shards(self, array: Any) -> list[Shard]:
        """This process's shards of a real array of the framework."""

    def inputs(self) -> list[Any]:
        return [self.input(number, given) for number, given in enumerate(self.question.inputs)]

    def inputs_of_calls(self) -> list[list[Any]]:
        """The inputs of each call, all placed before the first is made."""
        calls = [self.inputs()]
        for call in range(1, self.question.calls):
            calls.append(list(calls[0]))
            for number, given in enumerate(self.question.inputs):
                if given.later or given.donated:
                    calls[call][number] = self.input(number, given.in_call(call))
        return calls

    def kept(self, inputs: Sequence[Any]) -> list[Any]:
        """Those of a call's inputs that are reported after its outputs."""
        return [inputs[number] for number in self.question.kept]

    def evaluate(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        """The results of a body. The entry of a step that has a body of its own comes back here."""
        values = list(arguments)
        for step in body.steps:
            names = [f"v{len(values) + offset}" for offset in range(step.results)]
            values += self.apply(step, [values[number] for number in step.args], names)
        return [values[number] for number in body.returned(len(arguments))]

    def apply(self, step: Step, operands: Sequence[Any], names: Sequence[str]) -> list[Any]:
        """The results of one step, which a script calls by these names."""
        return self.stage.unpack(names, self.steps.entries[step.op](self, *operands, **step.params))

    def named_outputs(self, returned: Any) -> list[Any]:
        """The outputs, from the `packed` value that the program's function returned."""
        return self.stage.unpack(["result" for _ in self.question.wanted], returned)

    @property
    def is_query(self) -> bool:
        """Whether the one output is a dict of facts."""
        return any(last.op in self.steps.queries for last in self.question.steps[-1:])

    def answer(self, outputs: Sequence[Any]) -> Answer:
        """The answer, from the real outputs."""
        if self.is_query:
            return Answer(facts=outputs[0])
        shards = enumerate(map(self.shards, outputs))
        return Answer([replace(shard, output=number) for number, own in shards for shard in own])

    def gathered_answer(self, array: Any, whole: NDArray[Any]) -> Answer:
        """``whole``, the host's copy of an array, cut as the array is, to be checked alike."""

        def cut(shard: Shard) -> Shard:
            box = tuple(slice(*bounds) for bounds in shard.index or ())
            return replace(shard, data=Buffer.of(whole[box]))

        return Answer([cut(shard) for shard in self.shards(array)])
