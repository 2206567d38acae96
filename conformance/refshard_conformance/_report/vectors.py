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
from refshard_backends import Buffer
from refshard_backends._protocol.wire import to_json
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.saved import save_text
from refshard_conformance._expect.expectation import Expectation, ExpectedOutput
from refshard_conformance._expect.values import whole
from refshard_conformance._generate.family import Profile, Target
from refshard_conformance._generate.profiles import plan
from refshard_conformance._judge.judge import reduction_groups
from refshard_conformance._ops.bounds import ulps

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
) -> dict[str, Any]:
    """Writes a file for each family, ``schema.json`` and ``index.json``; returns the index."""
    directory = Path(directory)
    earlier = _earlier_files(directory)
    by_family = defaultdict(list)
    for expectation in plan(Target(devices, profile), seed, select):
        by_family[expectation.case.family].append(_vector(expectation))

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
        "files": {f"cases/{family}.json": len(vectors) for family, vectors in by_family.items()},
    }
    save_text(directory / "index.json", json.dumps(index, indent=1) + "\n")
    schema = Path(__file__).with_name("vectors.schema.json")
    (directory / "schema.json").write_bytes(schema.read_bytes())
    return index
