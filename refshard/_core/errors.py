"""Refusals, each of which cites the rule of ``docs/spec`` that it enforces, and their wording."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class ShardingError(ValueError):
    """A request that the specification refuses; ``rule`` is the id of the rule."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(rule, message)
        self.rule = rule
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} [{self.rule}]"


class DuplicateSpecError(ShardingError):
    """A spec uses a mesh axis more than once."""


class IndivisibleError(ShardingError):
    """A dimension does not divide evenly among its devices."""


class DeletedArrayError(ShardingError, RuntimeError):
    """A use of an array that was deleted or donated; also a ``RuntimeError``, as in JAX."""


class ArgumentTypeError(ShardingError, TypeError):
    """An argument of the wrong type; also a ``TypeError``, as in JAX."""


def wrong_type(what: str, expected: str, given: object) -> ArgumentTypeError:
    shown = repr(given)
    package, name = type(given).__module__.partition(".")[0], type(given).__name__
    if package not in ("builtins", "refshard", "numpy") and name in expected:
        shown = f"{package}'s {name}, where refshard's own is needed"
    elif len(shown) > 80:
        shown = f"a {name}"
    return ArgumentTypeError("USE-1", f"{what} must be {expected}, but got {shown}")


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The items for a message, cut short so that a large mesh gives a readable error."""
    every = list(items)
    shown = ", ".join(map(repr, every[:most]))
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"


def plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    """``1 device``, ``2,048 devices``."""
    return f"{count:,} {plural(count, noun)}"
