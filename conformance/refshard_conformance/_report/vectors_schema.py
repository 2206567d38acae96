"""The JSON Schema of vectors. The parameters of each step are typed from its definition."""

from __future__ import annotations

import inspect
import json
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refshard_backends import Body, Sharding
from refshard_conformance._expect.steps import step_parameters, step_summaries

Schema = dict[str, Any]


def _tagged(key: str) -> Schema:
    return {"type": "object", "required": [key]}


# What an object may hold besides its tag is checked by `#/$defs/parameter`.
_PLAIN: dict[Any, Schema] = {
    type(None): {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"anyOf": [{"type": ["number", "boolean"]}, _tagged("float")]},
    str: {"type": "string"},
    Sharding: _tagged("sharding"),
    Body: _tagged("body"),
}


def _typed(annotation: Any) -> Schema:
    """Raises `TypeError` for a type that the wire cannot carry."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in _PLAIN:
        return _PLAIN[annotation]
    if origin is typing.Literal:
        return {"enum": list(parts)}
    if origin in (types.UnionType, typing.Union):
        return {"anyOf": list(map(_typed, parts))}
    if origin is Sequence or (origin is tuple and parts[-1] is Ellipsis):
        return {"type": "array", "items": _typed(parts[0])}
    if origin is tuple:
        items = list(map(_typed, parts))
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    raise TypeError(f"a step's parameter cannot have the type {annotation}")


def _parameters(signature: inspect.Signature, summary: str) -> Schema:
    named = [each for each in signature.parameters.values() if each.kind is each.KEYWORD_ONLY]
    return {
        "description": summary,
        "properties": {each.name: _typed(each.annotation) for each in named},
        "required": [each.name for each in named if each.default is each.empty],
        "additionalProperties": False,
    }


def vectors_schema() -> Schema:
    schema: Schema = json.loads(Path(__file__).with_name("vectors.schema.json").read_bytes())
    signatures, summaries = step_parameters(), step_summaries()
    for op, signature in signatures.items():
        schema["$defs"][f"params-of-{op}"] = _parameters(signature, summaries[op])
    step = schema["$defs"]["steps"]["items"]
    step["properties"]["op"] = {"enum": sorted(signatures)}
    step["allOf"] = [
        {
            "if": {"properties": {"op": {"const": op}}},
            "then": {"properties": {"params": {"$ref": f"#/$defs/params-of-{op}"}}},
        }
        for op in sorted(signatures)
    ]
    return schema
