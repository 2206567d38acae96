import json
from dataclasses import replace

import numpy as np
import pytest

import refshard_conformance as suite
from command import TESTS, refshard
from refshard._core.array import buffers_of
from refshard_backends import Options, Trial
from refshard_backends._protocol.timing import Schedule, digest, filled, time_trial
from refshard_backends._protocol.wire import encode
from refshard_conformance import Launch, Measurement, SetupError, Timing, Verdict
from refshard_conformance._bench.results import timing_of
from refshard_conformance._bench.sizes import figure, parse_size
from refshard_conformance._bench.workloads import WORKLOADS, side_for
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from sample_reports import BACKEND

BRIEF = {"sizes": ["1KiB"], "runs": 2, "seconds": 0}


@pytest.mark.parametrize("devices", [1, 3, 4])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_an_ordinary_case_and_its_reference_is_the_models_answer(name, devices):
    job = WORKLOADS[name].job(devices, 12)
    assert parse_id(job.case.id) == job.case
    assert filled(job.question) == job.case.question
    trial, expected = job.reference(), expect(job.case).outputs[0].value
    result = trial.run(trial.before())
    assert result.layout == expected.layout
    assert all(map(np.array_equal, buffers_of(result), buffers_of(expected)))


def test_no_data_crosses_the_pipe():
    assert len(encode({"question": WORKLOADS["psum"].job(8, 4096).question})) < 2000


def test_sizes_and_bus_factors_are_those_of_nccl_tests():
    # For 8 devices: the rows of a device's input and output, and busbw / algbw.
    for name, rows_in, rows_out, factor in [
        ("psum", 16, 16, 1.75),
        ("all_gather", 2, 16, 0.875),
        ("psum_scatter", 16, 2, 0.875),
        ("all_to_all", 16, 16, 0.875),
        ("ppermute", 16, 16, 1),
        ("pbroadcast", 16, 16, 1),
        ("reshard-replicate", 2, 16, 0.875),
    ]:
        job = WORKLOADS[name].job(8, 16)
        found = (
            job.case.inputs[0].shape[0] // 8,
            expect(job.case).outputs[0].value.layout.shard_shape[0],
        )
        assert (*found, job.bus_factor) == (rows_in, rows_out, factor), name


def test_a_digest_sees_order_and_not_the_sign_of_zero():
    values = np.array([[0.0, 1], [2, 3]], np.float32)
    assert digest(values) == digest(np.where(values == 0, -values, values))
    assert digest(values.T) == digest(values.T.copy()) != digest(values)


def test_only_the_run_is_on_the_clock_and_warm_up_is_apart(monkeypatch):
    now, costs = [0.0], iter([50, 7, 1, 2, 3, 4, 5])

    def spend(seconds):
        now[0] += seconds
        return seconds

    monkeypatch.setattr("refshard_backends._protocol.timing.perf_counter", lambda: now[0])
    trial = Trial(lambda _: spend(next(costs)), print, before=lambda: spend(100))
    times, last = time_trial(trial, Schedule(warmup=2, runs=3, seconds=500))
    assert (times["first"], times["runs"], last) == (50, [1, 2, 3, 4, 5], 5)
    assert timing_of(times) == Timing(median=3, low=2, high=4, runs=5, first=50)


def test_jax_passes_every_workload_with_compilation_apart():
    report = suite.bench(Launch("jax"), device_counts=[4], **BRIEF)
    assert {m.workload for m in report.timed} == set(WORKLOADS) - {"pbroadcast"}
    assert report.exit_status == 0
    for m in report.timed:
        assert m.sharded.isolated and m.single and m.reference
        assert (m.sharded.compile is None) == (m.workload in ("place", "gather"))
    text = suite.bench_markdown(report)
    assert "CPU devices are virtual" in text
    assert "Not timed: pbroadcast" in text


def test_jax_in_two_processes():
    launch = Launch("jax", options=Options(devices=4, processes=2), timeout=300)
    report = suite.bench(launch, select=["host", "psum"], device_counts=[4], **BRIEF)
    assert [bool(m.single and m.sharded.isolated) for m in report.timed] == [True] * 3


@pytest.mark.environments
@pytest.mark.parametrize(
    ("backend", "environment"), [("jax", "jax-0.6.2"), ("torch",) * 2, ("tensorflow",) * 2]
)
def test_other_frameworks(interpreter, backend, environment):
    launch = Launch(backend, interpreter(environment), Options(devices=2), timeout=300)
    report = suite.bench(launch, select=["host", "reshard-columns", "matmul-tensor"], **BRIEF)
    assert [m.verdict for m in report.measurements] == ["pass"] * 4


def test_a_wrong_result_gets_no_time_and_its_command_replays_it(monkeypatch):
    monkeypatch.chdir(TESTS)
    launch = Launch("bench_backends:Faulty")
    select = ["psum", "pm*", "all_gather", "ppermute"]
    report = suite.bench(launch, select=select, device_counts=[4], **BRIEF)
    verdicts = " ".join(m.verdict for m in report.measurements)
    assert (verdicts, report.exit_status) == ("wrong pass error crash wrong pass", 1)
    assert [m.workload for m in report.timed] == ["pmean", "ppermute"]
    psum = report.measurements[0]
    assert psum.diagnosis.endswith("on device(s) 3")
    text = suite.bench_markdown(report)
    assert f"refshard replay '{psum.case}' --backend bench_backends:Faulty" in text
    assert "timed end to end" in text
    assert suite.replay(psum.case, launch, known=[]).results[0].outcome.device == 3


