import dataclasses
import re
from pathlib import Path

import pytest

from command import TESTS, refshard
from refshard_conformance import (
    Launch,
    SetupError,
    compare_reports,
    conform,
    load_known_failures,
    load_report,
)
from refshard_conformance._generate.families.regression import regressions
from refshard_conformance._judge.known import read_known_failures, witness_of
from unruly import case

FILE = f"""schema = 1
[[failure]]
name = "copied-block"
backend = "unruly"
versions = ">=0.1"
verdicts = ["wrong"]
features = ["dtype:float32|dtype:int32", "eager"]
signature = "holds device 0's block"
reason = "Device 1 copies device 0."
witness = "{case("wrong")}"
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "known.toml").write_bytes(text.encode(encoding))
    return load_known_failures([tmp_path / "known.toml"], shipped=False)


def run(known, *acts):
    return conform(Launch("unruly:Unruly"), select=[case(act) for act in acts], known=known)


@pytest.fixture(autouse=True)
def _beside_the_backends(monkeypatch):
    monkeypatch.chdir(TESTS)


def test_an_entry_excuses_its_defect_and_no_other(tmp_path):
    report = run(read(tmp_path, FILE), "wrong", "raise")
    assert [result.known_as for result in report.results] == ["copied-block", None]
    assert report.exit_status == 1
    assert dataclasses.replace(report, results=report.results[:1]).exit_status == 0


def test_of_two_entries_that_match_a_witness_its_own_is_named(tmp_path):
    (own,) = read(tmp_path, FILE)
    other = dataclasses.replace(own, name="other", witness=case("raise"))
    assert run([other, own], "wrong").results[0].known_as == "copied-block"


def test_every_condition_narrows_an_entry(tmp_path):
    (entry,) = read(tmp_path, FILE)
    report = run([entry], "wrong")
    given = witness_of(entry), report.results[0].outcome, report.backend
    assert entry.matches(*given)
    for change in (
        {"backend": "jax"},
        {"versions": ("<0.1", ">9")},
        {"platform": "gpu"},
        {"mode": "other"},
        {"config": {"partitioner": "gspmd"}},
        {"verdicts": ("crash",)},
        {"features": ("eager", "jit")},
        {"without": ("eager",)},
        {"signature": "^shape"},
    ):
        assert not dataclasses.replace(entry, **change).matches(*given), change


def test_a_control_keeps_another_fault_from_hiding_behind_an_entry(tmp_path):
    (copied,) = read(tmp_path, FILE)
    broad = dataclasses.replace(copied, name="order", signature="^values")
    narrow = dataclasses.replace(broad, control="sorted-devices")
    permuted = [case(act).replace("x=2", "x=2@1,0") for act in ("behave", "wrong")]

    def excuses(*known):
        report = conform(Launch("unruly:Sorting"), select=[*permuted, case("wrong")], known=known)
        assert [result.verdict for result in report.results] == ["wrong"] * 3
        return [result.known_as for result in report.results]

    assert excuses(broad) == ["order"] * 3
    assert excuses(narrow) == ["order", None, None]
    assert excuses(narrow, copied) == ["order", "order", "copied-block"]


def test_an_entry_is_stale_only_when_its_witness_ran_and_passed(tmp_path):
    known = read(tmp_path, FILE.replace(case("wrong"), case("behave")))
    assert run(known, "flood").stale == ()
    report = run(known, "behave")
    assert (report.stale, report.exit_status) == (("copied-block",), 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, FILE.replace("\n", "\r\n"), encoding) == read(tmp_path, FILE)


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("schema = 1", "", "has no schema"),
        ("schema = 1", "schema = 3", "has schema 3"),
        ("schema = 1", "schema = 2", "copied-block needs a kind"),
        ("reason =", 'kind = "loud"\nreason =', "kind: it must be one of silent, fails"),
        ("[[failure]]", "[[failures]]", "failures: there is no such field"),
        ('"copied-block"', "copied", "not valid TOML"),
        ("reason =", "raeson =", "failure 1, raeson: there is no such field"),
        ('"Device 1 copies device 0."', '""', "failure 1, reason: it must not be empty"),
        ('">=0.1"', '"0.1"', "write versions like"),
        ('["wrong"]', '["pass"]', "verdicts 1: it must be one of wrong, error"),
        ("reason =", 'control = "sorted"\nreason =', "control: it must be one of sorted-devices"),
        ("holds device", "(holds", "not a regular expression"),
        ("holds device", "a{99999999999999999999}", "not a regular expression"),
        pytest.param("holds device", "(" * 5000, "not a regular expression", id="deep pattern"),
        pytest.param('">=0.1"', "[" * 5000 + "]" * 5000, "nested too deeply", id="deep TOML"),
        ("schema = 1", FILE, "2 entries are named 'copied-block'"),
        ('["wrong"]', "[]", "verdicts: it must not be empty"),
        ('"unruly"', "7", "backend: it must be a valid string"),
        ("/f32", "/f33", "is not a case id"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, old, new, says):
    with pytest.raises(SetupError, match=re.escape(says)):
        read(tmp_path, FILE.replace(old, new))


def test_replay_takes_the_name_of_an_entry(tmp_path):
    (tmp_path / "known.toml").write_text(FILE)
    flags = ["--known-failures", tmp_path / "known.toml", "--backend"]
    shown = refshard("replay", "copied-block", *flags, "unruly:Unruly")
    assert shown.returncode == 0
    assert f"WRONG {case('wrong')}" in shown.stdout
    assert "recorded for" not in shown.stdout
    elsewhere = refshard("replay", "copied-block", *flags, "reference")
    assert "copied-block is recorded for unruly >=0.1, not for this backend" in elsewhere.stdout
    mistyped = refshard("replay", "copied-blocks", *flags, "reference")
    assert mistyped.returncode == 2
    assert "did you mean copied-block?" in mistyped.stderr


def test_a_file_written_from_a_run_makes_that_run_pass(tmp_path):
    flags = ["--backend", "unruly:Unruly", "--select", case("wrong"), "--select", case("markup")]
    written = tmp_path / "known.toml"
    assert refshard("conform", *flags, "--write-known-failures", written).returncode == 1
    again = refshard("conform", *flags, "--known-failures", written)
    assert again.returncode == 0
    assert "2 known" in again.stdout
    assert f"silent wrong values for\n  cases like {case('wrong')}" in again.stdout
    written.write_text(written.read_text().replace("\nschema = 1", "\nschema = 2"))
    assert [each.schema for each in load_known_failures([written], shipped=False)] == [2, 2]
    assert refshard("conform", *flags, "--write-known-failures", written).returncode == 2


def test_comparing_reports_tells_broken_from_fixed(tmp_path):
    select = [case("behave"), case("wrong")]
    good, bad = conform(Launch("reference"), select=select), run([], "behave", "wrong", "flood")
    changes = compare_reports(good, bad)
    assert [now.id for _, now in changes.broken] == [case("wrong")]
    assert (changes.fixed, changes.unchanged, len(changes.only_new)) == ((), 1, 1)
    for name, report in (("good", good), ("bad", bad)):
        (tmp_path / name).write_text(report.to_json())
    assert refshard("compare", tmp_path / "good", tmp_path / "bad").returncode == 1
    fixed = refshard("compare", tmp_path / "bad", tmp_path / "good")
    assert fixed.returncode == 0
    assert f"wrong -> pass {case('wrong')}" in fixed.stdout


def test_shipped_entries_have_their_own_names_and_match_their_witnesses():
    files = Path(TESTS.parent, "conformance/refshard_conformance/known_failures").glob("*.toml")
    entries = [entry for path in files for entry in read_known_failures(path)]
    assert len({entry.name for entry in entries}) == len(entries) > 0
    ids = {each["id"] for each in regressions()}
    assert {entry.schema for entry in entries} == {2}
    assert {entry.same_as for entry in entries} <= {"", *(entry.name for entry in entries)}
    for entry in (each for each in entries if each.has_case):
        features = witness_of(entry).features
        assert entry.witness in ids, entry.name
        assert all(features.intersection(each.split("|")) for each in entry.features), entry.name
        assert features.isdisjoint(entry.without), entry.name


def test_files_of_schema_1_still_open():
    """These were written by release 0.1.0. Never regenerate them."""
    report = load_report(TESTS / "stored" / "report-1.json")
    assert [result.verdict for result in report.results] == ["pass", "wrong", "crash"]
    assert report.results[1].outcome.devices[1].actual.values[:2] == ("1.0", "3.0")
    entries = load_known_failures([TESTS / "stored" / "known-failures-1.toml"], shipped=False)
    assert [entry.witness for entry in entries] == [case("wrong"), case("abort")]


def test_a_released_entry_keeps_its_name():
    """Users replay an entry, and replace it, by name."""
    released = (TESTS / "stored" / "known-failure-names.txt").read_text().split()
    assert set(released) - {entry.name for entry in load_known_failures()} == set()


def test_a_misspelt_feature_is_pointed_out(tmp_path, caplog):
    misspelt = FILE + 'without = ["pad:negative-paddign", "psum:size-7"]\n'
    assert read(tmp_path, misspelt)[0].without[0] == "pad:negative-paddign"
    (warning,) = caplog.messages
    assert "did you mean pad:negative-padding?" in warning
    with pytest.raises(SetupError, match="unknown feature 'pad:negative-paddign'"):
        read(tmp_path, misspelt.replace("schema = 1", "schema = 2") + 'kind="silent"\ntitle="a"')


def test_a_signature_that_backtracks_for_ever_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("refshard_conformance._judge.known._SEARCH_SECONDS", 0.05)
    (entry,) = read(tmp_path, FILE.replace("holds device 0's block", "^(a|aa|a?)+$"))
    with pytest.raises(SetupError, match="signature of known failure copied-block"):
        entry._is_in("a" * 200 + "!")
