"""What the expression of a call may name. Ids come from other people's reports, so it is vetted."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

_DISTRIBUTIONS = "beta dirichlet gamma multinomial multivariate_normal norm poisson t truncnorm"
MODULES = (
    *("jax.numpy", "jax.numpy.linalg", "jax.numpy.fft", "jax.nn", "jax.image", "jax.random"),
    *("jax.ops", "jax.scipy.fft", "jax.scipy.integrate", "jax.scipy.linalg", "jax.scipy.ndimage"),
    *("jax.scipy.signal", "jax.scipy.special", "jax.scipy.stats"),
    *(f"jax.scipy.stats.{name}" for name in _DISTRIBUTIONS.split()),
)
# The functions of `jax.lax` that idioms use. The rest of it is the ordinary hunt's.
_LAX = "add associative_scan cumlogsumexp cummax cummin max min reduce_window top_k"
# These reach files or settings, compute no array, or give uninitialised memory.
_NO_COMPUTATION = re.compile(
    r"load|save.*|from.*|.*printoptions|get_.*|array_(str|repr)|einsum_path|empty.*|vectorize"
    r"|can_cast|promote_types|result_type|is(subdtype|dtype|scalar|.*obj)|iterable|ndim|shape|size"
    r"|broadcast_shapes|key_(impl|dtype)"
)
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_UPDATES = ("set", "get", "add", "subtract", "multiply", "divide", "power", "min", "max", "apply")
_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Tuple, ast.List, ast.Load, ast.Slice),
    *(ast.UnaryOp, ast.USub, ast.BinOp, ast.Add, ast.Sub),
)
_WORDS = {"inf": math.inf, "nan": math.nan}
_LARGEST_NUMBER = 4096  # a larger one may be an extent that takes hours to trace


@functools.cache
def functions() -> dict[str, Any]:
    """The functions of `MODULES` that this release has, by their full names."""
    found = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in dir(module):
            if not name[0].islower() or _NO_COMPUTATION.fullmatch(name):
                continue
            member = getattr(module, name)
            if callable(member) and not inspect.isclass(member):
                found[f"{path}.{name}"] = member
    return found


def namespace() -> dict[str, Any]:
    functions()  # which imports the modules
    return {"jax": jax, "jnp": jnp, **_WORDS}


def _function_named(path: str) -> str:
    name = re.sub(r"^jnp\.", "jax.numpy.", path)
    owner, _, last = name.rpartition(".")
    is_method = last in _UFUNC_METHODS and isinstance(functions().get(owner), jnp.ufunc)
    if name in functions() or is_method or (owner == "jax.lax" and last in _LAX.split()):
        return name
    raise ValueError(
        f"{path:.60} is not among the functions of JAX {jax.__version__} that it calls"
    )


def functions_in(node: ast.AST, operands: Collection[str]) -> Iterator[str]:
    """An expression's functions, the outermost first. Raises `ValueError` if anything is barred."""
    if isinstance(node, ast.Name):
        if node.id not in (*operands, *_WORDS):
            raise ValueError(f"{node.id:.40} is not an operand")
    elif isinstance(node, ast.Constant):
        if isinstance(node.value, int | float) and abs(node.value) > _LARGEST_NUMBER:
            raise ValueError(f"a number in its expression is over {_LARGEST_NUMBER}")
    elif isinstance(node, ast.Attribute):
        indexed = node.value.value if isinstance(node.value, ast.Subscript) else None
        if isinstance(indexed, ast.Attribute) and indexed.attr == "at" and node.attr in _UPDATES:
            assert isinstance(node.value, ast.Subscript)
            yield f"jax.Array.at.{node.attr}"
            yield from functions_in(indexed.value, operands)
            yield from functions_in(node.value.slice, operands)
        else:
            yield _function_named(ast.unparse(node))
    elif isinstance(node, (*_SYNTAX, ast.Subscript)):
        if isinstance(node, ast.Subscript) and not isinstance(node.value, ast.Call):
            yield "jax.Array.__getitem__"
        for child in ast.iter_child_nodes(node):
            yield from functions_in(child, operands)
    else:
        raise ValueError(f"it may not hold a Python {type(node).__name__}")
