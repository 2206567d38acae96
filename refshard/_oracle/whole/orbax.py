"""Orbax checkpoints: the arrays' types from their Zarr metadata, and the recorded shardings."""

from __future__ import annotations

import base64
import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from refshard._core.errors import ShardingError
from refshard._core.mesh import Mesh
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec
from refshard._notation.jax import from_named
from refshard._notation.parsed import ParsedSharding
from refshard._oracle.whole.tensors import (
    Tensor,
    file_text,
    json_object,
    stored_type,
    unreadable,
)

_ZARR_FILES = (".zarray", "zarr.json")  # of versions 2 and 3
_DEVICE_ID = re.compile(r"(?:id=|[:_])([0-9]+)")


def is_checkpoint(folder: Path) -> bool:
    return (folder / "_METADATA").is_file()


def _stored_metadata(folder: Path, names: list[str]) -> dict[str, str | bytes]:
    """Each array's Zarr metadata, by its name. A leaf that is no array has none."""
    keys = {f"{name}/{file}": name for name in names for file in _ZARR_FILES}
    if not (folder / "manifest.ocdbt").exists():
        return {name: file_text(folder / k) for k, name in keys.items() if (folder / k).is_file()}
    try:
        import tensorstore  # late: nothing else needs it
    except ImportError:
        raise unreadable(folder, "its arrays are in OCDBT; pip install tensorstore") from None
    base = {"driver": "file", "path": f"{folder.resolve()}/"}
    try:
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
        reads = {key: store.read(key) for key in keys}
        return {keys[key]: data for key, read in reads.items() if (data := read.result().value)}
    except ValueError as error:
        raise unreadable(folder, f"its OCDBT store is damaged ({str(error)[:120]})") from None


def _sharding(text: str) -> ParsedSharding | None:
    recorded = json.loads(text)
    if recorded["sharding_type"] == "SingleDeviceSharding":
        found = _DEVICE_ID.search(recorded["device_str"])
        return from_named(NamedSharding(Mesh(int(found[1]) if found else 0, ()), PartitionSpec()))
    if recorded["sharding_type"] != "NamedSharding":
        return None
    shape = recorded["shape"]
    ids = np.arange(np.prod(shape, dtype=int))
    if devices := recorded.get("device_mesh"):
        ids = np.array([device["id"] for device in np.ravel(devices["mesh"])])
    mesh = Mesh(ids.reshape(shape), recorded["axis_names"])
    return from_named(NamedSharding(mesh, PartitionSpec(*recorded["partition_spec"])))


def _shardings(path: Path) -> dict[str, ParsedSharding | None]:
    if not path.exists():
        return {}
    read = functools.cache(_sharding)  # each repeats its whole mesh, and few are distinct
    entries = json_object(path, file_text(path))
    try:
        return {base64.urlsafe_b64decode(key).decode(): read(each) for key, each in entries.items()}
    except (ShardingError, ValueError, TypeError, LookupError) as error:
        raise unreadable(path, f"a sharding is not as Orbax writes it ({error!r:.120})") from None


def _zarr_dtype(given: Any) -> Any:
    """Version 2 gives NumPy's codes, such as ``<f4``, for the dtypes that have one."""
    if isinstance(given, str) and re.fullmatch(r"[<>|][biufc](?:1|2|4|8|16)", given):
        return np.dtype(given).name
    return given


def read_checkpoint(folder: Path) -> list[Tensor]:
    path = folder / "_METADATA"
    try:
        tree = json_object(path, file_text(path))["tree_metadata"].values()
        paths = [tuple(str(each["key"]) for each in leaf["key_metadata"]) for leaf in tree]
        kinds = [leaf["value_metadata"]["value_type"] for leaf in tree]
    except (TypeError, LookupError, AttributeError) as error:
        raise unreadable(path, f"it is not as Orbax writes it ({error!r:.80})") from None
    stored = _stored_metadata(folder, [".".join(keys) for keys in paths])
    shardings, tensors = _shardings(folder / "_sharding"), []
    for keys, kind in zip(paths, kinds, strict=True):
        name = ".".join(keys)
        if name in stored:
            zarr = json_object(folder, stored[name])
            dtype = _zarr_dtype(zarr.get("dtype") or zarr.get("data_type"))
            shape, dtype = stored_type(folder, name, zarr.get("shape"), dtype)
            tensors.append(Tensor(keys, shape, dtype, shardings.get(name)))
        elif kind in ("jax.Array", "np.ndarray"):
            raise unreadable(folder, f"the array {name!r:.100} is missing; was it saved whole?")
    return tensors
