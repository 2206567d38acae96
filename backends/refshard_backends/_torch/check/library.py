"""torch's library: which call each number of a hunt is."""

from __future__ import annotations

import functools
import math
import random
import re
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from refshard_backends._protocol.backend import Backend
from refshard_backends._protocol.library import Catalogue, Library, LibraryCall
from refshard_backends._protocol.subject import CannotCheck, Subject
from refshard_backends._torch.check.call import DTYPES, Call, Operand, parse_call
from refshard_backends._torch.check.samples import (
    IDIOMS,
    Sample,
    idiom_tensors,
    op_infos,
    samples_of,
)
from refshard_backends._torch.check.simpler import features_of, simpler_calls
from refshard_backends._torch.check.subject import CallSubject, Ranks

_MESHES = {(2,): 6, (4,): 2, (2, 2): 2}  # and their weights
_DTYPES = {torch.float64: 16, torch.int64: 2, torch.bool: 1, torch.complex128: 1}
_COMPILED = 0.004  # the share of calls that are compiled, each of which costs as much as fifty
_TRIES = 6
# Simulated ranks share one Python value, one compiler and one file system.
_NEEDS_REAL_RANKS = re.compile(r"\.(item|tolist|__bool__|equal|allclose|load|local_map|compile)$")


def _weighted(rng: random.Random, weights: dict[Any, int]) -> Any:
    return rng.choices(list(weights), list(weights.values()))[0]


