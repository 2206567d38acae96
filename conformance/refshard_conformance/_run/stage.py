"""The guilty stage: where between JAX's lowering and the run a failure arises.

The module is compiled with the program kept after each pass. For an error or an abort, the last
of those snapshots tells which pass was running. For a wrong value they are bisected: a reference
interpreter runs each, and the guilty pass is the first after which it gives a wrong result.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import refshard as rs
from refshard._internals import Array
from refshard_backends import Shard
from refshard_backends._protocol.compiler import FEATURE, Module, Snapshot
from refshard_backends._protocol.wire import Message, answer_from_json
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import Expectation, ExpectedOutput, expect
from refshard_conformance._expect.values import whole
from refshard_conformance._judge.judge import judge_shards
from refshard_conformance._judge.verdict import PASSED, Outcome, Verdict
from refshard_conformance._workers.compiler import ask_compiler, compiled_with_snapshots, lowered
from refshard_conformance._workers.session import Session

LOWERING, PROPAGATION, PARTITIONER = "lowering", "propagation", "partitioner"
EARLIER_PASS, LATER_PASS, RUN_TIME, UNKNOWN = "earlier pass", "later pass", "run time", "unknown"

_PROPAGATORS = ("shardy-xla", "sharding-propagation", "sdy-propagation-pipeline")
_SPLITTERS = ("spmd-partitioning", "sdy-convert-global-to-local")  # after which code is per device
_SOURCE_LINE = re.compile(
    r"(?:\bF\d+ [\d:.]+ +\d+ |RET_CHECK failure \(|: )(?:[^\s:]*/)?(\w+\.(?:cc|cpp|h):\d+)", re.M
)
_HOW_JAX_CALLS_IT = (
    "jaxlib alone runs the module rightly, so the fault is in how JAX calls it or reads its result."
)
_NOT_REFUSED = "JAX lowers a program that it must refuse."
_INSTRUCTION = re.compile(r"%[\w.-]+ = (\w+\[[\d,]*\])\S* ([\w-]+)\(")


@dataclass(frozen=True)
class Blame:
    """Where a failure arises, and the ``evidence`` for that, as a sentence.

    ``pass_name`` is the compiler's name for the guilty pass, and ``line`` the file and line of a
    check that failed. ``module`` is the program as StableHLO, and ``hlo`` as the partitioner gets
    it. ``shown`` says whether the module, compiled and run by jaxlib alone, fails as the case did.
    """

    stage: str
    evidence: str
    pass_name: str = ""
    line: str = ""
    module: str = ""
    hlo: str = ""
    shown: bool = False
    disabling_cures: bool = False  # whether the result is right without the guilty pass

    @property
    def label(self) -> str:
        """As a known failure records it: ``later pass: algsimp``."""
        plain = self.pass_name in ("", "spmd-partitioning", *_PROPAGATORS)
        return self.stage if plain else f"{self.stage}: {self.pass_name}"

    @property
    def is_outside_module(self) -> bool:
        """Whether the fault is in JAX's own code, so that no module could show it."""
        return self.evidence in (_HOW_JAX_CALLS_IT, _NOT_REFUSED)

    def __str__(self) -> str:
        place = f", at {self.line}" if self.line else ""
        return f"{self.label}{place}. {self.evidence}"


@dataclass(frozen=True)
class _Point:
    """The program as the pass ``name`` of this ``stage`` left it."""

    name: str
    stage: str
    text: str
    partitioned: bool


def _stage_of(pipeline: str, name: str, partitioned: bool) -> tuple[str, str]:
    """The stage of a pass, and its name. XLA's partitioner runs a pipeline of its own."""
    if name in _PROPAGATORS:
        return PROPAGATION, name
    if name == "spmd-partitioning" or pipeline == "spmd-cleanup":
        return PARTITIONER, "spmd-partitioning"
    if pipeline == "sdy-export-pipeline":
        return PARTITIONER, name
    return LATER_PASS if partitioned else EARLIER_PASS, name


def _points(snapshots: Sequence[Snapshot]) -> list[_Point]:
    """One for each pass that changed the program."""
    if any(each.pipeline == "sdy-export-pipeline" for each in snapshots):
        # XLA only unwraps what Shardy has partitioned.
        snapshots = [each for each in snapshots if "spmd-" not in each.pipeline]
    points: list[_Point] = []
    partitioned = False
    for each in snapshots:
        stage, name = _stage_of(each.pipeline, each.after, partitioned)
        partitioned |= name in _SPLITTERS
        if each.text and (each.after != "pipeline-start" or name in _SPLITTERS):
            if points and points[-1].name == name == "spmd-partitioning":
                points.pop()
            points.append(_Point(name, stage, each.text, partitioned))
    return points


def _before_partitioning(snapshots: Sequence[Snapshot]) -> str:
    text = ""
    for each in snapshots:
        text = each.text or text
        if each.before == "spmd-partitioning" or each.pipeline == "sdy-export-pipeline":
            return text
    return ""


