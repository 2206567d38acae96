"""What each device holds of a whole model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from refshard._core.device import Ints
from refshard._core.dtype_names import itemsize
from refshard._core.errors import ShardingError
from refshard._core.mesh import AbstractMesh, AnyMesh, ids_of
from refshard._notation.axes import mesh_text
from refshard._notation.find import parse_mesh
from refshard._notation.parsed import NEEDS_MESH, required_mesh
from refshard._notation.values import parse_dtype
from refshard._oracle.report import SCHEMA, parse_size, settled_dtype
from refshard._oracle.whole import display
from refshard._oracle.whole.fitting import Search, search
from refshard._oracle.whole.placing import (
    Placed,
    Plan,
    Problem,
    bytes_by_role,
    indivisible,
    place,
    resolve,
)
from refshard._oracle.whole.rules import read_rules
from refshard._oracle.whole.saved import tensors_json
from refshard._oracle.whole.sources import read_model
from refshard._oracle.whole.tensors import Tensor
from refshard._oracle.whole.training import is_float, training_state

NOT_COUNTED = "Activations are not counted, nor are a step's temporary buffers."

_SPARE_AXIS = "replica"


class DeviceTotals:
    """A count for each device of some meshes. ``ids`` ascend."""

    def __init__(self, tensors: Iterable[Placed]) -> None:
        self.meshes = list({required_mesh(each.sharding): None for each in tensors})
        self.ids: Ints = np.unique(np.concatenate([ids_of(mesh) for mesh in self.meshes]))
        self.counts: Ints = np.zeros(len(self.ids), np.int64)

    def add(self, devices: Ints, counts: Any) -> None:
        self.counts[self.ids.searchsorted(devices)] += counts

    def as_dict(self) -> dict[int, int]:
        return dict(zip(self.ids.tolist(), self.counts.tolist(), strict=True))


class MemoryReport:
    """The bytes that each device holds of a model. `explain_memory` makes it.

    ``problems`` are probable slips in the rules, and ``notes`` say what was assumed.
    """

    problems: tuple[Problem, ...]
    notes: tuple[str, ...]

    def __init__(
        self,
        tensors: Sequence[Placed],
        mesh: AnyMesh,
        problems: Iterable[Problem],
        notes: Iterable[str],
        memory: int | None,
        meshes: Search | None,
    ) -> None:
        self._tensors, self._mesh, self._memory, self._meshes = tensors, mesh, memory, meshes
        self.problems, self.notes = tuple(problems), (*notes, NOT_COUNTED)

    @cached_property
    def bytes_by_device(self) -> dict[int, int]:
        """By each device's id."""
        totals, examples = DeviceTotals(self._tensors), {each.kind: each for each in self._tensors}
        for kind, count in Counter(each.kind for each in self._tensors).items():
            layout, size = examples[kind].layout(), itemsize(examples[kind].tensor.dtype)
            elements = (layout.stops - layout.starts).prod(axis=1)
            totals.add(layout.device_ids, elements * size * count)
        return totals.as_dict()

    @property
    def bytes_per_device(self) -> int:
        """Those of the fullest device."""
        return max(self.bytes_by_device.values())

    @property
    def total_bytes(self) -> int:
        """The size of everything that is counted, once."""
        return sum(each.tensor.nbytes for each in self._tensors)

    @property
    def fits(self) -> bool | None:
        """Whether the fullest device holds no more than its memory; None if that was not given."""
        if self._meshes is not None:
            return bool(self._meshes.fitting)
        return None if self._memory is None else self.bytes_per_device <= self._memory

    @property
    def fitting_meshes(self) -> list[dict[Any, int]]:
        """If a number of devices was given: the axes' sizes of each mesh that fits, best first."""
        return [] if self._meshes is None else [each.shape for each in self._meshes.fitting]

    @cached_property
    def _savings(self) -> dict[Placed, tuple[int, list[Any]]]:
        """The bytes a device would be spared if a tensor used these axes, as other tensors do.

        An axis that splits nothing is for data parallelism, and replicating over it is no slip.
        """
        mesh = self._mesh

        def axes_of(each: Placed) -> set[Any]:
            names = required_mesh(each.sharding).axis_names
            return {names[part.axis] for part in each.sharding._roles.placing if part.size > 1}

        named = [each for each in self._tensors if each.sharding._named]
        named = [each for each in named if required_mesh(each.sharding).shape == mesh.shape]
        in_use = set().union(*map(axes_of, named)) or set(mesh.axis_names)
        savings = {}
        for each in named:
            idle = [a for a in mesh.axis_names if a in in_use - axes_of(each) and mesh.shape[a] > 1]
            copies = math.prod(mesh.shape[axis] for axis in idle)
            savings[each] = each.bytes_per_device - each.bytes_per_device // copies, idle
        return savings

    def _groups(self) -> list[display.Group]:
        return display.groups_of(self._tensors, self._savings, self.bytes_per_device)

    def to_json(self) -> dict[str, Any]:
        """What `refshard memory --json` prints."""
        replicated = [
            {"name": group.name, "axes": group.replicated_over, "bytes_per_device": group.spared}
            for group in self._groups()
            if group.replicated_over
        ]
        meshes = None if self._meshes is None else [each._asdict() for each in self._meshes.fitting]
        return {
            "schema": SCHEMA,
            "kind": "memory",
            "bytes_per_device": self.bytes_per_device,
            "total_bytes": self.total_bytes,
            "bytes_by_role": bytes_by_role(self._tensors),
            "memory": self._memory,
            "fits": self.fits,
            "fitting_meshes": meshes,
            "wrongly_replicated": replicated,
            "problems": list(map(asdict, self.problems)),
            "notes": list(self.notes),
            "devices": list(self.bytes_by_device),
            "bytes_by_device": list(self.bytes_by_device.values()),
            **tensors_json(sorted(self._tensors, key=lambda each: -each.bytes_per_device)),
        }

    def _overview(self) -> display.Overview:
        return display.Overview(
            self._mesh,
            self._tensors,
            self._groups(),
            self.bytes_by_device,
            self._memory,
            self._meshes,
            self.problems,
            self.notes,
        )

    def text(
        self, width: int = 100, colour: bool = False, unicode: bool = True, top: int = 12
    ) -> str:
        """What `refshard memory` prints, with the ``top`` largest groups of tensors."""
        return display.as_text(self._overview(), width, colour, unicode, top)

    def svg(self) -> str:
        """A bar for each of the largest groups of tensors, by its bytes on a device."""
        return display.as_svg(self._overview())

    __str__ = text
    _repr_svg_ = svg

    def __repr__(self) -> str:
        return f"MemoryReport({self.bytes_per_device:,} bytes a device, on {mesh_text(self._mesh)})"


