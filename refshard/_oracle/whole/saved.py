"""Placed tensors as JSON, and back: what `memory --json` wrote can stand for the model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refshard._core.device import Device
from refshard._core.errors import ShardingError
from refshard._core.mesh import AbstractMesh, AnyMesh, Mesh
from refshard._notation.find import find, shardings_of
from refshard._notation.parsed import ParsedSharding, required_mesh
from refshard._oracle.report import SCHEMA
from refshard._oracle.whole.placing import Placed, sharding_text
from refshard._oracle.whole.tensors import Tensor, stored_type, unreadable


def _mesh_json(mesh: AnyMesh) -> dict[str, Any]:
    found = {"names": list(map(str, mesh.axis_names)), "sizes": list(mesh.axis_sizes)}
    if isinstance(mesh, Mesh):
        found["devices"] = mesh.device_ids.ravel().tolist()
        found["processes"] = mesh.process_indices.ravel().tolist()
    return found


def tensors_json(tensors: Sequence[Placed]) -> dict[str, Any]:
    """The ``meshes``, and the ``tensors``, each of which numbers its mesh."""
    numbers: dict[AnyMesh, int] = {}
    rows = [
        {
            "name": each.tensor.name,
            "shape": list(each.tensor.shape),
            "dtype": each.tensor.dtype,
            "role": each.role,
            "mesh": numbers.setdefault(required_mesh(each.sharding), len(numbers)),
            "sharding": sharding_text(each.sharding),
            "rule": each.rule,
            "bytes": each.tensor.nbytes,
            "bytes_per_device": each.bytes_per_device,
        }
        for each in tensors
    ]
    return {"meshes": list(map(_mesh_json, numbers)), "tensors": rows}


def _mesh(saved: dict[str, Any]) -> AnyMesh:
    if "devices" not in saved:
        return AbstractMesh(saved["sizes"], saved["names"])
    devices = np.array(list(map(Device, saved["devices"], saved["processes"])))
    return Mesh(devices.reshape(saved["sizes"]), saved["names"])


def read_saved(path: Path, document: dict[str, Any]) -> list[Tensor]:
    """The model's own tensors. Gradients and optimizer state are made again on request."""
    if document.get("schema") != SCHEMA:
        raise unreadable(path, f"this release reads schema {SCHEMA}")

    @functools.cache
    def read(text: str, mesh: int) -> ParsedSharding:
        return shardings_of(find(text, meshes[mesh]))[0]

    try:
        meshes = list(map(_mesh, document["meshes"]))
        return [
            Tensor(
                tuple(row["name"].split(".")),
                *stored_type(path, row["name"], row["shape"], row["dtype"]),
                read(row["sharding"], row["mesh"]),
            )
            for row in document["tensors"]
            if row["role"] == "model"
        ]
    except ShardingError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise unreadable(path, f"it is not as `memory --json` writes it ({error!r:.80})") from None
