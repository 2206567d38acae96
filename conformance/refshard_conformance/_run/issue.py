"""Gathering what an upstream report says. Whatever it claims was run first."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refshard_backends import Description, Sharding
from refshard_backends._protocol.compiler import Module, ShortScript
from refshard_backends._protocol.library import LibraryCall
from refshard_backends._record.stage import Recorder
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase, SetupError
from refshard_conformance._expect.expectation import Expectation, ExpectedOutput, expect
from refshard_conformance._generate.family import Target
from refshard_conformance._judge.comparison import agree
from refshard_conformance._judge.controls import unsharded
from refshard_conformance._judge.known import KnownFailure, load_known_failures
from refshard_conformance._judge.verdict import Outcome, Result, Verdict
from refshard_conformance._report.issue import Issue
from refshard_conformance._run.backlog import Planned
from refshard_conformance._run.calls import RemoteLibrary
from refshard_conformance._run.checker import Checker
from refshard_conformance._run.runner import launch_for, read_id
from refshard_conformance._run.script import script_of
from refshard_conformance._run.stage import Blame, blame_case, blame_module, is_pending, whole_value
from refshard_conformance._workers.compiler import ask_compiler
from refshard_conformance._workers.session import Launch, Session

_OUR_WORDS = re.compile(r"^the backend (failed internally|refused a valid request): ")
_MOST_TRIES = 4  # for a workaround; each may cost a worker
_SYMPTOMS = {
    "wrong": "Wrong result",
    "error": "Error in a valid program",
    "accepted": "No error in an invalid program",
    "crash": "Crash",
    "timeout": "Hang",
}
_PARTITIONERS = {
    "shardy": "XLA's SPMD partitioner, after Shardy's propagation",
    "gspmd": "XLA's SPMD partitioner, after GSPMD's propagation",
}


def _passes(session: Session, case: Case) -> Expectation | None:
    """The case's expectation, if it has outputs and the backend gives them."""
    with contextlib.suppress(InvalidCase):
        other = expect(case, Target.of(session.description).processes)
        strict = replace(other, may_refuse=False)
        if other.outputs and session.run(strict).verdict is Verdict.PASS:
            return other
    return None


def _has_arrays(expectation: Expectation) -> bool:
    """Whether what is right is neither a refusal nor a query's facts."""
    return bool(expectation.outputs) and not isinstance(expectation.outputs[0].value, dict)


def _one_device_agrees(session: Session, expectation: Expectation) -> bool:
    """Whether one device gives the right value. Per-device code means something else there."""
    control = _passes(session, unsharded(expectation.case))
    if control is None:
        return False
    pairs = zip(expectation.outputs, control.outputs, strict=True)
    values = [(whole_value(right), whole_value(other)) for right, other in pairs]
    return all(a.shape == b.shape and agree(a, b).all() for a, b in values)


def _short_check_shows(session: Session, expectation: Expectation, seen: Outcome) -> bool:
    """Whether it is enough to compare each shard, as numbers, with the box that it claims."""
    if not _has_arrays(expectation) or any(map(is_pending, expectation.outputs)):
        return False
    if seen.verdict is not Verdict.WRONG:
        return seen.verdict in (Verdict.ERROR, Verdict.CRASH)
    loose = (
        replace(each, value=whole_value(each), as_numbers=True) for each in expectation.outputs
    )
    return session.run(replace(expectation, outputs=tuple(loose))).signature in ("values", "shape")


def _short_script(
    session: Session, expectation: Expectation, seen: Outcome, one_device: bool
) -> str | None:
    given = ask_compiler(session, "short_script", question=expectation.case.question).get("script")
    if not given or not _short_check_shows(session, expectation, seen):
        return None
    script, outputs = ShortScript(**given), expectation.outputs
    source = script.source.rstrip()
    if one_device:
        lines = [
            f"right = jax.device_get({script.one_device})",
            "print('one device:', right, flush=True)",
        ]
    else:
        values = [whole_value(each) for each in outputs]
        lines = [f"right = {Recorder().source_of(values if len(values) > 1 else values[0])}"]
        if "ml_dtypes." in lines[0] and "import ml_dtypes" not in source:
            lines.insert(0, "import ml_dtypes")
    error = max(
        (each.error.max(initial=0) for each in outputs if each.error is not None), default=0
    )
    compare = "assert_array_equal(shard.data, right[shard.index])"
    if error:
        compare = f"assert_allclose(np.complex128(shard.data), right[shard.index], 0, {error:.2g})"
    loop = [
        "    print(shard.device, 'has', shard.data, 'and should have', right[shard.index])",
        f"    np.testing.{compare}",
    ]
    if len(outputs) == 1:
        lines += [f"for shard in {script.sharded}.addressable_shards:", *loop]
    else:
        lines += [f"for result, right in zip({script.sharded}, right):"]
        lines += ["    for shard in result.addressable_shards:", *(f"    {each}" for each in loop)]
    return "\n".join([source, "", *lines])


