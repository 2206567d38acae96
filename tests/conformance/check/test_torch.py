import os
import subprocess
import sys
from pathlib import Path

import pytest

from command import TESTS
from refshard_backends import Options
from refshard_conformance import Launch, load_known_failures
from refshard_conformance._check.checking import _examine
from refshard_conformance._check.culprit import Explainer
from refshard_conformance._check.targets import launch_for, parse_target
from refshard_conformance._run.remote import Remote
from refshard_conformance._workers.session import Session

PROGRAMS = TESTS / "programs"


@pytest.fixture(scope="module")
def checked(interpreter):
    """Checks a program by its name, on one warm group of ranks."""
    launch = Launch("torch", interpreter("torch-2.16"), Options(devices=2), timeout=120)
    explainer = Explainer(launch, load_known_failures())
    with Session(launch) as session:

        def check(name, file="torch_defects.py"):
            subject = Remote.in_session(session, parse_target(f"{PROGRAMS / file}:{name}"))
            return _examine(name, subject, session.description, explainer)

        yield check


@pytest.mark.environments
@pytest.mark.parametrize(
    "name", ["tp_adam", "tp_bfloat16", "batches_from_each_rank", "fsdp_bfloat16"]
)
def test_a_correct_program_raises_no_alarm(checked, name):
    """`make survey` runs the others."""
    report = checked(name, "torch_correct.py")
    assert (report.verdict, report.ruling.notes) == ("agrees", ()), report
    assert any(each.path.endswith(".grad") for each in report.ruling.outputs)


@pytest.mark.environments
@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("small_error_beside_bfloat16", "torch-mean-loss-uneven"),
        ("logged_on_one_rank", "torch-mean-loss-uneven"),
        ("lost_write", "torch-write-through-view-lost"),
        ("uneven_local_map", "torch-local-map-uneven"),
    ],
)
def test_a_defect_is_found_at_its_line(checked, name, known):
    report = checked(name)
    assert report.verdict == "differs"
    assert report.culprit.source.endswith("# culprit")
    assert report.known.name == known


@pytest.mark.environments
def test_an_op_that_fails_on_one_rank_alone_is_found_at_its_line(checked):
    report = checked("failing_op")
    assert (report.verdict, report.ruling.outcome.verdict) == ("differs", "error")
    assert report.culprit.source.endswith("# culprit")


@pytest.mark.environments
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("missing_all_reduce", "float32"), ("other_inputs_on_each_rank", "bfloat16")],
)
def test_replicas_that_disagree_are_the_programs_own_slip(checked, name, dtype):
    report = checked(name)
    assert report.ruling.outputs[0].dtype == dtype
    assert (report.verdict, report.known) == ("differs", None)
    assert report.culprit.source.endswith("# culprit")
    assert "all_reduce" in report.culprit.slip


@pytest.mark.environments
def test_a_reference_finds_the_users_own_slip(checked):
    report = checked("mean_for_sum")
    assert (report.verdict, report.ruling.against) == ("differs", "reference")


@pytest.mark.environments
@pytest.mark.parametrize(
    ("name", "says"),
    [("on_own_shards", "own shard"), ("dropout", "random"), ("not_sharded", "nothing in the")],
)
def test_what_cannot_be_decided_is_said(checked, name, says):
    report = checked(name)
    assert report.verdict == "undecided"
    assert says in report.summary


@pytest.mark.environments
def test_a_mean_over_an_uneven_batch_gets_a_script_and_a_workaround(checked, interpreter, tmp_path):
    report = checked("uneven_last_batch")
    assert report.culprit.source.endswith("# culprit")
    assert report.known.name == "torch-mean-loss-uneven"
    assert "Replicate()" in report.culprit.workaround
    python, script = interpreter("torch-2.16"), tmp_path / "culprit.py"
    script.write_text(report.culprit.script)
    alone = subprocess.run([python, script], capture_output=True, text=True)
    assert (alone.returncode, "WRONG" in alone.stdout) == (1, True), alone.stderr


@pytest.mark.environments
def test_check_in_a_users_own_distributed_test(interpreter, tmp_path):
    python, test = interpreter("torch"), Path(__file__).with_name("torch_in_process.py")
    ours = os.pathsep.join([str(PROGRAMS), *(x for x in sys.path if "python3" not in Path(x).name)])
    environment = {**os.environ, "PYTHONPATH": ours}  # it lends the suite and what that needs
    done = subprocess.run(
        [python, test, tmp_path / "store"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("F.mse_loss(predicted, y)") == 2


def test_a_program_gets_as_many_ranks_as_its_mesh_has(tmp_path):
    (tmp_path / "train.py").write_text('import torch\nm = init_device_mesh("cpu", (2, 3))\n')
    target = parse_target(f"{tmp_path}/train.py:build")
    launch = launch_for(target, Launch())
    assert (launch.backend, launch.options.devices) == ("torch", 6)
    assert launch_for(target, Launch(options=Options(devices=2))).options.devices == 2
