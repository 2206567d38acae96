"""Turning a question into DTensor calls, on a stage that either runs or records them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Buffer, Input, Mesh, Output, Question, Sharding
from refshard_backends._record.program import BaseProgram, packed
from refshard_backends._record.stage import Stage
from refshard_backends._record.steps import Steps, within
from refshard_backends._torch.plain import as_shard, local_shards

_LIMITS = {
    "spelling": "the request is invalid in a way that placements and process groups cannot state",
    "mesh-without-axes": "a DeviceMesh has at least one dimension",
    "unchecked-buffers": "from_local does not check a buffer against the global shape",
    "unchecked-replicas": "from_local does not check that what it is told is replicated is so",
    "permutation": "permute_tensor takes whole permutations only",
    "dtype": "torch has no kernel or collective for this op in this dtype",
    "simulation": "LocalTensorMode takes ascending ranks and collectives along one dimension, "
    "and cannot branch on a size that differs between ranks",
    "planning": "DTensor searches for seconds to minutes: on a 4-D mesh before an op or a strided "
    "move, on a 3-D one before an op that is strided or has several operands, and on a 2-D one "
    "before a contraction that merges dimensions",
    "empty-view": "DTensor may loop for ever on a reshape of an empty tensor, even on one rank",
    "explicit-types": "DTensor chooses an op's placements by cost, not by the Explicit rules",
    "padding": "torch has no interior padding, and crops no more than there is",
    "cumulative-gradient": "even on one rank, cumprod, cummax and cummin have no gradient",
    "windows": "indexing takes whole slices at clamped indices, unbatched",
    "bitwise-reduction": "torch reduces with `and` and `or` over booleans only",
    "ties": "topk does not say which of equal elements it takes",
    "strategy": "DTensor says that it has no strategy for this op under these placements",
    "nesting": "a body holds no other body, as autograd does not see through collectives; and "
    "per-device code neither moves a value nor reads one on the host",
}

STEPS = Steps(_LIMITS)
step = STEPS.step

# The steps that need a process group.
COLLECTIVES: set[str] = set()
# The steps that take an input with no sharding from the host. Others get it replicated.
_FROM_HOST = ("from_callback", "from_buffers")
# The steps that say where their result lies.
_PLACING = (*_FROM_HOST, "from_terms", "reshard", "shard_map")
# Types that NumPy lacks travel as integers of their size.
_BITS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_REDUCE_OPS = {"mean": "avg"}


def rank_groups(mesh: Mesh, axes: Sequence[str], groups: Any = None) -> list[list[int]]:
    """The devices that a collective joins, each group in the order of its indices."""
    within("spelling", len(set(axes)) == len(axes) and set(axes) <= set(mesh.names))
    dims = [mesh.names.index(axis) for axis in axes]
    grid = np.moveaxis(np.reshape(mesh.devices, mesh.sizes), dims, range(-len(dims), 0))
    lines = grid.reshape(-1, mesh.ways(axes)).tolist()
    if groups is None:
        return list(lines)
    within("spelling", sorted(at for group in groups for at in group) == [*range(len(lines[0]))])
    within("spelling", len(set(map(len, groups))) == 1)
    return [[line[at] for at in group] for line in lines for group in groups]


class Program(BaseProgram):
    """One question's mesh, and torch's modules as the stage provides them.

    Every rank builds the program, since all must help to create a group. Only those in the mesh
    may ask for its `outputs`. Ranks that are ``simulated`` are the mesh's devices, renumbered.
    """

    steps = STEPS

    def __init__(self, stage: Stage, question: Question, device_type: str, simulated: bool) -> None:
        super().__init__(stage, question)
        inner_steps = (each for body in question.all_bodies() for each in body.steps)
        within("nesting", not any("body" in each.params for each in inner_steps))
        self.device_type = device_type
        self.simulated = simulated
        # The position of each simulated rank's device. A real rank is its own position.
        self.positions = list(question.meshes[0].devices) if simulated else None
        self.in_shard_map = False  # whether the values are now local tensors
        self.torch = stage.module("torch")
        self.funcol = stage.module("torch.distributed._functional_collectives", "funcol")
        self.computes = any(each.op not in _PLACING for each in question.steps)
        self.grid = self._grid(question.meshes[0])
        self.mesh = self._mesh()
        self.groups = self._groups()

    def plain(self, name: str) -> Any:
        return self.stage.member("refshard_backends._torch.plain", name)

    def dtensor(self, name: str) -> Any:
        return self.stage.member("torch.distributed.tensor", name)

    def _grid(self, mesh: Mesh) -> Mesh:
        within("mesh-without-axes", mesh.sizes)
        within("spelling", len(mesh.shape) == len(mesh.names) == len(mesh.sizes) == len(mesh.types))
        within("spelling", len(set(mesh.devices)) == len(mesh.devices) > 0)
        operands = [len(each.args) for each in self.question.steps if each.op not in _PLACING]
        within("planning", not operands or len(mesh.sizes) <= (2 if max(operands) > 1 else 3))
        if not self.simulated:
            return mesh
        within("simulation", list(mesh.devices) == sorted(mesh.devices))
        self.stage.do(self.plain("simulate_ranks")(len(mesh.devices)))
        return replace(mesh, devices=tuple(range(len(mesh.devices))))

    def _mesh(self) -> Any:
        build, grid = self.dtensor("DeviceMesh"), self.grid
        ranks = np.reshape(grid.devices, grid.sizes).tolist()
        if self.question.config.get("flatten") != "on" or len(grid.sizes) == 1:
            return self.stage.let("mesh", build(self.device_type, ranks))
        # Only this mesh has names, so DTensor's caches cannot take it for the other.
        mesh = self.stage.let("mesh", build(self.device_type, ranks, mesh_dim_names=grid.names))
        self.stage.do(mesh._flatten())
        return mesh

    def _groups(self) -> dict[Any, Any]:
        """A group for each collective: a dimension of the mesh where that will do."""
        found: dict[Any, Any] = {}
        for each in self.question.all_steps():
            key = each.params.get("axes", ()), each.params.get("groups")
            if each.op not in COLLECTIVES or key in found:
                continue
            lists = rank_groups(self.grid, *key)
            if len(key[0]) == 1 and key[1] is None:
                found[key] = self.mesh, self.grid.names.index(key[0][0])
            else:
                within("simulation", not self.simulated)
                found[key] = self.stage.let("group", self.plain("ordered_group")(lists))
        return found

    def placements(self, sharding: Sharding, rank: int | None = None) -> list[Any]:
        """One for each axis of the mesh. A spec's axis order becomes `_StridedShard`."""
        grid, used = self.grid, [*sharding.axes, *sharding.unreduced]
        types = dict(zip(grid.names, grid.types, strict=True))
        within("spelling", len(set(used)) == len(used) and set(used) <= set(grid.names))
        within("spelling", all(types[axis] == "explicit" for axis in sharding.unreduced))
        within("spelling", rank is None or len(sharding.spec) <= rank or any(sharding.spec[rank:]))
        placed = dict.fromkeys(grid.names, self.dtensor("Replicate")())
        for axis in sharding.unreduced:
            reduction = sharding.reduction
            placed[axis] = self.dtensor("Partial")(_REDUCE_OPS.get(reduction, reduction))
        for dim, axes in enumerate(sharding.spec):
            for place, axis in enumerate(axes or ()):
                later = grid.names[grid.names.index(axis) :]
                factor = math.prod(grid.shape[a] for a in (axes or ())[:place] if a in later)
                placed[axis] = self._shard(dim, factor if grid.shape[axis] > 1 else 1)
        return list(placed.values())

    def _shard(self, dim: int, factor: int) -> Any:
        if factor == 1:
            return self.dtensor("Shard")(dim)
        moves = self.question.steps or any(each.sharding for each in self.question.wanted)
        within("planning", len(self.grid.sizes) <= (2 if self.computes else 3) or not moves)
        strided = self.stage.member("torch.distributed.tensor.placement_types", "_StridedShard")
        return strided(dim, split_factor=factor)

    def dtype(self, name: str) -> Any:
        within("dtype", not name.endswith("int4"))
        return getattr(self.torch, name)

    def tensor(self, value: Buffer) -> Any:
        if value.dtype not in _BITS:
            tensor = self.torch.from_numpy(self.stage.array(value))
        else:
            bits = self.stage.array(replace(value, dtype=_BITS[value.dtype]))
            tensor = self.torch.from_numpy(bits).view(self.dtype(value.dtype))
        return tensor if self.device_type == "cpu" else tensor.to(self.device_type)

    def distribute(self, tensor: Any, sharding: Sharding, rank: int | None = None) -> Any:
        scatters = self.question.config.get("source") == "scatter"
        return self.dtensor("distribute_tensor")(
            tensor,
            self.mesh,
            self.placements(sharding, rank),
            **({} if scatters else {"src_data_rank": None}),
        )

    def move(self, x: Any, to: Sharding) -> Any:
        return x.redistribute(placements=self.placements(to))

    def input(self, number: int, given: Input) -> Any:
        return self.stage.let(f"v{number}", self._placed(number, given))

    def _placed(self, number: int, given: Input) -> Any:
        tensor = self.tensor(given.value)
        if any(number in each.args and each.op in _FROM_HOST for each in self.question.steps):
            return tensor
        if self.simulated:  # a collective on one plain tensor would do nothing
            tensor = self.plain("on_each_rank")(tensor)
        return self.distribute(tensor, given.sharding or Sharding(), len(given.value.shape))

    def shards(self, array: Any) -> list[Shard]:
        return [as_shard(*each) for each in local_shards(array, self.positions)]

    def context(self) -> Any:
        if not self.simulated:
            return contextlib.nullcontext()
        mode = self.stage.member("torch.distributed._local_tensor", "LocalTensorMode")
        return mode(len(self.grid.devices))

    def outputs(self) -> list[Any]:
        """All that each call reports. Call this under `context`."""
        calls = self.inputs_of_calls()
        return [x for inputs in calls for x in self.outputs_of(inputs) + self.kept(inputs)]

    def outputs_of(self, inputs: Sequence[Any]) -> list[Any]:
        question = self.question
        # For each value, whether the question says where it lies. Otherwise DTensor chose.
        stated = [True for _ in inputs]
        for each in question.steps:
            places = each.op in _PLACING or bool(each.params.get("out_sharding"))
            stated += [places for _ in range(each.results)]

        def settled(x: Any, wanted: Output) -> Any:
            if wanted.sharding is not None:
                return self.move(x, wanted.sharding)
            return x if stated[wanted.value] else self.plain("in_boxes")(x)

        values = self.evaluate(question.body, inputs)
        return self.named_outputs(packed(list(map(settled, values, question.wanted))))
