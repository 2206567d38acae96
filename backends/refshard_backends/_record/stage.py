"""One adapter, two uses: running a question, and writing it out as a script.

An adapter reaches its framework only through a `Stage`. The plain stage hands out the real
modules. A `Recorder` hands out `Expression`s, which note what is done to them as source text.
A reproducer is therefore the very code that ran, and no text is ever executed. The price: adapter
code may branch on the question and the framework's version, but never on a framework's value.
"""

from __future__ import annotations

import importlib
import inspect
import itertools
import keyword
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refshard_backends._protocol.question import Buffer, numpy_dtype

_IMPORT = re.compile(r"(from [\w.]+ )?import [\w., ]+")


class Stage:
    """Runs adapter code for real."""

    def module(self, name: str, alias: str | None = None) -> Any:
        return importlib.import_module(name)

    def member(self, module: str, name: str, alias: str | None = None) -> Any:
        return getattr(importlib.import_module(module), name)

    def let(self, name: str, value: Any) -> Any:
        """Names a value. A script evaluates an unnamed one wherever it is used."""
        return value

    def unpack(self, names: Sequence[str], value: Any) -> list[Any]:
        """`let` for what a function returned: the value for one name, its items for several."""
        if len(names) == 1:
            return [self.let(names[0], value)]
        return [self.let(name, item) for name, item in zip(names, value, strict=True)]

    def do(self, call: Any) -> None:
        """Marks a call that is made for its effect."""

    def function(self, name: str, arity: int, body: Callable[..., Any]) -> Any:
        """A function to hand to the framework. A lambda of fixed arity can be passed as it is."""
        return body

    def array(self, buffer: Buffer) -> Any:
        return buffer.numpy()

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)


