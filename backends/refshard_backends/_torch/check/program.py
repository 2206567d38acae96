"""A user's function of DTensors or parallel modules, as a subject on real ranks.

On the one-device side each rank runs a `Twin` of whole tensors. Plain tensors stay each rank's own,
as a batch under `fully_shard` is, and gradients there are averaged over the ranks, as it promises.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss, loss_parallel
from torch.utils._pytree import keystr, tree_flatten_with_path

from refshard_backends._protocol.backend import Rejected
from refshard_backends._protocol.subject import (
    CannotCheck,
    Held,
    Key,
    Outline,
    Subject,
    Suspect,
    Way,
)
from refshard_backends._record.target import Call, account_of
from refshard_backends._torch.check import fsdp, modes
from refshard_backends._torch.check.call import parse_call
from refshard_backends._torch.check.outputs import (
    as_tensor,
    is_refusal,
    on_one_device,
    on_real_ranks,
    whole,
)
from refshard_backends._torch.check.portable import settled
from refshard_backends._torch.check.subject import CallSubject, Ranks, epsilon_of, nudged_tensor
from refshard_backends._torch.check.twin import Twin
from refshard_backends._torch.check.watcher import ON_OWN_SHARDS, first_suspect

Context = contextlib.AbstractContextManager[Any]
Backward = Callable[[], Context]

_BYTES_PER_ELEMENT = 64  # on each rank: several copies in float64, with gradients


def _of_every_rank(value: Any) -> list[Any]:
    every: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(every, value)
    return every


def _like(x: Any, convert: Callable[[Any], Any]) -> Any:
    """A new leaf with the converted value and gradient of ``x``."""
    made = convert(x.detach()).clone().requires_grad_(x.requires_grad)
    if isinstance(x, torch.nn.Parameter):
        made = torch.nn.Parameter(made, x.requires_grad)
    if x.is_leaf and x.grad is not None:
        made.grad = convert(x.grad.detach()).clone()
    return made


def _twin_call(twin: Twin, call: Call, fn: Any) -> tuple[Any, list[Any]]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(call.fn, "forward", call.fn)).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    names += [f"args[{at}]" for at in range(len(names), len(call.args))]
    args = [twin.of(each, name) for each, name in zip(call.args, names, strict=False)]
    own = twin.of(call.fn, "module" if isinstance(call.fn, torch.nn.Module) else "fn")
    return (own if fn is call.fn else twin.of(fn, "reference")), args


def _outputs_of(fn: Any, args: Sequence[Any], backward: Backward | None) -> dict[str, Any]:
    """What ``fn`` returns. With ``backward``, a gradient of that is then taken in its context."""
    leaves = tree_flatten_with_path(fn(*args))[0]
    kinds = (torch.Tensor, bool, int, float, complex)
    outputs: dict[str, Any] = {
        f"output{keystr(path)}": x for path, x in leaves if isinstance(x, kinds)
    }
    for path, x in outputs.items():  # once only, since a pending lookup allows no more
        outputs[path] = x.redistribute(placements=settled(x)) if isinstance(x, DTensor) else x
    live = [x for x in outputs.values() if getattr(x, "grad_fn", None) is not None]
    if live and backward:
        # A cotangent that depends on the value alone is right for a rank's own shard too.
        cotangents = [x.detach().tanh() + 2 if x.ndim else torch.ones_like(x) for x in live]
        with backward():
            torch.autograd.backward(live, cotangents)
    return outputs


def _spy(module: Any, name: str) -> Any:
    return mock.patch.object(module, name, wraps=getattr(module, name))


@dataclass(frozen=True)
class _Survey:
    """What the first run on one device shows, and on which every later run must agree."""

    changed: tuple[str, ...]  # the tensors that it writes to
    with_gradients: tuple[str, ...]
    per_rank: frozenset[str]  # the outputs that are each rank's own
    dtypes: frozenset[Any]
    is_local: bool  # whether it computes on ranks' own shards


class ProgramSubject(Subject):
    def __init__(self, call: Call, ranks: Ranks, replicated_at: modes.Place | None = None) -> None:
        self._call, self._ranks, self._replicated_at = call, ranks, replicated_at
        self._own = Twin(lambda x: x, one_device=False)  # it lists the user's own tensors
        _twin_call(self._own, call, call.fn)
        self._random_state = torch.get_rng_state()

    def _policies(self) -> list[Any]:
        """The dtypes that `fully_shard` was told to compute in."""
        policies = (fsdp.policy_of(module) for module, _ in self._own.fully_sharded)
        asked = (dtype for each in policies for dtype in (each.param_dtype, each.reduce_dtype))
        return [dtype for dtype in asked if dtype is not None]

    @functools.cached_property
    def _epsilon(self) -> float:
        dtypes = [*self._survey.dtypes, *self._policies()]
        return epsilon_of([torch.empty(0, dtype=dtype) for dtype in dtypes])

    def outline(self) -> Outline:
        tensors = self._own.tensors.values()
        needed = sum(x.numel() for x in tensors) * _BYTES_PER_ELEMENT * self._ranks.count
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise CannotCheck(
                f"the check needs about {needed / 2**30:.0f} GiB, more than this machine has; "
                "shrink the model and keep the mesh"
            )
        meshes = [x.device_mesh for x in tensors if isinstance(x, DTensor)]
        if any(_of_every_rank(any(mesh.get_coordinate() is None for mesh in meshes))):
            size = max(mesh.size() for mesh in meshes)
            raise CannotCheck(f"a mesh leaves out some of the ranks; give --devices {size}")
        notes = []
        if self._survey.is_local and self._call.reference:
            notes.append("It computes on ranks' own shards, so it is held to the reference alone.")
        is_split = any(mesh.size() > 1 for mesh in meshes) or self._makes_dtensors()
        return Outline(self._epsilon, is_split, self._call.reference is not None, tuple(notes))

    def _makes_dtensors(self) -> bool:
        """For a program that starts from plain tensors. One that fails is left for `run`."""
        counter = modes.Dtypes()
        with contextlib.suppress(Exception):
            self._sharded(False, counter)
        return counter.saw_dtensor

    # On one device

    def _one_device(
        self, fn: Any, way: Way, context: Context, backward: Backward | None
    ) -> tuple[dict[str, Any], Twin]:
        def convert(x: Any) -> Any:
            def value(each: Any) -> Any:
                each = modes.widened(each) if way.wide else each
                return nudged_tensor(each, way, self._epsilon) if way.nudge else each

            made = _like(x, lambda each: value(whole(each)))
            if isinstance(x, DTensor) and not x.requires_grad and self._own.fully_sharded:
                made.own_shard = value(x.to_local())  # a batch, which each rank takes its part of
            return made

        twin = Twin(convert, one_device=True)
        fn, args = _twin_call(twin, self._call, fn)
        fsdp.average_gradients(twin.fully_sharded)
        torch.set_rng_state(self._random_state)
        with context, modes.in_float64() if way.wide else contextlib.nullcontext():
            return _outputs_of(fn, args, backward), twin

    @functools.cached_property
    def _backward(self) -> Backward | None:
        """The context for a backward pass of ours, if the function takes no gradient itself."""
        if self._call.reference:
            return None
        with (
            _spy(torch.autograd, "backward") as backward,
            _spy(torch.autograd, "grad") as grad,
            _spy(loss, "_enable_custom_loss_ops") as parallel_loss,
            modes.on_plain_tensors([]),
        ):  # under a mode nothing is compiled, which would call `grad` too
            self._one_device(self._call.fn, Way("plain"), modes.Dtypes(), None)
        if backward.called or grad.called:
            return None
        context: Backward = loss_parallel if parallel_loss.called else contextlib.nullcontext
        return context

    @functools.cached_property
    def _survey(self) -> _Survey:
        uses: list[modes.Place] = []
        dtypes, reference = modes.Dtypes(), self._call.reference

        def run(fn: Any) -> tuple[dict[str, Any], Twin]:
            with modes.on_plain_tensors(uses):
                return self._one_device(fn, Way("plain"), dtypes, self._backward)

        try:
            with contextlib.suppress(Exception) if reference else contextlib.nullcontext():
                outputs, twin = run(self._call.fn)
            is_local = bool(uses) or self._own.has_local_code
            if reference:
                outputs, twin = run(reference)
        except Exception as error:
            what = "reference" if reference else "function"
            raise CannotCheck(
                f"the {what} does not run on one device: {account_of(error)}"
            ) from None
        changed, with_gradients = [], []
        for path, x in self._own.tensors.items() if reference is None else ():
            after = twin.tensors[path]
            if not torch.equal(whole(x).nan_to_num(), after.nan_to_num()):
                changed.append(path)
            if after.grad is not None:
                with_gradients.append(path)
        changed, with_gradients = _of_every_rank((changed, with_gradients))[0]
        survey = _Survey(tuple(changed), tuple(with_gradients), frozenset(), frozenset(), is_local)
        found = _all_outputs(outputs, twin.tensors, survey)
        digests = {path: _digest(on_one_device(path, x)) for path, x in found.items()}
        every = _of_every_rank(digests)
        per_rank = {path for each in every for path in each if each[path] != every[0].get(path)}
        seen = dtypes.seen | {x.dtype for x in self._own.tensors.values()}
        return replace(survey, per_rank=frozenset(per_rank), dtypes=frozenset(seen))

    def _plain(self, way: Way) -> list[Held]:
        survey, call = self._survey, self._call
        by_reference = call.reference and (way.side == "reference" or survey.is_local)
        fn = call.reference if by_reference else call.fn
        with modes.on_plain_tensors([]):
            outputs, twin = self._one_device(fn, way, contextlib.nullcontext(), self._backward)
        held = []
        for path, x in _all_outputs(outputs, twin.tensors, survey).items():
            own = on_one_device(path, x)
            every = _of_every_rank(own) if path in survey.per_rank else None
            held += (
                [replace(h, path=_on_rank(path, r)) for r, h in enumerate(every)]
                if every
                else [own]
            )
        return held

    # Sharded

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """For a program that cannot be copied: its tensors and optimisers are put back."""
        tensors = list(self._own.tensors.values())
        saved = [_like(x, lambda each: each) for x in tensors]
        states = [{key: copy.copy(v) for key, v in o.state.items()} for o in self._own.optimisers]
        try:
            yield
        finally:
            for module, _ in self._own.fully_sharded:
                module.reshard()
            with torch.no_grad():
                for x, old in zip(tensors, saved, strict=True):
                    getattr(x, "_local_tensor", x).copy_(getattr(old, "_local_tensor", old))
                    if x.is_leaf:
                        x.grad = old.grad
            for optimiser, state in zip(self._own.optimisers, states, strict=True):
                optimiser.state.clear()
                optimiser.state.update(state)

    def _sharded(self, wide: bool, context: Context) -> list[Held]:
        survey, call = self._survey, self._call
        with contextlib.ExitStack() as stack:
            if not wide and (self._own.fully_sharded or self._own.is_compiled):
                stack.enter_context(self._restoring())
                twin, fn, args = self._own, call.fn, list(call.args)
            else:
                twin = Twin(lambda x: _like(x, modes.widened if wide else as_tensor), False)
                fn, args = _twin_call(twin, call, call.fn)
                fsdp.shard_again(twin.fully_sharded)
            torch.set_rng_state(self._random_state)
            with contextlib.ExitStack() as running:
                is_compiled = twin.is_compiled and not wide
                shards = {} if is_compiled else running.enter_context(modes.noting_shards())
                running.enter_context(context)
                if wide:
                    running.enter_context(modes.in_float64())
                if self._replicated_at:
                    running.enter_context(modes.ReplicatedAt(self._replicated_at))
                outputs = _outputs_of(fn, args, self._backward)
            for module, copied in twin.fully_sharded:
                (copied if wide else module).reshard()
            outputs = {path: shards.get(id(x), (x, x))[1] for path, x in outputs.items()}
            found = _all_outputs(outputs, twin.tensors, survey)
            return [each for path, x in found.items() for each in self._held(path, x)]

    def _held(self, path: str, x: Any) -> list[Held]:
        if path not in self._survey.per_rank:
            return on_real_ranks({path: x}, self._ranks.count)
        own, rank = on_one_device(path, whole(x)), dist.get_rank()
        shards = [replace(own.shards[0], device=rank)]
        return [
            replace(each, path=_on_rank(path, at), shards=shards if at == rank else ())
            for at, each in enumerate(_of_every_rank(replace(own, shards=())))
        ]

    def run(self, way: Way) -> Sequence[Held]:
        if way.coarse:
            raise CannotCheck("the constants of a torch program cannot be nudged")
        if way.side != "sharded":
            return self._plain(way)
        try:
            return self._sharded(way.wide, contextlib.nullcontext())
        except Exception as error:
            if is_refusal(error):
                raise Rejected(account_of(error)) from None
            raise

    def suspects(self, wide: bool) -> Sequence[Suspect]:
        is_decided = self._call.reference is not None  # by the user's own word on what is right
        try:
            found = first_suspect(lambda watching: self._sharded(wide, watching), wide)
        except Exception:
            if is_decided or not self._survey.is_local:
                raise
            return [Suspect("to_local", excuse=ON_OWN_SHARDS)]
        return [
            each
            for each in found
            if not (is_decided and each.op.endswith("_local") and each.excuse)
        ]

    def variant(self, key: Key) -> Subject:
        if key[0] == "call":
            return CallSubject(parse_call(key[1]), self._ranks)
        made = copy.copy(self)
        made._replicated_at = key[1], key[2]
        return made


def _digest(held: Held) -> bytes:
    return hashlib.sha256(held.shards[0].data.data).digest()


def _on_rank(path: str, rank: int) -> str:
    return f"{path} on rank {rank}"


def _all_outputs(
    outputs: dict[str, Any], tensors: Mapping[str, Any], survey: _Survey
) -> dict[str, Any]:
    """What the function returned, the tensors that it wrote to, and the gradients that it left."""
    found = outputs | {f"{path} afterwards": tensors[path] for path in survey.changed}
    for path in survey.with_gradients:
        x = tensors[path]
        found[f"{path}.grad"] = torch.zeros_like(x) if x.grad is None else x.grad
    return found