def hlo_before_partitioning(session: Session, module: Module) -> str:
    """What the partitioner gets; empty if the compiler does not get so far."""
    return _before_partitioning(compiled_with_snapshots(session, module)[1])


def _source_line(reply: Message) -> str:
    found = _SOURCE_LINE.search(f"{reply.get('message')}\n{reply.get('log')}")
    return found[1] if found else ""


def _blame_compilation(reply: Message, snapshots: Sequence[Snapshot]) -> Blame:
    if not snapshots:
        return Blame(LOWERING, "XLA does not accept the module: it fails before any pass.")
    message, points, last = str(reply.get("message")), _points(snapshots), snapshots[-1]
    later = [each for each in points if each.partitioned]
    if "verifier" in message and later and last.pipeline != "sdy-export-pipeline":
        # The verifier does not run after every pass, so find the one that made the instruction.
        guilty = later[-1]
        if bad := _INSTRUCTION.search(message):
            sign = re.compile(rf"= {re.escape(bad[1])}\S* {bad[2]}\(")
            guilty = next((each for each in later if sign.search(each.text)), later[0])
        evidence = f"The verifier refuses an instruction that first appears after {guilty.name}."
        return Blame(guilty.stage, evidence, guilty.name)
    if "verifier" in message and not points:
        return Blame(LOWERING, "XLA's verifier refuses the module before any pass has changed it.")
    if last.before == "pipeline-end":
        evidence = f"Compilation fails after the pipeline {last.pipeline}, outside any HLO pass."
        stage, name = _stage_of(last.pipeline, "code generation", bool(later))
        return Blame(stage if later else UNKNOWN, evidence, name if later else "")
    stage, name = _stage_of(last.pipeline, last.before, bool(later))
    return Blame(
        stage, f"Compilation ends while the pass {name} is running.", name, _source_line(reply)
    )


def whole_value(output: ExpectedOutput) -> Array:
    """An output's right value, wherever it lies."""
    return np.asarray(output.value) if isinstance(output.value, dict) else whole(output.value)


def is_pending(output: ExpectedOutput) -> bool:
    """Whether the devices hold terms of the value, and not blocks of it."""
    return isinstance(output.value, rs.ShardedArray) and bool(output.value.layout.reduction)


