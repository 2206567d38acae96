"""Verdicts are given under `_judge/`. All other code may read them, and pass them on."""

import ast
from pathlib import Path

import pytest

import refshard_cli
import refshard_conformance


def _is_a_verdict(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("Verdict")


def verdicts_given(source):
    """The lines that build an `Outcome`, or that do more with a `Verdict.X` than read it."""
    nodes = list(ast.walk(ast.parse(source)))
    reading = [
        node.slice if isinstance(node, ast.Subscript) else node
        for node in nodes
        if isinstance(node, ast.Compare | ast.Subscript | ast.MatchValue)
        or (isinstance(node, ast.Tuple | ast.Set) and all(map(_is_a_verdict, node.elts)))
    ]
    reading += [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key]
    read = {inner for node in reading for inner in ast.walk(node)}
    return sorted(
        node.lineno
        for node in nodes
        if (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Outcome", "Verdict")))
        or (_is_a_verdict(node) and node not in read)
    )


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("suite.Outcome(verdict)", [1]),
        ("Verdict('pass')", [1]),
        ("replace(outcome, verdict=Verdict.INCONCLUSIVE)", [1]),
        ("x = 1\nverdict = Verdict.PASS if x else old", [2]),
        ("if verdict in (Verdict.PASS, Verdict.WRONG): counts[Verdict.PASS] += 1", []),
        ("{Verdict.CRASH: 20,\n'x': Verdict.PASS}", [2]),
    ],
)
def test_giving_a_verdict_is_told_from_reading_one(source, lines):
    assert verdicts_given(source) == lines


def test_only_the_judge_gives_verdicts():
    roots = [Path(package.__file__).parent for package in (refshard_conformance, refshard_cli)]
    giving = {
        path.relative_to(root): lines
        for root in roots
        for path in root.rglob("*.py")
        if (lines := verdicts_given(path.read_text("utf-8")))
    }
    assert {path.parts[0] for path in giving} == {"_judge"}, giving
