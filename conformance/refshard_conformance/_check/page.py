"""The result of `check` as one self-contained page."""

from __future__ import annotations

from refshard_conformance._check.report import CheckReport
from refshard_conformance._report.html import render
from refshard_conformance._report.html.shards import draw

_DRAWN = 3  # outputs whose shards are drawn
_CLASSES = {"agrees": "pass", "differs": "new", "undecided": "known"}  # as in page.css


def check_html(report: CheckReport) -> str:
    drawings = {
        each.path: draw(each.outcome.devices, each.outcome.device)
        for each in report.outputs("differs")[:_DRAWN]
        if each.outcome.devices
    }
    outputs = [*report.outputs("differs"), *report.outputs("undecided"), *report.outputs("agrees")]
    return render("check.html", report=report, outputs=outputs, drawings=drawings, classes=_CLASSES)
