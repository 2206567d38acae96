"""The model behind the protocol: it tests the protocol, and is where faults are planted."""

from __future__ import annotations

import refshard as rs
from refshard._internals import MEMORY_KINDS, buffers_of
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
from refshard_conformance._case.values import DTYPES
from refshard_conformance._expect.evaluation import Evaluation, Value
from refshard_conformance._expect.expectation import known_ops


def answer_of(value: Value, question: Question) -> Answer:
    """A model value as a backend would report it. One with no sharding is replicated."""
    if isinstance(value, dict):
        return Answer(facts=value)
    if not isinstance(value, rs.ShardedArray):
        everywhere = rs.NamedSharding(rs.Mesh(question.meshes[0].devices, "all"), rs.P())
        return answer_of(rs.device_put(value, everywhere), question)
    layout = value.layout
    rows = zip(
        layout.device_ids.tolist(),
        map(Buffer.of, buffers_of(value)),
        map(zip, layout.starts.tolist(), layout.stops.tolist()),
        layout.replica_ids.tolist(),
        strict=True,
    )
    memory = value.sharding.memory_kind
    return Answer([Shard(at, data, tuple(box), copy, memory) for at, data, box, copy in rows])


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
            "op": known_ops(),
            "dtype": DTYPES.values(),
            "memory": MEMORY_KINDS,
            "axis": ("explicit", "manual"),
            "reduction": ("mean", "max", "min", "product"),
            "meshes": ("several",),
            "shard_map": ("partial",),
            "collective": ("groups",),
            "uneven": ("reject", "pad", "nested"),
            "spec": ("tuple", "open", "unreduced", "reduced", "logical-ids", "memory"),
        }
        return Description(
            name="reference",
            version=rs.__version__,
            platform="cpu",
            devices=tuple(Device(at, owner) for at, owner in enumerate(self.owners)),
            features=frozenset(f"{kind}:{one}" for kind, each in choices.items() for one in each),
        )

    def run(self, question: Question) -> Answer:
        known_ops()
        try:
            owners = self.owners if any(self.owners) else ()
            return answer_of(Evaluation(question, owners).result(), question)
        except rs.ShardingError as error:
            raise Rejected(str(error)) from None
