"""`Op`: what the table holds for each operation."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np

from refshard._core.dtypes import Array, as_dtype, kind_of, widened
from refshard._core.errors import ShardingError
from refshard._core.limits import Shape
from refshard._ops.explicit import Ruling

Params = Mapping[str, Any]
T = TypeVar("T")

MOST_ELEMENTS = 1024  # in a generated operand or result
MOST_DIMENSIONS = 4
INDEX = np.dtype(np.int32)
_KIND_NAMES = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float", "c": "complex"}


class Operand(NamedTuple):
    """An operand to be made: with these ``values``, flat, or if None with any."""

    shape: Shape
    dtype: np.dtype[Any]
    values: tuple[int, ...] | None = None


class Use(NamedTuple):
    """One use of an op on a given operand: the parameters, and the operands it also needs."""

    params: dict[str, Any]
    further: tuple[Operand, ...] = ()
    position: int | None = 0  # of the given operand among all; None if the op takes none

    def arrange(self, given: T, further: Sequence[T]) -> list[T]:
        """All the operands, or whatever stands for them, in the op's order."""
        if self.position is None:
            return list(further)
        return [*further[: self.position], given, *further[self.position :]]


def require(holds: object, message: str) -> None:
    if not holds:
        raise ShardingError("OP-2", message)


def require_axes(axes: Sequence[int], rank: int, what: str) -> None:
    require(
        len(set(axes)) == len(axes) and all(0 <= operator.index(axis) < rank for axis in axes),
        f"{what} must be distinct dimensions from 0 to {rank - 1}, but got {tuple(axes)}",
    )


def require_each(rank: int, **given: Sequence[Any]) -> None:
    for name, entries in given.items():
        require(len(entries) == rank, f"{name} needs {rank} entries, but is {entries}")


def named(**features: object) -> set[str]:
    """The names of the features that hold, with hyphens."""
    return {name.replace("_", "-") for name, holds in features.items() if holds}


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        dtype = as_dtype(name)
    except ShardingError:
        message = f"no dtype is named {name!r}; for bfloat16 and its kin, import ml_dtypes"
        raise ShardingError("OP-2", message) from None
    require(kind_of(dtype) in _KIND_NAMES, f"{dtype} is not a dtype of numbers")
    return dtype


@functools.cache
def exact_limit(dtype: np.dtype[Any]) -> int:
    """The dtype holds every whole number from 0 to this, as does float64."""
    for bits in range(1, 52):
        probe = np.array(2**bits + 1)
        with np.errstate(all="ignore"):
            if widened(probe.astype(dtype)) != probe:
                return int(2**bits) - (kind_of(dtype) in "biu")
    return 2**52


def as_float(array: Array) -> Array:
    return widened(array).astype(np.complex128 if kind_of(array.dtype) == "c" else np.float64)


def sums_exactly(op: Op, arrays: Sequence[Array], params: Params) -> bool:
    """Whether sums and products of whole numbers stay exact, however they are ordered.

    The same op on the magnitudes, none less than 1, bounds every partial result.
    """
    wide, magnitudes = list(arrays), list(arrays)
    for position in op.data_positions(len(arrays)):
        array = wide[position] = as_float(arrays[position])
        if not (np.isfinite(array) & (array == array.round())).all():
            return False
        magnitudes[position] = np.maximum(abs(array.real) + abs(array.imag), 1)
    result = op(*arrays, **params)
    with np.errstate(all="ignore"):
        bounded = abs(op.define(*magnitudes, **params)) <= exact_limit(result.dtype)
        return bool(np.all(bounded) and np.all(op.define(*wide, **params) == as_float(result)))


