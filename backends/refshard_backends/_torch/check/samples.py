"""Calls with no placements yet: from OpInfo, torch's own list of its functions, and idioms."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves

from refshard_backends._protocol.subject import CannotCheck
from refshard_backends._torch.check.call import literal

_MOST_SAMPLES = 120
_MOST_ELEMENTS = 1500
# Nothing can be compared in these: they need a GPU, leave memory uninitialised, or read storage.
_LEFT_OUT = ("jiterator", "empty", "resize_", "as_strided", "sparse", "_scaled_mm", "_attention_")


class Sample(NamedTuple):
    """``function(first, *others)``, as text that names the ``tensors`` v0, v1, and so on."""

    function: str
    first: str
    others: tuple[str, ...]
    tensors: tuple[Any, ...]

    def expression(self, method: str = "") -> str:
        """The call; or that of another ``method`` on the same arguments."""
        if not method and not self.function.startswith("torch.Tensor."):
            return f"{self.function}({','.join([self.first, *self.others])})"
        name = method or self.function.removeprefix("torch.Tensor.")
        if name.endswith(".__get__"):
            return f"{self.first}.{name.removesuffix('.__get__')}"
        return f"{self.first}.{name}({','.join(self.others)})"


@functools.cache
def op_infos() -> dict[str, Any]:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ModuleNotFoundError as error:
        raise CannotCheck(
            f"torch's list of its functions needs {error.name}; "
            f"run `pip install {error.name}` in the environment that has torch"
        ) from None
    return {op.full_name: op for op in op_db if not any(word in op.name for word in _LEFT_OUT)}


def _on_a_grid(x: Any) -> Any:
    """Rounded so that sums are exact and ids short, but not so far that new ties or zeros arise."""
    if x.is_complex():
        parts = torch.view_as_real(x.resolve_conj())
        return torch.view_as_complex(_on_a_grid(parts).contiguous())
    if not x.is_floating_point():
        return x
    landmarks = torch.tensor([-1, 0, 1], dtype=x.dtype)

    def distinct(values: Any) -> int:
        return len(torch.cat([values.flatten().nan_to_num().abs(), landmarks]).unique())

    roundings = ((x * steps).round() / steps for steps in (4, 64, 2**10, 2**16))
    return next((each for each in roundings if distinct(each) == distinct(x)), x)


class _Called(Exception):
    """Carries the function and arguments of a call that was stopped."""


class _FirstCall(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Called(func, args, kwargs or {})


def _unwrapped(op: Any, args: Any, kwargs: Any) -> tuple[str, Any, Any]:
    """The public function and its arguments. Some entries wrap it, or reorder those."""
    with contextlib.suppress(AttributeError):
        if functools.reduce(getattr, op.name.split("."), torch) is op.op:
            return f"torch.{op.name}", args, kwargs
    try:
        with _FirstCall():
            op.op(*args, **kwargs)
    except _Called as called:
        function, args, kwargs = called.args
        name = resolve_name(function) or ""
        if op.name.rpartition(".")[2] in name:
            return name if name.startswith("torch.") else f"torch.ops.{name}", args, kwargs
    raise ValueError(op.name)


def _given_samples(op: Any, dtype: Any) -> Iterator[Any]:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with contextlib.suppress(Exception):  # a few need SciPy, or a GPU
        yield from itertools.islice(op.sample_inputs("cpu", dtype), _MOST_SAMPLES)


@functools.cache
def samples_of(name: str, dtype: Any) -> list[Sample]:
    """Those with a tensor that can be split, if there are any, and that are small."""
    op, samples = op_infos()[name], []
    for given in list(_given_samples(op, dtype)):
        args, tensors = (given.input, *given.args), list[Any]()
        leaves = [x for x in tree_leaves((args, given.kwargs)) if isinstance(x, torch.Tensor)]
        if not 0 < sum(x.numel() for x in leaves) <= _MOST_ELEMENTS:
            continue
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            function, args, kwargs = _unwrapped(op, args, given.kwargs)
            first, *others = (literal(each, tensors) for each in args)
            others += [f"{key}={literal(each, tensors)}" for key, each in kwargs.items()]
            samples.append(Sample(function, first, tuple(others), tuple(map(_on_a_grid, tensors))))
    large = [each for each in samples if max(x.numel() for x in each.tensors) > 1]
    return [each for each in large or samples if all(x.numel() for x in each.tensors)]


# What OpInfo lacks: an expression, its operands' shapes, and its ways. An extent that is a letter
# is drawn. A shape that begins with "s" is of indices below its next letter.
IDIOMS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "Tensor.item of a reduction": ("v0.sum().item()", "ab", ()),
    "Tensor.item of an extreme": ("v0.max().item()", "ab", ()),
    "Tensor.__bool__": ("v0.gt(4).any().__bool__()", "a", ()),
    "Tensor.tolist": ("gathered(v0).tolist()", "ab", ()),
    "Tensor.__setitem__": ("v0.__setitem__(1,v1)", "ab b", ()),
    "DTensor.redistribute": ("moved(v0,v1)", "ab ab", ()),
    "DTensor.full_tensor": ("gathered(v0)", "ab", ()),
    "local_map": ("doubled_by_local_map(v0)", "ab", ()),
    "checkpoint.load": ("reloaded(v0,v1.neg())", "ab ab", ()),
    "checkpoint.load into a view": ("reloaded(v0.flatten(),v1.neg().view(-1))", "ab ab", ()),
    "loss_parallel of log_softmax": ("torch.log_softmax(v0,1)", "ab", ("loss_parallel",)),
    "loss_parallel of cross_entropy": (
        "torch.nn.functional.cross_entropy(v0,v1)",
        "ab sba",
        ("loss_parallel",),
    ),
    "embedding, twice": (
        "(torch.nn.functional.embedding(v1,v0),torch.nn.functional.embedding(v2,v0))",
        "ab sab sab",
        (),
    ),
}


def idiom_tensors(name: str, rng: random.Random) -> list[Any]:
    extents = {letter: rng.choice((2, 3, 4, 5)) for letter in "ab"}
    tensors = []
    for letters in IDIOMS[name][1].split():
        if letters[0] == "s":
            bound, count = extents[letters[1]], extents[letters[2]]
            tensors.append(torch.tensor([rng.randrange(bound) for _ in range(count)]))
        else:
            shape = [extents[letter] for letter in letters]
            tensors.append(torch.arange(1.0, np.prod(shape) + 1).double().reshape(shape))
    return tensors
