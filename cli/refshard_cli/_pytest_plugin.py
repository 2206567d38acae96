"""The pytest plugin: a test that takes ``refshard_case`` runs once for each case of the suite.

pytest loads this module in every run, so it imports the suite only when such a test is collected.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import pytest

_PARAMETER = "refshard_case"

# Each is a keyword of the marker, and an option that overrides it: its default, type and help.
_SETTINGS: dict[str, tuple[Any, type, str]] = {
    "backend": (None, str, "A name from `refshard backends`, or module:Class."),
    "python": (None, str, "Run the backend in this interpreter."),
    "platform": ("cpu", str, "cpu, gpu, tpu, or a PJRT plugin's name."),
    "devices": (None, int, "Devices to use: 8 on cpu, else all."),
    "processes": (None, int, "Processes that share the devices."),
    "mode": ("", str, "Another way to run the backend, if it has one."),
    "launcher": ((), list, "Starts each worker, as in 'ssh node1 {worker}'. May be repeated."),
    "coordinator": (None, str, "Where process 0 listens. By default, on loopback."),
    "timeout": (60.0, float, "Seconds that one case may take."),
    "profile": ("quick", str, "smoke, quick or full."),
    "seed": (0, int, "Fixes the sampled cases."),
    "select": ((), list, "A family, a pattern or a case id. May be repeated."),
    "known_failures": ((), list, "More known failures, in TOML. May be repeated."),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("refshard", f"sharding conformance, for tests that take {_PARAMETER}")
    for name, (_, kind, text) in _SETTINGS.items():
        reading: dict[str, Any] = {"action": "append"} if kind is list else {"type": kind}
        flag = f"--refshard-{name.replace('_', '-')}"
        group.addoption(flag, metavar=name.upper(), help=text, **reading)


def pytest_configure(config: pytest.Config) -> None:
    keywords = ", ".join(_SETTINGS)
    config.addinivalue_line("markers", f"refshard({keywords}): what {_PARAMETER} ranges over")


def _checked(name: str, value: Any) -> Any:
    if name not in _SETTINGS:
        raise ValueError(f"the marker has no keyword {name!r}; choose {', '.join(_SETTINGS)}")
    kind = _SETTINGS[name][1]
    if kind is list:
        return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]
    if value is None:
        return _SETTINGS[name][0]
    value = str(value) if isinstance(value, Path) else value
    if not issubclass(type(value), int | float if kind is float else kind):
        raise ValueError(f"{name} must be of type {kind.__name__}, but is {value!r}")
    if name in ("devices", "processes", "timeout") and not 0 < value < float("inf"):
        raise ValueError(f"{name} must be a positive number, not {value}")
    return value


def _settings(metafunc: pytest.Metafunc) -> dict[str, Any]:
    """Options win over markers, and a function's marker over its module's."""
    settings = {name: default for name, (default, _, _) in _SETTINGS.items()}
    for marker in reversed(list(metafunc.definition.iter_markers("refshard"))):
        if len(marker.args) > 1:
            raise ValueError("the marker takes the backend, and then keywords only")
        given = dict(zip(["backend"], marker.args, strict=False), **marker.kwargs)
        settings |= {name: _checked(name, value) for name, value in given.items()}
    beside_test = metafunc.definition.path.parent
    settings["known_failures"] = [beside_test / each for each in settings["known_failures"]]
    for name, is_path in (("python", r"[^~].*/"), ("backend", r".*\.py:")):
        if re.match(is_path, settings[name] or ""):
            settings[name] = str(beside_test / settings[name])
    for name in _SETTINGS:
        if (value := metafunc.config.getoption(f"refshard_{name}")) is not None:
            kept = settings[name] if name == "known_failures" else None
            settings[name] = _checked(name, [*kept, *value] if kept else value)
    if settings["backend"] is None:
        raise ValueError('name a backend with @pytest.mark.refshard("NAME") or --refshard-backend')
    return settings


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _PARAMETER not in metafunc.fixturenames:
        return
    from refshard_backends import Options
    from refshard_conformance import Launch, SetupError, load_known_failures
    from refshard_conformance._run.pytest import parameters
    from refshard_conformance._workers.session import Session

    try:
        given = _settings(metafunc)
        known = load_known_failures(given["known_failures"])
        hardware = (given[name] for name in ("devices", "processes", "mode", "coordinator"))
        options = Options(given["platform"].lower(), *hardware)
        launch = Launch(
            given["backend"], given["python"], options, given["timeout"], given["launcher"]
        )
        session = Session(launch)
        metafunc.config.add_cleanup(session.retire)
        cases = parameters(session, given["profile"], given["seed"], given["select"], known)
    except (SetupError, ValueError) as error:
        raise pytest.Collector.CollectError(f"refshard: {error}") from None
    metafunc.parametrize(_PARAMETER, cases)


def pytest_itemcollected(item: pytest.Item) -> None:
    """Lets ``-k`` choose cases by their features and rules too."""
    if case := hasattr(item, "callspec") and item.callspec.params.get(_PARAMETER):
        item.extra_keyword_matches.update(case.features, case.rules)
