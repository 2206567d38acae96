"""Checkpoints in the safetensors format. Only their headers are read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from refshard._oracle.whole.tensors import Tensor, json_object, stored_type, unreadable

_MOST_HEADER = 100_000_000  # bytes: the format's own limit
# The names that differ from those of other notations.
_DTYPES = {"F4": "float4_e2m1fn", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and how many bytes follow it."""
    try:
        with path.open("rb") as file:
            size, start = path.stat().st_size, file.read(8)
            if start == b"version ":
                raise unreadable(path, "it is a Git LFS pointer; fetch the file that it stands for")
            length = int.from_bytes(start, "little")
            if length > min(size - 8, _MOST_HEADER):
                raise unreadable(
                    path,
                    f"its header claims {length:,} bytes, and the file has {size:,}; "
                    "it is cut short, or is not safetensors",
                )
            return json_object(path, file.read(length)), size - 8 - length
    except OSError as error:
        raise unreadable(path, str(error.strerror)) from None


def read_file(path: Path) -> list[Tensor]:
    header, available = _header(path)
    header.pop("__metadata__", None)
    tensors, needed = [], 0
    for name, entry in header.items():
        fields = entry if isinstance(entry, dict) else {}
        spelling, offsets = str(fields.get("dtype")), fields.get("data_offsets")
        shape, dtype = stored_type(path, name, fields.get("shape"), _DTYPES.get(spelling, spelling))
        bits = re.search("[0-9]+", spelling)
        size = math.prod(shape) * (int(bits[0]) if bits else 8) // 8
        pair = isinstance(offsets, list) and [type(each) for each in offsets] == [int, int]
        if not (offsets and pair and offsets[0] >= 0 and offsets[1] - offsets[0] == size):
            raise unreadable(
                path,
                f"{name!r:.100} takes {size:,} bytes as {dtype}{list(shape)}, "
                f"but its header puts it at {offsets!r:.60}",
            )
        needed = max(needed, offsets[1])
        tensors.append(Tensor(tuple(name.split(".")), shape, dtype))
    if needed > available:
        raise unreadable(
            path, f"it is cut short: its tensors need {needed:,} bytes, and it has {available:,}"
        )
    return tensors


def read_files(paths: Iterable[Path]) -> list[Tensor]:
    """The parts of one model, in which no name may come twice."""
    homes: dict[str, Path] = {}
    tensors = []
    for path in paths:
        for tensor in read_file(path):
            if (home := homes.setdefault(tensor.name, path)) != path:
                raise unreadable(
                    path, f"{tensor.name!r:.100} is in {home.name} too; name one file or an index"
                )
            tensors.append(tensor)
    return tensors


def read_index(path: Path, weight_map: Any) -> list[Tensor]:
    """A model in several files, given the index's map from each tensor's name to its file."""
    if not isinstance(weight_map, Mapping) or {type(each) for each in weight_map.values()} - {str}:
        raise unreadable(path, "its weight_map does not map names to files")
    files = [path.parent / name for name in dict.fromkeys(weight_map.values())]
    tensors = read_files(files)
    if missing := weight_map.keys() - {tensor.name for tensor in tensors}:
        raise unreadable(path, f"it lists {min(missing)!r:.100}, which none of its files holds")
    return tensors
