"""How an op, a collective or a reshard is shown to a pattern, and which patterns it can suffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import KERNELS, OPS, Array, CollectiveCall, collectives, kind_of
from refshard_backends import Body, Question, Step
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.types import Scope
from refshard_conformance._expect.values import whole
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.bounds import Bounded
from tools.faults.patterns import CONDITIONS, PATTERNS, Arrays, Pattern, Use, crossed
from tools.faults.planting import Right

_TRIALS = 120  # random uses of a step, on which a pattern has to show that it is a fault at all
_SHOWN = 3  # times that it has to
_CONSUMERS = frozenset({"convert_element_type", "neg"})


@dataclass(frozen=True)
class Fault:
    step: str
    pattern_name: str
    pattern: Pattern

    @property
    def name(self) -> str:
        return f"{self.step}/{self.pattern_name}"

    def __call__(self, right: Right, scope: Scope, /, *operands: Any, **params: Any) -> Any:
        """The step's faulty meaning, for `planted_in`."""
        show = _op if self.step in OPS else _collective if self.step in KERNELS else _reshard
        return show(self.pattern, right, scope, operands, params)


def _traits(params: Mapping[str, Any], edges: frozenset[str] = frozenset()) -> frozenset[str]:
    """Flags, modes and negative amounts; and the edges that the op's description names."""
    found = {each for each in edges if not each.startswith(("empty", "ties"))}
    for name, value in params.items():
        if isinstance(value, bool | str) and "dtype" not in name:
            found.add(f"{name}={value}")
        elif name == "groups" or (name == "shift" and value < 0):
            found.add("groups" if name == "groups" else "negative-shift")
    return frozenset(found)


def _programs(question: Question) -> Iterator[tuple[Sequence[Step], int]]:
    """Each list of steps, with the number of the first value that it makes."""
    yield question.steps, len(question.inputs)
    for step in question.all_steps():
        if isinstance(body := step.params.get("body"), Body):
            yield body.steps, len(step.args) if body.arguments is None else body.arguments


def _consumers(right: Right) -> frozenset[str]:
    for steps, first in _programs(right.site.scope.question):
        for step in steps:
            if step is right.site.step:
                own = set(range(first, first + step.results))
                return frozenset(each.op for each in steps if own.intersection(each.args))
            first += step.results
    return frozenset()


def _ways(right: Right, position: int) -> dict[int, int]:
    """How an operand is split: by its own sharding, or by the constraint that gave it."""
    site, question = right.site, right.site.scope.question
    if (layout := site.operands[position].layout) is not None:
        return {dim: ways for dim, ways in enumerate(layout.tiles) if ways > 1}
    makers = [None for _ in question.inputs] + [s for s in question.steps for _ in range(s.results)]
    at_top = any(step is site.step for step in question.steps)
    maker = makers[site.step.args[position]] if at_top else None
    if maker is None or maker.op != "with_sharding_constraint":
        return {}
    ways = map(question.meshes[0].ways, maker.params["to"].spec)
    return {dim: count for dim, count in enumerate(ways) if count > 1}


def _op_use(name: str, arrays: Arrays, params: Mapping[str, Any], **fields: Any) -> Use:
    positions = list(OPS[name].data_positions(len(arrays)))

    def compute(data: Arrays) -> Arrays:
        given = dict(zip(positions, data, strict=True))
        return OPS[name].apply([given.get(at, each) for at, each in enumerate(arrays)], params)

    traits = _traits(params, DESCRIPTIONS[name].features(arrays, params))
    return Use([arrays[at] for at in positions], compute, traits=traits, **fields)


def _op(
    pattern: Pattern, right: Right, scope: Scope, operands: Sequence[Any], params: dict[str, Any]
) -> Any:
    name, site = right.site.step.op, right.site
    positions = list(OPS[name].data_positions(len(operands)))
    splits = [] if scope.per_device or scope.is_explicit else [_ways(right, at) for at in positions]
    split = next((at for at, ways in enumerate(splits) if ways), None)
    if split is None or any(kind.pending for kind in site.operands):
        return right(scope, *operands, **params)
    calls = site.evaluations[-2:-1] if scope.question.calls > 1 else []
    earlier = next(([call[at].whole.value for at in positions] for call in calls), None)
    fields = {"ways": splits[split], "split": split, "earlier": earlier}
    use = _op_use(name, list(map(whole, operands)), params, consumers=_consumers(right), **fields)
    wrong = pattern(use) if use.x.size else None
    return right(scope, *operands, **params) if wrong is None else tuple(wrong)


def _collective(
    pattern: Pattern, right: Right, scope: Scope, operands: Sequence[Any], params: dict[str, Any]
) -> Any:
    (x,), results = operands, right(scope, *operands, **params)
    if math.prod(dict(scope.grid)[axis] for axis in params["axes"]) == 1 or not x.blocks[0].size:
        return results

    def compute(data: Arrays) -> Arrays:
        options = {name: each for name, each in params.items() if name not in ("axes", "groups")}
        call = CollectiveCall(right.site.step.op, params["axes"], params.get("groups"), options)
        return collectives.apply(scope.grid, call, list(data))

    calls = right.site.evaluations[-2:-1] if scope.question.calls > 1 else []
    earlier = next((call[0].arrays for call in calls), None)
    wrong = pattern(Use(x.blocks, compute, {}, 0, _traits(params), _consumers(right), earlier))
    return results if wrong is None else replace(results, blocks=list(wrong))


