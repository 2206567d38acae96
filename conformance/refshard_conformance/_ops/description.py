"""`OpDescription`: how to draw, judge, shrink and group the uses of one op."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from random import Random
from typing import Any, NamedTuple, TypeVar

import numpy as np

import refshard as rs
from refshard._internals import OPS, Array, Op, kind_of
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import exact_limit
from refshard_conformance._ops.bounds import Bounded, BoundRule, Params
from refshard_conformance._ops.gradients import exact_transpose

T = TypeVar("T")
Shape = tuple[int, ...]
DType = np.dtype[Any]

INDEX = np.dtype(np.int32)
_MOST_ELEMENTS = 1024  # in a generated operand or result
_MOST_DIMENSIONS = 4


class Wanted(NamedTuple):
    """An operand that a use needs: with these ``values``, flat, or if None with any."""

    shape: Shape
    dtype: DType
    values: tuple[int, ...] | None = None


class Use(NamedTuple):
    """One use of an op on a given operand: the parameters, and the operands it also needs."""

    params: dict[str, Any]
    further: tuple[Wanted, ...] = ()
    position: int | None = 0  # of the given operand among all; None if the op takes none

    def arrange(self, given: T, further: Sequence[T]) -> list[T]:
        """All the operands, or whatever stands for them, in the op's order."""
        if self.position is None:
            return list(further)
        return [*further[: self.position], given, *further[self.position :]]


class Role(enum.Enum):
    """What a parameter's numbers mean, and so how it shrinks. One without a role stays as it is.

    Dimensions are renumbered when one is dropped. In the other roles numbers move towards zero,
    and a tuple with an entry for each dimension loses that of a dropped one.
    """

    DIMENSIONS = enum.auto()
    AMOUNTS = enum.auto()
    EXTENTS = enum.auto()  # they follow the extents of the operands
    STARTS = enum.auto()  # each None stands for one of the last operands, a scalar
    PADDING = enum.auto()  # a negative one crops, and must leave something of a smaller operand


def named(**edges: object) -> set[str]:
    """The names of the edges that hold, with hyphens."""
    return {name.replace("_", "-") for name, holds in edges.items() if holds}


@dataclass(frozen=True)
class OpDescription:
    """All that the suite knows of the model's op of this name.

    ``edges`` and ``settled`` take the operands' arrays, and the parameters as keywords.
    """

    name: str
    generate: Callable[[Random, Shape, DType], Use | None]  # a use on such an operand, if any
    bound: BoundRule  # how far a backend's result may be from the model's
    _: KW_ONLY

    # What a use means
    edges: Callable[..., set[str]] | None = None  # the unusual things that it does
    settled: Callable[..., bool] | None = None  # whether it has one answer, rounding aside
    moves: bool = False  # each element of the result is an element of the data, or a constant
    linear: Callable[..., bool] | bool = False  # affine in each data operand; may ask the params
    rounds: bool = False  # few uses are exact, so programs take its results with their bounds
    takes_out_sharding: bool = False  # in Explicit mode
    pulls_back: bool = False  # it is a gradient, of a cotangent and the argument that it is for

    # How it is drawn
    weight: int = 1  # in a hunt; the more code a partitioner has for the op, the higher
    covers: tuple[str, ...] = ()  # edges that `quick` must reach; they earn the op more cases
    least_rank: int = 1  # of the operand that ``generate`` is given
    ranks: tuple[int, ...] = (1, 1, 2, 2, 2, 3)  # of that operand, in the families
    fills: tuple[str, ...] = ("position", "position", "small")  # likewise, unless it only moves
    explicit: str | None = None  # the rule that it tests in the family `explicit`

    # How its failures are shrunk and grouped
    roles: Mapping[str, Role] = field(default_factory=dict)
    kin: str | None = None  # an op that backends lower alike, and that stands for both

    @property
    def op(self) -> Op:
        return OPS[self.name]

    def with_role(self, role: Role) -> list[str]:
        """The names of the parameters that have this role."""
        return [name for name, own in self.roles.items() if own is role]

    def sample(self, rng: Random, shape: Shape, dtype: DType) -> Use | None:
        """A small use on an operand like this, at its edges more often than not; None if none."""
        if len(shape) < self.least_rank:
            return None
        narrow = exact_limit(dtype) < 127 and kind_of(dtype) != "b"  # int4, float8
        if kind_of(dtype) not in self.op.kinds or (narrow and not self.moves):
            return None
        most_elements = max(_MOST_ELEMENTS, math.prod(shape))
        most_dimensions = max(_MOST_DIMENSIONS, len(shape))
        for _ in range(8):
            use = self.generate(rng, shape, dtype)
            if use is None:
                return None
            further = [wanted.shape for wanted in use.further]
            shapes = [self.op.result_shape(*use.arrange(shape, further), **use.params), *further]
            if all(math.prod(s) <= most_elements and len(s) <= most_dimensions for s in shapes):
                return use
        return None

    def features(self, arrays: Sequence[Array], params: Params) -> frozenset[str]:
        """The edges that this use touches, such as ``out-of-range``."""
        shapes = [array.shape for array in arrays]
        found = named(
            empty_operand=any(0 in shape for shape in shapes),
            empty_result=0 in self.op.result_shape(*shapes, **params),
        )
        return frozenset(found | (self.edges(*arrays, **params) if self.edges else set()))

    def evaluate(self, operands: Sequence[Bounded], params: Params) -> tuple[Bounded, ...]:
        """The results, with bounds on their errors. Raises `InvalidCase` if there is no answer."""
        arrays = [each.value for each in operands]
        try:
            results = self.op.apply(arrays, params)
        except rs.ShardingError as error:
            raise InvalidCase(str(error)) from None
        if self.settled and not self.settled(*arrays, **params):
            raise InvalidCase(f"this use of {self.name} leaves its result unspecified")
        return tuple(Bounded(each, self.bound(self.op, operands, params, each)) for each in results)

    def is_linear(self, params: Params) -> bool:
        return self.moves or (self.linear(**params) if callable(self.linear) else self.linear)

    def transpose(
        self, cotangent: Bounded, operands: Sequence[Bounded], wrt: int, params: Params
    ) -> Bounded:
        """The gradient in operand ``wrt``, given the result's. Raises `InvalidCase` if inexact."""
        if not (
            self.is_linear(params)
            and wrt in self.op.data_positions(len(operands))
            and kind_of(operands[wrt].value.dtype) == "f"
        ):
            raise InvalidCase(
                f"a gradient needs an op that is linear in a float operand, unlike {self.name} in "
                f"operand {wrt}"
            )
        return exact_transpose(self.op, self.moves, cotangent, operands, wrt, params)
