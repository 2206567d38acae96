import json

import pytest

import refshard as rs
from command import refshard


def warning(rows, source="{devices=[4,1]<=[4]}"):
    return (
        "W0102 10:00:00.1 7 spmd_partitioner.cc:1] [SPMD] Involuntary full rematerialization. The "
        f"compiler cannot go from sharding {source} to {{devices=[1,4]<=[4]}} efficiently for HLO "
        f"operation %copy.{rows} = f32[{rows},8]{{1,0}} copy(%p), sharding={source}, "
        f'metadata={{op_name="jit(f)/op{rows}"}}. As the last resort, SPMD will replicate it.\n'
        "step 1: the loss has sharding {replicated}\n"
    )


def test_plan_ranks_the_warnings_of_a_log(tmp_path):
    log = warning(2) + warning(64) + warning(1, "{devices=[4,1]<=[5]}") + warning(8) + warning(2)
    (tmp_path / "log").write_text(log)
    rows = json.loads(refshard("plan", tmp_path / "log", "--json").stdout)["warnings"]
    # Each of 4 devices lacks 3 shards of the whole, but only 3/4 of its own new block.
    assert [(row["line"], row["bytes_moved"], row["bytes_needed"]) for row in rows] == [
        (line, 4 * 3 * size, 3 * size)
        for line, size in [(3, 64 * 32), (7, 8 * 32), (1, 2 * 32), (9, 2 * 32)]
    ] + [(5, None, None)]
    printed = rs.rank_rematerializations(log).text()
    assert printed.index("op64") < printed.index("op8") < printed.index("op2")
    assert "line 5" in printed


def test_the_older_wording():
    log = (
        "[spmd] Involuntary full rematerialization. The compiler was not able to go from sharding "
        "{devices=[2,1]0,1} to {devices=[1,2]0,1} without doing a full rematerialization of the "
        "tensor for HLO operation: %c = s8[3,4]{1,0} copy(%p), sharding={devices=[2,1]0,1}. You "
        "probably want to enrich the sharding annotations.\n"
    )
    (found,) = rs.rank_rematerializations(log).warnings
    assert (found.instruction, found.bytes_moved) == ("%c", 24)


@pytest.mark.parametrize(
    "line",
    [
        "I0102 params: NamedSharding(mesh=Mesh('data': 2, 'model': 8), spec=P('data', 'model'))",
        "I0102 batch: PartitionSpec('data', None), as f32[128,1024]",
        "%p = f32[3,3] parameter(0), sharding={devices=[2,1]<=[2]}",
        "cut short: {devices=[2,",
    ],
)
def test_one_warning_is_planned_amid_the_other_lines_of_its_log(line):
    for log in (f"{line}\n{warning(2)}", f"{warning(2)}{line}\n"):
        plan = rs.explain_reshard(log).plan
        assert (plan.source.shape, plan.total_bytes) == ((8, 8), 3 * 2 * 32)
