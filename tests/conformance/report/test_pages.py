import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import refshard_conformance as suite
from command import refshard
from refshard_conformance._hunt.findings import Directory, Finding, HuntReport
from refshard_conformance._report.html.shards import draw
from sample_reports import BACKEND, KNOWN, MARKUP, SWAPPED, clean, result, sample


class Page(HTMLParser):
    """A page's tags with their attributes, its text, and the text of each <pre>."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.blocks = [], "", []
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
        if self.tags and self.tags[-1][0] == "pre" and data.strip():
            self.blocks.append(data)


def hunt():
    finding = Finding(result(KNOWN, "swap"), ("reshard",), f"# {MARKUP}", SWAPPED, 7, hits=3)
    return HuntReport(BACKEND, (), 5, (finding,), {"pass": 40, "wrong": 3})


def benchmark():
    timing = suite.Timing(2e-3, 1e-3, 3e-3, 5, 1.0)
    timed = suite.Measurement(MARKUP, 1024, 2, "id", suite.Verdict.PASS, "", timing, timing, timing)
    failed = suite.Measurement("psum", 1024, 2, MARKUP, suite.Verdict.ERROR, MARKUP)
    return suite.BenchReport(replace(BACKEND, name=MARKUP), (), MARKUP, 2, (timed, failed))


PAGES = {
    "run": lambda: suite.report_html(sample()),
    "matrix": lambda: suite.matrix_html([sample(), clean(name=MARKUP)]),
    "hunt": lambda: hunt().to_html(),
    "bench": lambda: suite.bench_html(benchmark(), benchmark()),
}


@pytest.mark.parametrize("kind", PAGES)
def test_markup_stays_text_and_nothing_is_loaded(kind):
    html = PAGES[kind]()
    page = Page(html)
    assert MARKUP in page.text
    assert [tag for tag, _ in page.tags if tag in ("script", "img")] == ["script"]
    for _, attributes in page.tags:
        assert not {"src", "onerror"} & attributes.keys()
        assert attributes.get("href", "#").startswith(("#", "data:"))
    assert not re.search(r"url\(|@import|\x1b", html)


def test_a_failure_has_its_diagnosis_rule_and_command():
    page = Page(suite.report_html(sample()))
    assert "device 0 holds device 2's block" in page.text
    assert "ARRAY-1 Each device holds its block" in page.text
    assert f"refshard replay '{SWAPPED}' --backend sample" in page.blocks
    statuses = [given["data-status"] for _, given in page.tags if "data-status" in given]
    assert statuses == ["new", "new", "known", "pass", "pass", "unsupported"]


def test_a_misplaced_value_keeps_the_colour_of_its_block():
    outcome = result(SWAPPED, "swap").outcome
    first, second, _, last = draw(outcome.devices, outcome.device).pairs
    assert first.expected.rows == [[("1", "t0"), ("2", "t0")], [("3", "t0"), ("4", "t0")]]
    assert first.actual.rows[0] == [("5", "t1 bad"), ("6", "t1 bad")]
    assert (first.is_wrong, second.is_wrong, last.is_wrong) == (True, False, True)


def test_values_that_repeat_across_blocks_get_no_colour():
    outcome = result("case/x=2/f32[64]:small@P(x)", "swap").outcome
    assert not draw(outcome.devices, outcome.device).tinted


def test_a_large_shard_says_what_is_left_out():
    outcome = result("case/x=2/f32[2,100]@P(x)", "swap").outcome
    grid = draw(outcome.devices, outcome.device).pairs[0].actual
    assert sum(map(len, grid.rows)) + grid.omitted == 100
    assert grid.omitted


def test_of_many_devices_the_wrong_ones_are_drawn():
    outcome = result("case/x=40/f32[40]@P(x)", "swap").outcome
    drawing = draw(outcome.devices, outcome.device)
    assert [pair.device for pair in drawing.pairs if pair.is_wrong] == [0, 39]
    assert len(drawing.pairs) + drawing.omitted == 40


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"stopped": "interrupted"}, "Stopped after 3 of 3 cases"),
        ({"stale": ("old-entry",)}, "old-entry is stale"),
        ({"results": ()}, "the run shows nothing"),
    ],
)
def test_only_a_complete_clean_run_is_called_clean(changes, words):
    assert "No new failures" in suite.report_html(clean())
    page = suite.report_html(replace(clean(), **changes))
    assert words in page
    assert "No new failures" not in page


def test_a_hunt_keeps_its_page_and_that_of_the_hunt_before(tmp_path):
    Directory(tmp_path).save(hunt())
    Directory(tmp_path).save(replace(hunt(), findings=()))
    assert "3 times, first as case 7" in (tmp_path / "report.1.html").read_text()
    assert "Nothing new was found" in (tmp_path / "report.html").read_text()


def test_the_script_on_the_page_runs(tmp_path):
    report = replace(sample(), results=(result(SWAPPED, "swap"),))
    (script,) = (
        block
        for block in Page(suite.report_html(report, suite.Launch("jax"))).blocks
        if "import jax" in block
    )
    (tmp_path / "case.py").write_text(script)
    ran = subprocess.run([sys.executable, tmp_path / "case.py"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr  # JAX itself has no such fault
    assert SWAPPED in script


def test_scoreboard():
    other = replace(clean(name="a|b*", mode="m"), profile="full", stopped="interrupted")
    rows = suite.scoreboard([sample(), clean(version="2.0"), other], defects=True).splitlines()
    cells = [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in rows]
    verdicts = ["Pass", "Wrong", "Error", "Unsupported"]
    assert cells[0] == ["Backend", "Cases", *verdicts, "Known defects", "New failures"]
    assert cells[2] == ["sample 1.0", "6", "2", "2", "1", "1", "1", "2"]
    assert cells[3] == ["sample 2.0", "3", "3", "0", "0", "0", "0", "0"]
    assert cells[4][0] == r"a\|b\* 1.0 (m), full, stopped early"
    assert cells[-1] == ["`sample-swap`", "1", "", ""]


def test_conform_writes_the_page_that_its_saved_report_gives(tmp_path):
    saved, direct, later = (tmp_path / name for name in ("r.json", "a.html", "b.html"))
    flags = ("--backend", "reference", "--select", SWAPPED, "--json", saved, "--html", direct)
    assert refshard("conform", *flags).returncode == 0
    assert refshard("report", saved, "--html", later).returncode == 0
    assert "No new failures" in later.read_text()
    assert later.read_text() == direct.read_text()


def test_report_combines_files_and_overwrites_none(tmp_path):
    first, second, page = (tmp_path / name for name in ("a.json", "b.json", "m.html"))
    first.write_text(sample().to_json())
    second.write_text(clean(version="2.0").to_json(), encoding="utf-16")
    done = refshard("report", first, second, "--html", page, "--markdown")
    assert done.stdout == suite.scoreboard([sample(), clean(version="2.0")])
    assert "sample 2.0" in page.read_text()

    refused = refshard("report", first, "--html", first)
    assert (refused.returncode, first.read_text()) == (2, sample().to_json())
    refused = refshard("report", page)
    assert refused.returncode == 2
    assert refused.stderr.startswith(f"refshard: {page} is not a report")
