"""Ops along dimensions: reductions, cumulative ops and sorts."""

from __future__ import annotations

from functools import partial
from random import Random
from typing import Any

import numpy as np

from refshard._internals import Array, kind_of, widened
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.bounds import BoundRule
from refshard_conformance._ops.description import (
    INDEX,
    DType,
    OpDescription,
    Role,
    Shape,
    Use,
    Wanted,
    named,
)

_OUTPUTS = ("values", "indices")


def _has_ties(x: Array, axis: int) -> bool:
    ordered = np.sort(widened(x).swapaxes(0, axis), 0)
    return bool((ordered[1:] == ordered[:-1]).any())


def _generate_arg(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    dims = [dim for dim, n in enumerate(shape) if n]
    return Use({"axis": rng.choice(dims)}) if dims else None


def _generate_cumulative(rng: Random, shape: Shape, dtype: DType) -> Use:
    return Use({"axis": rng.randrange(len(shape)), "reverse": rng.random() < 0.5})


def _generate_sort(rng: Random, shape: Shape, dtype: DType) -> Use:
    return Use({"dimension": rng.randrange(len(shape)), "output": rng.choice(_OUTPUTS)})


def _generate_top_k(rng: Random, shape: Shape, dtype: DType) -> Use:
    return Use({"k": draw.part(rng, shape[-1]), "output": rng.choice(_OUTPUTS)})


def _generate_sort_key_val(rng: Random, shape: Shape, dtype: DType) -> Use:
    values = Wanted(shape, rng.choice((INDEX, dtype)))
    return Use({"dimension": rng.randrange(len(shape))}, (values,))


def _has_no_nan(x: Array, **_: Any) -> bool:
    return not np.isnan(widened(x)).any()


def _has_one_order(x: Array, *values: Array, output: str = "indices", **_: Any) -> bool:
    """Backends differ on where NaN sorts, and on whether -0.0 sorts before +0.0."""
    several_zeros = kind_of(x.dtype) == "f" and (widened(x) == 0).sum() > 1
    return _has_no_nan(x) and not (several_zeros and output == "indices")


def _reduction(
    name: str, bound: BoundRule, has_identity: bool = True, **fields: Any
) -> OpDescription:
    def generate(rng: Random, shape: Shape, dtype: DType) -> Use | None:
        dims = [dim for dim, n in enumerate(shape) if n or has_identity]
        if not dims:
            return None
        return Use({"axes": draw.seldom(rng, (rng.choice(dims),), draw.subset(rng, dims, 1))})

    return _along(
        name,
        generate,
        bound,
        edges=lambda x, *, axes: named(several_axes=len(axes) > 1),
        roles={"axes": Role.DIMENSIONS},
        **fields,
    )


_along = partial(OpDescription, fills=("shuffled", "small"))  # ascending data would hide faults
_arg_reduction = partial(
    _along,
    generate=_generate_arg,
    bound=bounds.discontinuous,
    edges=lambda x, *, axis: named(ties=_has_ties(x, axis)),
    settled=_has_no_nan,
    roles={"axis": Role.DIMENSIONS},
)
_cumulative = partial(
    _along,
    generate=_generate_cumulative,
    edges=lambda x, *, axis, reverse: named(reversed=reverse),
    roles={"axis": Role.DIMENSIONS, "reverse": Role.AMOUNTS},
)
_sort = partial(
    _along, bound=bounds.discontinuous, settled=_has_one_order, weight=3, explicit="EXPL-5"
)

DESCRIPTIONS = (
    _reduction("reduce_sum", bounds.polynomial, linear=True, explicit="EXPL-5"),
    _reduction("reduce_prod", bounds.polynomial),
    _reduction("reduce_max", bounds.extremum, has_identity=False, explicit="EXPL-5"),
    _reduction("reduce_min", bounds.extremum, has_identity=False, kin="reduce_max"),
    _reduction("reduce_and", bounds.discontinuous),
    _reduction("reduce_or", bounds.discontinuous),
    _arg_reduction("argmax", explicit="EXPL-5"),
    _arg_reduction("argmin", kin="argmax"),
    _cumulative("cumsum", bound=bounds.polynomial, linear=True, explicit="EXPL-5"),
    _cumulative("cumprod", bound=bounds.polynomial, kin="cumsum"),
    _cumulative("cummax", bound=bounds.extremum, kin="cumsum"),
    _cumulative("cummin", bound=bounds.extremum, kin="cumsum"),
    _sort(
        "sort",
        _generate_sort,
        edges=lambda x, *, dimension, output: (
            {f"output-{output}"} | named(ties=_has_ties(x, dimension))
        ),
        roles={"dimension": Role.DIMENSIONS},
    ),
    _sort(
        "top_k",
        _generate_top_k,
        edges=lambda x, *, k, output: {f"output-{output}"} | named(ties=_has_ties(x, -1)),
        roles={"k": Role.EXTENTS},
    ),
    _sort(
        "sort_key_val",
        _generate_sort_key_val,
        edges=lambda keys, values, *, dimension: named(ties=_has_ties(keys, dimension)),
        kin="sort",
        roles={"dimension": Role.DIMENSIONS},
    ),
)
