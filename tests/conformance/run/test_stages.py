"""The guilty stage, the module and the report, on real defects of the installed JAX."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from command import refshard
from refshard_cli._replay import _named
from refshard_conformance import Launch, Verdict, load_known_failures
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._judge.known import witness_of
from refshard_conformance._run.checker import Checker
from refshard_conformance._run.issue import culprit_issue, issue_of
from refshard_conformance._run.stage import _Bisection, _Point, _points, blame_case
from refshard_conformance._workers.compiler import compiled_with_snapshots, lowered
from refshard_conformance._workers.session import Session

KNOWN = {entry.name: entry for entry in load_known_failures()}
ADD = "c/x=2/s32[4]@P(x);s32[4]@P(_)/add(v0,v1)/jit,out=P(_)"


@pytest.fixture(scope="module")
def session():
    with Session(Launch("jax")) as started:
        yield started


def failure(session, name):
    entry = KNOWN[name]
    if not entry.holds_for(session.description):
        pytest.skip("this release does not have the defect")
    expectation = witness_of(entry)
    result = Checker(session, [entry]).check(expectation, recheck=False)
    return expectation, result, blame_case(session, expectation, result.outcome)


def run_script(report, tmp_path, python=sys.executable):
    script = re.search(r"```python\n(.*?)```", report, re.S)[1]
    (tmp_path / "script.py").write_text(script)
    return script, subprocess.run([python, tmp_path / "script.py"], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("jax-ppermute-axis-order", "lowering"),
        ("jax-update-slice-not-clamped", "partitioner"),
        ("jax-pad-negative-verifier", "partitioner"),
        ("jax-dynamic-slice-not-clamped", "later pass: algsimp"),
        ("jax-pmax-drops-nan", "run time"),
    ],
)
def test_a_defect_of_each_stage_is_put_down_to_it(session, name, label):
    _, _, blame = failure(session, name)
    assert (blame.label, blame.shown) == (label, True)
    assert KNOWN[name].stage == label
    assert "sdy.mesh" in blame.module
    assert not re.search(r"\.py|refshard|metadata=", blame.module + blame.hlo)


def test_an_abort_keeps_its_line_and_its_stack(session):
    expectation, result, blame = failure(session, "jax-pad-negative-interior-abort")
    assert blame.label == "partitioner"
    assert re.fullmatch(r"spmd_partitioner\.cc:\d+", blame.line)
    assert " pad(" in blame.hlo
    report = issue_of(session, expectation, result, blame)
    assert blame.line in report.partition("<summary>Log")[2]
    assert "HandlePad" in report


@pytest.mark.parametrize(
    "case",
    [
        "c/x=2,y=2@3,1,0,2/bf16[4,4]@P(x,y)/transpose(v0,permutation=(1,0))/jit,out=P(y,x)",
        "c/x=2,y=2/c64[4,4]@P(x,y)/roll(v0,axis=0,shift=1);reduce_sum(v1,axes=(1))/jit,out=P(y)",
        "c/x=4/s8[4,4]@P(x,_)/fori_loop(v0,body={roll(v1,axis=0,shift=1)},count=2)/jit,out=P(_,x)",
        "c/x=2,y=2/s32[16]@P((y,x))/shard_map(v0,body={psum_scatter(v0,axes=(y),tiled=true);"
        "all_to_all(v1,axes=(x),concat_axis=0,split_axis=0,tiled=true)},"
        "in_specs=(P((y,x))),out_spec=P((x,y)))/jit,out=P(x)",
    ],
)
def test_the_interpreter_blames_no_pass_of_a_right_program(session, case):
    expectation = expect(parse_id(case))
    module = lowered(session, expectation.case.question)
    bisection = _Bisection(session, module, expectation.outputs)
    assert bisection.ran_rightly()
    points = [_Point("lowering", "", module.text, False)]
    points += _points(compiled_with_snapshots(session, module)[1])
    verdicts = {each.name: bisection.is_right(each) for each in points}
    assert verdicts["lowering"] is verdicts["spmd-partitioning"] is True
    assert False not in verdicts.values()


def test_a_report_has_a_short_script_that_fails_and_a_workaround_that_works(session, tmp_path):
    expectation, result, blame = failure(session, "jax-dynamic-slice-not-clamped")
    report = issue_of(session, expectation, result, blame, list(KNOWN.values()))
    for part in (session.description.version, "stablehlo.dynamic_slice", "Later pass: algsimp"):
        assert part in report
    script, done = run_script(report, tmp_path)
    assert len([line for line in script.splitlines() if line]) <= 20
    assert "one device: [2 3]" in done.stdout
    assert "AssertionError" in done.stderr

    flags = re.search(r"`XLA_FLAGS=(.*?)`", report)[1]
    cured = f"```python\nimport os\nos.environ['XLA_FLAGS'] = {flags!r}\n{script}```"
    assert run_script(cured, tmp_path)[1].returncode == 0


def test_a_culprit_that_is_no_case_gets_its_stage_too(session):
    expectation = witness_of(KNOWN["jax-update-slice-not-clamped"])
    report = culprit_issue(
        session,
        title="Wrong\nupdate",
        script="print('```')",
        right="-5",
        seen="16",
        module=lowered(session, expectation.case.question),
        expected=[np.array([*range(1, 16), -5], np.int32)],
    )
    assert report.startswith("# Wrong update\n")
    assert "````python\nprint('```')\n````" in report
    assert "\nPartitioner. " in report


@pytest.mark.slow
def test_xla_flags_reach_the_report_the_replay_command_and_the_script(tmp_path):
    flags = "--xla_disable_hlo_passes=algsimp,dce --xla_cpu_enable_fast_min_max=true"
    environment = {"XLA_FLAGS": flags, "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    files = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    witness = KNOWN["jax-update-slice-not-clamped"].witness
    done = refshard("conform", "--select", witness, "--no-shipped-failures", *files, **environment)
    assert f"XLA_FLAGS='{flags}' refshard replay " in done.stdout
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["backend"]["environment"] == {"XLA_FLAGS": flags}
    page = (tmp_path / "r.html").read_text()
    assert re.search(r"os\.environ\[.{1,5}XLA_FLAGS.*fast_min_max", page)
    assert "<dt>stage</dt><dd><b>partitioner</b>" in page
    assert "stablehlo.dynamic_update_slice" in page


def test_replay_prints_hlo_with_shardings_and_no_collective():
    done = refshard("replay", ADD, "--hlo")
    assert done.stdout.startswith("HloModule")
    assert "sharding={" in done.stdout
    assert not re.search(r"all-gather|\.py", done.stdout)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stablehlo", "--backend", "reference"], "does not compile to StableHLO"),
        (["--issue", "--backend", "reference"], "there is nothing to report"),
        (["--hlo", "--issue"], "not both"),
        (["--backend", "shardy"], "needs jaxlib 0.12.1"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_printed_is_refused_in_one_line(flags, message):
    done = refshard("replay", ADD, *flags)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_renamed_defect_keeps_its_old_name():
    entry = replace(KNOWN["jax-pmax-drops-nan"], former_names=("jax-old-name",))
    assert _named("jax-old-name", [entry]) is entry


@pytest.mark.environments
def test_shardy_partitions_with_its_own_passes(interpreter, tmp_path):
    python = interpreter("jax-0.12.1")
    with Session(Launch("shardy", python)) as session:
        # XLA's partitioner fails this one.
        assert session.run(witness_of(KNOWN["jax-rotations-verifier"])).verdict is Verdict.PASS
        expectation, result, blame = failure(session, "shardy-collective-of-empty")
        assert blame.label == KNOWN["shardy-collective-of-empty"].stage
        report = issue_of(session, expectation, result, blame)
    assert "all_gather_dim" in run_script(report, tmp_path, python)[1].stderr


@pytest.mark.environments
def test_the_enzyme_setting_is_declared_only_where_the_release_has_it(interpreter, tmp_path):
    with Session(Launch("jax", interpreter("jax-0.6.2"))) as session:
        assert "enzyme_comms_opt" not in session.description.settings
    python = interpreter("jax-0.12.1")
    with Session(Launch("jax", python)) as session:
        expectation, result, blame = failure(session, "jax-enzyme-update-slice")
        report = issue_of(session, expectation, result, blame)
    assert "The result is right with enzyme_comms_opt set to off." in report
    assert "AssertionError" in run_script(report, tmp_path, python)[1].stderr


@pytest.mark.environments
def test_a_report_for_torch_has_what_applies(interpreter):
    flags = ["--backend", "torch", "--python", interpreter("torch"), "--devices", "4"]
    done = refshard("replay", "torch-mesh-rank-order", "--issue", *flags)
    assert "import torch" in done.stdout
    assert "## Right and seen" in done.stdout
    assert "## Module" not in done.stdout
