"""Makes steps of the model go wrong, so that the reference backend can stand for a faulty one.

A fault is called as `fault(right, scope, *operands, **params)`, where `right` is the step's true
meaning and is called in the same way. Operands and results are the model's arrays, or in
per-device code `Blocks`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np

import refshard as rs
from refshard._internals import Array, terms_of
from refshard_conformance._expect.program import Site, site_of
from refshard_conformance._expect.types import Scope, ValueType
from refshard_conformance._expect.values import Value, in_model, whole
from refshard_conformance._ops.bounds import Bounded

_evaluate = Site.evaluate


@dataclass(frozen=True)
class Blocks:
    blocks: list[Array]
    varying: frozenset[str] = frozenset()


def _shown(scope: Scope, kind: ValueType, value: Value) -> Any:
    return Blocks(value.arrays, kind.varying) if scope.per_device else in_model(kind, value)


def _type(given: Any) -> ValueType:
    if isinstance(given, Blocks):
        return ValueType(given.blocks[0].shape, given.blocks[0].dtype, varying=given.varying)
    if isinstance(given, rs.ShardedArray):
        sharding: Any = given.sharding
        return ValueType(given.shape, given.dtype, sharding, given.layout)
    return ValueType(np.shape(given), np.asarray(given).dtype)


def _value(given: Any) -> Value:
    if isinstance(given, Blocks):
        return Value.exactly(*given.blocks)
    if isinstance(given, rs.ShardedArray) and given.layout.reduction:
        return Value.of_terms(list(map(Bounded, terms_of(given))), given.layout.reduction)
    return Value.exactly(whole(given))


@dataclass(frozen=True)
class Right:
    """The true meaning of the step at ``site``."""

    site: Site

    def __call__(self, scope: Scope, *operands: Any, **params: Any) -> Any:
        again = site_of(replace(self.site.step, params=params), scope, list(map(_type, operands)))
        kinds = again.check()
        results = _evaluate(again, list(map(_value, operands)))
        shown = [_shown(scope, *pair) for pair in zip(kinds, results, strict=True)]
        return shown[0] if len(shown) == 1 else tuple(shown)


def planted_in(faults: Mapping[str, Callable[..., Any]]) -> AbstractContextManager[Any]:
    """A context in which each op of `faults` means what its fault says."""
    faulty: list[tuple[Value, ValueType]] = []  # what a fault gave: its type may be wrong too

    def evaluate(site: Site, values: Sequence[Value]) -> Sequence[Value]:
        if site.step.op == "output" and getattr(site.definition, "to", None) is None:
            site.results = [kind for x, kind in faulty if x is values[0]] or site.results
        if site.step.op not in faults or site.scope.probing:
            return _evaluate(site, values)
        site.evaluations.append(values)
        operands = [_shown(site.scope, *pair) for pair in zip(site.operands, values, strict=True)]
        given = faults[site.step.op](Right(site), site.scope, *operands, **site.step.params)
        results = given if isinstance(given, tuple) else (given,)
        faulty[:] = zip(map(_value, results), map(_type, results), strict=True)
        return [value for value, _ in faulty]

    return mock.patch.object(Site, "evaluate", evaluate)
