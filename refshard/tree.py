"""The names of ``jax.tree``: those of `refshard.tree_util`, without ``tree_``."""

from refshard._core import tree_structure as _trees

__all__ = [
    "all",
    "flatten",
    "flatten_with_path",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "reduce",
    "structure",
    "unflatten",
]

all = _trees.tree_all
flatten = _trees.tree_flatten
flatten_with_path = _trees.tree_flatten_with_path
leaves = _trees.tree_leaves
leaves_with_path = _trees.tree_leaves_with_path
map = _trees.tree_map
map_with_path = _trees.tree_map_with_path
reduce = _trees.tree_reduce
structure = _trees.tree_structure
unflatten = _trees.tree_unflatten
