"""Shardings, arrays and trees that are given as objects: the model's, JAX's or torch's.

No framework is imported. Whoever holds one of its objects has imported it already.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from refshard._core.array import ShardedArray
from refshard._core.errors import ShardingError
from refshard._core.foreign import class_in, from_jax
from refshard._core.layout import is_even
from refshard._core.mesh import Mesh
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec
from refshard._core.tree import CONTAINERS
from refshard._notation.find import find, shardings_of
from refshard._notation.jax import from_named
from refshard._notation.parsed import ParsedSharding, changed, ranked
from refshard._notation.values import WrittenType, parse_dtype
from refshard._per_device.sharding_spec import ShardingSpec

_DEEPEST = 100


def is_array(value: Any) -> bool:
    """Whether it has a shape and a dtype, as an array or a ``ShapeDtypeStruct`` of any library."""
    return not isinstance(value, type) and hasattr(value, "shape") and hasattr(value, "dtype")


def type_of_array(array: Any) -> WrittenType:
    """A PRNG key counts as the 32-bit words that it is stored in."""
    shape = tuple(map(int, array.shape))
    if str(array.dtype).startswith("key<"):
        return WrittenType((*shape, array.dtype.itemsize // 4), "uint32")
    return WrittenType(shape, parse_dtype(getattr(array.dtype, "name", None) or str(array.dtype)))


def are_placements(value: Any) -> bool:
    """Whether it is a sequence of torch's ``Shard``, ``Replicate`` and ``Partial``."""
    if not isinstance(value, tuple | list) or not value:
        return False
    return all(class_in("torch", each) and hasattr(each, "is_partial") for each in value)


def is_textual(value: Any) -> bool:
    """Whether it is a sharding that may lack a mesh, and that is read from its text."""
    kinds = str, bytes, PartitionSpec, ShardingSpec
    return isinstance(from_jax(value), kinds) or are_placements(value)


def text_of(value: Any) -> str | bytes:
    return value if isinstance(value, str | bytes) else repr(from_jax(value))


def _read(text: str, mesh: Any) -> ParsedSharding:
    return shardings_of(find(text, mesh))[0]


def _of_model_array(array: ShardedArray) -> ParsedSharding:
    """An array does not keep its uneven policy, but its layout tells it."""
    sharding = from_named(array.sharding)
    if is_even(array.layout):
        return sharding
    padded = sharding.layout(array.shape, "pad") == array.layout
    return changed(sharding, uneven="pad" if padded else "nested")


def _of_dtensor_spec(spec: Any) -> ParsedSharding:
    order = getattr(spec, "shard_order", None)
    text = f"DTensorSpec(placements={spec.placements!r}, shard_order={order!r})"
    return changed(_read(text, spec.mesh), text=repr(spec.placements))


def _of_other_jax_sharding(sharding: Any, rank: int) -> ParsedSharding:
    """One without a mesh, such as a compiler's choice, says its tiles in HLO's notation."""
    devices = np.array(sharding._device_assignment)
    return _read(str(sharding._to_xla_hlo_sharding(rank)), Mesh(devices, "devices"))


def sharding_of(value: Any) -> ParsedSharding | None:
    """How a sharding or an array lies, with the array's type. None if the object does not say."""
    value = from_jax(value)
    if isinstance(value, ParsedSharding):
        return value
    if isinstance(value, NamedSharding):
        return from_named(value)
    pair = isinstance(value, tuple) and len(value) == 2
    if pair and class_in("torch", value[0]) == "DeviceMesh" and are_placements(value[1]):
        return _read(repr(tuple(value[1])), value[0])
    if class_in("torch", value) == "DTensorSpec":
        meta, found = value.tensor_meta, _of_dtensor_spec(value)
        return found if meta is None else _typed(found, meta)
    if class_in("jax", value) == "GSPMDSharding":
        return _of_other_jax_sharding(value, 0)
    if not is_array(value):
        return None
    if isinstance(value, ShardedArray):
        return _typed(_of_model_array(value), value)
    if class_in("torch", value) and hasattr(value, "placements"):
        return _typed(_of_dtensor_spec(value._spec), value)
    sharding = from_jax(getattr(value, "sharding", None))
    if isinstance(sharding, NamedSharding):
        return _typed(from_named(sharding), value)
    if hasattr(sharding, "_to_xla_hlo_sharding"):
        return _typed(_of_other_jax_sharding(sharding, len(value.shape)), value)
    return None


def _typed(sharding: ParsedSharding, array: Any) -> ParsedSharding:
    shape, dtype = type_of_array(array)
    return ranked(changed(sharding, shape=shape, dtype=dtype))


# Trees


def unboxed(value: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """What a box of Flax holds, and the names that it gives the dimensions, if any."""
    if not class_in("flax", value):
        return value, None
    if hasattr(value, "unbox"):
        return value.value, getattr(value, "names", None)
    if hasattr(value, "get_metadata"):
        metadata = value.get_metadata()
        names = (metadata.get(key) for key in ("out_sharding", "sharding_names", "sharding"))
        given = (
            each for each in map(from_jax, names) if isinstance(each, tuple | list | PartitionSpec)
        )
        named = next(given, None)
        # Flax 0.12 deprecates the attribute, and earlier releases lack the method.
        content = value.get_raw_value() if hasattr(value, "get_raw_value") else value.raw_value
        return content, None if named is None else tuple(named)
    return value, None


def children_of(node: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and values; None for a leaf."""
    if container := CONTAINERS.get(type(node)):
        return list(container.split(node)[0].items())
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, tuple | list):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if class_in("torch", node) and hasattr(node, "named_parameters"):
        return [*node.named_parameters(), *node.named_buffers()]  # a tied weight comes once
    if jax := sys.modules.get("jax"):  # it knows the containers that are registered with it
        below = jax.tree_util.tree_flatten_with_path(node, lambda each: each is not node)[0]
        if all(path for path, _ in below):
            keys = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in below)
            return list(zip(keys, (child for _, child in below), strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(each.name, getattr(node, each.name)) for each in dataclasses.fields(node)]
    return [] if node is None else None


def leaves(tree: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each array, sharding, box of Flax or other leaf, with the keys that lead to it."""
    if len(keys) > _DEEPEST:
        raise ShardingError("USE-1", f"the tree is over {_DEEPEST} deep; does it hold itself?")
    content = unboxed(tree)[0]
    is_leaf = is_array(content) or is_textual(content) or sharding_of(content) is not None
    children = None if is_leaf else children_of(content)
    if children is None:
        yield keys, tree
    for key, child in children or ():
        yield from leaves(child, (*keys, str(key)))