def _placements(rng: random.Random, x: Any, axes: int) -> tuple[str, ...]:
    """One tensor has one kind of pending reduction, and small integer types would overflow."""
    weights = {"R": 3, **{f"S{dim}": 8 // x.ndim + 1 for dim in range(x.ndim)}}
    if x.is_floating_point():
        weights[rng.choice(("Psum", "Psum", "Pavg", "Pmax", "Pmin"))] = 4
    elif x.dtype == torch.int64:
        weights[rng.choice(("Psum", "Pmax"))] = 1
    return tuple(_weighted(rng, weights) for _ in range(axes))


def _placed(rng: random.Random, tensors: Any, mesh: tuple[int, ...]) -> tuple[Operand, ...]:
    """Operands are often placed like the first, since strategies keep what already matches."""
    operands: list[Operand] = []
    for x in tensors:
        placements = _placements(rng, x, len(mesh))
        if operands and rng.random() < 0.5:
            kinds = "SP" if operands[0].dtype == Operand.of(x, ()).dtype else "S"
            dims = [str(dim) for dim in range(x.ndim)]
            placements = tuple(
                each if each[0] in kinds and (each[0] == "P" or each[1] in dims) else "R"
                for each in operands[0].placements
            )
        operands.append(Operand.of(x, placements))
    return tuple(operands)


def _is_elementwise(name: str) -> bool:
    return name not in IDIOMS and "Ufunc" in type(op_infos()[name]).__name__


def _expression(rng: random.Random, op: Any, sample: Sample, others: list[Sample]) -> str:
    """The call itself; or in place, through a view, written through, or after a similar call."""
    plain, chance = sample.expression(), rng.random()
    in_place = getattr(op.inplace_variant, "__name__", "")
    if chance < 0.3 and sample.first == "v0" and hasattr(torch.Tensor, in_place):
        if chance < 0.05 and sample.tensors[0].ndim == 2 and len(set(sample.tensors[0].shape)) == 1:
            sample = sample._replace(first="v0.t()")
        return sample.expression(in_place)
    if chance < 0.3 and _returns_a_view(op.name):
        return f"{plain}.mul_(2)"
    if chance > 0.9:  # DTensor caches its plans, and may forget an argument in the key
        shapes = [x.shape for x in sample.tensors]
        alike = [each.expression() for each in others if [x.shape for x in each.tensors] == shapes]
        if (other := rng.choice(alike)) != plain:
            return f"({other},{plain})"
    return plain


def _returns_a_view(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return name == "__getitem__" or any(getattr(packet, each).is_view for each in overloads)


class TorchLibrary(Library):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._meshes = {m: w for m, w in _MESHES.items() if ranks.count % math.prod(m) == 0}
        self._lap = functools.lru_cache(2)(self._shuffled)

    def catalogue(self) -> Catalogue:
        if not self._meshes:
            raise CannotCheck("torch's library is hunted on an even number of devices, such as 4")
        tables = vars(DTensor._op_dispatcher.sharding_propagator)
        names = ("op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs")
        overloads = {op for name in names for op in tables.get(name, ())}
        packets = {op.overloadpacket for op in overloads}
        note = f"DTensor has a strategy for {len(overloads)} overloads of {len(packets)} ATen ops."
        return Catalogue((*op_infos(), *IDIOMS), note)

    def _shuffled(self, seed: int, lap: int) -> list[str]:
        """Every function once, and then those that are not elementwise twice more."""
        every, rng = [*op_infos(), *IDIOMS], random.Random(f"{seed}/{lap}")
        again = [name for name in every if not _is_elementwise(name)] * 2
        return rng.sample(every, len(every)) + rng.sample(again, len(again))

    def _candidate(self, name: str, rng: random.Random) -> Call | None:
        mesh, ways = _weighted(rng, self._meshes), tuple[str, ...]()
        if name in IDIOMS:
            expression, _, ways = IDIOMS[name]
            tensors = idiom_tensors(name, rng)
        else:
            op = op_infos()[name]
            supported = op.supported_dtypes("cpu")
            dtypes = {dtype: weight for dtype, weight in _DTYPES.items() if dtype in supported}
            samples = samples_of(name, _weighted(rng, dtypes or {torch.float32: 1}))
            if not samples:
                return None
            sample = rng.choice(samples)
            expression, tensors = _expression(rng, op, sample, samples), list(sample.tensors)
        operands = _placed(rng, tensors, mesh)
        if "loss_parallel" in ways:  # it takes logits whose classes are split over one axis
            mesh = mesh[:1]
            places = zip(operands, ("S1", "R"), strict=False)
            operands = tuple(replace(x, placements=(each,)) for x, each in places)
        floats = [at for at, x in enumerate(operands) if DTYPES[x.dtype].is_floating_point]
        if floats and rng.random() < 0.35 and "reloaded" not in expression:
            wrt = floats if rng.random() < 0.6 else floats[:1]
            ways = (f"grad={'+'.join(map(str, wrt))}", *ways)
        if rng.random() < _COMPILED:
            ways = (*ways, "compile")
        return Call(mesh, operands, expression, ways)

    def draw(self, seed: int, number: int) -> tuple[str, str] | None:
        lap, at = divmod(number, len(self._lap(seed, 0)))
        name, rng = self._lap(seed, lap)[at], random.Random(f"{seed}/call/{number}")
        for _ in range(_TRIES):
            call = self._candidate(name, rng)
            if call is None or all(set(x.placements) == {"R"} for x in call.operands):
                continue
            eager = replace(call, ways=tuple(way for way in call.ways if way != "compile"))
            try:
                CallSubject(parse_call(eager.id), self._ranks).outline()
            except CannotCheck:
                continue
            return name, call.id
        return None

    def describe(self, call_id: str) -> LibraryCall:
        call = parse_call(call_id)
        functions = call.functions()
        ops = (*functions, *(way.partition("=")[0] for way in call.ways))
        is_real = "compile" in call.ways or any(map(_NEEDS_REAL_RANKS.search, functions))
        return LibraryCall(call.id, ops, tuple(features_of(call)), not is_real)

    def smaller(self, call_id: str) -> list[str]:
        return list(dict.fromkeys(each.id for each in simpler_calls(parse_call(call_id))))

    def subject(self, call_id: str, screening: bool) -> Subject:
        return CallSubject(parse_call(call_id), self._ranks)


def library(backend: Backend) -> Library:
    return TorchLibrary(Ranks.of(backend.describe()))
