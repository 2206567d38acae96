"""`module_traffic` takes time linear in the size of a dump; and what JAX's reshards move."""

from dataclasses import replace
from itertools import groupby
from time import process_time

import refshard as rs
from refshard_conformance import traffic

SHAPE = "bf16[512,4096]{1,0:T(8,128)(2,1)}"
STATE = f"(s32[], {SHAPE})"
NOTES = 'metadata={op_name="jit(step)/while/body/layer/mlp/dot_general" stack_frame_id=1}'
LAYER = f"""
%fused.N (a: bf16[512,4096]) -> bf16[512,4096] {{
  %a = {SHAPE} parameter(0)
{"".join(f"  %m.{n} = {SHAPE} multiply(%a, %a), {NOTES}{chr(10)}" for n in range(40))}\
  ROOT %t = {SHAPE} tanh(%m.39), {NOTES}
}}

%body.N (p: {STATE}) -> {STATE} {{
  %p = {STATE} parameter(0)
  %i = s32[] get-tuple-element(%p), index=0
  %x = {SHAPE} get-tuple-element(%p), index=1
  %g = {SHAPE} all-gather(%x), replica_groups=[64,16]<=[1024], use_global_device_ids=true, {NOTES}
  %f = {SHAPE} fusion(%g), kind=kLoop, calls=%fused.N, {NOTES}
  ROOT %t = {STATE} tuple(%i, %f)
}}
"""
LOOP = (
    f"  %w.N = {STATE} while(%p), condition=%test, body=%body.N, "
    'backend_config={"known_trip_count":{"n":"8"}}\n'
)


def dump(megabytes):
    """A module of about this size, and the bytes that a device receives."""
    numbers = list(map(str, range(megabytes * 10**6 // len(LAYER + LOOP))))
    text = (
        "HloModule step, is_scheduled=true, num_partitions=1024\n\n"
        "%test (p: pred[]) -> pred[] {\n  ROOT %p = pred[] parameter(0)\n}\n"
        + "".join(LAYER.replace(".N", f".{number}") for number in numbers)
        + f"\nENTRY %main (p: {STATE}) -> {STATE} {{\n  %p = {STATE} parameter(0)\n"
        + "".join(LOOP.replace(".N", f".{number}") for number in numbers)
        + "}\n"
    )
    return text.encode(), len(numbers) * 8 * (512 * 4096 * 2) * 15 // 16


def test_a_dump_of_100_mb(compare, benchmark):
    seconds = {}

    def read(megabytes):
        text, expected = dump(megabytes)
        start = process_time()
        assert rs.module_traffic(text, "data=64,model=16").total_bytes == expected
        seconds[megabytes] = process_time() - start

    read(10)
    benchmark.pedantic(read, (100,), rounds=1)
    note = f"{seconds[100]:.1f} s of CPU, against {seconds[10]:.2f}"
    compare.figure("time / a tenth of it", seconds[100] / seconds[10], at_most=12, note=note)


def test_the_worst_reshards(compare, benchmark):
    """Every pair of shardings of one array, with a row for each of the four worst ratios."""
    report = benchmark.pedantic(traffic, ("x=4,y=2", (8, 8, 8)), rounds=1)
    assert len(report.reshards) == 19 * 18 and not any(each.error for each in report.reshards)
    groups = [list(group) for _, group in groupby(report.reshards, lambda each: each.ratio)][:4]
    table = replace(report, reshards=[group[0] for group in groups]).to_markdown().split("\n\n")[1]
    counts = ["Reshards", "--:", *(len(group) for group in groups)]
    rows = [f"{row} {count} |" for row, count in zip(table.splitlines(), counts, strict=True)]
    title, _, total = report.to_markdown().split("\n\n")
    compare.publish("worst-reshards", "\n".join([f"{title}:", "", *rows, "", total]))
