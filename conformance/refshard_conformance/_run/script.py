"""Standalone scripts: the backend writes ``run()``, and this module the check that follows it.

A check is `_judge` for one case, written out. It exits non-zero when that would give a failure.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

import refshard as rs
from refshard._internals import Array, buffers_of, value_of, widened
from refshard_backends import Script
from refshard_backends._record.stage import Recorder
from refshard_conformance._case.errors import SetupError
from refshard_conformance._expect.expectation import Expectation, ExpectedOutput
from refshard_conformance._judge.comparison import agree
from refshard_conformance._judge.judge import (
    breaks_a_claim,
    reduction_groups,
    right_claims,
)
from refshard_conformance._judge.verdict import Outcome
from refshard_conformance._run.backlog import Planned
from refshard_conformance._run.calls import RemoteLibrary
from refshard_conformance._run.runner import launch_for, read_id
from refshard_conformance._workers.session import Launch, Session

_FUNCTIONS = {"product": "prod"}  # NumPy's names for the reductions, where they differ


def _source(value: Any) -> str:
    return Recorder().source_of(value)


def _table(entries: Mapping[int, str]) -> str:
    return f"{{{', '.join(f'{device}: {text}' for device, text in sorted(entries.items()))}}}"


def _comparator() -> str:
    """The source of the judge's own comparison, less its annotations."""
    (function,) = ast.parse(inspect.getsource(agree)).body
    assert isinstance(function, ast.FunctionDef)
    function.returns = None
    for parameter in function.args.args:
        parameter.annotation = None
    return ast.unparse(function)


def _each_shard(output: ExpectedOutput, where: str, *also: str, first: str = "") -> list[str]:
    """A loop that compares each shard with ``expected[where]``, and ``also`` runs these lines."""
    how = "" if output.as_numbers else ", bits=True"
    if output.error is not None:
        how = f", error=bounds[{where}]"
    agreement = f"agree(want, got{how}).all()"
    body = [
        f"want = expected[{where}]",
        *filter(None, [first]),
        f"same = (got.shape, got.dtype) == (want.shape, want.dtype) and {agreement}",
        "print(f'device {device}:', 'right' if same else 'WRONG')",
        r"print(f'  expected {want.dtype}{list(want.shape)} {want.tolist()}\n"
        "  actual   {got.dtype}{list(got.shape)} {got.tolist()}')",
        "failed |= not same",
        *also,
    ]
    bounds = [] if output.error is None else [f"bounds = {_source(output.error)}"]
    return [*bounds, "for device, index, got, *more in result:", *(f"    {line}" for line in body)]


def _check_unplaced(value: Array, output: ExpectedOutput) -> list[str]:
    return [
        f"expected = {_source(value)}",
        "covered = np.zeros(expected.shape, bool)",
        *_each_shard(output, "index", "covered[index] = True"),
        "failed |= not (result and covered.all())",
    ]


def _check_placed(array: rs.ShardedArray, output: ExpectedOutput, claims: bool) -> list[str]:
    layout, value = array.layout, value_of(array)
    devices, reduce = layout.device_ids.tolist(), ""
    if output.terms_given:
        terms = dict(zip(devices, map(_source, buffers_of(array)), strict=True))
        where, lines = "device", [f"expected = {_table(terms)}"]
    else:
        bounds = zip(layout.starts.tolist(), layout.stops.tolist(), strict=True)
        boxes = (", ".join(map("{}:{}".format, *pair)) or "..." for pair in bounds)
        table = {device: f"np.s_[{box}]" for device, box in zip(devices, boxes, strict=True)}
        where = "blocks[device]"
        lines = [f"expected = {_source(value)}", f"blocks = {_table(table)}"]
    if layout.reduction is not None and not output.terms_given:
        groups = {device: str(group) for group in reduction_groups(layout) for device in group}
        function = _FUNCTIONS.get(layout.reduction, layout.reduction)
        group = "np.array([shard[2] for shard in result if shard[0] in groups[device]])"
        reduce = f"got = {group}.astype('{widened(value).dtype}').{function}(0).astype(got.dtype)"
        lines.append(f"groups = {_table(groups)}  # whose terms are reduced together")
    check_claims = []
    if claims:
        table = {device: repr(each) for device, each in right_claims(layout, output.memory).items()}
        lines.append(f"claims = {_table(table)}  # index, replica id, memory kind")
        box = f"index and tuple(s.indices(n)[:2] for s, n in zip(index, {value.shape}))"
        check_claims = [
            f"for claim, right in zip([{box}, *more], claims[device]):",
            "    if None not in (claim, right) and claim != right:",
            "        print(f'  WRONG: it claims {claim}, not {right}')",
            "        failed = True",
        ]
    return [
        *lines,
        f"failed |= sorted(shard[0] for shard in result) != {sorted(devices)}",
        *_each_shard(output, where, *check_claims, first=reduce),
    ]


def _check_output(output: ExpectedOutput, claims: bool) -> list[str]:
    if isinstance(output.value, dict):
        return [
            f"expected = {_source(output.value)}",
            r"print('expected', expected, '\nactual  ', result)",
            "plain = lambda x: list(map(plain, x)) if isinstance(x, (list, tuple)) else x",
            "failed |= any(plain(result.get(name)) != plain(expected[name]) for name in expected)",
        ]
    if isinstance(output.value, rs.ShardedArray):
        return _check_placed(output.value, output, claims)
    return _check_unplaced(output.value, output)


def _check(expectation: Expectation, claims: bool) -> list[str]:
    """Lines that print what ``result`` is and should be, and set ``failed``."""
    if expectation.refusal is not None:
        allowed = "a refusal" if expectation.must_refuse else "a refusal or any result"
        return [
            f"print('expected {allowed}:', {str(expectation.refusal)!a})",
            "print('actual', result)",
            f"failed = {expectation.must_refuse}",
        ]
    if not expectation.case.question.lists_outputs:
        return ["failed = False", *_check_output(expectation.outputs[0], claims)]
    lines = ["failed, outputs = False, result"]
    for number, output in enumerate(expectation.outputs):
        lines += [f"print('output {number}')", f"result = outputs[{number}]"]
        lines += _check_output(output, claims)
    return lines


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
    if any("agree(" in line for line in check):
        source += f"\n\n{_comparator()}"
    main = textwrap.indent("\n".join(lines), "    ")
    return (
        f"{source}\n\n# refshard case {expectation.case.id}\nif __name__ == '__main__':\n{main}\n"
    )


def script_of(
    session: Session, case: Planned, seen: Outcome | None = None, timeout: float | None = None
) -> str | None:
    """The script of a case or a library call, if the backend can write one."""
    if not isinstance(case, Expectation):
        return RemoteLibrary(session).script(case.id)
    half = session.script(case.case.question)
    return None if half is None else complete_script(case, half, timeout, seen)


def standalone_script(case_id: str, launch: Launch | None = None) -> str:
    """A script for a case that needs only the framework and NumPy. The case is not run."""
    with Session(launch_for(case_id, launch)) as session:
        backend, case = session.description, read_id(session, case_id)
        if isinstance(case, Expectation) and (missing := case.missing_from(backend)):
            raise SetupError(f"{backend.name} does not declare {', '.join(missing)}")
        script = script_of(session, case)
    if script is None:
        raise SetupError(f"backend {backend.name} cannot write a script for this case")
    return script
