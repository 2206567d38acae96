"""Replica values: what TensorFlow's DTensor strategy does, in NumPy and under its names.

A `ShardedArray` stands for a DTensor, and each device of a one-axis mesh is a replica.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refshard._core.array import ShardedArray
from refshard._core.dtypes import Array, as_array, kind_of, widened
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.frozen import Frozen, read_only
from refshard._core.limits import as_integers
from refshard._core.mesh import Mesh
from refshard._core.placement import make_array_from_single_device_arrays
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec
from refshard._core.tree import children, rebuilt

__all__ = [
    "DEFAULT_BATCH_MESH_DIM_NAME",
    "DTensorDistributedValue",
    "DTensorReplicaContext",
    "DistributedValues",
    "Mirrored",
    "MirroredStrategy",
    "PerReplica",
    "ReduceOp",
    "ValueContext",
    "convert_inputs_to_dtensor",
    "convert_per_replica_to_dtensor",
    "dtensor_reduce",
    "get_replica_context",
    "is_distributed_value",
]

DEFAULT_BATCH_MESH_DIM_NAME = "batch"

Axis = int | Sequence[int] | None


class ReduceOp(enum.Enum):
    """How the replicas' values are combined."""

    SUM = "SUM"
    MEAN = "MEAN"


class ValueContext(NamedTuple):
    """Tells a function which replica's value it is asked for."""

    replica_id_in_sync_group: int
    num_replicas_in_sync: int


class LocalOperationError(ShardingError, NotImplementedError):
    """An operation that needs one replica's view; also what TensorFlow raises."""


class DistributedValues(Frozen):
    """A read-only copy of one value, its *component*, for each replica."""

    values: tuple[Array, ...]

    def __init__(self, values: Iterable[ArrayLike]) -> None:
        if not isinstance(values, Iterable):
            raise wrong_type("values", "a sequence with an array for each replica", values)
        self.__dict__["values"] = tuple(read_only(as_array(value).copy()) for value in values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.values,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.values)})"


class PerReplica(DistributedValues):
    """Components that may differ."""


class Mirrored(DistributedValues):
    """Components that their maker keeps equal. They are packed like any others."""


class DTensorDistributedValue(DistributedValues):
    """A sharded array, seen as its devices' buffers in mesh order."""

    _dtensor: ShardedArray

    def __init__(self, dtensor: ShardedArray) -> None:
        if not isinstance(dtensor, ShardedArray):
            raise ShardingError(
                "REPLICA-1",
                f"a distributed value needs a ShardedArray, but got a {type(dtensor).__name__}; "
                "place it with device_put",
            )
        values = tuple(shard.data for shard in dtensor.global_shards)
        self.__dict__.update(_dtensor=dtensor, values=values)

    def get_dtensor(self) -> ShardedArray:
        return self._dtensor

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if dtype is not None and np.dtype(dtype) != self._dtensor.dtype:
            raise ShardingError(
                "REPLICA-1",
                f"cannot read a {self._dtensor.dtype} value as {np.dtype(dtype)}; "
                "read it as it is, then cast",
            )
        return np.asarray(self._dtensor, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._dtensor,)


def is_distributed_value(value: object) -> bool:
    """Whether it has a component for each replica, as a sharded array does."""
    return isinstance(value, DistributedValues | ShardedArray)


def _components(value: DistributedValues, mesh: Mesh) -> tuple[Array, ...]:
    dtypes = {component.dtype.name for component in value.values}
    if len(value.values) != mesh.size or len(dtypes) > 1:
        raise ShardingError(
            "REPLICA-2",
            f"got {len(value.values)} components ({listing(sorted(dtypes))}) for {mesh.size} "
            "replicas; give one for each, all of one dtype",
        )
    return value.values


def _checked_mesh(mesh: Mesh) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise wrong_type("mesh", "a refshard Mesh", mesh)
    if mesh.axis_names != (DEFAULT_BATCH_MESH_DIM_NAME,):
        raise ShardingError(
            "REPLICA-3", f"replicas need a mesh with the one axis 'batch', but got {mesh}"
        )
    return mesh


