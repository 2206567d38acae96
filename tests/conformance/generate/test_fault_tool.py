"""The tool that plants faults in bulk: it counts a catch only where there is one."""

from dataclasses import replace

import pytest

from planted import REFERENCE, quick_cases
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._judge.controls import unsharded
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.records import Record
from tools.faults.measure import missed_by
from tools.faults.steps import faults_of

BACKEND = REFERENCE.describe()
NEGATIVE = "c/x=2/f32[4]:negative@P(x)/reduce_max(v0,axes=(0))/jit,out=P()"


def is_caught(fault, cases, *excuses):
    return not missed_by(cases, [fault], *excuses)


@pytest.mark.parametrize("step", ["cumsum", "all_gather"])
def test_quick_catches_every_fault_of(step):
    cases, faults = quick_cases(step if step == "all_gather" else f"op-{step}"), [*faults_of(step)]
    assert len(faults) > 15
    assert [each.name for each in missed_by(cases, faults, BACKEND, [])] == []


def test_a_fault_shows_only_when_sharded_and_set_off_and_not_excused():
    (fault,) = (each for each in faults_of("reduce_max") if "zero-joins" in each.name)
    case = parse_id(NEGATIVE)
    assert is_caught(fault, [expect(case)], BACKEND, [])
    assert not is_caught(fault, [expect(unsharded(case))], BACKEND, [])
    assert not is_caught(fault, [expect(parse_id(NEGATIVE.replace(":negative", "")))], BACKEND, [])
    entry = KnownFailure("max", "reference", "why", NEGATIVE, ("wrong",), ("op:reduce_max",), ".")
    assert not is_caught(fault, [expect(case)], BACKEND, [entry])
    passes, fails = (
        Record.of(BACKEND, ["max"], [], [case]),
        Record.of(BACKEND, ["max"], [("max", case, "")], []),
    )
    assert is_caught(fault, [expect(case)], BACKEND, [entry], [passes])
    assert not is_caught(fault, [expect(case)], BACKEND, [], [fails])
    assert is_caught(fault, [expect(case)], BACKEND, [replace(entry, features=("op:pad",))])
