"""Reports with failures of every kind, judged for real from faults planted in the reference."""

import functools
from dataclasses import replace

from refshard_backends import Device, Options
from refshard_backends._protocol.wire import to_json
from refshard_conformance import KnownFailure, Report, Result
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._expect.reference import ReferenceBackend
from refshard_conformance._judge.judge import judge

MARKUP = "</script><img src=x onerror='window.obeyed=1'><b id=obeyed>&amp;"
SWAPPED = "placement/x=2,y=2/f32[4,2]@P(x)"
MARKED = f'reshard/"{MARKUP}"=2/f32[4]@P("{MARKUP}")/reshard(v0,to=P(_))'
KNOWN = "reshard/x=4/s32[8]@P(_)/reshard(v0,to=P(x))"
PASSING = ["placement/x=2/f32[2]@P(x)", "reshard/x=2/f32[2]@P(x)/reshard(v0,to=P(_))"]
UNSUPPORTED = "placement/x=2/s4[2]@P(x)"

_REFERENCE = ReferenceBackend(Options())
BACKEND = replace(_REFERENCE.describe(), name="sample", version="1.0", limits={"gap": "no int4"})


def result(case_id, fault=None, **fields):
    """`fault` is "swap", for the first and last devices' data, or the reply to give."""
    expectation = expect(parse_id(case_id))
    shards = to_json(_REFERENCE.run(expectation.case.question).shards)
    if fault == "swap":
        shards[0]["data"], shards[-1]["data"] = shards[-1]["data"], shards[0]["data"]
    reply = fault if isinstance(fault, dict) else {"type": "answer", "shards": shards}
    devices = tuple(map(Device, range(expectation.case.devices_needed)))
    outcome = judge(expectation, reply, replace(BACKEND, devices=devices))
    if outcome.verdict.is_failure:
        outcome = replace(outcome, rule=expectation.rule)
    return Result(expectation.case.id, outcome, tuple(sorted(expectation.rules)), **fields)


@functools.cache
def sample():
    results = (
        *map(result, PASSING),
        result(KNOWN, "swap", known_as="sample-swap"),
        result(SWAPPED, "swap"),
        result(MARKED, {"type": "error", "message": MARKUP + "\x1b\ud800", "log": MARKUP}),
        result(UNSUPPORTED, {"type": "unsupported", "limit": "gap"}),
    )
    known = KnownFailure("sample-swap", "sample", MARKUP, KNOWN, ("wrong",), ("op:reshard",), "val")
    return Report(BACKEND, ("--backend", "sample"), "quick", 0, results, (known,), planned=6)


def clean(**backend):
    """The same backend, or another, with nothing wrong."""
    results = tuple(map(result, [*PASSING, SWAPPED]))
    return Report(replace(BACKEND, **backend), (), "quick", 0, results, planned=3)
