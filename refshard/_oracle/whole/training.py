"""What training adds to each parameter: a gradient, the optimizer's state, a master copy."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from refshard._core.errors import ShardingError, listing
from refshard._notation.values import parse_dtype
from refshard._oracle.whole.placing import Placed

# The arrays that each optimizer keeps for a parameter, of the parameter's shape.
OPTIMIZERS = {
    "sgd": (),
    "momentum": ("trace",),
    "lion": ("mu",),
    "adagrad": ("sum_of_squares",),
    "rmsprop": ("nu",),
    "adam": ("mu", "nu"),
    "adamw": ("mu", "nu"),
    "lamb": ("mu", "nu"),
}
# Tensors with such names are a checkpoint's own optimizer state, or running statistics.
_NOT_TRAINED = r"^(?!.*(?:opt_state|optimizer|batch_stats|running_mean|running_var))"


def is_float(dtype: str) -> bool:
    return "float" in dtype


def training_state(
    model: Sequence[Placed],
    gradients: Any,
    optimizer: str | None,
    optimizer_dtype: Any,
    master_dtype: Any,
    trainable: str | None,
) -> list[Placed]:
    """Each lies as its parameter does. A dtype that is not given is the parameter's."""
    if optimizer is not None and optimizer.lower() not in OPTIMIZERS:
        raise ShardingError(
            "USE-1", f"the optimizer is one of {listing(OPTIMIZERS)}, not {optimizer!r}"
        )
    if optimizer is None and optimizer_dtype is not None:
        raise ShardingError("USE-1", "a dtype for the optimizer's state needs an optimizer")
    # The role, first key and dtype of each array that a parameter brings with it.
    extras: list[tuple[str, str, Any]] = []
    if gradients not in (None, False):
        extras.append(("gradients", "grad", None if gradients is True else gradients))
    for moment in OPTIMIZERS[(optimizer or "sgd").lower()]:
        extras.append(("optimizer", moment, optimizer_dtype or master_dtype))
    if master_dtype is not None:
        extras.append(("master weights", "master", master_dtype))
    try:
        chosen = re.compile(_NOT_TRAINED if trainable is None else trainable)
    except re.error as error:
        raise ShardingError("USE-1", f"{trainable!r} is no regular expression: {error}") from None
    if not extras:
        return []
    parameters = [
        each
        for each in model
        if is_float(each.tensor.dtype) and any(map(chosen.search, each.tensor.spellings))
    ]
    if not parameters:
        raise ShardingError("USE-1", "no tensor of the model is a trainable array of floats")
    state = []
    for role, key, dtype in extras:
        own = None if dtype is None else parse_dtype(dtype)
        for each in parameters:
            keys = (key, *each.tensor.keys)
            tensor = replace(each.tensor, keys=keys, dtype=own or each.tensor.dtype)
            state.append(replace(each, tensor=tensor, role=role))
    return state