def _alternatives(expectation: Expectation, backend: Description) -> Iterator[tuple[str, Case]]:
    """Other ways to ask for the same values, the least costly to a user first."""
    case = expectation.case
    for name, values in backend.settings.items():
        present = case.config.get(name, values[0])
        for value in values:
            if value != present and (name == "partitioner" or name in case.config):
                yield (
                    f"with {name} set to {value}",
                    case.replace(config={**case.config, name: value}),
                )
    if not expectation.computes:
        return
    for number, operand in enumerate(case.inputs):
        if operand.sharding and operand.sharding.axes:
            inputs = list(case.inputs)
            inputs[number] = replace(operand, sharding=replace(operand.sharding, spec=()))
            yield f"if the input `v{number}` is replicated", case.replace(inputs=tuple(inputs))
    if case.out and case.out.axes:
        yield "if the result is replicated", case.replace(out=Sharding(mesh=case.out.mesh))


def _disabling(blame: Blame | None) -> str:
    if blame is None or not blame.disabling_cures:
        return ""
    return f"The result is right with `XLA_FLAGS=--xla_disable_hlo_passes={blame.pass_name}`."


def _workaround(session: Session, expectation: Expectation, seen: Outcome) -> str:
    if expectation.outputs and seen.verdict is not Verdict.TIMEOUT:  # each try could hang too
        for how, case in list(_alternatives(expectation, session.description))[:_MOST_TRIES]:
            if _passes(session, case):
                return f"The result is right {how}."
    return ""


def _settings(backend: Description, config: Mapping[str, str]) -> list[tuple[str, str]]:
    """The partitioner, and any other setting that the case names."""
    if backend.name == "shardy":
        return [("partitioner", "`sdy-export-pipeline{partitioner-stage=convert-global-to-local}`")]
    chosen = {name: values[0] for name, values in backend.settings.items() if name == "partitioner"}
    chosen |= {name: value for name, value in config.items() if name in backend.settings}
    return [(name, _PARTITIONERS.get(value, value)) for name, value in chosen.items()]


def _compiler_parts(blame: Blame | None) -> dict[str, Any]:
    if blame is None:
        return {}
    stage = str(blame)
    return {"stage": stage[0].upper() + stage[1:], "module": blame.module, "hlo": blame.hlo}


def _title(names: Sequence[str], seen: Outcome, entry: KnownFailure | None) -> str:
    ops = dict.fromkeys(f"`{name}`" for name in names)
    if entry and entry.title:
        return f"{_SYMPTOMS[seen.verdict]}: {entry.title}"
    subject = f"a sharded {' and '.join(list(ops)[:3])}" if ops else "placing a sharded array"
    return f"{_SYMPTOMS[seen.verdict]}: {subject}"


def _values_seen(seen: Outcome) -> tuple[str, str] | None:
    """The right block and the wrong one, if the failure is a wrong value."""
    if not (seen.expected and seen.actual):
        return None
    where = "" if seen.device is None else f" on device {seen.device}"
    return seen.expected + where, f"{seen.actual}\n{seen.diagnosis}"


def _message(seen: Outcome) -> str:
    line = _OUR_WORDS.sub("", seen.diagnosis.partition("\n")[0])
    return line.replace("the worker", "the process")[:600]


def _right_and_seen(expectation: Expectation, seen: Outcome) -> tuple[str, str]:
    if both := _values_seen(seen):
        return both
    if not expectation.outputs:
        return f"an ordinary error, since {expectation.refusal}", _message(seen)
    values = map(whole_value, expectation.outputs)
    return " and ".join(" ".join(str(each).split()) for each in values), _message(seen)


def _log(seen: Outcome) -> str:
    """An abort's own account, or the rest of an error's message. Tracebacks name our files."""
    lines = (seen.log if seen.verdict is Verdict.CRASH else seen.diagnosis).strip().splitlines()
    own = [line for line in lines if "refshard" not in line]
    return "\n".join(own) if len(own) > 1 else ""


def _on_record(entry: KnownFailure | None) -> list[str]:
    if entry is None:
        return []
    recorded = " or ".join(f"`{each}`" for each in entry.versions) or "every release tried"
    upstream = [f"See also {entry.upstream}"] if entry.upstream else []
    return [f"refshard records it for {recorded}, as `{entry.name}`.", *upstream]


