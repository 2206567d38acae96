"""Bytes become the text that was saved, however short it is and however little like prose."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import refshard as rs
from refshard._notation.transport import decoded
from refshard_conformance import SetupError
from refshard_conformance._case import files

pytestmark = pytest.mark.rule("PARSE-2")

MARKED = ["utf-8-sig", "utf-16", "utf-32"]
WESTERN = ["P('x')", "P('é')", "P('x',\u00a0None)", "\x1b[31mP('x')\x1b[0m", "f32[8@x,8]"]
CURLY = ["P(\u2018x\u2019)", "P(“é”)", "“P('x')”"]


@given(st.text(st.characters(codec="utf-8")), st.sampled_from(["utf-8", *MARKED]))
def test_utf_8_and_marked_text_are_never_misread(text, encoding):
    assume(not text.startswith(("\ufeff", "\0")))  # either would look like another mark
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", *MARKED])
def test_short_texts(encoding):
    for text in [*WESTERN, *CURLY, "", "é", "\u00d7", "8\u00d74", "é=2", "# coding: big5\né"]:
        for end in ("", "\n", "\r\n"):
            assert decoded((text + end).encode(encoding)) == text + end


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", WESTERN)
def test_utf_16_without_a_mark(text, encoding):
    saved, clean = (rs.parse(each, "x=2,é=3") for each in (text.encode(encoding), text))
    assert saved.text == clean.text
    assert saved.layout((6, 6)) == clean.layout((6, 6))


def test_a_stray_byte_in_a_log_hides_no_sharding():
    assert rs.parse(b"\x81\x9d {devices=[2]<=[2]}").mesh.size == 2


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", *MARKED])
def test_the_suite_reads_files_in_the_same_way(tmp_path, encoding):
    (path := tmp_path / "saved").write_bytes("# café\r\na = '“b”'\r\n".encode(encoding))
    assert files.read_text(path) == "# café\na = '“b”'\n"


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_BYTES", 3)
    (path := tmp_path / "large").write_text("four")
    with pytest.raises(SetupError, match="past the limit"):
        files.read_text(path)