def convert_per_replica_to_dtensor(
    per_replica_value: DistributedValues, mesh: Mesh
) -> ShardedArray:
    """Joins the components along dimension 0, which ``batch`` splits. Scalars make a vector."""
    if not isinstance(per_replica_value, DistributedValues):
        raise wrong_type("per_replica_value", "a PerReplica or a Mirrored", per_replica_value)
    blocks = [np.atleast_1d(each) for each in _components(per_replica_value, _checked_mesh(mesh))]
    if len(shapes := {each.shape for each in per_replica_value.values}) > 1:
        raise ShardingError(
            "REPLICA-2",
            f"components of shapes {listing(sorted(shapes))} cannot be packed; pad them to one",
        )
    rows, *rest = blocks[0].shape
    sharding = NamedSharding(mesh, PartitionSpec(DEFAULT_BATCH_MESH_DIM_NAME))
    return make_array_from_single_device_arrays((rows * mesh.size, *rest), sharding, blocks)


def _plain_input(value: object) -> ShardingError:
    return ShardingError(
        "REPLICA-3",
        f"a {type(value).__name__} is not distributed; give a ShardedArray or a PerReplica",
    )


def convert_inputs_to_dtensor(inputs: Any, mesh: Mesh) -> ShardedArray:
    """Sharded arrays pass, from any mesh; components are packed; plain values are refused."""
    if isinstance(inputs, ShardedArray):
        return inputs
    if isinstance(inputs, DTensorDistributedValue):
        return inputs.get_dtensor()
    if isinstance(inputs, DistributedValues):
        return convert_per_replica_to_dtensor(inputs, mesh)
    raise _plain_input(inputs)


class DTensorReplicaContext:
    """What a function under `MirroredStrategy.run` sees: one context for all replicas.

    ``with context:`` makes it current, as `MirroredStrategy.run` does.
    """

    replica_id_in_sync_group = 0

    def __init__(self, strategy: MirroredStrategy) -> None:
        self.strategy = strategy

    @property
    def num_replicas_in_sync(self) -> int:
        return self.strategy.num_replicas_in_sync

    def __enter__(self) -> None:
        _contexts.set((*_contexts.get(), self))

    def __exit__(self, *exception: object) -> None:
        _contexts.set(_contexts.get()[:-1])

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LocalOperationError(
            "REPLICA-10",
            "run calls its function once, on global values, so there is no local replica to "
            "merge, gather or reduce from; return the value and call strategy.reduce",
        )

    merge_call = all_reduce = all_gather = _update = _refuse
    _replica_id = property(_refuse)


_contexts: ContextVar[tuple[DTensorReplicaContext, ...]] = ContextVar(
    "refshard_replica", default=()
)


def get_replica_context() -> DTensorReplicaContext | None:
    """The innermost replica context that this thread has entered, if any."""
    entered = _contexts.get()
    return entered[-1] if entered else None


def _check_outside_run(name: str) -> None:
    if get_replica_context() is not None:
        raise ShardingError("REPLICA-10", f"{name} was called inside run; call it on run's result")


def _map_structure(function: Callable[..., Any], *nests: Any) -> Any:
    """Maps over nests of one structure, in which None is a leaf, as it is in TensorFlow."""
    nested = [None if nest is None else children(nest) for nest in nests]
    inner = [each for each in nested if each is not None]
    if not inner:
        return function(*nests)
    if len(inner) < len(nests) or any(each.keys() != inner[0].keys() for each in inner):
        raise ShardingError("USE-2", "the replicas' values differ in structure; give them one")
    keys = nests[0] if isinstance(nests[0], dict) else inner[0]  # TensorFlow keeps their order
    mapped = {key: _map_structure(function, *(each[key] for each in inner)) for key in keys}
    return rebuilt(nests[0], mapped)


