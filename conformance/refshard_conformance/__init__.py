"""The conformance suite: cases, the runner that asks a backend, and the verdicts."""

from refshard_conformance._bench.display import bench_markdown
from refshard_conformance._bench.hlo import HloCollective, hlo_collectives
from refshard_conformance._bench.plots import bench_html
from refshard_conformance._bench.results import BenchReport, Measurement, Timing, load_bench
from refshard_conformance._bench.runner import bench
from refshard_conformance._bench.traffic import Traffic, TrafficReport, traffic
from refshard_conformance._case.errors import SetupError
from refshard_conformance._check.checking import CheckFailed, check, check_target
from refshard_conformance._check.report import CheckReport
from refshard_conformance._hunt.findings import Finding, HuntReport
from refshard_conformance._hunt.hunter import hunt
from refshard_conformance._hunt.library import LibraryReport, hunt_library
from refshard_conformance._judge.assertion import assert_sharded_equal
from refshard_conformance._judge.known import KnownFailure, load_known_failures
from refshard_conformance._judge.verdict import Outcome, Result, Verdict
from refshard_conformance._report.baseline import Changes, compare_reports, known_failures_text
from refshard_conformance._report.html.reports import matrix_html
from refshard_conformance._report.report import Report, load_report
from refshard_conformance._report.scoreboard import scoreboard
from refshard_conformance._report.vectors import write_vectors
from refshard_conformance._run.issue import issue_report
from refshard_conformance._run.module import case_module
from refshard_conformance._run.page import report_html
from refshard_conformance._run.runner import conform, replay
from refshard_conformance._run.script import standalone_script
from refshard_conformance._workers.session import Launch, probe_backends

__all__ = [
    "BenchReport",
    "Changes",
    "CheckFailed",
    "CheckReport",
    "Finding",
    "HloCollective",
    "HuntReport",
    "KnownFailure",
    "Launch",
    "LibraryReport",
    "Measurement",
    "Outcome",
    "Report",
    "Result",
    "SetupError",
    "Timing",
    "Traffic",
    "TrafficReport",
    "Verdict",
    "assert_sharded_equal",
    "bench",
    "bench_html",
    "bench_markdown",
    "case_module",
    "check",
    "check_target",
    "compare_reports",
    "conform",
    "hlo_collectives",
    "hunt",
    "hunt_library",
    "issue_report",
    "known_failures_text",
    "load_bench",
    "load_known_failures",
    "load_report",
    "matrix_html",
    "probe_backends",
    "replay",
    "report_html",
    "scoreboard",
    "standalone_script",
    "traffic",
    "write_vectors",
]
