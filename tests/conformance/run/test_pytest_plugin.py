"""The pytest plugin, in a backend's own repository: the example's, with a fault planted."""

import shutil
from pathlib import Path

import pytest

import refshard_conformance._run.pytest  # noqa: F401  (pytester would unload it after every run)

pytest_plugins = ["pytester"]

TOY = Path(__file__).parents[3] / "examples" / "toy_backend" / "refshard_toy.py"

PLAIN = "case/x=2/f32[2]@P(x)"
PERMUTED = "case/x=2@1,0/f32[2]@P(x)"
UNDECLARED = "case/x=2/u8[2]@P(x)"

FAULTY = """
import dataclasses
from refshard_toy import ToyBackend

class Sorting(ToyBackend):
    def run(self, question):
        meshes = [dataclasses.replace(m, devices=sorted(m.devices)) for m in question.meshes]
        return super().run(dataclasses.replace(question, meshes=meshes))
"""
KNOWN = f"""
schema = 1
[[failure]]
name = "toy-sorts-devices"
backend = "toy"
verdicts = ["wrong"]
features = ["corner:permuted-devices"]
signature = "^values"
reason = "It ignores the order of devices."
witness = "{PERMUTED}"
"""


@pytest.fixture
def run(pytester):
    shutil.copy(TOY, pytester.path)
    pytester.makepyfile(faulty=FAULTY)
    pytester.makefile(".toml", known=KNOWN)

    def run(*options, backend="faulty:Sorting", **keywords):
        keywords = {"select": [PLAIN, PERMUTED, UNDECLARED], **keywords}
        pytester.makepyfile(
            test_suite=f"""
            import pytest

            @pytest.mark.refshard({backend!r}, **{keywords!r})
            def test_case(refshard_case):
                refshard_case.check()
            """
        )
        return pytester.runpytest("--strict-markers", "-rsx", "-p", "no:benchmark", *options)

    return run


def test_cases_pass_fail_and_skip_under_their_ids(run):
    result = run()
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    for text in (
        f"test_case[{PERMUTED}]",
        "device 1 holds device 0's block",
        f"refshard replay '{PERMUTED}' --backend faulty:Sorting",
        "does not declare dtype:uint8",
    ):
        assert text in result.stdout.str()


def test_k_chooses_by_id_feature_and_rule(run):
    run("-k", "f32 and not corner:permuted-devices").assert_outcomes(passed=1, deselected=2)
    run("-k", "MESH-7", "--collect-only").stdout.fnmatch_lines(["*1/3 tests collected*"])


def test_a_known_failure_is_expected_and_strict(run):
    result = run(known_failures="known.toml")
    result.assert_outcomes(passed=1, xfailed=1, skipped=1)
    assert "toy-sorts-devices: It ignores the order of devices." in result.stdout.str()

    mended = ["--refshard-backend", "refshard_toy:ToyBackend"]
    result = run(*mended, "--refshard-known-failures=known.toml")
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    assert "toy-sorts-devices is stale" in result.stdout.str()


def test_a_backends_file_is_relative_to_the_test(run, pytester, monkeypatch):
    run("--collect-only", backend="faulty.py:Sorting")
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    pytester.runpytest("-p", "no:benchmark", "..").assert_outcomes(passed=1, failed=1, skipped=1)


def test_a_launcher_starts_the_worker(run):
    result = run(launcher="env {worker}")
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*replay:* --launcher 'env {worker}'"])


def test_a_worker_that_dies_fails_one_test_only(run, pytester):
    pytester.makepyfile(
        dying="""
        import os
        from refshard_toy import ToyBackend

        class Dying(ToyBackend):
            def run(self, question):
                return os._exit(3) if question.meshes[0].devices[0] else super().run(question)
        """
    )
    result = run(backend="dying:Dying", select=[PERMUTED, PLAIN])
    result.assert_outcomes(passed=1, failed=1)
    assert f"crash: {PERMUTED}" in result.stdout.str()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"backend": "absent"}, "there is no backend 'absent'"),
        ({"backend": None}, "name a backend"),
        ({"profile": "slow"}, "there is no profile 'slow'"),
        ({"seeds": 1}, "the marker has no keyword 'seeds'"),
        ({"devices": "8"}, "devices must be of type int"),
        ({"timeout": 0}, "timeout must be a positive number"),
        ({"known_failures": "absent.toml"}, "cannot read"),
    ],
)
def test_a_bad_setting_is_one_clear_error(run, keywords, words):
    result = run(**keywords)
    result.assert_outcomes(errors=1)
    assert f"refshard: {words}" in result.stdout.str().replace("cannot start backend absent: ", "")
    assert "Traceback" not in result.stdout.str()


def test_a_run_that_does_not_use_it_imports_nothing(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_modules():
            ours = {name for name in sys.modules if name.startswith("refshard")}
            assert ours == {"refshard_cli", "refshard_cli._pytest_plugin"}
            assert not {"numpy", "typer", "jinja2"} & set(sys.modules)
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
