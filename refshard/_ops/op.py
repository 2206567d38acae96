"""`Op`: what the table holds for each operation."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtypes import Array, as_dtype, kind_of
from refshard._core.errors import ShardingError
from refshard._core.limits import Shape
from refshard._ops.explicit import Ruling

Params = Mapping[str, Any]
Ints = Sequence[int]
DType = np.dtype[Any]

_KIND_NAMES = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float", "c": "complex"}


class ArrayType(NamedTuple):
    """What is known of an array without its data."""

    shape: Shape
    dtype: DType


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


def dtype_named(name: str) -> DType:
    try:
        dtype = as_dtype(name)
    except ShardingError:
        message = f"no dtype is named {name!r}; for bfloat16 and its kin, import ml_dtypes"
        raise ShardingError("OP-2", message) from None
    require(kind_of(dtype) in _KIND_NAMES, f"{dtype} is not a dtype of numbers")
    return dtype


@dataclass(frozen=True)
class Op:
    """An operation on whole arrays. If it has several results, they have one shape.

    Parameters are plain data. Every callable field takes them as keywords.
    """

    name: str
    define: Callable[..., Any]  # of the arrays: the result, or a tuple of several, before rounding
    shape: Callable[..., Shape]  # of the shapes; refuses a malformed use
    explicit: Callable[..., Ruling] | None  # of the operands' types; None if releases differ
    rule: str
    dtype: Callable[..., DType | None] | None = None  # None: that of the data
    kinds: str = "biufc"  # of the data's dtype
    data: tuple[int, ...] | None = None  # the operands that are no index or mask; None: all
    # Of the operands' dtypes: each result's, in place of ``dtype``. It refuses those that do not
    # fit, and ``kinds`` then binds only the first operand.
    dtypes: Callable[..., Sequence[DType]] | None = None

    def data_positions(self, count: int) -> Sequence[int]:
        return range(count) if self.data is None else self.data

    def result_shape(self, *shapes: Shape, **params: Any) -> Shape:
        try:
            return tuple(self.shape(*shapes, **params))
        except ShardingError as error:
            raise ShardingError(error.rule, f"{self.name}: {error.message}") from None
        except (TypeError, ValueError):
            takes = ", ".join(inspect.signature(self.shape).parameters)
            message = f"{self.name} takes ({takes}), but got shapes {shapes} and {params}"
            raise ShardingError("OP-2", message) from None

    def _result_dtype(self, dtypes: Sequence[DType], params: Params) -> DType:
        positions = self.data_positions(len(dtypes))
        data = [dtypes[position] for position in positions]
        if len(set(data)) > 1 or any(kind_of(dtype) not in self.kinds for dtype in data):
            kinds = ", ".join(_KIND_NAMES[kind] for kind in self.kinds)
            given = ", ".join(map(str, data))
            message = f"{self.name} needs data of one dtype ({kinds}), but got {given}"
            raise ShardingError("OP-2", message)
        for position in set(range(len(dtypes))).difference(positions):
            require(
                kind_of(dtypes[position]) in "biu",
                f"operand {position} of {self.name} must be integers, but is {dtypes[position]}",
            )
        own = self.dtype and self.dtype(**params)
        return data[0] if own is None else own

    def result_types(self, types: Sequence[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        """The shape and dtype of each result. It refuses a malformed use."""
        shape = self.result_shape(*(each.shape for each in types), **params)
        dtypes = [each.dtype for each in types]
        if self.dtypes:
            self._result_dtype(dtypes[:1], params)
            dtypes = list(self.dtypes(*dtypes, **params))
        else:
            dtypes = [self._result_dtype(dtypes, params)]
        return tuple(ArrayType(shape, dtype) for dtype in dtypes)

    def apply(self, arrays: Sequence[Array], params: Params) -> tuple[Array, ...]:
        """The results, each rounded once to its dtype."""
        types = self.result_types([ArrayType(each.shape, each.dtype) for each in arrays], params)
        with np.errstate(all="ignore"):
            defined = self.define(*arrays, **params)
            pairs = zip(defined if isinstance(defined, tuple) else (defined,), types, strict=True)
            return tuple(np.asarray(result).astype(each.dtype) for result, each in pairs)
