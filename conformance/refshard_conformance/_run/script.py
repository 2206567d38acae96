"""Standalone scripts: the backend writes ``run()``, and this module the check that follows it.

A check is `_judge` for one case, written out. It exits non-zero when that would give a failure.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

import refshard as rs
from refshard._internals import Array, all_same_bits, buffers_of, kind_of, value_of, widened
from refshard_backends import Script
from refshard_backends._record.stage import Recorder
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.comparison import Comparison
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import expect_id
from refshard_conformance._judge.judge import (
    breaks_a_claim,
    memory_of,
    reduction_groups,
    right_claims,
)
from refshard_conformance._judge.verdict import Outcome
from refshard_conformance._workers.session import Launch, Session

_FUNCTIONS = {"product": "prod"}  # NumPy's names for the reductions, where they differ


def _source(value: Any) -> str:
    return Recorder().source_of(value)


def _table(entries: Mapping[int, str]) -> str:
    return f"{{{', '.join(f'{device}: {text}' for device, text in sorted(entries.items()))}}}"


def _agreement(comparison: Comparison, value: Array) -> str:
    """An expression for whether ``got`` agrees with ``want``, given equal shapes and dtypes."""
    if kind_of(value.dtype) not in "fc":
        return "got.tolist() == want.tolist()"
    if not comparison.as_numbers:  # the text tells -0.0 from 0.0, and no NaN from another
        return "str(got.tolist()) == str(want.tolist())"
    if comparison.ulps:
        unit = comparison.ulps * float(ml_dtypes.finfo(value.dtype).eps) / 2
        allowed = f"np.ldexp({unit} * (want != 0), np.frexp(abs(want.astype(complex)))[1])"
        return f"np.isclose(got.astype(complex), want.astype(complex), 0, {allowed}, True).all()"
    nans = ", equal_nan=True" * bool(np.isnan(widened(value)).any())
    return f"np.array_equal(got, want{nans})"


def _each_shard(
    want: str, agreement: str, *, before: str = "", after: Sequence[str] = ()
) -> list[str]:
    body = [
        f"want = {want}",
        *filter(None, [before]),
        f"same = (got.shape, got.dtype) == (want.shape, want.dtype) and {agreement}",
        "print(f'device {device}:', 'right' if same else 'WRONG')",
        r"print(f'  expected {want.dtype}{list(want.shape)} {want.tolist()}\n"
        "  actual   {got.dtype}{list(got.shape)} {got.tolist()}')",
        "failed |= not same",
        *after,
    ]
    return ["for device, index, got, *more in result:", *(f"    {line}" for line in body)]


def _check_unplaced(value: Array, comparison: Comparison) -> list[str]:
    agreement = _agreement(comparison, value)
    return [
        f"expected = {_source(value)}",
        "failed, covered = not result, np.zeros(expected.shape, bool)",
        *_each_shard("expected[index]", agreement, after=["covered[index] = True"]),
        "failed |= not covered.all()",
    ]


def _check_placed(array: rs.ShardedArray, expectation: Expectation, claims: bool) -> list[str]:
    layout, value = array.layout, value_of(array)
    devices, buffers = layout.device_ids.tolist(), buffers_of(array)
    pending, reduce = layout.reduction is not None, ""
    blocks = (np.asarray(value[index]) for index in layout.indices)
    if expectation.terms_given if pending else not all(map(all_same_bits, blocks, buffers)):
        want, values = "expected[device]", np.concatenate([buffer.ravel() for buffer in buffers])
        lines = [f"expected = {_table(dict(zip(devices, map(_source, buffers), strict=True)))}"]
    else:
        want, values = "expected[blocks[device]]", value
        bounds = zip(layout.starts.tolist(), layout.stops.tolist(), strict=True)
        boxes = (", ".join(map("{}:{}".format, *pair)) or "..." for pair in bounds)
        table = {device: f"np.s_[{box}]" for device, box in zip(devices, boxes, strict=True)}
        lines = [f"expected = {_source(value)}", f"blocks = {_table(table)}"]
    if pending and not expectation.terms_given:
        groups = {device: str(group) for group in reduction_groups(layout) for device in group}
        function = _FUNCTIONS.get(str(layout.reduction), layout.reduction)
        terms = "np.array([shard[2] for shard in result if shard[0] in groups[device]])"
        reduce = f"got = {terms}.astype('{widened(value).dtype}').{function}(0).astype(got.dtype)"
        lines.append(f"groups = {_table(groups)}  # whose terms are reduced together")
    check_claims = []
    if claims:
        right = right_claims(layout, memory_of(expectation))
        table = {device: repr(each) for device, each in right.items()}
        lines.append(f"claims = {_table(table)}  # index, replica id, memory kind")
        box = f"index and tuple(s.indices(n)[:2] for s, n in zip(index, {value.shape}))"
        check_claims = [
            f"for claim, right in zip([{box}, *more], claims[device]):",
            "    if None not in (claim, right) and claim != right:",
            "        print(f'  WRONG: it claims {claim}, not {right}')",
            "        failed = True",
        ]
    agreement = _agreement(expectation.comparison, values)
    return [
        *lines,
        f"failed = sorted(shard[0] for shard in result) != {sorted(devices)}",
        *_each_shard(want, agreement, before=reduce, after=check_claims),
    ]


def _check(expectation: Expectation, claims: bool) -> list[str]:
    """Lines that print what ``result`` is and should be, and set ``failed``."""
    value = expectation.value
    if value is None:
        allowed = "a refusal" if expectation.must_refuse else "a refusal or any result"
        return [
            f"print('expected {allowed}:', {str(expectation.refusal)!a})",
            "print('actual', result)",
            f"failed = {expectation.must_refuse}",
        ]
    if isinstance(value, dict):
        return [
            f"expected = {_source(value)}",
            r"print('expected', expected, '\nactual  ', result)",
            "plain = lambda x: list(map(plain, x)) if isinstance(x, (list, tuple)) else x",
            "failed = any(plain(result.get(name)) != plain(expected[name]) for name in expected)",
        ]
    if isinstance(value, rs.ShardedArray):
        return _check_placed(value, expectation, claims)
    return _check_unplaced(np.asarray(value), expectation.comparison)


def _call(expectation: Expectation, script: Script) -> list[str]:
    if not expectation.may_refuse:
        return ["result = run()"]
    return [
        "try:",
        "    result = run()",
        f"except {script.refusals} as error:",
        *([f"    if not ({script.only_if}):", "        raise"] if script.only_if else []),
        "    print('refused, as it may be:', error)",
        "    raise SystemExit(0)",
    ]


def complete_script(
    expectation: Expectation,
    script: Script,
    timeout: float | None = None,
    seen: Outcome | None = None,
) -> str:
    """The whole script. With ``timeout``, it gives up after that many seconds.

    One that shows a failure already ``seen`` checks the shards' claims only if they are at fault.
    """
    check = _check(expectation, claims=seen is None or breaks_a_claim(seen))
    lines = [*_call(expectation, script), *check, "raise SystemExit(int(failed))"]
    if timeout:
        lines[:0] = [
            "import faulthandler",
            f"faulthandler.dump_traceback_later({timeout}, exit=True)",
        ]
    source = script.source.rstrip()
    if "ml_dtypes." in "".join(lines) and "import ml_dtypes" not in source:
        lines.insert(0, "import ml_dtypes")
    main = textwrap.indent("\n".join(lines), "    ")
    return (
        f"{source}\n\n# refshard case {expectation.case.id}\nif __name__ == '__main__':\n{main}\n"
    )


def standalone_script(case_id: str, launch: Launch | None = None) -> str:
    """A script for a case that needs only the framework and NumPy. The case is not run."""
    parse_id(case_id)  # a bad id is refused before a worker is started for it
    with Session(launch or Launch()) as session:
        backend = session.description
        expectation = expect_id(case_id, Target.of(backend))
        if missing := expectation.missing_from(backend):
            raise SetupError(f"{backend.name} does not declare {', '.join(missing)}")
        script = session.script(expectation.case.question)
    if script is None:
        raise SetupError(f"backend {backend.name} cannot write a script for this case")
    return complete_script(expectation, script)
