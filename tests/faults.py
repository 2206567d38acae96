"""Makes steps of the model go wrong, so that the reference backend can stand for a faulty one.

A fault is called as `fault(right, scope, *operands, **params)`, where `right` is the step's true
meaning and is called in the same way. Operands and results are the model's arrays, or in
per-device code `Blocks`.
"""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import refshard as rs
from refshard._internals import terms_of
from refshard_conformance._expect.program import Site, site_of
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value, in_model, whole
from refshard_conformance._ops.bounds import Bounded

_evaluate = Site.evaluate


@dataclass(frozen=True)
class Blocks:
    blocks: list
    varying: frozenset = frozenset()


def _shown(scope, kind, value):
    return Blocks(value.arrays, kind.varying) if scope.per_device else in_model(kind, value)


def _type(given):
    if isinstance(given, Blocks):
        return ValueType(given.blocks[0].shape, given.blocks[0].dtype, varying=given.varying)
    if isinstance(given, rs.ShardedArray):
        return ValueType(given.shape, given.dtype, given.sharding, given.layout)
    return ValueType(np.shape(given), np.asarray(given).dtype)


def _value(given):
    if isinstance(given, Blocks):
        return Value.exactly(*given.blocks)
    if isinstance(given, rs.ShardedArray) and given.layout.reduction:
        return Value.of_terms(list(map(Bounded, terms_of(given))), given.layout.reduction)
    return Value.exactly(whole(given))


def planted_in(faults):
    """A context in which each op of `faults` means what its fault says."""

    faulty = []  # each value that a fault gave, with its type, which may be wrong too

    def evaluate(site, values):
        if site.step.op == "output" and site.definition.to is None:
            site.results = [kind for x, kind in faulty if x is values[0]] or site.results
        if site.step.op not in faults or site.scope.probing:
            return _evaluate(site, values)

        def right(scope, *operands, **params):
            again = site_of(replace(site.step, params=params), scope, list(map(_type, operands)))
            kinds = again.check()
            results = _evaluate(again, list(map(_value, operands)))
            shown = [_shown(scope, *pair) for pair in zip(kinds, results, strict=True)]
            return shown[0] if len(shown) == 1 else tuple(shown)

        operands = [_shown(site.scope, *pair) for pair in zip(site.operands, values, strict=True)]
        given = faults[site.step.op](right, site.scope, *operands, **site.step.params)
        results = given if isinstance(given, tuple) else (given,)
        faulty[:] = zip(map(_value, results), map(_type, results), strict=True)
        return [value for value, _ in faulty]

    return mock.patch.object(Site, "evaluate", evaluate)
