"""What a hunt adds to its findings: the guilty stage, a report, and grouping by the stage."""

import json

import pytest

from refshard_conformance import Finding, Launch, Outcome, Result, Verdict, hunt
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._hunt.causes import Cause
from refshard_conformance._hunt.generator import Generator
from refshard_conformance._run.stage import Blame

# jax-dynamic-slice-not-clamped, which this hunt is not told of.
CASE = (
    "hunt/x=2/s32[3]@P(_);s32[]:(9)@P()/"
    "dynamic_slice(v0,v1,slice_sizes=(2),start_indices=(none))/jit,out=P(x)"
)


def test_a_new_finding_has_its_stage_its_module_and_a_report(monkeypatch, tmp_path):
    monkeypatch.setattr(Generator, "case", lambda self, number: expect(parse_id(CASE)))
    hunt(Launch("jax"), cases=1, jobs=1, out=tmp_path, known=[])
    (saved,) = json.loads((tmp_path / "findings.json").read_text())
    assert saved["stage"] == "later pass: algsimp"
    assert "stablehlo.dynamic_slice" in (tmp_path / saved["issue"]).read_text()
    assert [each.name for each in tmp_path.glob("*.md")] == [saved["issue"]]
    page = (tmp_path / "report.html").read_text()
    assert "<b>later pass: algsimp</b>" in page
    assert "StableHLO, with its shardings" in page


def cause(op, message, blame):
    expectation = expect(parse_id(f"hunt/x=2/f32[2]@P(x)/{op}(v0)/jit"))
    result = Result(expectation.case.id, Outcome(Verdict.CRASH, message))
    finding = Finding(result, (op,), None, result.id, 0, blame=blame)
    return Cause(None, expectation, finding, expectation.features)


@pytest.mark.parametrize(
    ("op", "message", "blame", "same"),
    [
        ("abs", "SIGABRT: other words", Blame("partitioner", "", line="a.cc:1"), True),
        ("neg", "SIGABRT: words", Blame("partitioner", "", line="a.cc:2"), False),
        ("neg", "SIGABRT: words", Blame("later pass", "", "algsimp"), False),
        ("neg", "SIGABRT: words", Blame("unknown", ""), True),
    ],
)
def test_the_stage_overrules_what_a_failure_looks_like(op, message, blame, same):
    first = cause("neg", "SIGABRT: words", Blame("partitioner", "", line="a.cc:1"))
    assert first.is_same_as(cause(op, message, blame)) is same
