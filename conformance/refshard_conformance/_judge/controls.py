"""Controls: a case with one suspected cause taken out, to learn whether the failure needs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from refshard._internals import OPS
from refshard_conformance._case.case import Case
from refshard_conformance._generate.sampling import without_axes
from refshard_conformance._shrink import edits
from refshard_conformance._shrink.shrinker import on_one_device


def unsharded(case: Case) -> Case:
    """The same program on one device: every mesh axis has size 1."""
    return on_one_device(case)[0]


def unsharded_forms(case: Case) -> tuple[Case, ...]:
    """Ways to put it on one device, the best first. Per-device code may need its blocks."""
    try:
        return tuple(each for each in on_one_device(case) if each.devices_needed == 1)
    except (LookupError, TypeError):  # its collectives name no mesh's axes, as a strategy's do
        return ()


def moves_data(case: Case) -> bool:
    """Whether it does more than place its inputs."""
    return bool(case.steps) or any(output.sharding for output in case.outline.wanted)


def replicated(case: Case) -> Case | None:
    """The same ops on the same devices with nothing split; None if that is no such program."""
    ops = {step.op for step in case.outline.all_steps()}
    if ops.isdisjoint(OPS) or not ops.isdisjoint(("shard_map", "pmap")):
        return None
    whole = edits.map_shardings(
        case, lambda each: without_axes(each, [*each.axes, *each.unreduced])
    )
    return None if whole == case else whole


def sorted_devices(case: Case) -> Case:
    """The same program, with each mesh's devices in ascending order."""
    meshes = (replace(mesh, devices=tuple(sorted(mesh.devices))) for mesh in case.meshes)
    return case.replace(meshes=tuple(meshes))


# Those that a known failure may name.
CONTROLS: dict[str, Callable[[Case], Case]] = {"sorted-devices": sorted_devices}
