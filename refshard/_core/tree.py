"""Pytrees: nests of tuples, lists, dicts and registered containers. None is an empty nest."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from refshard._core.errors import ShardingError

Path = tuple[Any, ...]


class Container(NamedTuple):
    """How the instances of a registered class are taken apart, and put together again."""

    # Its children by position or field name, and its static data: all that is not a child.
    split: Callable[[Any], tuple[dict[Any, Any], Any]]
    build: Callable[[Any, dict[Any, Any]], Any]


CONTAINERS: dict[type, Container] = {}


def children(tree: Any) -> dict[Any, Any] | None:
    """A node's children by key or position, or None for a leaf. As in JAX, keys are sorted."""
    if container := CONTAINERS.get(type(tree)):
        return container.split(tree)[0]
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {} if tree is None else None
    if len(tree) > 1 and not isinstance(tree, OrderedDict):
        with suppress(TypeError):  # keys that have no order keep the one they came in
            return {key: tree[key] for key in sorted(tree)}
    return tree


def static_data(node: Any) -> Any:
    """What it takes, beside its class and its `children`, to build a node again."""
    if container := CONTAINERS.get(type(node)):
        return container.split(node)[1]
    return node.default_factory if isinstance(node, defaultdict) else None


def built(kind: Any, static: Any, nested: dict[Any, Any]) -> Any:
    """A node of the class ``kind``, from its `static_data` and its `children`."""
    if container := CONTAINERS.get(kind):
        return container.build(static, nested)
    if kind is type(None):
        return None
    if issubclass(kind, defaultdict):
        return defaultdict(static, nested)
    if issubclass(kind, dict):
        return kind(nested)
    return kind(*nested.values()) if hasattr(kind, "_fields") else kind(nested.values())


def rebuilt(node: Any, nested: dict[Any, Any]) -> Any:
    """A node like ``node`` with these `children`."""
    return built(type(node), static_data(node), nested)


def map_with_path(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """Maps ``function(path, leaf)``; a path lists the keys and positions that lead to a leaf."""
    nested = children(tree)
    if nested is None:
        return function(path, tree)
    return rebuilt(tree, {k: map_with_path(function, c, (*path, k)) for k, c in nested.items()})


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_with_path(lambda _, leaf: function(leaf), tree)


def leaves_by_path(tree: Any) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    map_with_path(leaves.__setitem__, tree)
    return leaves


def path_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def settings_by_path(tree: Any, prefix: Any, what: str, path: Path = ()) -> dict[Path, Any]:
    """Each leaf's setting. A leaf of ``prefix``, or None, is the setting of a whole subtree."""
    settings = None if prefix is None else children(prefix)
    if settings is None:
        return {path + below: prefix for below in leaves_by_path(tree)}
    nested = children(tree)
    if nested is None or nested.keys() != settings.keys():
        found = "one array" if nested is None else f"entries {list(nested)}"
        raise ShardingError(
            "USE-2",
            f"{what}{path_text(path)} has entries {list(settings)} where the value has {found}; "
            "give it the value's structure, or a prefix of it",
        )
    by_path = {}
    for key, child in nested.items():
        by_path.update(settings_by_path(child, settings[key], what, (*path, key)))
    return by_path


def with_settings(
    function: Callable[[Path, Any, Any], Any], tree: Any, prefix: Any, what: str
) -> Any:
    """Maps ``function(path, leaf, setting)``. ``what`` names the prefix in a refusal."""
    settings = settings_by_path(tree, prefix, what)
    return map_with_path(lambda path, leaf: function(path, leaf, settings[path]), tree)
