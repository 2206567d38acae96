"""Finding the first wrong op: each op on DTensors is compared with the same op on whole tensors."""

from __future__ import annotations

import contextlib
import datetime
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refshard_backends._protocol.subject import CannotCheck, Suspect
from refshard_backends._record.target import is_users
from refshard_backends._torch.check.call import Call, Operand, literal, parse_call
from refshard_backends._torch.check.modes import distributed_whole, users_line
from refshard_backends._torch.check.outputs import as_tensor, whole
from refshard_backends._torch.check.simpler import features_of
from refshard_backends._torch.check.twin import distribute_now

_MOST_ELEMENTS = 2**17  # in the operands of an op that is run alone
_PATIENCE = datetime.timedelta(seconds=10)  # for the other ranks to reach the same op
_RANDOM = "torch does not promise the same random numbers under every sharding"
ON_OWN_SHARDS = (
    "no op on DTensors was seen to be wrong, and the program computes on each rank's own shard, "
    "which may mean something else on one device; give a reference function to decide"
)
_UNEVEN_PARTS = (
    "The ranks' tensors differ in shape, and from_local takes them to be equal unless it is given "
    "the shape and stride of the whole."
)
_FALSE_COPIES = (
    "A tensor is declared Replicate() here, but the ranks hold different values. An all_reduce or "
    "a Partial() may be missing, or tensor-parallel ranks may have been given different inputs."
)


def _is_masked(x: Any) -> bool:
    """Such a pending lookup can be resolved only once, so it must not be looked at."""
    return any("Mask" in type(each).__name__ for each in x.placements)


def _described(values: Any, wide: bool) -> tuple[str, ...]:
    """A widened run no longer shows the dtype that the user wrote."""

    def one(x: Any) -> str:
        dtype = "float" if wide and x.is_floating_point() else str(x.dtype).removeprefix("torch.")
        where = f" as {list(x.placements)}" if isinstance(x, DTensor) else ""
        return f"{dtype}{list(x.shape)}{where}"

    return tuple(one(x) for x in tree_leaves(values) if torch.is_tensor(x))


def _size(x: Any) -> float:
    return float(x.abs().nan_to_num(0, 0).max()) if x.numel() and x.is_floating_point() else 0.0


def _differs(want: Any, got: Any, operands_size: float) -> bool:
    """Well above rounding: the verdict is already given, and this only says where."""
    if want.shape != got.shape:
        return True
    if not want.is_floating_point():
        return want.dtype != got.dtype or not torch.equal(want, got)
    epsilon = torch.finfo(want.dtype).eps
    bound = min(math.sqrt(epsilon), 1000 * epsilon) * _size(want) + 4 * epsilon * operands_size
    return not torch.allclose(got.double(), want.double(), 0, bound, equal_nan=True)


def _short(placement: Any) -> str:
    if type(placement).__name__ not in ("Shard", "Partial", "Replicate"):
        raise ValueError(placement)
    if placement.is_partial():
        return f"P{placement.reduce_op}"
    return f"S{placement.dim}" if placement.is_shard() else "R"


def _as_call(func: Any, arguments: Any, wholes: Any) -> Call | None:
    """The op alone, if a library call can say it."""
    given = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    mesh = next(tuple(x.device_mesh.shape) for x in given if isinstance(x, DTensor))
    tensors: list[Any] = []
    with contextlib.suppress(Exception):
        words = [literal(each, tensors) for each in wholes[0]]
        words += [f"{key}={literal(each, tensors)}" for key, each in wholes[1].items()]
        if sum(x.numel() for x in tensors) <= _MOST_ELEMENTS:
            places = (getattr(x, "placements", None) for x in given)
            short = [tuple(map(_short, each)) if each else ("R",) * len(mesh) for each in places]
            operands = tuple(map(Operand.of, tensors, short))
            return parse_call(Call(mesh, operands, f"torch.ops.{func}({','.join(words)})").id)
    return None


def _on_any_rank(happened: bool) -> bool:
    every = [False] * dist.get_world_size()
    dist.all_gather_object(every, happened)
    return any(every)


def _are_copies(x: Any, local: Any) -> bool:
    """Whether this rank's tensor is that of the others along each axis on which it is a replica."""
    own, same = whole(local), True
    for axis, placement in enumerate(x.placements):
        if placement.is_replicate():
            others: list[Any] = [None] * x.device_mesh.size(axis)
            dist.all_gather_object(others, own, x.device_mesh.get_group(axis))
            same &= not any(_differs(own, other, 0) for other in others)
    return same


