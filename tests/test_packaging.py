"""Installed from a git URL, which builds a wheel, the command works far from the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.environments
def test_an_install_from_git_checks_jax_in_another_environment(tmp_path, interpreter):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    # A repository of the tree as it stands, so that uncommitted changes are tested too.
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    shutil.copy(ROOT / ".gitignore", source)
    for action in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        subprocess.run(["git", *author, *action], cwd=source, check=True, capture_output=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pinned = ("--constraint", ROOT / "constraints" / "dev.txt")
    installed = run("env/bin/pip", "install", *pinned, f"git+{source.as_uri()}")
    assert installed.returncode == 0, installed.stderr
    assert len(list(tmp_path.glob("env/lib/*/site-packages/refshard*/py.typed"))) == 4

    missing = run("env/bin/refshard", "conform")
    assert missing.returncode == 2
    assert "jax is not installed" in missing.stderr
    assert len(missing.stderr.splitlines()) == 1

    # Python 3.12 and another NumPy there: lending more than the worker would break it.
    case = "regression/x=3,y=2/s32[6,2]@P((y,x),_)//jit,out=P(x,y)"
    flags = ("--python", interpreter("jax-0.12.1"), "--select", "placement", "--select", case)
    done = run("env/bin/refshard", "conform", *flags, "--json", "r.json", "--html", "r.html")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["backend"]["version"] == "0.12.1"
    assert report["summary"]["pass"] > 100
    assert [each["id"] for each in report["cases"] if each["known"]] == [case]
    assert "RESHARD-2" in report["unexercised_rules"]
