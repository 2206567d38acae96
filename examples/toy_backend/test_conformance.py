import pytest


@pytest.mark.refshard("toy", profile="smoke")
def test_conformance(refshard_case):
    refshard_case.check()