def _effects(func: Any, args: Any, result: Any) -> list[Any]:
    """An op's results. A batch norm also updates its statistics, which no schema says."""
    if "batch_norm" in str(func) and "backward" not in str(func):
        return [result[0], *(x for x in args if torch.is_tensor(x))]
    return list(tree_leaves(args[0] if result is None else result))


def _storage(x: Any) -> int:
    return int(as_tensor(x._local_tensor).untyped_storage()._cdata)


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    """``found`` has this rank's suspects, each under a key that is least for the likeliest."""

    def __init__(self, wide: bool) -> None:
        super().__init__()
        self._wide = wide
        self.found: list[tuple[tuple[int, int], Suspect]] = []
        self._count = 0
        self._false_views: dict[int, tuple[Any, str]] = {}  # by storage: views that are copies
        self._roll = dist.new_group(timeout=_PATIENCE, backend="gloo")
        self._is_in_step = True
        self.has_false_copies = False  # the same on every rank

    def on_every_rank(self, name: str) -> bool:
        """Whether all are at this op. Watching takes them all, so it ends where they part ways."""
        if self._is_in_step:
            own = name, users_line()
            every: list[Any] = [None] * dist.get_world_size()
            with contextlib.suppress(RuntimeError):  # the others did not come
                dist.all_gather_object(every, own, self._roll)
            self._is_in_step = set(every) == {own}
        return self._is_in_step

    def note(self, doubt: int, op: str, operands: Any, results: Any = (), **more: Any) -> None:
        file, line = users_line()
        within = "the gradient" if torch._C._current_autograd_node() else ""
        types = _described(operands, self._wide), _described(results, self._wide)
        suspect = Suspect(op, file, line, within, *types, **more)
        if line is not None and not suspect.excuse:
            advice = "On that line, first redistribute each operand to Replicate()"
            suspect = replace(suspect, remedies={advice: ["replicated", file, line]})
        self.found.append(((doubt, self._count), suspect))

    def _accuse(self, doubt: int, func: Any, arguments: Any, wholes: Any, result: Any) -> None:
        if any(key[0] <= doubt for key, _ in self.found):
            return
        call, name = _as_call(func, arguments, wholes), str(func.overloadpacket)
        features = tuple(features_of(call)) if call else (f"library:torch.ops.{name}",)
        self.note(
            doubt, name, arguments, result, alone=call and ["call", call.id], features=features
        )

    def _watch_views(self, func: Any, args: Any, result: Any) -> None:
        if not (args and isinstance(args[0], DTensor)):
            return
        if func.is_view:
            for view in tree_leaves(result):
                if isinstance(view, DTensor) and _storage(view) != _storage(args[0]):
                    self._false_views[_storage(view)] = view, str(func.overloadpacket)
        elif func._schema.is_mutable and _storage(args[0]) in self._false_views:
            view = self._false_views[_storage(args[0])][1]
            features = (f"library:torch.ops.{view}", "way:in-place", "operand:split")
            self.note(0, f"{func.overloadpacket} through {view}", args, features=features)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        placed = [x for x in tree_leaves(arguments) if isinstance(x, DTensor)]
        is_skipped = not placed or any(map(_is_masked, placed)) or "empty" in str(func)
        if is_skipped or not self.on_every_rank(str(func)):
            return func(*args, **arguments[1])
        self._count += 1
        is_sound = not self.has_false_copies or not _on_any_rank(
            False in [_are_copies(x, x._local_tensor) for x in placed]
        )
        wholes, state = tree_map_only(torch.Tensor, whole, arguments), torch.get_rng_state()
        try:
            result = func(*args, **arguments[1])
        except Exception:
            self._accuse(-1, func, arguments, wholes, ())
            _on_any_rank(True)
            raise
        if _on_any_rank(False):  # or else this rank would wait for ever in its next collective
            self._accuse(-1, func, arguments, wholes, ())
            raise CannotCheck(f"{func} failed on another rank")
        self._watch_views(func, args, result)
        results = _effects(func, args, result)
        if any(isinstance(x, DTensor) and _is_masked(x) for x in results):
            return result
        try:
            got = [None if x is None else whole(x) for x in results]
        except Exception:  # its placements cannot be resolved
            self._accuse(0, func, arguments, wholes, result)
            raise
        if not torch.equal(state, torch.get_rng_state()):
            self.note(0, str(func.overloadpacket), arguments, result, excuse=_RANDOM)
            return result
        if not is_sound:  # an op is not to blame for operands whose replicas disagree
            return result
        with contextlib.suppress(Exception):  # an op that only DTensors have
            copies = tree_map_only(torch.Tensor, torch.clone, wholes)
            right = func(*copies[0], **copies[1])
            want = _effects(func, copies[0], right)
            size = max(_size(x) for x in tree_leaves(wholes) if torch.is_tensor(x))
            for at, (x, y, claimed) in enumerate(zip(want, got, results, strict=True)):
                if x is None or y is None:
                    continue
                if _differs(as_tensor(x), y, size) or as_tensor(claimed).shape != y.shape:
                    # Later results are often for the gradient's use, and need not be whole.
                    self._accuse(min(at, 1), func, arguments, wholes, result)
        return result


