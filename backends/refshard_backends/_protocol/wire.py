"""The wire format: one JSON object a line. docs/reference/protocol.md describes it."""

from __future__ import annotations

import base64
import binascii
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from refshard_backends._protocol.backend import Answer, Description, Device, Options, Script, Shard
from refshard_backends._protocol.question import (
    Body,
    Buffer,
    Input,
    Mesh,
    Output,
    Question,
    Sharding,
    Step,
    numpy_dtype,
)

PROTOCOL = 1
MAX_MESSAGE = 256 * 2**20

Message = dict[str, Any]


def to_json(value: Any) -> Any:
    """JSON data for any of the protocol's classes.

    A form that a backend must declare is left out unless it is used, so that a question without
    it is the same as ever to a worker that knows nothing of it.
    """
    if isinstance(value, Step):
        params = {name: _param_to_json(param) for name, param in value.params.items()}
        results = {} if value.results == 1 else {"results": value.results}
        return {"op": value.op, "args": list(value.args), "params": params, **results}
    if isinstance(value, Question) and not value.outputs:
        value = {name: each for name, each in vars(value).items() if name != "outputs"}
    if isinstance(value, Options):  # each worker works out its own place on its machine
        value = {name: each for name, each in vars(value).items() if not name.startswith("local_")}
    if isinstance(value, Input):
        always = ("value", "sharding")
        value = {name: each for name, each in vars(value).items() if each or name in always}
    if isinstance(value, Description) and not value.environment:
        value = {name: each for name, each in vars(value).items() if name != "environment"}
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
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent: {value!r:.60}")


def _param_to_json(param: Any) -> Any:
    if isinstance(param, tuple):
        return [_param_to_json(each) for each in param]
    if isinstance(param, Sharding):
        return {"sharding": to_json(param)}
    if isinstance(param, Body):
        declared = {"arguments": param.arguments, "results": to_json(param.results)}
        return {"body": to_json(param.steps), **({} if param.results is None else declared)}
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
        steps = tuple(map(_step, data["body"]))
        return Body(steps, data.get("arguments"), _tupled(data.get("results")))
    return float(data["float"]) if "float" in data else _sharding(data["sharding"])


def _step(data: Message) -> Step:
    params = {name: _param(param) for name, param in data["params"].items()}
    return Step(data["op"], tuple(data["args"]), params, data.get("results", 1))


_REQUIRED: Any = object()
_KINDS = {int: "an integer", str: "a string", list: "a list", dict: "an object"}


def _typed(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{what} must be {_KINDS[kind]}, not {value!r:.60}")
    return value


def _field(data: Any, owner: str, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    """A field of an object that another program wrote. One that is null counts as left out."""
    value = _typed(data, dict, owner).get(name)
    if value is None and default is _REQUIRED:
        raise ValueError(f"{owner} lacks `{name}`")
    return default if value is None else _typed(value, kind, f"`{name}` of {owner}")


def _each(values: Any, kind: type, what: str) -> tuple[Any, ...]:
    return tuple(_typed(each, kind, f"each of {what}") for each in _typed(values, list, what))


def buffer_from_json(data: Message) -> Buffer:
    shape = _each(_field(data, "an array", "shape", list), int, "`shape`")
    try:
        raw = base64.b64decode(_field(data, "an array", "data", str), validate=True)
    except binascii.Error as error:
        raise ValueError(f"`data` of an array is not base64: {error}") from None
    return Buffer(_field(data, "an array", "dtype", str), shape, raw)


def options_from_json(data: Message) -> Options:
    options: Options = _flat(Options, data)
    return options


def _input(data: Message) -> Input:
    return Input(
        buffer_from_json(data["value"]),
        _sharding(data["sharding"]),
        tuple(map(buffer_from_json, data.get("later", ()))),
        data.get("donated", False),
        data.get("kept", False),
    )


def question_from_json(data: Message) -> Question:
    return Question(
        meshes=tuple(_flat(Mesh, mesh) for mesh in data["meshes"]),
        inputs=tuple(map(_input, data["inputs"])),
        steps=tuple(map(_step, data["steps"])),
        out=_sharding(data["out"]),
        jit=data["jit"],
        config=data["config"],
        outputs=tuple(
            Output(each["value"], _sharding(each["sharding"])) for each in data.get("outputs", ())
        ),
    )


def _whole_buffer(data: Message) -> Buffer:
    buffer = buffer_from_json(data)
    try:
        dtype = numpy_dtype(buffer.dtype)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.name != buffer.dtype or dtype.kind in "OSUMm":
        raise ValueError(f"{buffer.dtype!r:.40} is not a numeric dtype's name, as 'float32' is")
    size = math.prod(buffer.shape) * dtype.itemsize
    if size != len(buffer.data) or min(buffer.shape, default=0) < 0:
        raise ValueError(f"{dtype}{list(buffer.shape)} has {size} bytes, not {len(buffer.data)}")
    return buffer


def _shard(data: Message) -> Shard:
    index = _field(data, "a shard", "index", list, None)
    box = None if index is None else tuple(_each(part, int, "[start, stop]") for part in index)
    if any(len(part) != 2 for part in box or ()):
        raise ValueError(f"`index` must have a [start, stop] a dimension, not {index!r:.60}")
    return Shard(
        _field(data, "a shard", "device", int),
        _whole_buffer(_field(data, "a shard", "data", dict)),
        box,
        _field(data, "a shard", "replica_id", int, None),
        _field(data, "a shard", "memory", str, None),
        _field(data, "a shard", "output", int, 0),
    )


def answer_from_json(data: Message) -> Answer:
    """Raises `ValueError`, which names the field, for what is not an answer."""
    shards = _field(data, "an answer", "shards", list, [])
    return Answer(tuple(map(_shard, shards)), _field(data, "an answer", "facts", dict, {}))


def script_from_json(data: Any) -> Script:
    """Raises `ValueError` for what is not a script."""
    return Script(
        _field(data, "a script", "source", str),
        _field(data, "a script", "refusals", str, Script.refusals),
        _field(data, "a script", "only_if", str, Script.only_if),
    )


def _device(data: Message) -> Device:
    return Device(_field(data, "a device", "id", int), _field(data, "a device", "process", int, 0))


def description_from_json(data: Message) -> Description:
    """Raises `ValueError`, which names the field, for what is not a description."""

    def field(name: str, kind: type, default: Any = _REQUIRED) -> Any:
        return _field(data, "the description", name, kind, default)

    limits, settings = field("limits", dict, {}), field("settings", dict, {})
    return Description(
        name=field("name", str),
        version=field("version", str),
        platform=field("platform", str),
        devices=tuple(map(_device, field("devices", list))),
        features=frozenset(_each(field("features", list), str, "`features`")),
        limits={name: _typed(each, str, f"the limit {name!r}") for name, each in limits.items()},
        settings={
            n: _each(each, str, f"the setting {n!r}") for n, each in settings.items() if each
        },
        mode=field("mode", str, ""),
        environment={
            name: _typed(value, str, f"the variable {name!r}")
            for name, value in field("environment", dict, {}).items()
        },
    )
