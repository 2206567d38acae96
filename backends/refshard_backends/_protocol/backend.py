"""The class that a backend implements, and what it answers with."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from refshard_backends._protocol.question import Buffer, Question

# What a benchmark times: placing the inputs, running the steps, or reading an input back.
Phase = Literal["place", "steps", "gather"]


@dataclass(frozen=True)
class Options:
    """What the user asked for. A count is None to leave it to the backend.

    In a group, ``processes`` is its size, ``process`` is this worker's index, and ``coordinator``
    is the ``host:port`` on which process 0 is to listen for the others. ``local_processes`` of
    them see the same accelerators as this worker, and ``local_process`` is its index among those.
    """

    platform: str = "cpu"
    devices: int | None = None
    processes: int | None = None
    mode: str = ""
    coordinator: str | None = None
    process: int = 0
    local_process: int = 0
    local_processes: int = 1


@dataclass(frozen=True)
class Device:
    """A device, by the framework's own id. Questions refer to it by its position in the list."""

    id: int
    process: int = 0


@dataclass(frozen=True)
class Description:
    """What a backend is, and what it declares that it can do.

    A case that needs a feature outside ``features`` is not sent. ``limits`` names and explains
    the narrower gaps for which `Backend.run` may raise `Unsupported`. ``settings`` gives the
    values of each setting that cases may vary, the default first. ``mode`` tells apart ways to
    run one backend. ``environment`` has the variables that change what the framework compiles,
    which the worker fills in.
    """

    name: str
    version: str
    platform: str
    devices: tuple[Device, ...]
    features: frozenset[str]
    limits: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    mode: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Shard:
    """The real buffer of the device at position ``device``, and what the backend claims of it.

    ``index`` is a (start, stop) for each dimension. A claim that is None is not checked.
    ``output`` says to which of the question's outputs the buffer belongs.
    """

    device: int
    data: Buffer
    index: tuple[tuple[int, int], ...] | None = None
    replica_id: int | None = None
    memory: str | None = None
    output: int = 0

    def __post_init__(self) -> None:
        given: object = self.data
        if not isinstance(given, Buffer):
            raise TypeError(f"a shard's data must be Buffer.of(array), not {type(given).__name__}")
        if self.index is not None and any(isinstance(part, slice) for part in self.index):
            raise TypeError("a shard's index must have a (start, stop) a dimension, not a slice")


@dataclass(frozen=True)
class Answer:
    """A shard for each device that holds the result; or, if the last step is a query, facts."""

    shards: Sequence[Shard] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Script:
    """Python source that needs only the framework and NumPy (as ``np``), and defines ``run()``.

    ``run()`` returns a query's facts, or (device position, slices or None, NumPy array) for each
    shard, to which it may add the replica id and the memory kind. If the question lists
    ``outputs``, it returns a list of such shards for each. ``refusals`` is an expression
    for the exceptions by which the framework refuses. If the class is not enough to tell,
    ``only_if`` is a condition on such an ``error``.
    """

    source: str
    refusals: str = "ValueError"
    only_if: str = ""


@dataclass(frozen=True)
class Trial:
    """A question made ready to be timed, again and again, as ``run(before())``.

    Only ``run`` is on the clock, and it returns once the work is complete. ``read`` turns its
    result into shards. The trial is ``isolated`` if ``run`` does one phase and nothing else.
    """

    run: Callable[[Any], Any]
    read: Callable[[Any], Answer]
    before: Callable[[], Any] = lambda: None
    compile_seconds: float | None = None
    isolated: bool = True


class Rejected(Exception):
    """The framework refused the request on purpose. An internal error is not a refusal."""


class Unsupported(Exception):
    """The request falls under a declared limit, whose name is the argument."""


class Unavailable(Exception):
    """The backend cannot start. The message is the one line that the user sees."""


class Backend(abc.ABC):
    """An adapter for one framework. It lives in a worker process and never sees the model."""

    # Whether the processes of a group may be forked from one that has imported this class.
    forkable = False
    # Modules that the framework imports on first use. A parent imports them once for its forks.
    _late_imports: tuple[str, ...] = ()

    def __init__(self, options: Options) -> None:
        self.options = options

    @classmethod
    def group_size(cls, options: Options) -> int:
        """In how many processes to run. Each describes every device, and reports its own."""
        return 1

    @abc.abstractmethod
    def describe(self) -> Description: ...

    @abc.abstractmethod
    def run(self, question: Question) -> Answer:
        """Answers, or raises `Rejected` or `Unsupported`. Any other exception is an error."""

    def script(self, question: Question) -> Script | None:
        """The same run as a standalone script, if the backend can write one."""
        return None

    def prepare(self, question: Question, phase: Phase) -> Trial:
        """What a benchmark times. Unless this is refined, that is all of `run`."""
        return Trial(lambda _: self.run(question), lambda answer: answer, isolated=False)

    def hlo(self, question: Question) -> str | None:
        """The compiled program, if the backend uses XLA. The inputs may come without data."""
        return None
