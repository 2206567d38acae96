import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# For tests that use JAX in this process. Workers choose their own device count.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def interpreter():
    """The Python of an environment that `make test-all` builds, by its name."""

    def find(name):
        path = Path(__file__).parents[1] / ".venvs" / name / "bin" / "python"
        if not path.exists():
            pytest.fail(f"there is no {name} environment; `make test-all` builds it")
        return str(path)

    return find