def _recorded_mesh(tensors: Sequence[Tensor]) -> AnyMesh | None:
    """The largest mesh that the model records, if it has any axis."""
    meshes = (each.sharding.mesh for each in tensors if each.sharding and each.sharding.mesh)
    return max(meshes, key=lambda mesh: (mesh.size, len(mesh.axis_names)), default=None)


def _notes(tensors: Sequence[Tensor], plan: Plan, mesh: AnyMesh) -> list[str]:
    notes = [note for dtype in {each.dtype for each in tensors} for note in settled_dtype(dtype)[1]]
    if absent := [axis for axis in plan.axes if axis not in mesh.shape]:
        notes.append(f"The mesh lacks the axes {', '.join(absent)}, which count as size 1.")
    if not plan.has_rules and not any(each.sharding or each.logical_axes for each in tensors):
        notes.append(display.NO_SHARDINGS)
    if any(each.name.startswith("%arg") for each in tensors):
        notes.append("The dump names no argument; write it with as_text(debug_info=True).")
    return sorted(notes)


def explain_memory(
    model: Any,
    mesh: Any = None,
    rules: Any = None,
    *,
    dtype: Any = None,
    gradients: Any = False,
    optimizer: str | None = None,
    optimizer_dtype: Any = None,
    master_dtype: Any = None,
    trainable: str | None = None,
    memory: int | str | None = None,
    devices: int | None = None,
) -> MemoryReport:
    """Says how many bytes each device holds of a model: a checkpoint's path, a dump's, or a tree.

    ``rules`` are a file's path, or what it would hold; without them the model's own shardings
    count. ``dtype`` replaces that of every float tensor. ``gradients`` is True or their dtype, and
    ``trainable`` a pattern for the tensors that have them. With ``memory`` the report says whether
    the model fits; with ``devices`` too, on which meshes, and it describes the best of them.
    """
    tensors = read_model(model)
    if dtype is not None:
        wanted = parse_dtype(dtype)
        tensors = [replace(t, dtype=wanted) if is_float(t.dtype) else t for t in tensors]
    limit = None if memory is None else parse_size(memory)
    if devices is not None and limit is None:
        raise ShardingError("USE-1", "to list the meshes of so many devices, give their memory too")
    recorded, given = _recorded_mesh(tensors), None if mesh is None else parse_mesh(mesh)
    plan = resolve(tensors, read_rules(rules, tensors), given is None and devices is None)

    def placed_on(on: AnyMesh) -> list[Placed]:
        own = place(plan, on)
        extra = training_state(own, gradients, optimizer, optimizer_dtype, master_dtype, trainable)
        return [*own, *extra]

    chosen, meshes = recorded if given is None else given, None
    if devices is not None and limit is not None:
        axes = list(given.axis_names) if given is not None else [_SPARE_AXIS, *plan.axes]
        axes = list(dict.fromkeys(axes))
        meshes = search(placed_on(AbstractMesh([1] * len(axes), axes)), axes, devices, limit)
        if meshes.least is None:
            raise ShardingError(
                "MODEL-4", f"no mesh of {devices:,} devices with these axes divides every tensor"
            )
        chosen = AbstractMesh(list(meshes.least.shape.values()), axes)
    if chosen is None or (given is None and plan.axes and not chosen.axis_names):
        raise ShardingError("PARSE-3", f"the model records no mesh; {NEEDS_MESH}")
    placed = placed_on(chosen)
    problems = [*plan.problems, *indivisible(placed[: len(tensors)])]
    return MemoryReport(placed, chosen, problems, _notes(tensors, plan, chosen), limit, meshes)
