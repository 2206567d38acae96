"""A few traced steps in the model's ops, so that they can be a case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from refshard_backends._jax.check.arrays import wire_mesh, wire_sharding
from refshard_backends._jax.check.rewriting import manual_sizes, opened
from refshard_backends._jax.check.traced import Traced
from refshard_backends._jax.program import ENZYME_OPTION, ENZYME_SETTING, STEPS, VERSION
from refshard_backends._protocol.question import (
    Body,
    Buffer,
    Input,
    Output,
    Question,
    Sharding,
    Step,
)

_WINDOW = ("window_dimensions", "window_strides", "padding")
_DILATED_WINDOW = (*_WINDOW, "base_dilation", "window_dilation")
_CONVOLUTION = (
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count"),
)
# Primitives that are ops of the same name, and the parameters that both have.
_SAME = {
    **dict.fromkeys(("add", "sub", "mul", "div", "max", "min", "lt", "eq", "neg", "abs"), ()),
    **dict.fromkeys(("exp", "log", "rsqrt"), ()),
    **{f"reduce_{name}": ("axes",) for name in ("sum", "prod", "max", "min", "and", "or")},
    **{f"cum{name}": ("axis", "reverse") for name in ("sum", "prod", "max", "min")},
    "convert_element_type": ("new_dtype",),
    "transpose": ("permutation",),
    "reshape": ("new_sizes",),
    "broadcast_in_dim": ("shape", "broadcast_dimensions"),
    "rev": ("dimensions",),
    "concatenate": ("dimension",),
    "iota": ("dtype", "shape", "dimension"),
    "dot_general": ("dimension_numbers",),
    "conv_general_dilated": _CONVOLUTION,
    "ppermute": ("perm",),
    "all_to_all": ("split_axis", "concat_axis"),
}
_MODES = {"FILL_OR_DROP": "fill", "CLIP": "clip", "PROMISE_IN_BOUNDS": "clip"}


class _NoSuchOp(Exception):
    """The model lacks a step of the program."""


def _plain(param: Any) -> Any:
    if isinstance(param, tuple | list):
        return tuple(map(_plain, param))
    if isinstance(param, np.dtype):
        return param.name
    return param.item() if isinstance(param, np.generic) else param


def _known(operand: Any) -> Any:
    """The value of a constant scalar; None for a value of the program."""
    return None if isinstance(operand, int) else np.asarray(operand).item()


def _collective(name: str, params: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    axes = params.get("axes", params.get("axis_name"))
    common = {"axes": axes if isinstance(axes, tuple) else (axes,)}
    if groups := params.get("axis_index_groups"):
        common["groups"] = groups
    if name == "all_gather":
        return name, {**common, "axis": params["all_gather_dimension"], "tiled": params["tiled"]}
    if name == "reduce_scatter":
        own = {each: params[each] for each in ("scatter_dimension", "tiled")}
        return "psum_scatter", common | own
    tiled = {"tiled": True} if name == "all_to_all" else {}
    own = {each: params[each] for each in _SAME.get(name, ())}
    return name.removesuffix("_invariant"), common | own | tiled


def _op(eqn: Any, operands: list[Any]) -> tuple[str, list[Any], dict[str, Any]]:
    """The model's op, operands and parameters. An operand is a value's number, or an array."""
    name, params = eqn.primitive.name.replace("-", "_"), eqn.params
    shape = eqn.outvars[0].aval.shape

    def same(*names: str) -> dict[str, Any]:
        return {each: params[each] for each in names}

    if "axis_name" in params or name in ("psum", "psum_invariant", "pmax", "pmin", "pvary"):
        op, given = _collective(name, params)
        return op, operands, given
    if name in _SAME and not params.get("dimensions" if name == "reshape" else ""):
        return name, operands, same(*_SAME[name])
    if name in ("sharding_constraint", "reshard"):
        sharding = params.get("sharding") or params["dst_sharding"]
        op = "reshard" if name == "reshard" else "with_sharding_constraint"
        return op, operands, {"to": wire_sharding(sharding.spec, len(shape))}
    if name == "squeeze":
        return "reshape", operands, {"new_sizes": shape}
    if name == "slice":
        strides = params["strides"] or (1,) * len(shape)
        return name, operands, {**same("start_indices", "limit_indices"), "strides": strides}
    if name == "pad":
        return (
            name,
            operands[:1],
            {**same("padding_config"), "padding_value": _known(operands[1]) or 0},
        )
    if name in ("dynamic_slice", "dynamic_update_slice"):
        first = len(operands) - len(shape)
        starts = {"start_indices": tuple(map(_known, operands[first:]))}
        sizes = same("slice_sizes") if name == "dynamic_slice" else {}
        run_time = [each for each in operands[first:] if isinstance(each, int)]
        return name, operands[:first] + run_time, starts | sizes
    if name == "gather":
        mode = _MODES[params["mode"].name]
        return name, operands, {**same("dimension_numbers", "slice_sizes"), "mode": mode}
    if name.startswith("scatter"):
        mode = "clip" if params["mode"] == lax.GatherScatterMode.CLIP else "drop"
        return name, operands, {**same("dimension_numbers"), "mode": mode}
    if name in ("argmax", "argmin"):
        return name, operands, {"axis": params["axes"][0]}
    if name == "sort" and len(operands) == 1:
        return name, operands, {**same("dimension"), "output": "values"}
    if name == "sort":
        return "variadic_sort", operands, same("dimension", "num_keys")
    if name in ("reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        computation = name.rpartition("_")[2].replace("sum", "add")
        return "reduce_window", operands, {**same(*_DILATED_WINDOW), "computation": computation}
    if name == "select_and_scatter_add":
        select = "max" if params["select_prim"].name == "ge" else "min"
        return name, operands, {**same(*_WINDOW), "select": select}
    if name == "fft":
        op, lengths = params["fft_type"].name.lower(), params["fft_lengths"]
        odd = {"odd": bool(lengths[-1] % 2)} if op == "irfft" else {}
        return op, operands, {"fft_rank": len(lengths), **odd}
    raise _NoSuchOp


def _shard_map(eqn: Any, operands: list[Any]) -> tuple[str, list[Any], dict[str, Any]]:
    params, manual = eqn.params, tuple(manual_sizes(eqn))
    body = opened(params["jaxpr"])[0]
    steps, results, constants = _steps(body, (), 0)
    if constants:
        raise _NoSuchOp

    def shardings(specs: Any, variables: Any) -> tuple[Sharding, ...]:
        pairs = zip(specs, variables, strict=True)
        return tuple(wire_sharding(spec, len(var.aval.shape)) for spec, var in pairs)

    given: dict[str, Any] = {
        "body": Body(tuple(steps), len(body.invars), tuple(results)),
        "in_specs": shardings(params["in_specs"], eqn.invars),
        "out_specs": shardings(params["out_specs"], eqn.outvars),
        "check_vma": False,
    }
    if len(manual) < len(params["mesh"].shape):
        given["axis_names"] = manual
    return "shard_map", operands, given


def _steps(jaxpr: Any, consts: Sequence[Any], room: int) -> tuple[list[Step], list[int], list[Any]]:
    """The steps, the numbers of the results, and the constants that must be further inputs.

    ``room`` is how many of those there are, since the steps' values are numbered after them.
    """
    values: dict[Any, Any] = {var: number for number, var in enumerate(jaxpr.invars)}
    values.update(zip(jaxpr.constvars, map(np.asarray, consts), strict=True))
    steps: list[Step] = []
    constants: list[Any] = []
    following = len(jaxpr.invars) + room

    def read(var: Any) -> Any:
        return np.asarray(var.val, var.aval.dtype) if isinstance(var, Literal) else values[var]

    def number_of(operand: Any) -> int:
        if isinstance(operand, int):
            return operand
        constants.append(operand)
        return len(jaxpr.invars) + len(constants) - 1

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name == "pvary":
            values.update(zip(eqn.outvars, operands, strict=True))
            continue
        if eqn.primitive.name == "top_k":
            ops = [
                ("top_k", operands, {"k": eqn.params["k"], "output": x})
                for x in ("values", "indices")
            ]
        else:
            ops = [(_shard_map if eqn.primitive.name == "shard_map" else _op)(eqn, operands)]
        for op, taken, params in ops:
            if f"op:{op}" not in STEPS.features():
                raise _NoSuchOp
            plain = {name: _plain(param) for name, param in params.items()}
            steps.append(
                Step(op, tuple(map(number_of, taken)), plain, len(eqn.outvars) // len(ops))
            )
        values.update({var: following + at for at, var in enumerate(eqn.outvars)})
        following += len(eqn.outvars)
    return steps, [number_of(read(var)) for var in jaxpr.outvars], constants


def question_of(subject: Traced, mesh: Any) -> Question | None:
    """None if the model lacks one of the steps."""
    jaxpr, consts = opened(subject.jaxpr)
    try:
        room = len(_steps(jaxpr, consts, 0)[2])
        steps, results, constants = _steps(jaxpr, consts, room)
    except _NoSuchOp:
        return None

    def placed(sharding: Any, rank: int) -> Sharding:
        return Sharding(((),) * rank) if sharding is None else wire_sharding(sharding.spec, rank)

    inputs = [Input(Buffer.of(x.value), placed(x.sharding, x.value.ndim)) for x in subject.inputs]
    inputs += [Input(Buffer.of(x), placed(None, x.ndim)) for x in constants]
    outputs = tuple(
        Output(number, sharding and placed(sharding, len(var.aval.shape)))
        for number, sharding, var in zip(
            results, subject.asked_shardings, jaxpr.outvars, strict=True
        )
    )
    shardy = bool(jax.config.jax_use_shardy_partitioner)
    config = (
        {} if shardy == (VERSION >= (0, 7)) else {"partitioner": "shardy" if shardy else "gspmd"}
    )
    if subject.compiler_options.get(ENZYME_OPTION):
        config[ENZYME_SETTING] = "on"
    question = Question(
        (wire_mesh(mesh),), tuple(inputs), tuple(steps), None, True, config, outputs
    )
    if not any(each.unreduced for each in question.all_shardings()):
        # Every sharding is written out, so Auto axes give the partitioner the same program.
        auto = replace(question.meshes[0], types=("auto",) * len(mesh.shape))
        question = replace(question, meshes=(auto,))
    if len(outputs) == 1:
        return replace(question, out=outputs[0].sharding, outputs=())
    return question