class MirroredStrategy(Frozen):
    """Replicas on the devices of ``mesh``, whose one axis is named ``batch``."""

    mesh: Mesh

    def __init__(self, mesh: Mesh) -> None:
        self.__dict__["mesh"] = _checked_mesh(mesh)

    @property
    def num_replicas_in_sync(self) -> int:
        return self.mesh.size

    def experimental_distribute_values_from_function(
        self, value_fn: Callable[[ValueContext], Any]
    ) -> Any:
        """Asks for each replica's value, or nest of values, and packs them."""
        count = self.num_replicas_in_sync
        return _map_structure(
            lambda *values: convert_per_replica_to_dtensor(PerReplica(values), self.mesh),
            *(value_fn(ValueContext(replica, count)) for replica in range(count)),
        )

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Calls ``fn`` once on global values, and wraps each sharded array that it returns."""
        _check_outside_run("run")
        if not isinstance(args, tuple | list):
            raise wrong_type("args", "a tuple or a list", args)
        positional, named = _map_structure(
            lambda leaf: convert_inputs_to_dtensor(leaf, self.mesh), (args, dict(kwargs or {}))
        )
        with DTensorReplicaContext(self):
            result = fn(*positional, **named)
        return _map_structure(DTensorDistributedValue, result)

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: Axis) -> Array:
        """See `dtensor_reduce`."""
        return dtensor_reduce(self, reduce_op, value, axis)


def _checked_axes(axis: Axis, rank: int) -> tuple[int, ...]:
    if axis is None:
        return ()
    given = as_integers(axis if isinstance(axis, Sequence) else [axis], "axis")
    axes = tuple(each % rank for each in given if -rank <= each < rank)
    if len(set(axes)) != len(given):
        raise ShardingError(
            "REPLICA-5",
            f"axis {axis} does not name distinct dimensions of a component of rank {rank}; "
            "use axis=None to reduce across replicas alone",
        )
    return axes


def _reduce(op: ReduceOp, components: Sequence[Array], axis: Axis) -> Array:
    dtype = components[0].dtype
    if kind_of(dtype) not in "iufc":
        raise ShardingError("REPLICA-4", f"{op.name} needs numbers, but the dtype is {dtype}")
    if op is ReduceOp.MEAN and kind_of(dtype) in "iu":
        dtype = np.dtype(np.float64)
    with np.errstate(all="ignore"):
        sums = [
            widened(each.astype(dtype, copy=False)).sum(_checked_axes(axis, each.ndim))
            for each in components
        ]
        if len(shapes := {each.shape for each in sums}) > 1:
            raise ShardingError(
                "REPLICA-4",
                f"with axis={axis} the replicas are left with shapes {listing(sorted(shapes))}; "
                "reduce along the dimension in which they differ",
            )
        total = np.sum(sums, axis=0)
        if op is ReduceOp.MEAN and total.size:
            total = total / (sum(each.size for each in components) // total.size)
        return np.asarray(total).astype(dtype)


def dtensor_reduce(
    strategy: MirroredStrategy, reduce_op: ReduceOp | str, value: Any, axis: Axis
) -> Array:
    """The sum or mean across replicas, and along ``axis`` of each component unless it is None.

    A replicated array is one value, not one for each replica. A mean of integers is a float64.
    """
    _check_outside_run("reduce")
    op = ReduceOp.__members__.get(reduce_op.upper()) if isinstance(reduce_op, str) else reduce_op
    if not isinstance(op, ReduceOp):
        raise wrong_type("reduce_op", "'SUM' or 'MEAN'", reduce_op)
    if isinstance(value, DTensorDistributedValue):
        value = value.get_dtensor()
    if isinstance(value, ShardedArray):
        if value.layout.reduction is not None:
            raise ShardingError(
                "UNRED-4", f"a sum is pending under {value.sharding.spec}; reshard it first"
            )
        if value.is_fully_replicated:
            return np.array(value) if axis is None else _reduce(op, [np.asarray(value)], axis)
        value = DTensorDistributedValue(value)
    if isinstance(value, DistributedValues):
        return _reduce(op, _components(value, strategy.mesh), axis)

    plain = as_array(value)
    if axis is not None or kind_of(plain.dtype) not in "iufc":
        raise _plain_input(value)
    if op is ReduceOp.SUM and strategy.num_replicas_in_sync > 1 and widened(plain).any():
        raise ShardingError(
            "REPLICA-9",
            "a plain value could count once or once for each replica, so its SUM is refused; "
            "give a PerReplica, or use MEAN",
        )
    return plain.copy()
