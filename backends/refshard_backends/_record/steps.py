"""The registry in which an adapter says how its framework runs each step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from refshard_backends._protocol.backend import Unsupported

# An entry is called as `entry(program, *operands, **params)`. It returns the step's result, or a
# tuple of them if there are several.
Entry = Callable[..., Any]
_Decorated = TypeVar("_Decorated", bound=Entry)

_DTYPES = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
    *("bool", "complex64", "complex128"),
)


class Steps:
    """One adapter's entries, by op. To add an entry is to declare the op to the suite.

    ``limits`` names and explains the gaps under which an entry may decline, by `within`.
    """

    def __init__(self, limits: Mapping[str, str]) -> None:
        self.limits = limits
        self.entries: dict[str, Entry] = {}
        self.queries: set[str] = set()

    def add(self, op: str, entry: Entry) -> None:
        if op in self.entries:
            raise ValueError(f"{op} already has an entry")
        self.entries[op] = entry

    def step(self, op: str) -> Callable[[_Decorated], _Decorated]:
        """`add`, as a decorator."""

        def register(entry: _Decorated) -> _Decorated:
            self.add(op, entry)
            return entry

        return register

    def query(self, op: str) -> Callable[[_Decorated], _Decorated]:
        """`step`, for one that ends its program and gives a dict of facts in place of an array."""
        self.queries.add(op)
        return self.step(op)

    def features(self, lacking_dtypes: Collection[str] = ()) -> set[str]:
        """What every adapter declares: its ops, its dtypes, and the interpreter's forms."""
        return {
            *(f"op:{op}" for op in self.entries),
            *(f"dtype:{name}" for name in _DTYPES if name not in lacking_dtypes),
            *("program:results", "program:bodies", "program:pending", "program:calls"),
        }


def within(limit: str, holds: object) -> None:
    """Declines the question under a declared limit, unless the condition holds."""
    if not holds:
        raise Unsupported(limit)
