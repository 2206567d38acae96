"""The wire format: one JSON object a line. docs/protocol.md describes it."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from refshard_backends._backend import Answer, Description, Device, Shard
from refshard_backends._question import Body, Buffer, Input, Mesh, Question, Sharding, Step

PROTOCOL = 1
MAX_MESSAGE = 256 * 2**20

Message = dict[str, Any]


def to_json(value: Any) -> Any:
    """JSON data for any of the protocol's classes."""
    if isinstance(value, Step):
        params = {name: _param_to_json(param) for name, param in value.params.items()}
        return {"op": value.op, "args": list(value.args), "params": params}
    if isinstance(value, tuple | list):
        return [to_json(each) for each in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: to_json(each) for name, each in value.items()}
    if isinstance(value, frozenset | set):
        return sorted(value)
    return value.item()  # a NumPy scalar


def _param_to_json(param: Any) -> Any:
    if isinstance(param, tuple):
        return [_param_to_json(each) for each in param]
    if isinstance(param, Sharding):
        return {"sharding": to_json(param)}
    if isinstance(param, Body):
        return {"body": to_json(param.steps)}
    if isinstance(param, float) and not math.isfinite(param):
        return {"float": repr(param)}
    return param


def encode(message: Mapping[str, Any]) -> bytes:
    return json.dumps(to_json(message), separators=(",", ":")).encode() + b"\n"


def _tupled(data: Any) -> Any:
    return tuple(map(_tupled, data)) if isinstance(data, list) else data


def _flat(cls: Any, data: Message) -> Any:
    """An instance of a class whose fields are plain. Fields of a later release are ignored."""
    names = cls.__dataclass_fields__
    return cls(**{name: _tupled(value) for name, value in data.items() if name in names})


def _sharding(data: Message | None) -> Sharding | None:
    return None if data is None else _flat(Sharding, data)


def _param(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_param, data))
    if not isinstance(data, dict):
        return data
    if "body" in data:
        return Body(tuple(map(_step, data["body"])))
    return float(data["float"]) if "float" in data else _sharding(data["sharding"])


def _step(data: Message) -> Step:
    params = {name: _param(param) for name, param in data["params"].items()}
    return Step(data["op"], tuple(data["args"]), params)


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {value!r:.60}")
    return value


def buffer_from_json(data: Message) -> Buffer:
    shape = tuple(_typed(extent, int) for extent in data["shape"])
    return Buffer(_typed(data["dtype"], str), shape, base64.b64decode(data["data"], validate=True))


def question_from_json(data: Message) -> Question:
    return Question(
        meshes=tuple(_flat(Mesh, mesh) for mesh in data["meshes"]),
        inputs=tuple(
            Input(buffer_from_json(each["value"]), _sharding(each["sharding"]))
            for each in data["inputs"]
        ),
        steps=tuple(map(_step, data["steps"])),
        out=_sharding(data["out"]),
        jit=data["jit"],
        config=data["config"],
    )


def _shard(data: Message) -> Shard:
    index, replica_id, memory = (data.get(name) for name in ("index", "replica_id", "memory"))
    return Shard(
        _typed(data["device"], int),
        buffer_from_json(data["data"]),
        None if index is None else tuple((_typed(a, int), _typed(b, int)) for a, b in index),
        None if replica_id is None else _typed(replica_id, int),
        None if memory is None else _typed(memory, str),
    )


def answer_from_json(data: Message) -> Answer:
    return Answer(tuple(map(_shard, data.get("shards", ()))), _typed(data.get("facts", {}), dict))


def description_from_json(data: Message) -> Description:
    return Description(
        name=_typed(data["name"], str),
        version=_typed(data["version"], str),
        platform=_typed(data["platform"], str),
        devices=tuple(_flat(Device, device) for device in data["devices"]),
        features=frozenset(data["features"]),
        limits=dict(data.get("limits", {})),
        settings={name: tuple(values) for name, values in data.get("settings", {}).items()},
        mode=_typed(data.get("mode", ""), str),
    )
