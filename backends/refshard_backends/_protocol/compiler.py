"""What a backend that compiles to StableHLO can be asked besides a case.

The suite uses these requests to find the guilty stage of a failure. As ever, it keeps the answer.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Buffer, Question
from refshard_backends._protocol.wire import Message, buffer_from_json

FEATURE = "compiler:stablehlo"  # which a backend declares if it takes these requests
REQUESTS = ("lower", "execute", "snapshots", "interpret", "short_script")


@dataclass(frozen=True)
class Argument:
    """An argument of a module: which of the program's inputs, its value, and each partition's."""

    input: int
    whole: Buffer
    blocks: tuple[Buffer, ...]


@dataclass(frozen=True)
class Module:
    """A program as StableHLO ``text``. Partition i runs on the device at ``devices[i]``.

    ``options`` are the XLA options, beyond the defaults, with which it is compiled.
    """

    text: str
    devices: tuple[int, ...]
    arguments: tuple[Argument, ...] = ()
    options: Mapping[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The program between two passes of a pipeline. ``text`` is empty if it has not changed."""

    pipeline: str
    after: str
    before: str
    text: str


@dataclass(frozen=True)
class ShortScript:
    """``source`` defines ``run``. The other two are calls of it, which return the outputs."""

    source: str
    sharded: str
    one_device: str


class Compiler(abc.ABC):
    """A backend's compiler. Each method raises what the framework raises."""

    @abc.abstractmethod
    def lower(self, question: Question) -> Module:
        """The steps and the outputs' moves, as one module. Nothing is compiled."""

    @abc.abstractmethod
    def execute(self, module: Module, dump: str = "", run: bool = True) -> Sequence[Shard]:
        """Compiles a module and runs it. With the name of a ``dump``, it keeps `snapshots`."""

    @abc.abstractmethod
    def snapshots(self, dump: str) -> Sequence[Snapshot]:
        """Reads a dump and removes it. The worker that wrote it may have died meanwhile."""

    @abc.abstractmethod
    def interpret(self, module: Module, text: str, partitioned: bool) -> Sequence[Shard]:
        """What each partition returns if ``text``, the module or a snapshot, means what it says.

        Until it is ``partitioned``, it takes and returns whole values.
        """

    @abc.abstractmethod
    def short_script(self, question: Question) -> ShortScript | None:
        """The question in as few lines as possible, if it has such a form."""


def module_from_json(data: Message) -> Module:
    arguments = (
        Argument(
            each["input"],
            buffer_from_json(each["whole"]),
            tuple(map(buffer_from_json, each["blocks"])),
        )
        for each in data["arguments"]
    )
    return Module(data["text"], tuple(data["devices"]), tuple(arguments), data["options"])
