"""`refshard check`, as a user runs it."""

import json
import subprocess
import sys
import textwrap

import pytest

from command import TESTS, refshard
from refshard_conformance import Launch, check_target

DEFECTS = TESTS / "programs" / "defects.py"


def line_with(marker):
    lines = DEFECTS.read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {marker}"))


def checked(folder, target, *flags):
    done = refshard("check", target, "--json", folder / "check.json", *flags)
    assert "Traceback" not in done.stderr
    return done, json.loads((folder / "check.json").read_text())


@pytest.mark.slow
def test_a_defect_in_the_gradient_of_a_scan_is_explained(tmp_path):
    page, script = tmp_path / "check.html", tmp_path / "culprit.py"
    target = f"{DEFECTS}:max_pool_gradient_in_scan"
    done, report = checked(tmp_path, target, "--html", page, "--script", script)
    assert (done.returncode, report["schema"], report["verdict"]) == (1, 1, "differs")
    assert report["known_as"] == "jax-select-and-scatter-stride-1"
    assert [each["verdict"] for each in report["outputs"]] == ["agrees", "differs"]
    culprit = report["culprit"]
    place = "select_and_scatter_add", str(DEFECTS), line_with("pool")
    assert (culprit["op"], culprit["file"], culprit["line"]) == place
    assert culprit["within"] == "the gradient, in turn 1 of a scan"
    assert "with_sharding_constraint" in culprit["workaround"]
    assert culprit["case"] in done.stdout
    assert "running sharded" in done.stderr
    assert "lax.reduce_window(h, -jnp.inf" in page.read_text()
    alone = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (alone.returncode, "WRONG" in alone.stdout) == (1, True)


@pytest.mark.slow
def test_an_abort_is_a_finding_with_a_line(tmp_path):
    done, report = checked(tmp_path, f"{DEFECTS}:abort")
    assert (done.returncode, report["failure"]) == (1, "crash")
    assert (report["culprit"]["op"], report["culprit"]["line"]) == ("pad", line_with("abort"))
    assert report["known_as"] == "jax-pad-negative-interior-abort"


@pytest.mark.slow
def test_the_example_prints_what_the_readme_shows():
    readme = (TESTS.parent / "README.md").read_text()
    shown = readme[readme.index("DIFFERS") :].partition("```")[0]
    done = refshard("check", "examples/convnext.py:build", cwd=TESTS.parent)
    pieces = [piece.strip() for line in shown.splitlines() for piece in line.split("...")]
    assert (done.returncode, [piece for piece in pieces if piece not in done.stdout]) == (1, [])


def test_a_module_that_asks_for_its_own_devices_agrees(tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax, numpy as np\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"
        "def build():\n"
        "    print('building')\n"
        "    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2), 'x')\n"
        "    x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P('x')))\n"
        "    return lambda x: x.cumsum(), (x,)\n"
    )
    done = refshard("check", "train:build", "--json", "check.json", cwd=tmp_path)
    report = json.loads((tmp_path / "check.json").read_text())
    assert (done.returncode, report["verdict"], report["culprit"]) == (0, "agrees", None)
    assert (report["backend"]["devices"], report["outputs"][0]["dtype"]) == (2, "float32")


def test_a_program_that_cannot_be_built_is_undecided(tmp_path):
    (tmp_path / "train.py").write_text("def build():\n    return 1 / 0\n")
    done, report = checked(tmp_path, f"{tmp_path}/train.py:build")
    assert (done.returncode, report["verdict"]) == (2, "undecided")
    assert "ZeroDivisionError: division by zero (at " in done.stdout
    assert "train.py:2" in done.stdout


def test_without_a_target_it_shows_an_example_that_agrees(tmp_path):
    done = refshard("check")
    usage, _, program = done.stderr.partition("Example of train.py:\n")
    assert (done.returncode, "refshard check train.py:build" in usage) == (2, True)
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    assert check_target(f"{tmp_path}/train.py:build").verdict == "agrees"


def test_the_timeout_limits_a_run_of_the_program(tmp_path):
    (tmp_path / "train.py").write_text("import time\ndef build():\n    time.sleep(100)\n")
    done = refshard("check", f"{tmp_path}/train.py:build", "--timeout", "1")
    assert done.returncode == 2
    assert " 1 s" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["command.py"], "as in command.py:build"),
        (["absent.py:build"], "there is no file absent.py"),
        (["command.py:build", "--json", "command.py"], "would be overwritten"),
    ],
)
def test_a_bad_target_is_refused(arguments, message):
    done = refshard("check", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("shift_by_updates", "jax-scatter-of-shifted-slice"),
        ("update_with_enzymes_option", "jax-enzyme-update-slice"),
    ],
)
def test_a_defect_that_needs_its_neighbours_or_a_compiler_option_is_known(name, known):
    assert check_target(f"{DEFECTS}:{name}").known_as == known


@pytest.mark.environments
def test_shardys_own_partitioner_is_checked(interpreter, tmp_path):
    (tmp_path / "step.py").write_text(
        "import jax, numpy as np\n"
        "mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), 'x')\n"
        "x = jax.device_put(np.float32([[1, 2], [4, 3]]), jax.NamedSharding(mesh, jax.P('x')))\n"
        "right = lambda: (lambda x: jax.lax.erf(x).var(), (x,))\n"
        "wrong = lambda: (lambda x: jax.lax.top_k(x.T, 1)[0] * 2, (x,))\n"
    )
    launch = Launch("shardy", interpreter("jax-0.12.1"))
    assert check_target(f"{tmp_path}/step.py:right", launch).verdict == "agrees"
    report = check_target(f"{tmp_path}/step.py:wrong", launch)
    assert (report.known_as, report.culprit.line) == ("shardy-top-k", 5)


@pytest.mark.environments
@pytest.mark.parametrize("release", [None, "jax-0.6.2", "jax-0.12.1"])
def test_part_of_the_survey(interpreter, release):
    """`make survey` runs the whole."""
    names = ["experts_top_1_bfloat16", "explicit_axes", "jax-extreme-loses-nan"]
    names += ["jax-update-slice-not-clamped"]
    python = ["--python", interpreter(release)] if release else []
    command = [sys.executable, TESTS / "programs" / "survey.py", *names, "--seeds", "0", *python]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 of 2 defects found, 2 at the right line" in done.stdout
