"""The cache of chosen ids changes nothing but the time."""

import pytest

from refshard_conformance._generate import cache
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import cases_of, families


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folder", lambda: tmp_path / "ids")
    return tmp_path / "ids"


def chosen(seed=0, **target):
    return [each.case for each in cases_of(families()["op-neg"], Target(**target), seed)]


def test_a_second_choice_is_read_and_is_the_same(folder, monkeypatch):
    first = chosen()
    monkeypatch.setattr(type(families()["op-neg"]), "listed_cases", None)
    assert first and chosen() == first


def test_another_target_is_chosen_for_afresh(folder):
    assert max(case.devices_needed for case in chosen()) > 2
    assert max(case.devices_needed for case in chosen(devices=2)) == 2


def test_a_file_that_lost_a_case_is_not_used(folder):
    first = chosen()
    for file in folder.iterdir():
        file.write_text(file.read_text().rpartition("\n")[0])
    assert chosen() == first


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file in its place")
    assert chosen() == [each.case for each in families()["op-neg"].cases(Target(), 0)]
