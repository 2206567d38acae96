"""The generators, and the model against JAX on one device."""

import runpy
from random import Random

import numpy as np
import pytest

from planted import quick_cases
from refshard._internals import OPS, kind_of
from refshard_backends import Options
from refshard_conformance import Verdict
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect, values_of
from refshard_conformance._generate.programs import ProgramBuilder
from refshard_conformance._generate.sampling import random_dtype, random_mesh, random_rank
from refshard_conformance._judge.controls import unsharded
from refshard_conformance._judge.judge import judge_answer
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._run.script import complete_script


@pytest.fixture(scope="module")
def jax_backend():
    import jax

    from refshard_backends._jax.backend import JaxBackend

    settings = ("jax_enable_x64", "jax_use_shardy_partitioner")
    before = {name: getattr(jax.config, name) for name in settings}
    yield JaxBackend(Options())
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.parametrize("family", [*(f"op-{name}" for name in OPS), "gradient", "loop"])
@pytest.mark.slow
def test_the_model_agrees_with_unsharded_jax(jax_backend, family):
    cases = quick_cases(family)
    for case in cases[: len(cases) // 4]:
        alone = expect(unsharded(case.case).replace(out=None))
        outcome = judge_answer(alone, jax_backend.run(alone.case.question))
        assert not outcome.verdict.is_failure, (alone.case.id, outcome.diagnosis)


@pytest.mark.parametrize(
    "family",
    [
        *(f"op-{name}" for name in OPS),
        "gradient",
        "loop",
        "op-unreduced",
        "random-bits",
    ],
)
@pytest.mark.slow
def test_a_case_runs_as_a_script(jax_backend, family, tmp_path):
    case = expect(unsharded(quick_cases(family)[-1].case).replace(out=None))
    path = tmp_path / "case.py"
    path.write_text(complete_script(case, jax_backend.script(case.case.question)))
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(path), run_name="__main__")
    assert end.value.code == 0


def test_chains_of_random_ops_are_valid_cases():
    used = set()
    for seed in range(200):
        rng = Random(seed)
        program = ProgramBuilder(rng, random_mesh(rng, 8))
        first = DESCRIPTIONS[list(OPS)[seed % len(OPS)]]
        dtypes = (random_dtype(rng), "float32", "complex64", "int32")
        dtype = next(each for each in dtypes if kind_of(np.dtype(each)) in first.op.kinds)
        value = program.random_input(dtype, max(random_rank(rng), first.least_rank))
        for _ in range(5):
            names = [first.name, *rng.sample(list(OPS), len(OPS))]
            *_, value = next(filter(None, (program.add_op(name, value) for name in names)))
        case = program.case([value])
        used |= {step.op for step in case.steps}
        assert parse_id(case.id) == case
        np.testing.assert_array_equal(values_of(case)[-1].value, value.array, strict=True)
        assert value.array.size <= 1024
    assert used == set(OPS)


def test_a_pools_cotangent_varies_as_its_argument_does(jax_backend):
    """JAX is right to refuse any other under `check_vma`, so no case may ask that of it."""

    def case(extent, spec, options=""):
        return parse_id(
            f"case/x=2/f32[{extent}]@P();f32[4]@P()/shard_map(v0,v1,body={{select_and_scatter_add("
            "v0,v1,padding=((0,0)),select=max,window_dimensions=(2),window_strides=(2))},"
            f"{options}in_specs=({spec},P(x)),out_spec=P(x))/jit"
        )

    with pytest.raises(InvalidCase, match="must vary as its argument does"):
        expect(case(1, "P()"))
    for valid in map(expect, (case(2, "P(x)"), case(1, "P()", "check_vma=false,"))):
        assert judge_answer(valid, jax_backend.run(valid.case.question)).verdict is Verdict.PASS
