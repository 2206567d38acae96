"""The arguments of a lowered program, with their names and shardings, from StableHLO or HLO."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from refshard._notation.find import find, shardings_of
from refshard._notation.parsed import ParsedSharding
from refshard._notation.values import MLIR_TYPE, WrittenType, mlir_type, parse_hlo_shape
from refshard._oracle.whole.tensors import Tensor, unreadable

_MAIN = re.compile(r"func\.func\s+(?:public\s+)?@main\(")
_SIGNATURE_END = re.compile(r"\)\s*+(?:->|attributes\b|\{[ \t]*+\n)")
_ARGUMENT = re.compile(r"(%[\w.$-]++)\s*+:\s*+")
_MESH = re.compile(r"sdy\.mesh\s++@[\w.$-]++\s*+=\s*+<[^<>]*+>")
_SHARDING = re.compile(r'#sdy\.sharding<[^<>]*+>|(?<=mhlo\.sharding = ")\{[^"]*+(?=")')
_NAME = re.compile(r'(?:loc\(|jax\.arg_info = |op_name=)"((?:[^"\\]|\\.)*+)"')
_ALIAS = re.compile(r"loc\((#loc[0-9]*+)\)")
_LOCATION = re.compile(r"^(#loc[0-9]*+) = (loc\(.*)", re.MULTILINE)
_PARTITIONS = re.compile(r"num_partitions\s*+=\s*+([0-9]{1,9})")
_PARAMETER = re.compile(r"^\s*+(?:ROOT )?%?([\w.-]++) = (.*?) parameter\([0-9]++\)(.*)", re.M)
_HLO_SHARDING = re.compile(r"(?<=, sharding=)\{(?:[^{}]|\{[^{}]*+\})*+\}")
_KEY = re.compile(r"""\[\\?['"](.*?)\\?['"]\]|([^.\[\]]++)""")

# An argument's name, its type, and the text of its sharding if it has one.
_Argument = tuple[str, WrittenType, str | None]


def is_dump(text: str) -> bool:
    return bool(_MAIN.search(text)) or "\nENTRY " in text


def _stablehlo_arguments(path: Path, text: str, start: int) -> Iterator[_Argument]:
    end = _SIGNATURE_END.search(text, start)
    if end is None:
        raise unreadable(path, "it is cut short in the arguments of @main")
    locations = dict(_LOCATION.findall(text))
    heads = [*_ARGUMENT.finditer(text, start, end.start()), end]
    for head, following in itertools.pairwise(heads):
        written = text[head.end() : following.start()]
        if array := MLIR_TYPE.match(written):
            alias = _ALIAS.search(written)
            name = _NAME.search(locations.get(alias[1], "") if alias else written)
            sharding = _SHARDING.search(written)
            yield name[1] if name else head[1], mlir_type(array), sharding[0] if sharding else None


def _hlo_arguments(path: Path, text: str) -> Iterator[_Argument]:
    if "is_scheduled=true" in text:
        raise unreadable(
            path,
            "a compiled module shows the shapes of shards; give the lowered one, from "
            "jit(f).lower(...).as_text(debug_info=True)",
        )
    entry = text.partition("\nENTRY ")[2].partition("\n}")[0]
    for own_name, shape, attributes in _PARAMETER.findall(entry):
        name, sharding = _NAME.search(attributes), _HLO_SHARDING.search(attributes)
        for array in parse_hlo_shape(shape):
            yield name[1] if name else own_name, array, sharding[0] if sharding else None


def read_dump(path: Path, text: str) -> list[Tensor]:
    meshes, count = "\n".join(_MESH.findall(text)), _PARTITIONS.search(text)

    @functools.cache
    def read(sharding: str) -> ParsedSharding | None:
        if sharding.startswith("#"):
            found = shardings_of(find(f"{meshes}\n{sharding}"))[0]
        else:
            found = shardings_of(find(sharding))[0]
            if found.mesh is None and count:
                found = shardings_of(find(sharding, {"devices": int(count[1])}))[0]
        return None if found.mesh is None or found.mesh.empty else found

    main, tensors = _MAIN.search(text), []
    arguments = _stablehlo_arguments(path, text, main.end()) if main else _hlo_arguments(path, text)
    for name, (shape, dtype), sharding in arguments:
        if shape is None and dtype is None:  # a token
            continue
        if shape is None or dtype is None:
            raise unreadable(path, f"the size of argument {name!r:.100} is not known")
        keys = tuple(quoted or bare for quoted, bare in _KEY.findall(name))
        tensors.append(Tensor(keys, shape, dtype, read(sharding) if sharding else None))
    return tensors