def test_a_group_is_as_slow_as_its_slowest_process(monkeypatch):
    monkeypatch.chdir(TESTS)
    launch = Launch("bench_backends:SlowSecondProcess", options=Options(devices=2, processes=2))
    (measurement,) = suite.bench(launch, select="psum", sizes="1K", runs=3).measurements
    assert measurement.sharded.runs == 3
    assert measurement.sharded.low >= 0.03


def test_ctrl_c_keeps_what_was_measured():
    def interrupt(measurement, planned):
        raise KeyboardInterrupt

    report = suite.bench(Launch("reference"), progress=interrupt, **BRIEF)
    assert (len(report.timed), report.interrupted, report.exit_status) == (1, True, 2)


def run_of(*timings):
    measurements = (
        Measurement(f"w{at}", 10**6, 4, "", Verdict.PASS, "", each, each, each, bus_factor=1.5)
        for at, each in enumerate(timings)
    )
    return suite.BenchReport(BACKEND, (), "a machine", 2, tuple(measurements))


def timing(median, spread=0.01):
    return Timing(median, median * (1 - spread), median * (1 + spread), 9, 1.0, 0.5)


def test_derived_figures():
    (m,) = run_of(timing(2e-3)).measurements
    m = replace(m, single=timing(1e-3), reference=timing(8e-3))
    assert (m.ratio_to_single, m.ratio_to_reference) == (2, 0.25)
    assert (m.algorithm_bandwidth, m.bus_bandwidth) == (5e8, 7.5e8)
    assert replace(m, flops=10**9).flop_rate == 5e11


def test_a_change_counts_only_beyond_the_noise():
    saved = run_of(*[timing(1.0)] * 4)
    now = run_of(timing(2.0), timing(0.5), timing(1.05), timing(1.5, spread=0.5), timing(1.0))
    text = suite.bench_markdown(replace(now, cores=64), saved)
    assert "1 slower, 1 faster, 2 within the noise, 1 with no saved time" in text
    assert "another machine" in text
    assert text.splitlines()[-2].replace(" ", "") == "|w0|976.6KiB|4|1,000|2,000|2.00x|slower|"


def test_the_first_format_still_loads(tmp_path):
    report = suite.load_bench(TESTS / "stored" / "bench-1.json")
    assert [m.workload for m in report.timed] == ["psum", "matmul-data"]
    (tmp_path / "again.json").write_text(report.to_json())
    assert suite.load_bench(tmp_path / "again.json") == report


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"schema": 1', '"schema": 2', "this release reads 1"),
        ('"machine"', '"host"', "machine: it is missing"),
        (
            '"median": 1.0',
            '"median": 0',
            "measurements 1, sharded, median: it must be greater than 0",
        ),
        ('"median": 1.0', '"median": 1e308', "median: it must be less than"),
        ('"bus_factor": ', '"bus_factor": -1, "was": ', "bus_factor: it must be greater"),
        ('"median": 1.0', '"median": NaN', "median: it must be"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, old, new, words):
    (tmp_path / "run.json").write_text(run_of(timing(1.0)).to_json().replace(old, new))
    with pytest.raises(SetupError, match=words):
        suite.load_bench(tmp_path / "run.json")


def test_sizes_and_figures():
    sizes = ["4096", "4k", " 4 KiB", "4KB", "1.5MiB", 7]
    assert list(map(parse_size, sizes)) == [4096, 4096, 4096, 4096, 3 << 19, 7]
    assert (side_for(2**22, [2, 4, 8]), side_for(2**14, [2, 6]), side_for(1, [8])) == (1024, 66, 8)
    assert list(map(figure, [0.001234, 9.996, 12345.6])) == ["0.00123", "10.0", "12,346"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sizes": ["big"]}, "is not a size"),
        ({"sizes": ["0"]}, "is not a size"),
        ({"sizes": ["1GiB"]}, "past the limit"),
        ({"select": ["allreduce"]}, "the workloads are place"),
        ({"device_counts": [9]}, "the backend has 8"),
        ({"seconds": float("nan")}, "cannot time"),
    ],
)
def test_bad_options(given, words):
    with pytest.raises(SetupError, match=words):
        suite.bench(Launch("reference"), **given)


def test_the_command_saves_plots_and_compares(tmp_path):
    old, new, page = TESTS / "stored" / "bench-1.json", tmp_path / "new.json", tmp_path / "b.html"
    flags = "--backend reference --select psum --sizes 1K,4K --device-counts 2,4 --seconds 0"
    done = refshard("bench", *flags.split(), "--compare", old, "--json", new, "--html", page)
    assert done.returncode == 0, done.stderr
    assert "4 KiB on 4 devices" in done.stdout
    assert "3 with no saved time" in done.stdout
    assert len(json.loads(new.read_text())["measurements"]) == 4
    assert page.read_text().count("<circle") == (4 + 2 + 2 + 1) + 4  # times, then rates
    assert refshard("report", old, new).stdout == done.stdout