class _Bisection:
    """Finds the first pass after which a module's result is wrong."""

    def __init__(self, session: Session, module: Module, right: Sequence[ExpectedOutput]) -> None:
        self._session, self._module, self._right = session, module, right
        self._shards = self._run(module)  # None if it fails to run
        self._boxes = {(each.output, each.device): each.index for each in self._shards or ()}

    def ran_rightly(self) -> bool:
        return self._shards is not None and self._agrees(self._right, self._shards)

    def _agrees(self, right: Sequence[ExpectedOutput], shards: Sequence[Shard]) -> bool:
        return all(
            judge_shards(output, [each for each in shards if each.output == number]) is PASSED
            for number, output in enumerate(right)
        )

    def _run(self, module: Module) -> Sequence[Shard] | None:
        reply = ask_compiler(self._session, "execute", module=module, dump="", run=True)
        return answer_from_json(reply).shards if reply["type"] == "answer" else None

    def is_right(self, point: _Point) -> bool | None:
        """By the reference interpreter. None if that cannot run it."""
        fields = {"module": self._module, "text": point.text, "partitioned": point.partitioned}
        reply = ask_compiler(self._session, "interpret", **fields)
        if reply["type"] != "answer":
            return None
        shards = answer_from_json(reply).shards
        if point.partitioned:
            claimed = [replace(s, index=self._boxes.get((s.output, s.device))) for s in shards]
            return self._agrees(self._right, claimed) if self._boxes else None
        # Every partition has the whole of every output. One with a pending sum may be stacked.
        wholes = [replace(s, index=tuple((0, n) for n in s.data.shape)) for s in shards]
        if self._agrees(self._values(), wholes):
            return True
        return None if any(map(is_pending, self._right)) else False

    def _values(self) -> list[ExpectedOutput]:
        """The right outputs, wherever they lie."""
        return [replace(each, value=whole_value(each)) for each in self._right]

    def _cures(self, name: str) -> bool:
        shards = self._run(_without_pass(self._module, name))
        return shards is not None and self._agrees(self._right, shards)

    def blame(self, points: list[_Point], verdict: str) -> Blame:
        if self._shards is None:
            evidence = "The module compiles, and fails when it runs."
            return Blame(RUN_TIME, evidence, shown=verdict != Verdict.WRONG)
        if self.ran_rightly():
            return Blame(RUN_TIME, _HOW_JAX_CALLS_IT)
        if self._agrees(self._values(), self._shards):
            stage = PROPAGATION if len(self._module.devices) > 1 else LOWERING
            return Blame(
                stage, "The values are right, but the result's sharding is not.", shown=True
            )
        start = _Point("lowering", LOWERING, self._module.text, False)
        return replace(self._search([start, *points]), shown=verdict == Verdict.WRONG)

    def _search(self, points: list[_Point]) -> Blame:
        # Invariant: the program is right at `good` and wrong at `bad`, where the run comes last.
        good, bad = -1, len(points)
        untried = list(range(len(points)))
        while untried := [at for at in untried if good < at < bad]:
            likely = [at for at in untried if points[at].stage in (LOWERING, PARTITIONER)]
            choices = likely or untried
            at = choices[0 if good < 0 else len(choices) // 2]
            untried.remove(at)
            is_right = self.is_right(points[at])
            good, bad = (at, bad) if is_right else (good, bad if is_right is None else at)
        suspects = points[good + 1 : bad + 1]
        reference = "Under StableHLO's reference interpreter, the program is"
        if bad == 0:
            return Blame(LOWERING, f"{reference} wrong as JAX lowers it, before XLA sees it.")
        if good < 0:
            return Blame(UNKNOWN, "The reference interpreter cannot run the module.")
        splitting = [each for each in suspects if each.stage == PARTITIONER]
        if bad < len(points) and (len(suspects) == 1 or points[bad] in splitting):
            guilty = points[bad]
            evidence = f"{reference} right after {points[good].name} and wrong after {guilty.name}."
            if "unreduced=" in self._module.text:  # which the interpreter takes for mere marks
                evidence += " It marks values as unreduced, so the marks may be at fault instead."
            cured = guilty.stage == LATER_PASS and self._cures(guilty.name)
            return Blame(guilty.stage, evidence, guilty.name, disabling_cures=cured)
        for name in dict.fromkeys(each.name for each in suspects if each.stage == LATER_PASS):
            if self._cures(name):
                evidence = f"{reference} right after {points[good].name}, and the result is"
                evidence += f" right if {name} is disabled."
                return Blame(LATER_PASS, evidence, name, disabling_cures=True)
        if bad < len(points) or splitting or not points[good].partitioned:
            evidence = f"{reference} right after {points[good].name}"
            return Blame(UNKNOWN, f"{evidence}, and it cannot run what the next pass leaves.")
        rest = "and disabling a later pass cures nothing" if suspects else "the last to change it"
        return Blame(RUN_TIME, f"{reference} still right after {points[good].name}, {rest}.")


def _without_pass(module: Module, name: str) -> Module:
    return replace(module, options={**module.options, "xla_disable_hlo_passes": name})


def blame_module(
    session: Session, module: Module, right: Sequence[ExpectedOutput], verdict: str
) -> Blame:
    """The guilty stage of a module that should give ``right``, and has failed with ``verdict``."""
    reply, snapshots = compiled_with_snapshots(session, module)
    if reply["type"] == "answer":
        blame = _Bisection(session, module, right).blame(_points(snapshots), verdict)
    else:
        blame = replace(_blame_compilation(reply, snapshots), shown=verdict != Verdict.WRONG)
    return replace(blame, module=module.text, hlo=_before_partitioning(snapshots))


def _failing_call(session: Session, case: Case, seen: Outcome) -> Expectation | None:
    """One jitted call of the case, with nothing donated or kept, that fails as the case did."""
    for call in range(case.outline.calls):
        with contextlib.suppress(InvalidCase):
            single = expect(case.plain_call(call).replace(jit=True))
            outcome = seen if single.case == case else session.run(single)
            if (outcome.verdict, outcome.signature) == (seen.verdict, seen.signature):
                return single
    return None


def blame_case(session: Session, expectation: Expectation, seen: Outcome) -> Blame | None:
    """The guilty stage of a failure. None if the backend does not compile to StableHLO."""
    if FEATURE not in session.description.features:
        return None
    if seen.verdict is Verdict.TIMEOUT:
        return Blame(UNKNOWN, "A hang is not looked into.")
    single = _failing_call(session, expectation.case, seen)
    if single is None and expectation.case.jit:
        return Blame(RUN_TIME, "No one call fails alone: it takes a donation, or several calls.")
    if single is None:
        return Blame(UNKNOWN, "It fails only outside jit, where no one module is compiled.")
    module = lowered(session, single.case.question)
    if not isinstance(module, Module):
        return Blame(LOWERING, "JAX fails while it traces or lowers the program, before XLA runs.")
    if seen.verdict is Verdict.ACCEPTED:
        return Blame(LOWERING, _NOT_REFUSED, module=module.text)
    return blame_module(session, module, single.outputs, seen.verdict)


def recorded_blame(session: Session, expectation: Expectation, stage: str) -> Blame | None:
    """A case's module, beside a ``stage`` that is on record or else empty. Nothing is compiled."""
    module = lowered(session, expectation.case.question) if expectation.case.jit else None
    text = module.text if isinstance(module, Module) else ""
    return (
        Blame(stage, "As recorded for the known failure.", module=text) if text or stage else None
    )
