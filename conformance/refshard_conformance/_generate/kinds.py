"""Kinds of values, tried as further calls of one program so that they cost no compile."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refshard._internals import kind_of
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._expect.expectation import values_of
from refshard_conformance._generate.family import Target, generating

# By the kind of dtype: the fills for what only moves values, and those added for what computes.
_MOVED = {
    "f": ("shuffled", "negative", "fraction", "nans", "infinities"),
    "c": ("shuffled", "fraction"),
    "i": ("shuffled", "negative", "wide"),
    "u": ("shuffled", "wide"),
    "b": ("ties",),
}
_COMPUTED = {
    "f": ("positive", "ties", "lowest", "highest"),
    "c": ("small", "positive"),
    "i": ("small", "positive", "ties", "spike", "lowest", "highest"),
    "u": ("small", "positive", "ties", "spike", "highest"),
    "b": ("lowest", "highest"),
}
# Two spikes would overflow a product, so each input has its turn beside inputs of this fill.
_BESIDE_SPIKE = "positive"

_Call = tuple[str, ...]  # a fill for each input that varies


def _calls(dtype: str, inputs: int, moves: bool) -> Iterator[_Call]:
    kind = kind_of(np.dtype(dtype))
    for fill in _MOVED[kind] if moves else _MOVED[kind] + _COMPUTED[kind]:
        if fill != "spike":
            yield (fill,) * inputs
            continue
        for turn in range(inputs):
            yield tuple(fill if at == turn else _BESIDE_SPIKE for at in range(inputs))


def _filled(case: Case, varying: Sequence[int], calls: Sequence[_Call]) -> Case:
    inputs: list[Operand] = list(case.inputs)
    for number, (first, *later) in zip(varying, zip(*calls, strict=True), strict=True):
        inputs[number] = replace(inputs[number], fill=first, later=tuple(later))
    return case.replace(inputs=tuple(inputs))


def has_answer(case: Case) -> bool:
    """Whether the model has an answer for a case that a generator made."""
    with generating(case):
        values_of(case)
        return True
    return False


def with_every_kind(
    case: Case, target: Target, *, moves: bool, apart: Collection[str] = ()
) -> list[Case]:
    """Cases that run this program on each kind of values for which the model has an answer.

    Inputs with literal values keep them. The fills in ``apart`` get a case each, since a defect
    that they are known to meet would mask the other calls. So does every fill, for a backend that
    cannot call a program again.
    """
    varying = [at for at, each in enumerate(case.inputs) if isinstance(each.fill, str)]
    if not varying:
        return [case] if has_answer(case) else []
    every = _calls(case.inputs[varying[0]].dtype, len(varying), moves)
    calls = [call for call in every if has_answer(_filled(case, varying, [call]))]
    packed = [call for call in calls if target.declares("program:calls") and call[0] not in apart]
    groups = [packed, *([call] for call in calls if call not in packed)]
    return [_filled(case, varying, group) for group in groups if group]