@dataclass(frozen=True)
class Op:
    """An operation: ``op(*arrays, **params)`` gives one array.

    Parameters are plain data. Every callable field takes them as keywords.
    """

    name: str
    define: Callable[..., Any]  # of the arrays; its result is cast to the op's dtype
    shape: Callable[..., Shape]  # of the shapes; refuses a malformed use
    generate: Callable[[Random, Shape, np.dtype[Any]], Use | None]
    explicit: Callable[..., Ruling]  # of the operands' types
    rule: str
    edges: Callable[..., set[str]] | None = None  # of the arrays
    exact: Callable[[Op, Sequence[Array], Params], bool] | None = None  # None: always
    dtype: Callable[..., np.dtype[Any] | None] | None = None  # None: that of the data
    kinds: str = "biufc"  # of the data's dtype
    data: tuple[int, ...] | None = None  # the operands that are no index or mask; None: all
    moves: bool = False  # each element of the result is an element of the data, or a constant
    linear: Callable[..., bool] | bool = False  # affine in each operand that is data

    def data_positions(self, count: int) -> Sequence[int]:
        return range(count) if self.data is None else self.data

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.shape)

    def result_shape(self, *shapes: Shape, **params: Any) -> Shape:
        try:
            return tuple(self.shape(*shapes, **params))
        except ShardingError as error:
            raise ShardingError(error.rule, f"{self.name}: {error.message}") from None
        except (TypeError, ValueError):
            takes = ", ".join(self._signature.parameters)
            message = f"{self.name} takes ({takes}), but got shapes {shapes} and {params}"
            raise ShardingError("OP-2", message) from None

    def result_dtype(self, *dtypes: np.dtype[Any], **params: Any) -> np.dtype[Any]:
        positions = self.data_positions(len(dtypes))
        data = [dtypes[position] for position in positions]
        if len(set(data)) > 1 or any(kind_of(dtype) not in self.kinds for dtype in data):
            kinds = ", ".join(_KIND_NAMES[kind] for kind in self.kinds)
            given = ", ".join(map(str, data))
            require(False, f"{self.name} needs data of one dtype ({kinds}), but got {given}")
        for position in set(range(len(dtypes))).difference(positions):
            require(
                kind_of(dtypes[position]) in "biu",
                f"operand {position} of {self.name} must be integers, but is {dtypes[position]}",
            )
        own = self.dtype and self.dtype(**params)
        return data[0] if own is None else own

    def __call__(self, *arrays: Array, **params: Any) -> Array:
        self.result_shape(*(array.shape for array in arrays), **params)
        dtype = self.result_dtype(*(array.dtype for array in arrays), **params)
        with np.errstate(all="ignore"):
            return np.asarray(self.define(*arrays, **params)).astype(dtype)

    def sample(self, rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
        """A small use on an operand like this, at its edges more often than not; None if none."""
        narrow = exact_limit(dtype) < 127 and kind_of(dtype) != "b"  # int4, float8
        if kind_of(dtype) not in self.kinds or (narrow and not self.moves):
            return None
        for _ in range(8):
            use = self.generate(rng, shape, dtype)
            if use is None:
                return None
            further = [operand.shape for operand in use.further]
            result = self.result_shape(*use.arrange(shape, further), **use.params)
            most = max(MOST_ELEMENTS, math.prod(shape)), max(MOST_DIMENSIONS, len(shape))
            if all(math.prod(s) <= most[0] and len(s) <= most[1] for s in (result, *further)):
                return use
        return None

    def features(self, *arrays: Array, **params: Any) -> frozenset[str]:
        """The edges that this use touches, such as ``out-of-range``."""
        shapes = [array.shape for array in arrays]
        found = named(
            empty_operand=any(0 in shape for shape in shapes),
            empty_result=0 in self.result_shape(*shapes, **params),
        )
        return frozenset(found | (self.edges(*arrays, **params) if self.edges else set()))

    def is_exact(self, *arrays: Array, **params: Any) -> bool:
        """Whether there is one right result: nothing rounds, overflows or is left unspecified."""
        return self.exact is None or self.exact(self, arrays, params)

    # Gradients

    def is_linear(self, **params: Any) -> bool:
        return self.moves or (self.linear(**params) if callable(self.linear) else self.linear)

    def _columns(self, arrays: Sequence[Array], wrt: int, params: Params) -> Callable[..., Array]:
        """The linear part of the op in operand ``wrt``, in float64."""
        positions = self.data_positions(len(arrays))
        require(
            self.is_linear(**params) and wrt in positions and kind_of(arrays[wrt].dtype) == "f",
            f"a gradient needs an op that is linear in a float operand, unlike {self.name} in "
            f"operand {wrt}",
        )
        fixed = [
            np.zeros(a.shape) if self.moves and at in positions else widened(a)
            for at, a in enumerate(arrays)
        ]

        def at(operand: Array) -> Array:
            return np.asarray(self.define(*fixed[:wrt], operand, *fixed[wrt + 1 :], **params))

        offset = at(np.zeros(arrays[wrt].shape))
        return lambda flat: (at(flat.reshape(arrays[wrt].shape)) - offset).ravel()

    def gradient(self, cotangent: Array, *arrays: Array, wrt: int = 0, **params: Any) -> Array:
        """The transpose of the op in operand ``wrt``, applied to ``cotangent``.

        It is read off the definition, so no op needs a second one.
        """
        result = self.result_shape(*(array.shape for array in arrays), **params)
        require(cotangent.shape == result, f"the cotangent is {cotangent.shape}, not {result}")
        linear, size = self._columns(arrays, wrt, params), arrays[wrt].size
        weights = as_float(cotangent).ravel()
        if self.moves:
            sources = linear(np.arange(1.0, size + 1)).astype(np.int64)
            flat = np.bincount(sources, weights, size + 1)[1:]
        else:
            flat = np.array([linear(unit) @ weights for unit in _units(size)])
        return flat.reshape(arrays[wrt].shape).astype(cotangent.dtype)

    def is_gradient_exact(
        self, cotangent: Array, *arrays: Array, wrt: int = 0, **params: Any
    ) -> bool:
        magnitudes, positions = [], self.data_positions(len(arrays))
        for position, array in enumerate([cotangent, *arrays], -1):
            if position < 0 or position in positions:
                array = as_float(array)
                if not (np.isfinite(array) & (array == array.round())).all():
                    return False
                array = np.asarray(np.maximum(abs(array), 1))
            magnitudes.append(array)
        bound = self.gradient(*magnitudes, wrt=wrt, **params)
        return bool((abs(bound) <= exact_limit(cotangent.dtype)).all())


def _units(size: int) -> Iterator[Array]:
    return (np.eye(1, size, position)[0] for position in range(size))
