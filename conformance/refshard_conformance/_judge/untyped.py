"""A control for faults in how a framework types shardings, which one device does not cure."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from refshard_backends import Body, Question, Sharding, Step
from refshard_conformance._case.case import Case
from refshard_conformance._expect.steps import load_steps


def _is_a_plain_call(body: Body) -> bool:
    """Whether nothing in it needs per-device code."""
    steps = Question((), steps=body.steps).all_steps()
    return all(load_steps()[step.op].stands != "inside" for step in steps)


def _untyped(part: Any) -> Any:
    if isinstance(part, Sharding):
        return replace(part, unreduced=(), reduced=())
    if isinstance(part, Body):
        return replace(part, steps=_untyped(part.steps))
    if isinstance(part, Step):
        dropped = ("out_sharding", "spmd_axis_name")
        params = {name: _untyped(each) for name, each in part.params.items() if name not in dropped}
        if part.op == "shard_map" and _is_a_plain_call(params["body"]):
            return Step("remat", part.args, {"body": params["body"]}, part.results)
        return replace(part, params=params | ({"check_vma": False} if "in_specs" in params else {}))
    return tuple(map(_untyped, part)) if isinstance(part, tuple) else part


def untyped(case: Case) -> Case:
    """A program on one device, with no sharding in any type: Auto axes, and no marks.

    A `shard_map` loses `check_vma`; one without collectives becomes a call of its body.
    """
    return case.replace(
        meshes=tuple(replace(each, types=("auto",) * len(each.sizes)) for each in case.meshes),
        inputs=tuple(replace(each, sharding=_untyped(each.sharding)) for each in case.inputs),
        steps=_untyped(case.steps),
        out=_untyped(case.out),
        outputs=tuple(replace(each, sharding=_untyped(each.sharding)) for each in case.outputs),
    )