class Expression:
    """Source text that stands for a value."""

    def __init__(self, recorder: Recorder, text: str) -> None:
        self._recorder = recorder
        self._text = text

    def _then(self, text: str) -> Expression:
        return Expression(self._recorder, text)

    def __getattr__(self, name: str) -> Expression:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._then(f"{self._text}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Expression:
        source = self._recorder.source_of
        if not all(map(str.isidentifier, kwargs)):
            raise ValueError(f"keywords must be identifiers, but got {list(kwargs)}")
        given = [*map(source, args), *(f"{name}={source(each)}" for name, each in kwargs.items())]
        return self._then(f"{self._text}({', '.join(given)})")

    def __getitem__(self, index: Any) -> Expression:
        def one(part: Any) -> str:
            if not isinstance(part, slice):
                return self._recorder.source_of(part)
            bounds = (part.start, part.stop, *([] if part.step is None else [part.step]))
            return ":".join("" if bound is None else one(bound) for bound in bounds)

        several = isinstance(index, tuple) and len(index) > 1
        return self._then(f"{self._text}[{', '.join(map(one, index if several else [index]))}]")

    def __neg__(self) -> Expression:
        return self._then(f"(-{self._text})")

    def __enter__(self) -> None:
        self._recorder.open_block(f"with {self._text}:")

    def __exit__(self, *exception: object) -> None:
        self._recorder.close_block()

    def __bool__(self) -> bool:
        raise TypeError(f"adapter code cannot branch on {self._text}")

    def __iter__(self) -> Any:
        raise TypeError(f"adapter code cannot iterate over {self._text}; index it")


def _operator(template: str) -> Callable[[Expression, Any], Expression]:
    return lambda self, other: self._then(
        template.format(self._text, self._recorder.source_of(other))
    )


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
for _name, _sign in {**_ARITHMETIC, "matmul": "@", "and": "&", "or": "|", "xor": "^"}.items():
    setattr(Expression, f"__{_name}__", _operator(f"({{0}} {_sign} {{1}})"))
    setattr(Expression, f"__r{_name}__", _operator(f"({{1}} {_sign} {{0}})"))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    setattr(Expression, f"__{_name}__", _operator(f"({{0}} {_sign} {{1}})"))


class Recorder(Stage):
    """Writes adapter code down. Only the imports that the text uses are kept."""

    def __init__(self) -> None:
        self._imports = {"np": "import numpy as np"}
        self._lines: list[str] = []
        self._depth = 0
        self._names: set[str] = set()

    def _imported(self, name: str, statement: str) -> Expression:
        self._imports[name] = statement
        return Expression(self, name)

    def module(self, name: str, alias: str | None = None) -> Expression:
        return self._imported(alias or name, f"import {name}" + (f" as {alias}" if alias else ""))

    def member(self, module: str, name: str, alias: str | None = None) -> Expression:
        statement = f"from {module} import {name}" + (f" as {alias}" if alias else "")
        return self._imported(alias or name, statement)

    def _fresh(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        taken = self._names | self._imports.keys()
        fresh = next(
            each
            for each in itertools.chain([name], numbered)
            if each not in taken and not keyword.iskeyword(each)
        )
        self._names.add(fresh)
        return fresh

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def open_block(self, header: str) -> None:
        self.line(header)
        self._depth += 1

    def close_block(self) -> None:
        self._depth -= 1

    def let(self, name: str, value: Any) -> Expression:
        text = self.source_of(value)
        if text not in self._names:
            fresh = self._fresh(name)
            self.line(f"{fresh} = {text}")
            text = fresh
        return Expression(self, text)

    def unpack(self, names: Sequence[str], value: Any) -> list[Any]:
        if len(names) == 1 or not isinstance(value, Expression):
            return super().unpack(names, value)
        fresh = [self._fresh(name) for name in names]
        self.line(f"{', '.join(fresh)} = {self.source_of(value)}")
        return [Expression(self, name) for name in fresh]

    def do(self, call: Any) -> None:
        self.line(self.source_of(call))

    def function(self, name: str, arity: int, body: Callable[..., Any]) -> Expression:
        name = self._fresh(name)
        unused = (letter for letter in "abcdeghijkmpqrstuwz" if letter not in self._names)
        parameters = [self._fresh(next(unused, "a")) for _ in range(arity)]
        self.open_block(f"def {name}({', '.join(parameters)}):")
        result = body(*(Expression(self, parameter) for parameter in parameters))
        self.line(f"return {self.source_of(result)}")
        self.close_block()
        return Expression(self, name)

    def array(self, buffer: Buffer) -> Expression:
        return Expression(self, self.source_of(buffer.numpy()))

    def dtype(self, name: str) -> Expression:
        dtype = numpy_dtype(name)
        if dtype.type.__module__ == "ml_dtypes":
            return getattr(self.module("ml_dtypes"), dtype.name)  # type: ignore[no-any-return]
        return Expression(self, "np.bool_" if dtype.kind == "b" else f"np.{dtype.name}")

    def _array_source(self, array: NDArray[Any]) -> str:
        dtype = self.source_of(array.dtype)
        if array.size == 0:
            return f"np.zeros({array.shape}, {dtype})"
        values = array.ravel().tolist()
        first = values[0]
        if array.size > 3 and type(first) in (int, float) and abs(first) < 2**24:
            run = np.arange(int(first), int(first) + array.size)
            if run.astype(array.dtype).tobytes() == array.tobytes():
                reshape = f".reshape{array.shape}" if array.ndim > 1 else ""
                return f"np.arange({run[0]}, {run[-1] + 1}){reshape}.astype({dtype})"
        return f"np.array({self.source_of(array.tolist())}, {dtype})"

    def source_of(self, value: Any) -> str:
        """Source text for a value. Strings are always quoted, so they stay data."""
        if isinstance(value, Expression):
            return value._text
        if isinstance(value, tuple | list | set | frozenset):
            items = [self.source_of(each) for each in value]
            if isinstance(value, list):
                return f"[{', '.join(items)}]"
            if isinstance(value, tuple):
                return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
            return f"{{{', '.join(sorted(items))}}}" if items else "set()"
        if isinstance(value, dict):
            pairs = (
                f"{self.source_of(key)}: {self.source_of(each)}" for key, each in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, np.ndarray | np.generic):
            return self._array_source(np.asarray(value))
        if isinstance(value, np.dtype):
            return self.dtype(value.name)._text
        if isinstance(value, float) and not math.isfinite(value):
            return repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
        if isinstance(value, complex):
            return f"complex({self.source_of(value.real)}, {self.source_of(value.imag)})"
        if value is None or isinstance(value, bool | int | float | str | slice | range):
            return repr(value)
        if value is Ellipsis:
            return "..."
        return self.function("f", len(inspect.signature(value).parameters), value)._text

    def source(self) -> str:
        """The imports and the recorded lines."""
        body = "\n".join(self._lines)
        words = set("".join(c if c.isalnum() or c == "_" else " " for c in body).split()) | {"np"}
        needed = (line for name, line in self._imports.items() if name.split(".")[0] in words)
        return with_imports(f"\n{body}\n", *needed)


def with_imports(source: str, *statements: str) -> str:
    """The source with these statements merged into the imports at its top, each name once."""
    top = list(itertools.takewhile(_IMPORT.fullmatch, source.split("\n")))
    plain: set[str] = set()
    members: dict[str, set[str]] = {}
    for line in (*top, *statements):
        module, joint, names = line.partition(" import ")
        if joint:
            members.setdefault(module, set()).update(names.split(", "))
        else:
            plain.add(line)
    merged = (f"{module} import {', '.join(sorted(members[module]))}" for module in sorted(members))
    return "\n".join([*sorted(plain), *merged, *source.split("\n")[len(top) :]])
