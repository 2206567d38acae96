"""Controls: a case with one suspected cause taken out, to learn whether the failure needs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from refshard_conformance._case.case import Case


def unsharded(case: Case) -> Case:
    """The same program on one device: every mesh axis has size 1."""
    meshes = (replace(mesh, sizes=(1,) * len(mesh.sizes), devices=(0,)) for mesh in case.meshes)
    return case.replace(meshes=tuple(meshes))


def sorted_devices(case: Case) -> Case:
    """The same program, with each mesh's devices in ascending order."""
    meshes = (replace(mesh, devices=tuple(sorted(mesh.devices))) for mesh in case.meshes)
    return case.replace(meshes=tuple(meshes))


# Those that a known failure may name.
CONTROLS: dict[str, Callable[[Case], Case]] = {"sorted-devices": sorted_devices}