def _reshard(
    pattern: Pattern, right: Right, scope: Scope, operands: Sequence[Any], params: dict[str, Any]
) -> Any:
    (x,), moved = operands, right(scope, *operands, **params)
    kinds = (*right.site.operands, *right.site.results)
    if not _ways(right, 0) or not x.size or any(kind.pending for kind in kinds):
        return moved
    blocks = [np.asarray(shard.data) for shard in moved.global_shards]
    if (wrong := pattern(Use(blocks, list, {}, 0, frozenset()))) is None:
        return moved
    value = whole(moved).copy()
    for box, block in zip(moved.layout.indices, wrong, strict=True):
        value[box] = block
    return rs.device_put(value, moved.sharding)


def _random_values(rng: Random, shape: Sequence[int], dtype: np.dtype[Any], kind: str) -> Array:
    """Drawn here, and not by the suite's fills, so that the suite does not set its own test."""
    draws: dict[str, Callable[[], float]] = {
        "plain": lambda: rng.randint(-2, 5),
        "negative": lambda: -rng.randint(1, 5),
        "fraction": lambda: rng.uniform(0.1, 3),
        "nan": lambda: rng.choice((1, 2, 3, math.nan)),
        "infinite": lambda: rng.choice((1, 2, 3, math.inf, -math.inf)),
        "wide": lambda: rng.choice((1, 1, 1, 1, 1, 2**25 + 1)),
    }
    if kind_of(dtype) not in "fc" and kind in ("fraction", "nan", "infinite"):
        kind = "wide"
    return np.reshape([draws[kind]() for _ in range(math.prod(shape))], shape).astype(dtype)


def _random_kind(rng: Random) -> str:
    return rng.choice(("plain", "negative", "fraction", "nan", "infinite"))


def _random_op_use(name: str, rng: Random) -> Use | None:
    """A sharded use for which the specification has an answer."""
    description, ways = DESCRIPTIONS[name], rng.choice((2, 4, 4))
    dtypes = [np.dtype(each) for each in ("float32", "int32", "complex64")]
    dtype = rng.choice([each for each in dtypes if each.kind in description.op.kinds][:2] or dtypes)
    shape = [rng.choice((2, 3)) for _ in range(rng.choice((*description.ranks, 4, 4)))]
    dim, kind = rng.randrange(len(shape)), _random_kind(rng)
    shape[dim] = ways * (70 if len(shape) < 3 and rng.random() < 0.2 else 2) - rng.randrange(2)
    use = description.sample(rng, tuple(shape), dtype)
    if use is None or use.position is None:
        return None
    further = [
        _random_values(rng, each.shape, each.dtype, kind if kind != "wide" else "plain")
        if each.values is None
        else np.reshape(each.values, each.shape).astype(each.dtype)
        for each in use.further
    ]
    arrays = use.arrange(_random_values(rng, shape, dtype, kind), further)
    positions = list(description.op.data_positions(len(arrays)))
    try:
        description.evaluate(list(map(Bounded, arrays)), use.params)
    except InvalidCase:
        return None
    earlier = [np.ones_like(arrays[at]) for at in positions]
    fields = {"ways": {dim: ways}, "split": positions.index(use.position), "earlier": earlier}
    return _op_use(name, arrays, use.params, consumers=_CONSUMERS, **fields)


def _random_moved_use(name: str, rng: Random) -> Use:
    """Blocks as a collective or a reshard has them. Each lets every value through to a result."""
    shape = rng.choice(((2,), (2, 2, 2, 2), (2, 2, 2, 2), (2, 3)))
    dtype, kind = np.dtype(rng.choice(("float32", "int32"))), _random_kind(rng)
    blocks = [_random_values(rng, shape, dtype, kind) for _ in range(2)]
    if rng.random() < 0.1:
        blocks = [np.resize(each, 2**16) for each in blocks]
    if name == "reshard":
        return Use(blocks, list, {}, 0, frozenset())
    params: dict[str, Any] = {}
    if name in ("all_gather", "psum_scatter", "all_to_all"):
        params["tiled"] = rng.random() < 0.5
    if name not in ("ppermute", "pshuffle", "pbroadcast") and rng.random() < 0.5:
        params["groups"] = ()
    earlier = [np.zeros_like(each) for each in blocks]
    return Use(blocks, list, {}, 0, _traits(params), _CONSUMERS, earlier)


def goes_wrong(pattern: Pattern, use: Use) -> bool:
    wrong = pattern(use)
    pairs = zip(wrong or (), use.compute(use.data) if wrong else (), strict=True)
    return any(not np.array_equal(a, b, equal_nan=a.dtype.kind in "fc") for a, b in pairs)


def faults_of(step: str) -> Iterator[Fault]:
    """The patterns that change this step's results on random uses, whatever the suite's cases."""
    rng = Random(f"faults/{step}")
    draw = _random_op_use if step in OPS else _random_moved_use
    uses = [use for _ in range(_TRIALS) if (use := draw(step, rng)) and use.x.size]
    traits = sorted(frozenset().union(*(use.traits for use in uses)))
    combined = {f"wrong-if-{t}-and-{c}": crossed(t, c) for t in traits for c in CONDITIONS}
    for name, pattern in {**PATTERNS, **combined}.items():
        showing = (use for use in uses if goes_wrong(pattern, use))
        if len(list(zip(range(_SHOWN), showing, strict=False))) == _SHOWN:
            yield Fault(step, name, pattern)
