"""The example backend, used as its reader would use it."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from command import refshard

EXAMPLE = Path(__file__).parents[2] / "examples" / "toy_backend"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A directory that holds the example's wheel, unpacked as an installer would."""
    site = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(EXAMPLE)).build(directory=str(site), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site)
    return str(site)


@pytest.mark.slow
def test_it_is_found_by_its_entry_point_and_conforms(installed, tmp_path):
    families = ("placement", "rejection", "reshard", "reshard-across")
    flags = [word for name in families for word in ("--select", name)]
    report = tmp_path / "report.json"
    run = refshard(
        "conform", "--backend", "toy", "--jobs", 1, "--json", report, *flags, PYTHONPATH=installed
    )
    assert run.returncode == 0, run.stdout + run.stderr
    cases = json.loads(report.read_text())["cases"]
    assert {case["verdict"] for case in cases} == {"pass", "unsupported"}
    passed = {case["id"].partition("/")[0] for case in cases if case["verdict"] == "pass"}
    assert passed == set(families)


def test_it_is_found_as_module_and_class_without_being_installed():
    case = "case/x=2,y=2@3,1,0,2/f32[4,2]@P((y,x),_)/reshard(v0,to=P(_,x))"
    run = refshard("replay", case, "--backend", "refshard_toy:ToyBackend", cwd=EXAMPLE)
    assert run.returncode == 0, run.stdout + run.stderr
    unknown = refshard("replay", case, "--backend", "toy", cwd=EXAMPLE)
    assert unknown.returncode == 2
    assert "there is no backend 'toy'" in unknown.stderr


def test_its_own_test_passes(installed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", installed)
    options = ["-q", "-p", "no:cacheprovider", "--refshard-select", "relayout"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=EXAMPLE, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert " passed" in run.stdout