@contextlib.contextmanager
def _watching_shards(watcher: _Watcher) -> Iterator[None]:
    to_local, from_local = DTensor.to_local, DTensor.from_local

    def leaving(x: Any, **options: Any) -> Any:
        if not all(each.is_replicate() for each in x.placements) and is_own_call():
            watcher.note(2, "to_local", x, excuse=ON_OWN_SHARDS)
        return to_local(x, **options)

    def entering(local: Any, *where: Any, **options: Any) -> Any:
        x = from_local(local, *where, **options)
        if not (is_own_call() and watcher.on_every_rank("from_local")):
            return x
        if x.device_mesh.size() == dist.get_world_size():
            shapes = [None] * dist.get_world_size()
            dist.all_gather_object(shapes, tuple(x.shape))
            if len(set(shapes)) > 1:
                features = (
                    "library:torch.distributed.tensor.experimental.local_map",
                    "operand:uneven",
                )
                blame = {"features": features} if in_local_map() else {"slip": _UNEVEN_PARTS}
                watcher.note(0, "from_local", local, x, **blame)
        if _on_any_rank(not _are_copies(x, local)):
            watcher.has_false_copies = True
            watcher.note(1, "from_local", local, x, slip=_FALSE_COPIES)
        if not all(each.is_replicate() for each in x.placements):
            watcher.note(2, "from_local", local, x, excuse=ON_OWN_SHARDS)
        return x

    def moving(move: Any, right: Callable[..., Any] = lambda x, *_, **__: whole(x)) -> Any:
        """For a function that must leave the whole value as it is."""

        def watched(x: Any, *where: Any, **options: Any) -> Any:
            result = move(x, *where, **options)
            is_masked = isinstance(x, DTensor) and _is_masked(x)
            if is_own_call() and not is_masked and watcher.on_every_rank(move.__name__):
                want = right(x, *where, **options)
                if _differs(want, whole(result), _size(want)):
                    watcher.note(0, move.__name__, x, result)
            return result

        return watched

    def caller() -> str:
        frame: Any = sys._getframe(3)
        return str(
            (frame.f_back if frame.f_code is distribute_now.__code__ else frame).f_code.co_filename
        )

    def in_local_map() -> bool:
        return caller().endswith("_func_map.py")

    def is_own_call() -> bool:
        """Whether the user asked for it: directly, by a parallel style, or by `local_map`."""
        return is_users(caller()) or caller().endswith(("_func_map.py", "style.py"))

    moves = {name: moving(getattr(DTensor, name)) for name in ("redistribute", "full_tensor")}
    distribute = moving(torch.distributed.tensor.distribute_tensor, distributed_whole)
    with (
        mock.patch.multiple(DTensor, to_local=leaving, from_local=staticmethod(entering), **moves),
        mock.patch.object(torch.distributed.tensor, "distribute_tensor", distribute),
    ):
        yield


def first_suspect(
    run: Callable[[contextlib.AbstractContextManager[Any]], Any], wide: bool
) -> list[Suspect]:
    """Has ``run`` run the program in a context that watches it. Every rank gets the same answer."""
    watcher = _Watcher(wide)

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        anomalies = torch.autograd.set_detect_anomaly(True, check_nan=False)
        with anomalies, _watching_shards(watcher), watcher:
            yield

    try:
        run(watching())
    except Exception:
        if not any(key[0] <= 0 for key, _ in watcher.found):
            raise
    firsts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(firsts, min(watcher.found, key=lambda each: each[0], default=None))
    return [each[1] for each in sorted(filter(None, firsts), key=lambda each: each[0])[:1]]
