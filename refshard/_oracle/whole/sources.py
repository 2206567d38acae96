"""Finding out what kind of model was given, and reading its tensors."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._notation.objects import is_array, leaves, sharding_of, type_of_array, unboxed
from refshard._notation.transport import cleaned
from refshard._oracle.whole import dumps, orbax, safetensors
from refshard._oracle.whole.saved import read_saved
from refshard._oracle.whole.tensors import MOST_BYTES, Tensor, file_text, json_object, unreadable

_KINDS = "give a safetensors file, index or folder, an Orbax checkpoint, or a lowered dump"
# What a Python number in a tree becomes once it is passed to a compiled function.
_SCALARS = {bool: "bool", int: "int32", float: "float32"}


def _from_tree(tree: Any) -> list[Tensor]:
    tensors = []
    for keys, leaf in leaves(tree):
        array, logical_axes = unboxed(leaf)
        if type(array) in _SCALARS:
            tensors.append(Tensor(keys, (), _SCALARS[type(array)]))
        elif is_array(array):
            shape, dtype = type_of_array(array)
            tensors.append(Tensor(keys, shape or (), str(dtype), sharding_of(array), logical_axes))
        elif not (keys and (callable(array) or isinstance(array, str))):
            what = ".".join(keys) or "the model"
            raise wrong_type(what, "an array, a ShapeDtypeStruct, or a tree of them", array)
    return tensors


def _subfolders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_dir())


def _from_folder(folder: Path) -> list[Tensor]:
    if orbax.is_checkpoint(folder):
        return orbax.read_checkpoint(folder)
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    if len(indexes) > 1:
        raise unreadable(
            folder, f"it has the indexes {listing(each.name for each in indexes)}; name one"
        )
    if indexes:
        return _from_file(indexes[0])
    if files := sorted(folder.glob("*.safetensors")):
        return safetensors.read_files(files)
    # A checkpoint manager keeps a folder for each step, and in that one for each item.
    if items := [each for each in _subfolders(folder) if orbax.is_checkpoint(each)]:
        if len(items) > 1:
            raise unreadable(folder, f"it holds {listing(each.name for each in items)}; name one")
        return orbax.read_checkpoint(items[0])
    if steps := [each for each in _subfolders(folder) if each.name.isdecimal()]:
        return _from_folder(max(steps, key=lambda each: int(each.name)))
    raise unreadable(folder, f"it holds no model; {_KINDS}")


def _from_file(path: Path) -> list[Tensor]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise unreadable(path, str(error.strerror)) from None
    if path.suffix == ".safetensors" or start[4:] == b"\0\0\0\0{":
        return safetensors.read_file(path)
    if start.startswith((b"PK\3\4", b"GGUF", b"\x80", b"\x93NUMPY")):
        raise unreadable(path, f"it is a zip, pickle, GGUF or NumPy file; {_KINDS}")
    text = file_text(path)
    if text.lstrip().startswith("{"):
        document = json_object(path, text)
        if "weight_map" in document:
            return safetensors.read_index(path, document["weight_map"])
        if document.get("kind") == "memory":
            return read_saved(path, document)
    elif dumps.is_dump(text := cleaned(text)):
        return dumps.read_dump(path, text)
    raise unreadable(path, f"it is no model; {_KINDS}")


def is_checkpoint(path: Path) -> bool:
    """Whether the path can only be a model, and is no text of one sharding."""
    if os.path.isdir(path) or path.name.endswith((".safetensors", ".safetensors.index.json")):
        return True
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return b'"kind":"memory"' in b"".join(file.read(256).replace(b"\0", b"").split())


def read_model(model: Any) -> list[Tensor]:
    """The tensors of a path or of a tree, in their own order."""
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        tensors = _from_folder(path) if os.path.isdir(path) else _from_file(path)
    else:
        tensors = _from_tree(model)
    if not tensors:
        raise ShardingError("MODEL-1", "the model holds no tensor")
    if sum(tensor.nbytes for tensor in tensors) > MOST_BYTES:
        raise ShardingError("MODEL-1", "the model is past the limit of 1 EiB")
    return tensors
