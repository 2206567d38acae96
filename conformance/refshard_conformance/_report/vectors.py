"""Test vectors: the cases with their expected results, for implementations with no Python."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import Array, buffers_of
from refshard_backends import Buffer, Options, Output, Sharding
from refshard_backends._protocol.compiler import Module
from refshard_backends._protocol.wire import to_json
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase, SetupError
from refshard_conformance._case.saved import save_text
from refshard_conformance._expect.expectation import Expectation, ExpectedOutput, expect
from refshard_conformance._expect.values import whole
from refshard_conformance._generate.family import Profile, Target
from refshard_conformance._generate.profiles import plan
from refshard_conformance._judge.judge import reduction_groups
from refshard_conformance._ops.bounds import ulps
from refshard_conformance._report.vectors_schema import vectors_schema
from refshard_conformance._workers.compiler import lowered
from refshard_conformance._workers.session import Launch, Session

SCHEMA = 1


def _placement(array: rs.ShardedArray, terms_given: bool) -> dict[str, Any]:
    layout = array.layout
    free_terms = layout.reduction is not None and not terms_given
    shards = [
        {
            "device": int(layout.device_ids[row]),
            "index": np.stack([layout.starts[row], layout.stops[row]], axis=1).tolist(),
            "replica_id": int(layout.replica_ids[row]),
            **({} if free_terms else {"data": Buffer.of(buffer)}),
        }
        for row, buffer in enumerate(buffers_of(array))
    ]
    if not free_terms:
        return {"shards": shards}
    return {"shards": shards, "reduction": layout.reduction, "groups": reduction_groups(layout)}


def _tolerance(value: Array, error: Array | None) -> dict[str, Any]:
    """The bound on each element, and for a reader that wants one number, the most ulps it spans."""
    if error is None:
        return {"ulps": 0}
    unit = ulps(value, 1)
    spanned = np.ceil(error[unit > 0] / unit[unit > 0]).max(initial=0)
    return {"ulps": int(spanned), "error": Buffer.of(error)}


def _output(output: ExpectedOutput) -> dict[str, Any]:
    value = output.value
    if isinstance(value, dict):
        return {"facts": value}
    return {
        "comparison": "numbers" if output.as_numbers else "bits",
        **_tolerance(whole(value), output.error),
        "value": Buffer.of(whole(value)),
        **(_placement(value, output.terms_given) if isinstance(value, rs.ShardedArray) else {}),
    }


def _expected(expectation: Expectation) -> dict[str, Any]:
    if expectation.refusal is not None:
        return {"outcome": "refusal" if expectation.must_refuse else "any"}
    outcome = "result-or-refusal" if expectation.may_refuse else "result"
    outputs = list(map(_output, expectation.outputs))
    return {
        "outcome": outcome,
        **({"outputs": outputs} if expectation.case.outputs else outputs[0]),
    }


def _vector(expectation: Expectation) -> dict[str, Any]:
    return {
        "id": expectation.case.id,
        "rule": expectation.rule,
        "rules": expectation.rules,
        "needs": expectation.needs,
        "question": expectation.case.question,
        "expected": _expected(expectation),
    }


def _sharding_of(value: object, case: Case) -> Sharding:
    """An output's sharding by the model; replicated, where the model leaves it to the backend."""
    if not isinstance(value, rs.ShardedArray) or len(case.meshes) > 1:
        return Sharding()
    spec = value.sharding.spec
    axes = tuple((each,) if isinstance(each, str) else tuple(each or ()) for each in spec)
    unreduced, reduced = (sorted(map(str, each)) for each in (spec.unreduced, spec.reduced))
    return Sharding(axes, tuple(unreduced), tuple(reduced))


def _with_shardings(expectation: Expectation) -> Expectation:
    """The first call, with a sharding for every output, so that each device's block is settled."""
    case = expectation.case.plain_call(0)
    outputs = tuple(
        Output(wanted.value, wanted.sharding or _sharding_of(output.value, case))
        for wanted, output in zip(case.outline.wanted, expectation.outputs, strict=False)
    )
    return expect(case.replace(out=None, outputs=outputs))


def _module(expectation: Expectation, session: Session) -> dict[str, Any] | None:
    """None unless the case is compiled, has a result, and is one that JAX lowers."""
    if not (expectation.case.jit and expectation.outputs):
        return None
    try:
        settled = _with_shardings(expectation)
    except InvalidCase:
        return None
    if settled.missing_from(session.description) or not settled.outputs:
        return None
    module = lowered(session, settled.case.question)
    if not isinstance(module, Module):
        return None
    inputs = [
        {
            "input": each.input,
            "shards": [
                {"device": device, "data": block}
                for device, block in zip(module.devices, each.blocks, strict=True)
            ],
        }
        for each in module.arguments
    ]
    outputs = list(map(_output, settled.outputs))
    return {
        "stablehlo": module.text,
        "devices": module.devices,
        "inputs": inputs,
        "outputs": outputs,
    }


def _earlier_files(directory: Path) -> list[Path]:
    """The cases of earlier vectors, which alone may be replaced."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return []
    try:
        index = json.loads((directory / "index.json").read_bytes())
    except (OSError, ValueError):
        index = None
    if not (
        isinstance(index, dict) and "refshard" in index and isinstance(index.get("files"), dict)
    ):
        raise SetupError(f"{directory} holds something other than vectors; name a new directory")
    return [
        path for path in directory.glob("cases/*.json") if f"cases/{path.name}" in index["files"]
    ]


def write_vectors(
    directory: str | Path,
    *,
    profile: Profile = "quick",
    select: Sequence[str] = (),
    seed: int = 0,
    devices: int = 8,
    stablehlo: bool = False,
    python: str | None = None,
) -> dict[str, Any]:
    """Writes a file for each family, ``schema.json`` and ``index.json``; returns the index.

    With ``stablehlo``, the JAX of this interpreter or of ``python`` lowers each compiled case.
    """
    directory = Path(directory)
    earlier = _earlier_files(directory)
    by_family = defaultdict(list)
    lowering = {"compiled": 0, "modules": 0}
    with Session(Launch("jax", python, Options(devices=devices))) as session:
        for expectation in plan(Target(devices, profile), seed, select):
            vector = _vector(expectation)
            if stablehlo and (module := _module(expectation, session)):
                vector["module"] = module
            lowering["compiled"] += expectation.case.jit and bool(expectation.outputs)
            lowering["modules"] += "module" in vector
            by_family[expectation.case.family].append(vector)
        about = {"stablehlo": {"jax": session.description.version, **lowering}} if stablehlo else {}

    (directory / "cases").mkdir(parents=True, exist_ok=True)
    for path in earlier:
        path.unlink()
    for family, vectors in by_family.items():
        lines = ",\n".join(json.dumps(to_json(vector)) for vector in vectors)
        text = f'{{"schema": {SCHEMA}, "family": {json.dumps(family)}, "cases": [\n{lines}\n]}}\n'
        save_text(directory / "cases" / f"{family}.json", text)
    index = {
        "schema": SCHEMA,
        "refshard": rs.__version__,
        "profile": profile,
        "seed": seed,
        "devices": devices,
        **about,
        "files": {f"cases/{family}.json": len(vectors) for family, vectors in by_family.items()},
    }
    save_text(directory / "index.json", json.dumps(index, indent=1) + "\n")
    save_text(directory / "schema.json", json.dumps(vectors_schema(), indent=1) + "\n")
    return index
