"""Pytrees under the names of ``jax.tree_util``: registering, flattening and mapping."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from refshard._core.errors import ShardingError, counted, listing, wrong_type
from refshard._core.frozen import Frozen
from refshard._core.tree import CONTAINERS, Container, Path, built, children, static_data

IsLeaf = Callable[[Any], bool] | None
_Class = TypeVar("_Class", bound=type)
_NO_INITIALIZER: Any = object()


# Registering


def _register(nodetype: type, container: Container) -> None:
    if not isinstance(nodetype, type):
        raise wrong_type("a pytree node's type", "a class", nodetype)
    if nodetype in CONTAINERS or nodetype in (tuple, list, dict, type(None)):
        raise ShardingError("USE-1", f"{nodetype.__name__} is a pytree node already")
    CONTAINERS[nodetype] = container


def register_pytree_node(
    nodetype: type,
    flatten_func: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten_func: Callable[[Any, Any], Any],
) -> None:
    """Makes a class a container, wherever the model takes a pytree.

    ``flatten_func(node)`` gives ``(children, static)``, and ``unflatten_func(static, children)``
    the node again.
    """

    def split(node: Any) -> tuple[dict[Any, Any], Any]:
        nested, static = flatten_func(node)
        return dict(enumerate(nested)), static

    def build(static: Any, nested: dict[Any, Any]) -> Any:
        return unflatten_func(static, tuple(nested.values()))

    _register(nodetype, Container(split, build))


def register_pytree_node_class(cls: Any) -> Any:
    """A decorator for a class with ``tree_flatten`` and the classmethod ``tree_unflatten``."""
    register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten)
    return cls


def register_static(cls: _Class) -> _Class:
    """Makes a class a container of nothing, so that its instances pass through as they are."""
    register_pytree_node(cls, lambda node: ((), node), lambda node, _: node)
    return cls


def register_dataclass(
    nodetype: _Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> _Class:
    """Makes a dataclass a container of its ``data_fields``; its ``meta_fields`` are static.

    By default, a field is static if its metadata says ``static=True``.
    """
    is_dataclass = dataclasses.is_dataclass(nodetype)
    every = dataclasses.fields(nodetype) if is_dataclass else ()
    fields = {each.name: each for each in every if each.init and each.name not in drop_fields}
    if is_dataclass and data_fields is None and meta_fields is None:
        meta_fields = [name for name, each in fields.items() if each.metadata.get("static")]
        data_fields = [name for name in fields if name not in meta_fields]
    if data_fields is None or meta_fields is None:
        raise ShardingError(
            "USE-1", "give both data_fields and meta_fields, or for a dataclass neither"
        )
    data, meta = tuple(data_fields), tuple(meta_fields)
    if is_dataclass and sorted(data + meta) != sorted(fields):
        raise ShardingError(
            "USE-1", f"data_fields and meta_fields must name each of {listing(fields)} once"
        )

    def split(node: Any) -> tuple[dict[Any, Any], Any]:
        static = tuple((name, getattr(node, name)) for name in meta)
        return {name: getattr(node, name) for name in data}, static

    _register(nodetype, Container(split, lambda static, nested: nodetype(**dict(static), **nested)))
    return nodetype


class Partial(functools.partial[Any]):
    """``functools.partial`` as a container of its arguments, so that it can be passed to `jit`."""


register_pytree_node(
    Partial,
    lambda partial: ((partial.args, partial.keywords), partial.func),
    lambda function, given: Partial(function, *given[0], **given[1]),
)


# Keys. They are no tuples, so that a path of them is not itself taken for a nest.


class _Key(Frozen):
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__.values()))

    def __repr__(self) -> str:
        ((field, value),) = self.__dict__.items()
        return f"{type(self).__name__}({field}={value!r})"


class DictKey(_Key):
    """A step of a path, into a dict."""

    key: Any

    def __init__(self, key: Any) -> None:
        self.__dict__["key"] = key

    def __str__(self) -> str:
        return f"[{self.key!r}]"


class SequenceKey(_Key):
    """A step of a path, into a tuple, a list or a container whose children have no names."""

    idx: int

    def __init__(self, idx: int) -> None:
        self.__dict__["idx"] = idx

    def __str__(self) -> str:
        return f"[{self.idx}]"


class GetAttrKey(_Key):
    """A step of a path, into a namedtuple or a dataclass."""

    name: str

    def __init__(self, name: str) -> None:
        self.__dict__["name"] = name

    def __str__(self) -> str:
        return f".{self.name}"


def _key(kind: type, key: Any) -> _Key:
    if kind in CONTAINERS:
        return GetAttrKey(key) if isinstance(key, str) else SequenceKey(key)
    if issubclass(kind, dict):
        return DictKey(key)
    return GetAttrKey(kind._fields[key]) if hasattr(kind, "_fields") else SequenceKey(key)


def keystr(keys: Path, *, simple: bool = False, separator: str = "") -> str:
    """A path as text: ``['layers'][0].w``; or, if ``simple``, its bare keys."""
    return separator.join(str(*vars(key).values()) if simple else str(key) for key in keys)


# Flattening


class _Node(NamedTuple):
    kind: type
    static: Any
    nested: dict[Any, _Node | None]  # None stands for a leaf


def _outline(tree: Any, is_leaf: IsLeaf) -> _Node | None:
    nested = None if is_leaf and is_leaf(tree) else children(tree)
    if nested is None:
        return None
    below = {key: _outline(child, is_leaf) for key, child in nested.items()}
    return _Node(type(tree), static_data(tree), below)


def _paths(node: _Node | None, path: Path = ()) -> Iterator[Path]:
    if node is None:
        yield path
        return
    for key, child in node.nested.items():
        yield from _paths(child, (*path, _key(node.kind, key)))


def _filled(node: _Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    nested = {key: _filled(child, leaves) for key, child in node.nested.items()}
    return built(node.kind, node.static, nested)


def _subtrees(node: _Node | None, tree: Any, path: Path = ()) -> Iterator[Any]:
    if node is None:
        yield tree
        return
    nested = children(tree) or {}
    same_static = static_data(tree) is node.static or static_data(tree) == node.static
    if type(tree) is not node.kind or nested.keys() != node.nested.keys() or not same_static:
        raise ShardingError(
            "USE-2",
            f"the trees differ at {keystr(path) or 'the root'}: one has a {node.kind.__name__} of "
            f"[{listing(node.nested)}], and one a {type(tree).__name__} of [{listing(nested)}]; "
            "give them one structure, with equal static data",
        )
    for key, child in node.nested.items():
        yield from _subtrees(child, nested[key], (*path, _key(node.kind, key)))


def _text(node: _Node | None) -> str:
    if node is None:
        return "*"
    if node.kind is type(None):
        return "None"
    if node.kind is dict:
        return "{" + ", ".join(f"{key!r}: {_text(x)}" for key, x in node.nested.items()) + "}"
    inner = ", ".join(map(_text, node.nested.values()))
    if node.kind is tuple:
        return f"({inner},)" if len(node.nested) == 1 else f"({inner})"
    return f"[{inner}]" if node.kind is list else f"{node.kind.__name__}({inner})"


class PyTreeDef:
    """A pytree without its leaves, from `tree_flatten` or `tree_structure`."""

    def __init__(self, root: _Node | None) -> None:
        self._root = root

    @property
    def num_leaves(self) -> int:
        return sum(1 for _ in _paths(self._root))

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        given = list(leaves)
        if len(given) != self.num_leaves:
            raise ShardingError(
                "USE-2", f"{self} takes {counted(self.num_leaves, 'value')}, not {len(given)}"
            )
        return _filled(self._root, iter(given))

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """What ``tree`` has where this structure has its leaves."""
        return list(_subtrees(self._root, tree))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PyTreeDef) and self._root == other._root

    def __hash__(self) -> int:
        return hash(frozenset(_paths(self._root)))

    def __repr__(self) -> str:
        return f"PyTreeDef({_text(self._root)})"


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> PyTreeDef:
    """The tree without its leaves. ``is_leaf`` names containers that count as leaves."""
    return PyTreeDef(_outline(tree, is_leaf))


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves, and the structure."""
    structure = tree_structure(tree, is_leaf)
    return structure.flatten_up_to(tree), structure


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> Any:
    """The inverse of `tree_flatten`."""
    return treedef.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, with those of a dict in the order of its sorted keys."""
    return tree_flatten(tree, is_leaf)[0]


def tree_flatten_with_path(
    tree: Any, is_leaf: IsLeaf = None
) -> tuple[list[tuple[Path, Any]], PyTreeDef]:
    """`tree_flatten`, with each leaf after the keys that lead to it."""
    leaves, structure = tree_flatten(tree, is_leaf)
    return list(zip(_paths(structure._root), leaves, strict=True)), structure


def tree_leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[Path, Any]]:
    """Each leaf, after the keys that lead to it."""
    return tree_flatten_with_path(tree, is_leaf)[0]


# Mapping


def tree_map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree_map`, in which ``f`` gets the leaf's path first."""
    pairs, structure = tree_flatten_with_path(tree, is_leaf)
    rows = zip(pairs, *map(structure.flatten_up_to, rest), strict=True)
    return structure.unflatten(f(*pair, *others) for pair, *others in rows)


def tree_map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """The tree of ``f(leaf, ...)``, with what each of ``rest`` has in the leaf's place."""
    return tree_map_with_path(lambda _, *leaves: f(*leaves), tree, *rest, is_leaf=is_leaf)


def tree_reduce(
    function: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = _NO_INITIALIZER,
    is_leaf: IsLeaf = None,
) -> Any:
    """``functools.reduce`` over the leaves."""
    first = [] if initializer is _NO_INITIALIZER else [initializer]
    return functools.reduce(function, [*first, *tree_leaves(tree, is_leaf)])


def tree_all(tree: Any, *, is_leaf: IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return all(tree_leaves(tree, is_leaf))
