"""A step's signature in the words of the wire, for a reader who knows no Python."""

from __future__ import annotations

import inspect
import json
import types
import typing
from collections.abc import Sequence

from refshard_backends import Body, Sharding

_NAMES: dict[object, str] = {
    bool: "bool",
    int: "int",
    float: "number",
    str: "string",
    types.NoneType: "null",
    Sharding: "sharding",
    Body: "body",
}


def wire_type(annotation: object) -> str:
    """``[int]`` is a list of any length, and ``(int, int)`` one of that length."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(wire_type, parts))
    if origin is typing.Literal:
        return " or ".join(map(json.dumps, parts))
    if origin is tuple and ... not in parts:
        return f"({', '.join(map(wire_type, parts))})"
    if origin in (tuple, Sequence):
        return f"[{wire_type(parts[0])}]"
    if annotation not in _NAMES:
        raise TypeError(f"a parameter of type {annotation!r} has no form on the wire")
    return _NAMES[annotation]


def operands(signature: inspect.Signature) -> list[str]:
    """The positional parameters; ``x...`` stands for any number."""
    return [
        f"{name}..." if each.kind is each.VAR_POSITIONAL else name
        for name, each in signature.parameters.items()
        if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
    ]


def parameters(signature: inspect.Signature) -> list[str]:
    """The keyword-only parameters, each as ``name: type = default``."""
    found = []
    for name, each in signature.parameters.items():
        if each.kind is each.VAR_KEYWORD:
            raise TypeError(f"{signature} hides its parameters: name each, for the reference")
        if each.kind is each.KEYWORD_ONLY:
            kind = "" if each.annotation is each.empty else f": {wire_type(each.annotation)}"
            default = "" if each.default is each.empty else f" = {json.dumps(each.default)}"
            found.append(name + kind + default)
    return found
