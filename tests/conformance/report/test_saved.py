"""Saved files open whole, damaged ones are refused in one line, and saving loses nothing."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from command import COMMAND, TESTS, refshard
from refshard_conformance import SetupError, load_bench, load_report
from refshard_conformance._case.saved import save_text
from sample_reports import sample

STORED = TESTS / "stored"


def test_a_report_is_read_back_whole(tmp_path):
    (tmp_path / "r.json").write_text(sample().to_json())
    assert load_report(tmp_path / "r.json") == sample()


@pytest.mark.parametrize(
    ("name", "load", "key"),
    [("report-1.json", load_report, "cases"), ("bench-1.json", load_bench, "measurements")],
)
def test_a_released_file_is_written_again_as_it_was(name, load, key):
    before, after = (
        json.loads((STORED / name).read_text()),
        json.loads(load(STORED / name).to_json()),
    )
    assert after.keys() == before.keys()
    assert (after[key], after["backend"]) == (before[key], before["backend"])


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda r: r["cases"][1].update(diagnosis=None), "cases 2, outcome, diagnosis: it must be"),
        (lambda r: r["cases"][1].update(verdict="fine"), "verdict: it must be 'pass', "),
        (lambda r: r["cases"][1]["devices"][0].pop("actual"), "devices 1, actual: it is missing"),
        (lambda r: r["cases"].append(7), "cases 4: it must be a table of fields"),
        (lambda r: r.update(profile=["quick"]), "profile: it must be a valid string"),
        (lambda r: r.update(backend=None), "backend: the description must be an object"),
        (lambda r: r.pop("cases"), "cases: it is missing"),
        (lambda r: r.update(schema=2), "has schema 2; this release reads 1"),
    ],
)
def test_a_damaged_report_is_refused_with_the_place_and_cause(tmp_path, damage, says):
    report = json.loads((STORED / "report-1.json").read_text())
    damage(report)
    (tmp_path / "r.json").write_text(json.dumps(report))
    with pytest.raises(SetupError, match=rf"\A.*r\.json .*{re.escape(says)}.*\Z"):
        load_report(tmp_path / "r.json")


@pytest.mark.parametrize("text", ["", "[]", "null", "[" * 100_000, "9" * 5000], ids=len)
def test_what_is_no_report_at_all_is_refused(tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(SetupError, match="is not a report"):
        load_report(tmp_path / "r.json")


def test_a_damaged_benchmark_is_not_taken_for_a_damaged_report(tmp_path):
    run = json.loads((STORED / "bench-1.json").read_text()) | {"cores": 0}
    (tmp_path / "b.json").write_text(json.dumps(run))
    refused = refshard("report", tmp_path / "b.json")
    assert refused.returncode == 2
    assert "`bench --json`: cores: it must be greater than 0" in refused.stderr


def test_escapes_in_a_saved_report_are_shown_and_not_obeyed(tmp_path):
    escape, report = "\x1b]0;title\x07", sample()
    results = tuple(replace(each, id=escape + each.id) for each in report.results)
    backend = replace(report.backend, platform=escape)
    report = replace(report, profile=escape, results=results, backend=backend, stale=(escape,))
    (tmp_path / "r.json").write_text(report.to_json())
    shown = refshard("report", tmp_path / "r.json", "--details").stdout
    assert "\x1b" not in shown
    assert r"profile \x1b]0;title\x07" in shown
    assert r"\x1b]0;title\x07placement " in shown


def test_a_write_that_fails_leaves_the_older_file(tmp_path):
    (tmp_path / "r.html").write_text("older")
    small_files = ["sh", "-c", 'ulimit -f 1 && exec "$@"', "sh"]
    failed = subprocess.run(
        [*small_files, *COMMAND, "report", STORED / "report-1.json", "--html", tmp_path / "r.html"],
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (failed.returncode, "cannot write" in failed.stderr) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"r.html": "older"}


def test_saving_keeps_links_permissions_and_pipes(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    save_text(link, "new")
    assert (link.is_symlink(), file.read_text(), file.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        save_text(pipe, "new")
        assert reader.read() == "new"


def test_neither_the_model_nor_the_workers_need_pydantic():
    code = "import sys, refshard, refshard_backends._serve.worker; print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