def issue_of_call(
    backend: Description,
    call: LibraryCall,
    result: Result,
    script: str | None,
    known: Sequence[KnownFailure] = (),
    releases: Sequence[str] = (),
) -> str:
    """The report of a library call that has failed."""
    seen = result.outcome
    entry = next((each for each in known if each.name == result.known_as), None)
    about = "This script compares the call with its run on one device, and fails if they differ."
    right, got = _values_seen(seen) or ("the result on one device", _message(seen))
    return Issue(
        title=_title(call.ops, seen, entry),
        backend=backend,
        script=script or "",
        about_script=about if script else "",
        right=right,
        seen=got,
        log=_log(seen),
        settings=_settings(backend, {}),
        releases=[*releases, *_on_record(entry)],
        origin=call.id,
    ).markdown()


def issue_of(
    session: Session,
    expectation: Expectation,
    result: Result,
    blame: Blame | None,
    known: Sequence[KnownFailure] = (),
    releases: Sequence[str] = (),
) -> str:
    """The report of a case that has failed in this session, given its guilty stage."""
    backend, seen = session.description, result.outcome
    entry = next((each for each in known if each.name == result.known_as), None)
    one_device = _has_arrays(expectation) and _one_device_agrees(session, expectation)
    script = _short_script(session, expectation, seen, one_device)
    if script is None:
        timeout = session.launch.timeout if seen.verdict is Verdict.TIMEOUT else None
        script = script_of(session, expectation, seen, timeout)
    about = "The same program gives the right result on one device. " if one_device else ""
    if result.history:
        about += "It fails only after other programs have run, so this script alone may pass."
    else:
        about += "This script fails for as long as the defect is there."
    right, got = _right_and_seen(expectation, seen)
    return Issue(
        title=_title([step.op for step in expectation.case.question.all_steps()], seen, entry),
        backend=backend,
        script=script or "",
        about_script=about if script else "",
        right=right,
        seen=got,
        log=_log(seen),
        settings=_settings(backend, expectation.case.config),
        releases=[*releases, *_on_record(entry)],
        workaround=_disabling(blame) or _workaround(session, expectation, seen),
        origin=expectation.case.id,
        **_compiler_parts(blame),
    ).markdown()


def culprit_issue(
    session: Session,
    *,
    title: str,
    script: str,
    right: str,
    seen: str,
    module: Module | None = None,
    expected: Sequence[ArrayLike] = (),
    tolerance: float = 0.0,
    verdict: str = "wrong",
) -> str:
    """The report of a failure that is no case. ``right`` and ``seen`` are text to show.

    Given its ``module``, and the whole outputs that are ``expected`` of that to within an absolute
    ``tolerance``, the report has the guilty stage too.
    """
    arrays = list(map(np.asarray, expected))
    outputs = [
        ExpectedOutput(x, True, np.full(x.shape, tolerance) if tolerance else None) for x in arrays
    ]
    blame = blame_module(session, module, outputs, verdict) if module else None
    return Issue(
        title=title,
        backend=session.description,
        script=script,
        right=right,
        seen=seen,
        settings=_settings(session.description, {}),
        workaround=_disabling(blame),
        **_compiler_parts(blame),
    ).markdown()


def _elsewhere(launch: Launch, case: Planned) -> str:
    with Session(launch) as session:
        version = session.description.version
        if isinstance(case, Expectation):
            outcome = session.run(case)
        else:
            outcome = RemoteLibrary(session).judge(case.id)
    if outcome.verdict.is_failure:
        return f"It fails on {version} too ({outcome.verdict})."
    return (
        f"It passes on {version}."
        if outcome.verdict is Verdict.PASS
        else f"{version} cannot run it."
    )


def issue_report(
    case_id: str,
    launch: Launch | None = None,
    *,
    known: Sequence[KnownFailure] | None = None,
    also: Sequence[str] = (),
) -> str:
    """A report of a failing case, in Markdown, ready to paste upstream.

    The case is ``also`` run in these other environments, to tell which releases have the defect.
    Raises `SetupError` if the case does not fail.
    """
    launch, known = launch_for(case_id, launch), load_known_failures() if known is None else known
    with Session(launch) as session:
        backend, case = session.description, read_id(session, case_id)
        result = Checker(session, known).check(case, recheck=False)
        if not result.verdict.is_failure:
            why = f" ({result.outcome.diagnosis:.200})" if result.outcome.diagnosis else ""
            raise SetupError(
                f"there is nothing to report: on {backend.name} {backend.version} "
                f"the verdict is {result.verdict}{why}"
            )
        releases = [_elsewhere(replace(launch, python=each), case) for each in also]
        if isinstance(case, LibraryCall):
            return issue_of_call(backend, case, result, script_of(session, case), known, releases)
        blame = blame_case(session, case, result.outcome)
        return issue_of(session, case, result, blame, known, releases)
