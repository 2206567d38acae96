"""Each op draws from its own pool."""

from unittest import mock

import pytest

from refshard_conformance._generate.families.ops import families_of_ops
from refshard_conformance._generate.family import Target
from refshard_conformance._ops import DESCRIPTIONS

# A few ops show it as well as all would. Those of the mixed families are among them.
OLD = ("add", "transpose", "slice", "reduce_sum")
NEW = "pad"


def ids_with(names, target):
    with mock.patch.dict(DESCRIPTIONS, {name: DESCRIPTIONS[name] for name in names}, clear=True):
        return {
            family.name: [each.case.id for each in family.sampled_cases(target, 3, [])]
            for family in families_of_ops()
        }


@pytest.mark.parametrize("profile", ["smoke", "quick", "full"])
def test_adding_an_op_leaves_the_cases_of_the_others(profile):
    target = Target(profile=profile)
    before, after = ids_with(OLD, target), ids_with((OLD[0], NEW, *OLD[1:]), target)
    assert after.keys() - before.keys() == {f"op-{NEW}"}
    for family, old in before.items():
        assert [each for each in after[family] if f"{NEW}(" not in each] == old
    if profile != "smoke":
        grown = {family for family in before if after[family] != before[family]}
        assert grown == {"explicit", "constraint", "gradient"}
