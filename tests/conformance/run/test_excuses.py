"""A known failure excuses its own defect, and no other."""

import dataclasses

import pytest

from command import TESTS
from refshard_conformance import KnownFailure, Launch, conform, load_known_failures
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._judge import known as known_module
from refshard_conformance._judge.records import Record
from refshard_conformance._run import checker
from refshard_conformance._run.checker import Checker
from refshard_conformance._run.excuses import Excuses
from refshard_conformance._workers.session import Session
from tools.records import record_of, steady_failures

CONVOLUTION = (
    "conv_general_dilated(v0,v1,batch_group_count=1,dimension_numbers=((0,1,2),(0,1,2),(0,1,2)),"
    "feature_group_count=2,lhs_dilation=({}),padding=({}),rhs_dilation=(1),window_strides=(1))"
)
GROUPED = "c/x=2/f32[4,4,2]@P(x,_,_);f32[4,2,1]@P(_,_,_)/{}/jit,out=P(x,_,_)"
SHIFT = "pad(v{},padding_config=((1,-1,0)),padding_value=0)"
PLANTED = [
    GROUPED.format(CONVOLUTION.format(1, "(0,0)")),
    GROUPED.format(CONVOLUTION.format(2, "(1,1)")),
    "c/x=2/f32[4,2]@P(x,_);s32[2]:(1,0)@P(_);f32[]@P()/"
    "scatter_add(v0,v1,v2,dimension_numbers=((),(0,1),(0,1),(),()),mode=drop)/jit,out=P(x,_)",
    "c/x=2/f32[4,3]@P(x,_)/pad(v0,padding_config=((0,0,0),(2,0,1)),padding_value=0)/jit,out=P(x,_)",
    f"c/x=2/f32[4]@P(x)/{SHIFT.format(0)};cumsum(v0,axis=0,reverse=false)/jit,out=P(x)",
    f"c/x=2/f32[4]@P(x)/cumsum(v0,axis=0,reverse=false);{SHIFT.format(1)}/jit,out=P(x)",
    f"c/x=2/f32[4]@P(_)/{SHIFT.format(0)};cumsum(v1,axis=0,reverse=false)/jit,out=P(x)",
]
TRUE_DEFECTS = {
    f"c/x=2/f32[6]@P(_)/{SHIFT.format(0)};neg(v1)/jit,out=P(x)": "jax-pad-shift-ignored",
    "c/x=2/f32[4]:(1,2,nan,3)@P(x)/reduce_min(v0,axes=(0))/jit,out=P()": "jax-extreme-loses-nan",
}


@pytest.fixture(autouse=True)
def _beside_the_backends(monkeypatch):
    monkeypatch.chdir(TESTS)


def test_faults_beside_known_defects_of_jax_are_new_with_and_without_a_record():
    known = load_known_failures()
    with Session(Launch("disguised_jax:Planted")) as session:
        cases = [expect(parse_id(each)) for each in PLANTED]
        record = Record.of(
            session.description, [e.name for e in known], [], [e.case for e in cases]
        )
        for records in ([], [record]):
            checking = Checker(session, known, records)
            for case in cases:
                result = checking.check(case, recheck=False)
                # The entry for a shift leaves out split operands, so these fit no pattern at all.
                fits_none = result.id.startswith("c/x=2/f32[4]@P(x)/")
                assert bool(checking.looks_like(case, result.outcome)) != fits_none, result.id
                assert (result.verdict, result.known_as) == ("wrong", None), result.id
            for case_id, name in TRUE_DEFECTS.items():
                result = checking.check(expect(parse_id(case_id)), recheck=False)
                assert (result.known_as, result.by_pattern) == (name, True)


def reversal(length):
    return f"c/x=2/f32[{length}]@P(x)/rev(v0,dimensions=(0))/jit,out=P(x)"


ENTRY = KnownFailure(
    *("toy-rev", "toy", "Reversal is wrong.", reversal(2), ("wrong",), ("op:rev",), "^values"),
    kind="silent",
    title="`x[::-1]`",
    schema=2,
)
LAUNCH = Launch("disguised:Release")


@pytest.mark.slow
def test_a_release_is_held_to_the_nearest_records(monkeypatch):
    records = []
    for module in (checker, known_module):
        monkeypatch.setattr(module, "shipped_records", lambda: records)
    monkeypatch.setattr(checker, "_RECHECKS", 0)

    def run(release, wrong, worse="", entry=ENTRY, lengths=(2, 4, 6), **options):
        for name, value in {"RELEASE": release, "WRONG_LENGTHS": wrong, "WORSE": worse}.items():
            monkeypatch.setenv(name, value)
        return conform(LAUNCH, select=list(map(reversal, lengths)), known=[entry], **options)

    def excuses(report):
        return [r.known_as and ("pattern" if r.by_pattern else "record") for r in report.results]

    for release, wrong in (("1.0", "2"), ("2.0", "2 4")):
        report = run(release, wrong, records=False)
        records.append(record_of(report, steady_failures(LAUNCH, report)))

    assert excuses(run("1.0", "2 4 8", lengths=(2, 4, 8))) == ["record", None, "pattern"]
    assert excuses(run("3.0", "2 4 6")) == ["record", "record", None]
    # The two records differ on length 4 alone, so only there may a release between them be new.
    assert excuses(run("1.5", "2 4 6", worse="yes")) == [None, "pattern", None]
    schema_1 = dataclasses.replace(ENTRY, schema=1)
    assert excuses(run("1.0", "2 4 6", entry=schema_1)) == ["pattern"] * 3

    mended, patched = run("3.0", ""), run("2.0", "")
    assert (mended.fixed, mended.stale, mended.exit_status) == (("toy-rev",), (), 0)
    assert (patched.fixed, patched.stale, patched.exit_status) == ((), ("toy-rev",), 1)


def test_taking_out_a_trigger_always_changes_the_case():
    body = "body={v0|rev(v0,dimensions=(0));neg(v0)|v1,v2},in_specs=(P(x)),out_specs=(P(x),P(x))"
    whole = expect(parse_id(f"c/x=2/f32[4]@P(x)/shard_map(v0,{body}):2;neg(v2)/jit"))
    with Session(Launch("reference")) as session:
        (rest,) = Excuses(session, [ENTRY], [])._without_trigger(ENTRY, whole)
    assert [step.op for step in rest.steps] == ["neg"]
