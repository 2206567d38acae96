"""The cases themselves: their ids, their coverage, and the rules that they cite."""

import re
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checked_rules import checked_in
from command import TESTS
from planted import quick_cases
from refshard_backends._protocol.wire import question_from_json, to_json
from refshard_conformance import SetupError
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.features import CORNERS
from refshard_conformance._case.ids import parse_id
from refshard_conformance._case.rules import rules, spec_directory
from refshard_conformance._case.values import make_values
from refshard_conformance._expect.expectation import expect
from refshard_conformance._expect.values import whole
from refshard_conformance._generate.families.regression import regressions
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import families, plan

ROOT = TESTS.parent
TWO_PROCESSES = Target(processes=(0, 0, 0, 0, 1, 1, 1, 1))
EXAMPLE = "reshard/x=2,y=4:ee@7,6,5,4,3,2,1,0/bf16[8,4]:edge@P((y,x),_)/reshard(v0,to=P(_,y))/jit"


def cited_in(*patterns):
    prefixes = "|".join({rule.partition("-")[0] for rule in rules()})
    texts = (path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    return {rule for text in texts for rule in re.findall(rf"\b(?:{prefixes})-\d+\b", text)}


def exercised():
    cases = [each for name in families() for each in quick_cases(name)]
    cases += [
        each
        for name in families()
        if not quick_cases(name)
        for each in plan(TWO_PROCESSES, select=[name])
    ]
    return {rule for each in cases for rule in each.rules}


def test_every_heading_of_the_spec_is_one_rule():
    pages = "".join(page.read_text() for page in spec_directory().glob("*.md"))
    assert sorted(re.findall(r"^### (\S+)", pages, re.M)) == sorted(rules())


def test_every_cited_rule_exists():
    folders = ("refshard", "backends", "conformance", "cli", "tests", "docs", "examples")
    cited = cited_in(
        *(f"{folder}/**/*.{kind}" for folder in folders for kind in ("py", "md", "toml"))
    )
    source = "".join(
        path.read_text() for folder in folders[:4] for path in ROOT.glob(f"{folder}/**/*.py")
    )
    cited |= set(re.findall(r'Error\(\s*"([A-Z]+-\d+)"', source))
    assert cited - set(rules()) == set()


@pytest.mark.slow
def test_quick_exercises_every_required_rule():
    assert exercised() - set(rules()) == set()
    assert {rule.id for rule in rules().values() if rule.required} - exercised() == set()


@pytest.mark.slow
def test_every_rule_has_a_case_or_a_test():
    tested = set().union(*(checked_in(path.read_text()) for path in TESTS.rglob("test_*.py")))
    assert set(rules()) - exercised() - tested == set()


def test_only_a_marker_or_code_that_a_test_runs_counts_as_checking_a_rule():
    source = textwrap.dedent('''
        """A-1"""
        UNUSED = "A-2"
        TABLE = [(len, "B-1")]

        @pytest.mark.rule("B-2")
        def test_marked():  # A-3
            """A-4"""
            assert len([]) == 0, "A-5"
            print("A-6")

        @pytest.mark.parametrize(("call", "rule"), TABLE)
        def test_table(call, rule):
            assert refusal(call).rule == rule

        def test_refusal():
            with pytest.raises(ValueError, match="B-3"):
                int("")
            for rule in ["B-4"]:
                assert refusal(len).rule == rule

        @pytest.mark.rule("A-7")
        def test_that_asserts_nothing():
            pass
    ''')
    assert checked_in(source) == {"B-1", "B-2", "B-3", "B-4"}


@pytest.mark.parametrize("name", families())
@pytest.mark.slow
def test_quick_covers_the_corners_of_each_family(name):
    cases = quick_cases(name) or plan(TWO_PROCESSES, select=[name])
    assert cases
    assert families()[name].covers.difference(*(each.features for each in cases)) == set()


def test_smoke_has_every_corner_and_the_extreme_dtypes():
    features = set().union(*(each.features for each in plan(Target(profile="smoke"), seed=5)))
    assert features >= {*CORNERS, "dtype:bool", "dtype:int4", "dtype:complex128"}


def test_a_seed_fixes_the_cases_and_another_changes_them():
    def ids(seed):
        return [each.case.id for each in plan(Target(), seed, ["building"])]

    assert ids(1) == ids(1) != ids(2)


def test_a_pooled_family_draws_on_what_full_runs_at_any_seed():
    full = {each.case.id for each in plan(Target(profile="full"), 1, ["memory"])}
    for profile in ("smoke", "quick"):
        assert {each.case.id for each in plan(Target(profile=profile), 2, ["memory"])} < full


@pytest.mark.parametrize("name", families())
@pytest.mark.slow
def test_ids_and_questions_round_trip(name):
    for each in quick_cases(name)[::3]:
        read, sent = parse_id(each.case.id), to_json(each.case.question)
        assert read.id == each.case.id
        assert to_json(read.question) == sent == to_json(question_from_json(sent))


@pytest.mark.parametrize(
    "pasted", [f" '{EXAMPLE}'\n", f"“{EXAMPLE}”", f"{EXAMPLE[:30]}\r\n    {EXAMPLE[30:]}"]
)
def test_a_pasted_id_reads_the_same(pasted):
    assert parse_id(pasted).id == EXAMPLE


@given(
    st.integers(0, len(EXAMPLE)), st.integers(0, 6), st.text('xP(),=/;@_"\\{}[]:09-e?', max_size=4)
)
def test_a_damaged_id_is_a_case_or_a_clear_error(at, cut, inserted):
    try:
        case = parse_id(EXAMPLE[:at] + inserted + EXAMPLE[at + cut :])
        expect(case)
    except (SetupError, InvalidCase) as error:
        assert "case" in str(error) or "there is no" in str(error)
    else:
        assert parse_id(case.id) == case


@pytest.mark.parametrize(
    ("pattern", "families_selected"),
    [
        ("reshard", {"reshard"}),
        ("reshard-*", {"reshard-jit", "reshard-across"}),
        ("hlo/x*", {"hlo"}),
    ],
)
def test_patterns_select(pattern, families_selected):
    assert {
        each.case.family for each in plan(Target(profile="smoke"), 0, [pattern])
    } == families_selected


def test_only_an_output_sharding_that_changes_the_unreduced_axes_may_be_refused():
    terms = "case/x=2:e/f32[2,2]@P(x,_)/from_terms(v0,to=P(_,unreduced=(x)))"
    endings = ["/jit,out=P(_)", "/jit,out=P(_,unreduced=(x))", ";reshard(v1,to=P(_))/jit"]
    assert [expect(parse_id(terms + each)).may_refuse for each in endings] == [True, False, False]


@pytest.mark.parametrize("entry", regressions(), ids=lambda entry: entry["id"])
def test_the_model_gives_each_regression_its_literal_value(entry):
    expectation, right = expect(parse_id(entry["id"])), entry["right"]
    assert expectation.case.id == entry["id"]
    assert entry["note"]
    if isinstance(right, str):
        assert expectation.refusal.rule == right
    elif isinstance(right, dict):
        assert expectation.outputs[0].value == right
    else:
        values = [whole(output.value) for output in expectation.outputs]
        value = values[0] if len(values) == 1 else np.stack(values)  # a row for each output
        literal = np.array(right).astype(value.dtype)
        # Nested lists cannot show the dimensions that follow an empty one.
        assert literal.shape == np.shape(value.tolist())
        np.testing.assert_array_equal(value.ravel(), literal.ravel())


@pytest.mark.parametrize(
    ("dtype", "fill", "number", "values"),
    [
        ("float32", "position", 1, [101, 102, 103, 104, 105]),
        ("int8", "edge", 0, [127, 2, -128, 4, 126]),
        ("float16", "edge", 0, [-0.0, 2, 2**-24, 4, np.inf]),
        ("int32", "small", 0, [2, -2, -3, 4, 0]),
        ("int32", "shuffled", 0, [1, 3, 4, 5, 2]),
    ],
)
def test_fills_never_change(dtype, fill, number, values):
    """Stored ids mean these values."""
    assert make_values(dtype, (5,), fill, number).tobytes() == np.array(values, dtype).tobytes()


def test_an_uneven_constraint_may_be_refused_only_where_it_can_reach_the_result():
    programs = [("2", "jit"), ("2", "jit,out=P()"), ("4", "jit")]
    ids = [f"case/x=4/f32[{n}]@P()/with_sharding_constraint(v0,to=P(x))/{o}" for n, o in programs]
    assert [expect(parse_id(each)).may_refuse for each in ids] == [True, False, False]
