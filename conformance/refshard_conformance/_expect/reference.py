"""The model behind the protocol: it tests the protocol, and is where faults are planted."""

from __future__ import annotations

from collections.abc import Sequence

import refshard as rs
from refshard._internals import MEMORY_KINDS, Array, buffers_of
from refshard_backends import (
    Answer,
    Backend,
    Buffer,
    Description,
    Device,
    Options,
    Question,
    Rejected,
    Shard,
    Unavailable,
)
from refshard_conformance._case.features import DECLARED
from refshard_conformance._case.values import DTYPES
from refshard_conformance._expect.run import model_outputs
from refshard_conformance._expect.steps import load_steps
from refshard_conformance._expect.values import ModelValue


def _shards(value: rs.ShardedArray | Array, question: Question, output: int) -> list[Shard]:
    if not isinstance(value, rs.ShardedArray):
        everywhere = rs.NamedSharding(rs.Mesh(question.meshes[0].devices, "all"), rs.P())
        return _shards(rs.device_put(value, everywhere), question, output)
    layout = value.layout
    rows = zip(
        layout.device_ids.tolist(),
        map(Buffer.of, buffers_of(value)),
        map(zip, layout.starts.tolist(), layout.stops.tolist()),
        layout.replica_ids.tolist(),
        strict=True,
    )
    memory = value.sharding.memory_kind
    return [Shard(at, data, tuple(box), copy, memory, output) for at, data, box, copy in rows]


def answer_of(values: Sequence[ModelValue], question: Question) -> Answer:
    """The model's outputs as a backend would report them. One with no sharding is replicated."""
    shards, facts = [], {}
    for output, value in enumerate(values):
        if isinstance(value, dict):
            facts.update(value)
        else:
            shards += _shards(value, question, output)
    return Answer(shards, facts)


class ReferenceBackend(Backend):
    """One worker stands for all processes, which share the devices in equal runs."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        count, processes = options.devices or 8, options.processes or 1
        if count % processes:
            raise Unavailable(f"{processes} processes cannot share {count} devices equally")
        self.owners = tuple(at * processes // count for at in range(count))

    def describe(self) -> Description:
        if self.options.platform != "cpu":
            raise Unavailable(f"the reference runs on cpu, not on {self.options.platform!r}")
        choices = {
            "op:*": load_steps(),
            "dtype:*": DTYPES.values(),
            "memory:*": MEMORY_KINDS,
            "reduction:*": ("mean", "max", "min", "product"),
        }
        features = (each.replace("*", one) for each in DECLARED for one in choices.get(each, [""]))
        return Description(
            name="reference",
            version=rs.__version__,
            platform="cpu",
            devices=tuple(Device(at, owner) for at, owner in enumerate(self.owners)),
            features=frozenset(features),
        )

    def run(self, question: Question) -> Answer:
        try:
            owners = self.owners if any(self.owners) else ()
            return answer_of(model_outputs(question, owners), question)
        except rs.ShardingError as error:
            raise Rejected(str(error)) from None
