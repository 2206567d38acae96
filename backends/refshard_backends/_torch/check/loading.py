"""The subject for a user's torch program: in a worker, or on every rank of their own test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from refshard_backends._protocol.backend import Backend, Description, Device
from refshard_backends._protocol.subject import (
    CannotCheck,
    Held,
    Key,
    Outline,
    Subject,
    Suspect,
    Way,
)
from refshard_backends._record.target import Call, built_call
from refshard_backends._torch.check.program import ProgramSubject
from refshard_backends._torch.check.subject import Ranks


def load(backend: Backend, target: Mapping[str, Any]) -> Subject:
    ranks = Ranks.of(backend.describe())
    if ranks.simulated:
        raise CannotCheck("a program is checked on real ranks; leave out --mode")
    torch.manual_seed(0)  # so that a program that sets no seed has one model on all ranks
    return ProgramSubject(built_call(target), ranks)


class _OnEveryRank(Subject):
    """Each rank has a judge of its own. All get the same runs, so they ask for the same next."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def outline(self) -> Outline:
        return self._subject.outline()

    def run(self, way: Way) -> Sequence[Held]:
        every: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(every, list(self._subject.run(way)))
        if way.side != "sharded":
            return list(every[0])
        return [
            replace(parts[0], shards=[shard for each in parts for shard in each.shards])
            for parts in zip(*every, strict=True)
        ]

    def suspects(self, wide: bool) -> Sequence[Suspect]:
        return self._subject.suspects(wide)

    def variant(self, key: Key) -> Subject:
        return _OnEveryRank(self._subject.variant(key))

    def script(self) -> str | None:
        return self._subject.script()


def describe() -> Description:
    library = str(dist.get_backend())
    devices = tuple(Device(rank, rank) for rank in range(dist.get_world_size()))
    platform, mode = ("gpu", "nccl") if "nccl" in library else ("cpu", "gloo")
    return Description("torch", str(torch.__version__), platform, devices, frozenset(), mode=mode)


def subject_of(call: Call) -> Subject | None:
    if not dist.is_initialized():
        return None
    return _OnEveryRank(ProgramSubject(call, Ranks.of(describe())))
