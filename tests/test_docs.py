"""Every example in the docs runs, and every link leads somewhere."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from planted import REFERENCE
from refshard_backends._protocol.wire import answer_from_json, question_from_json

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def for_pages(condition):
    pages = [page for page in PAGES if condition(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def run(command, directory, **options):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "COLUMNS": "100", "NO_COLOR": "1"}
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, **options
    )


def python_blocks(page):
    """The page's files by name, which are the blocks that begin `# NAME.py`, and its other code."""
    files, code = {}, []
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            files[named[1]] = block
        else:
            code.append(block)
    return files, "\n".join(code)


def check_session(session, directory):
    """Runs each `$ command`. Its status must be 0, or what a following `$ echo $?` shows.

    The lines under it must appear in its output, in order; `...` stands for any text.
    """
    for example in re.split(r"^\$ (?!echo \$\?$)", session, flags=re.M)[1:]:
        example, _, status = example.partition("$ echo $?\n")
        command, shown = re.match(r"((?:.*\\\n)*.*)\n((?s:.*))", example).groups()
        done = run(command, directory, shell=True)
        printed = f"{command} ended with {done.returncode} after:\n{done.stdout}{done.stderr}"
        assert done.returncode == int(status or 0), printed
        output = " ".join((done.stdout + done.stderr).split())
        assert ("Traceback" in output) == ("Traceback" in shown), printed
        for piece in re.split(r"\.\.\.|\n", shown):
            piece = " ".join(piece.split())
            assert piece in output, f"{piece!r} is missing: {printed}"
            output = output[output.index(piece) + len(piece) :]


@for_pages(lambda page: python_blocks(page)[1])
@pytest.mark.slow
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(python_blocks(page)[1])
    done = run([sys.executable, "example.py"], tmp_path)
    assert done.returncode == 0, done.stderr


@for_pages(lambda page: blocks(page, "console"))
@pytest.mark.slow
def test_commands_print_what_is_shown_and_end_as_stated(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name, source in python_blocks(page)[0].items():
        (tmp_path / name).write_text(source)
    check_session("".join(blocks(page, "console")), tmp_path)


@pytest.mark.parametrize(
    "session",
    [
        "$ echo shown; exit 1\nshown\n",
        "$ exit 2\n$ echo $?\n1\n",
        "$ true\n$ echo $?\n1\n",
        "$ echo first second\nsecond\nfirst\n",
    ],
)
def test_a_wrong_status_or_output_is_noticed(session, tmp_path):
    with pytest.raises(AssertionError):
        check_session(session, tmp_path)


def messages(text):
    """The JSON objects in a text, which may each take several lines."""
    while text := text.strip():
        message, end = json.JSONDecoder().raw_decode(text)
        yield message
        text = text[end:]


def test_the_reference_backend_answers_as_the_protocol_shows():
    shown = list(messages("".join(blocks(ROOT / "docs" / "reference" / "protocol.md", "json"))))
    runs = [pair for pair in itertools.pairwise(shown) if pair[0]["type"] == "run"]
    assert len(runs) > 1

    def contents(answer):
        return {(each.output, each.device): (each.data, each.index) for each in answer.shards}

    for request, reply in runs:
        answer = REFERENCE.run(question_from_json(request["question"]))
        assert contents(answer) == contents(answer_from_json(reply))


def test_every_feature_that_the_reference_backend_declares_is_listed():
    page = (ROOT / "docs" / "reference" / "features.md").read_text()
    assert [
        feature
        for feature in REFERENCE.describe().features
        if f"`{feature}`" not in page and f"`{feature.partition(':')[0]}:*`" not in page
    ] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    """But for the specification's pages, which its own README lists."""
    unlisted = []
    for page in ROOT.glob("docs/**/*.md"):
        in_spec = page.parent.name == "spec" and page.name != "README.md"
        index = (page.parent if in_spec else ROOT) / "README.md"
        if f"]({page.relative_to(index.parent)})" not in index.read_text():
            unlisted.append(page)
    assert unlisted == []


def test_the_generated_pages_are_current():
    done = run([sys.executable, "-m", "tools.reference", "--check"], ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
