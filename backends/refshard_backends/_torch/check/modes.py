"""Ways to run a user's torch code other than as written, and where in that code an op stands."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed.tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from refshard_backends._record.target import is_users
from refshard_backends._torch.check.outputs import whole

Place = tuple[str | None, int | None]  # a file and a line

_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')


def users_line() -> Place:
    """The innermost line of the user's own; in a gradient, that of the op that it belongs to."""
    if (node := torch._C._current_autograd_node()) is not None:  # anomaly mode keeps its stack
        frames = (_FRAME.match(each) for each in reversed(node.metadata.get("traceback_", ())))
        for match in frames:
            if match and is_users(match[1]):
                return match[1], int(match[2])
    frame: Any = sys._getframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return (None, None) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


class Dtypes(TorchDispatchMode):  # type: ignore[misc]
    """Notes each dtype that is computed in, and whether any op took a DTensor."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Any] = set()
        self.saw_dtensor = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= {x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        self.saw_dtensor |= DTensor in types
        return result


def widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return (
        value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
    )


class _Widened(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable or (
            func.is_view and func is not torch.ops.aten.lift_fresh.default
        ):
            return func(*args, **(kwargs or {}))
        return func(*tree_map(widened, args), **tree_map(widened, kwargs or {}))


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Models hard-code their casts, so each op is widened as it runs."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widened():
            yield
    finally:
        torch.set_default_dtype(default)


def distributed_whole(
    tensor: Any, device_mesh: Any = None, placements: Any = None, src_data_rank: int | None = 0
) -> Any:
    """`distribute_tensor` on one device: the source rank's tensor, whatever the others have."""
    value = tensor.detach().contiguous().clone()
    if device_mesh is not None and src_data_rank is not None:
        for group in device_mesh.get_all_groups():
            torch.distributed.broadcast(value, group=group, group_src=src_data_rank)
    return value.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def on_plain_tensors(local_uses: list[Place]) -> Iterator[None]:
    """Plain tensors get DTensor's methods, which leave them whole. Uses of shards are noted."""

    def same(x: Any, *where: Any, **options: Any) -> Any:
        return x

    def local(x: Any, *where: Any, **options: Any) -> Any:
        local_uses.append(users_line())
        return getattr(x, "own_shard", x)

    def from_local(x: Any, *where: Any, **options: Any) -> Any:
        """Until a shard has been taken, the ranks' plain tensors are the same on both sides."""
        if local_uses or x.requires_grad:
            return local(x)
        return whole(assemble(x, *where, **options))

    assemble = DTensor.from_local
    methods: dict[str, Any] = {"full_tensor": same, "redistribute": same, "to_local": local}
    # A tensor that was no DTensor at the start has no placements, which only these methods take.
    methods |= {"placements": (), "device_mesh": None}
    with (
        mock.patch.multiple(torch.Tensor, create=True, **methods),
        mock.patch.object(DTensor, "from_local", staticmethod(from_local)),
        mock.patch.object(torch.distributed.tensor, "distribute_tensor", distributed_whole),
    ):
        yield


@contextlib.contextmanager
def noting_shards() -> Iterator[dict[int, tuple[Any, Any]]]:
    """By its id, each shard that a parallel module gives out, with the DTensor that it is of."""
    shards, to_local = {}, DTensor.to_local

    def noting(x: Any, **options: Any) -> Any:
        local = to_local(x, **options)
        if sys._getframe(1).f_code.co_filename.endswith("style.py"):
            shards[id(local)] = local, x
        return local

    with mock.patch.object(DTensor, "to_local", noting):
        yield shards


class ReplicatedAt(TorchFunctionMode):  # type: ignore[misc]
    """Runs the calls of one line as if the user had replicated their operands first."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def replicated(x: Any) -> Any:
            return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)

        is_query = getattr(func, "__name__", "") in ("__get__", "backward")
        if not is_query and users_line() == self._place:
            args, kwargs = tree_map_only(DTensor, replicated, (args, kwargs))
        return func(*args, **(kwargs or {}))
