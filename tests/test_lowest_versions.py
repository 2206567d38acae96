"""The lowest releases that pyproject.toml allows are the ones pinned in constraints/lowest.txt,
and the command works with them."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = [ROOT, *(ROOT / name for name in ("backends", "conformance", "cli"))]
# The environment that has the lowest release of each framework.
LOWEST_OF_EXTRA = {"jax": "jax-0.6.2", "tensorflow": "tensorflow-2.21", "torch": "torch"}


def versions(lines, operator):
    """Each requirement's version under this operator, or None if it has none."""
    found = {}
    for requirement in map(Requirement, lines):
        bounds = [Version(x.version) for x in requirement.specifier if x.operator == operator]
        found[canonicalize_name(requirement.name)] = bounds[0] if bounds else None
    return found


@pytest.mark.parametrize(
    ("declared", "environment"),
    [
        (PROJECT["dependencies"], "lowest"),
        *((PROJECT["optional-dependencies"][x], name) for x, name in LOWEST_OF_EXTRA.items()),
    ],
)
def test_every_lower_bound_is_tried(declared, environment):
    path = f"constraints/{environment}.txt"
    lines = (line.partition("#")[0].strip() for line in (ROOT / path).read_text().splitlines())
    pinned = versions(filter(None, lines), "==")
    for name, lowest in versions(declared, ">=").items():
        assert lowest, f"give {name} a lower bound in pyproject.toml"
        assert pinned.get(name) == lowest, f"pin {name}=={lowest}, and what it needs, in {path}"


@pytest.fixture
def refshard(interpreter, tmp_path):
    """Runs this checkout's command on the lowest releases, and returns what it printed."""

    def run(*arguments, status=0):
        done = subprocess.run(
            [interpreter("lowest"), "-m", "refshard_cli", *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, SOURCES))},
        )
        printed = done.stdout + done.stderr
        assert (done.returncode, "Traceback" in printed) == (status, False), printed
        return printed

    return run


@pytest.mark.environments
def test_every_command_has_its_help(refshard):
    commands = re.findall(r"^  (\w+) ", refshard("--help").partition("Commands:")[2], re.MULTILINE)
    assert "conform" in commands
    for command in commands:
        assert f"{command} [OPTIONS]" in refshard(command, "--help")


@pytest.mark.environments
def test_a_run_is_saved_and_read_again(refshard, tmp_path):
    files = ("--json", "r.json", "--html", "r.html", "--junit", "r.xml")
    run = refshard("conform", "--backend", "reference", "--profile", "smoke", "--jobs", "1", *files)
    assert "No new failures" in run
    assert "<html" in (tmp_path / "r.html").read_text()
    assert "No new failures" in refshard("report", "r.json")
    assert "0 broken" in refshard("compare", "r.json", "r.json")


@pytest.mark.environments
def test_shipped_known_failures_are_read(refshard, interpreter):
    case = "regression/x=3,y=2/s32[6,2]@P((y,x),_)//jit,out=P(x,y)"
    assert "1 known" in refshard("conform", "--python", interpreter("jax-0.12.1"), "--select", case)


@pytest.mark.environments
def test_a_sharding_is_explained(refshard):
    assert "P('x')" in refshard("explain", "P('x')", "--mesh", "x=2", "--shape", "4")


@pytest.mark.environments
def test_bad_input_is_refused_in_words(refshard, tmp_path):
    (tmp_path / "known.toml").write_text("schema = 1\n[[failure]]\nname = 3\n", encoding="utf-16")
    assert "name" in refshard("conform", "--known-failures", "known.toml", status=2)
    assert "--devices" in refshard("conform", "--devices", "0", status=2)
    assert "'slow'" in refshard("conform", "--profile", "slow", status=2)
    assert "Missing" in refshard("replay", status=2)
