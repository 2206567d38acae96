"""Further calls, donated inputs and kept inputs, from the id to the verdict."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from refshard_backends import Options
from refshard_backends._protocol.wire import encode, question_from_json
from refshard_conformance import Launch, SetupError, Verdict
from refshard_conformance._case.errors import MalformedCase
from refshard_conformance._case.features import SETTINGS
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._expect.reference import ReferenceBackend
from refshard_conformance._expect.values import whole
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import expect_id
from refshard_conformance._judge.judge import judge_answer
from refshard_conformance._run.script import complete_script
from refshard_conformance._workers.session import Session

ID = "c/x=2/s32[2]:(1,2)+(3,4)@P(x):donated;s32[2]:(10,20)@P(x):kept/add(v0,v1)/jit,out=P(x)"
REFERENCE = ReferenceBackend(Options())


def test_the_id_and_the_wire_keep_every_call():
    case = parse_id(ID)
    assert case.id == ID
    assert question_from_json(json.loads(encode({"q": case.question}))["q"]) == case.question
    assert case.only_calls(1).id == ID.replace("(1,2)+", "")


def test_each_call_reports_its_outputs_and_then_what_it_kept():
    expectation = expect(parse_id(ID))
    values = [whole(each.value).tolist() for each in expectation.outputs]
    assert values == [[11, 22], [10, 20], [13, 24], [10, 20]]
    assert {"program:calls", "program:donation"} <= expectation.needs


def test_a_second_call_that_repeats_the_first_is_wrong():
    expectation = expect(parse_id(ID))
    question = expectation.case.question
    assert judge_answer(expectation, REFERENCE.run(question)).verdict is Verdict.PASS
    stale = [replace(x, later=(x.value,)) for x in question.inputs]
    outcome = judge_answer(expectation, REFERENCE.run(replace(question, inputs=tuple(stale))))
    assert outcome.verdict is Verdict.WRONG


@pytest.mark.parametrize(
    "inputs",
    ["f32[2]:small+ties;f32[2]:small+ties+wide", "f32[2]:kept", "f32[2]@P(x):donated:kept"],
)
def test_calls_that_make_no_sense_are_malformed(inputs):
    with pytest.raises(MalformedCase):
        expect(parse_id(f"c/x=2/{inputs}//jit"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("ot=P(nosuch),partitoner=gspmd", "no option 'ot'"),
        ("partitoner=gspmd", "no option 'partitoner'"),
        ("partitioner=gsmpd", "one of gspmd, shardy"),
        ("out=P(x),out=P()", "out only once"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, words):
    with pytest.raises(SetupError, match=words):
        expect_id(f"c/x=2/f32[4]@P(x)//jit,{options}", Target())


def test_settings_of_this_backend_or_a_built_in_one_are_taken():
    target = Target(settings={"mine": ("a", "b")})
    assert expect_id("c/x=2/f32[4]@P(x)//jit,mine=b,partitioner=gspmd", target).outputs


def test_jax_makes_the_calls_and_so_does_its_script(tmp_path):
    expectation = expect(parse_id(ID))
    with Session(Launch("jax", options=Options(devices=2))) as session:
        assert set(session.description.settings["partitioner"]) <= set(SETTINGS["partitioner"])
        assert session.run(expectation).verdict is Verdict.PASS
        script = complete_script(expectation, session.script(expectation.case.question))
    assert script.count("jax.jit(") == 1
    assert "donate_argnums=(0,)" in script
    (tmp_path / "case.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "case.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(": right")) == (0, 8), done.stderr
