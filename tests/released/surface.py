"""Describes the public surface as data. `python tests/released/surface.py` prints it."""

import enum
import importlib
import inspect
import json
import re
import subprocess
import sys

MODULES = (
    "refshard",
    "refshard.lax",
    "refshard.replica",
    "refshard.sharding",
    "refshard_backends",
    "refshard_conformance",
    "refshard_cli.main",
)


def parameters(function):
    """Each parameter's name, kind and default; a default that is not plain data is "object"."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "object"

    return [[each.name, each.kind.name, default(each.default)] for each in found]


def members(cls):
    """The public attributes and special methods that our own classes give to `cls`."""
    special = re.compile(r"__(call|len|iter|getitem|contains|array|enter|exit)__")
    ours = [base for base in cls.__mro__ if base.__module__.startswith("refshard")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names = sorted(name for name in names if not name.startswith("_") or special.fullmatch(name))
    found = {name: getattr(cls, name, None) for name in names}
    return {
        name: parameters(each) if inspect.isroutine(each) else None for name, each in found.items()
    }


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value) if inspect.isfunction(value) else None}
    return {
        "parameters": None if issubclass(value, enum.Enum) else parameters(value),
        "members": members(value),
    }


def names():
    modules = map(importlib.import_module, MODULES)
    return {
        f"{module.__name__}:{name}": describe(getattr(module, name))
        for module in modules
        for name in module.__all__
    }


def help_of(*command):
    arguments = [sys.executable, "-m", "refshard_cli", *command, "--help"]
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def flags(*command):
    options = re.findall(r"^[│ ]{2,5}(-\S+(?:(?:,| /) -\S+)*)", help_of(*command), re.M)
    return sorted(set(re.findall(r"--?[a-z][\w-]*", " ".join(options))))


if __name__ == "__main__":
    commands = re.findall(r"^  ([a-z]+)  ", help_of().partition("Commands:")[2], re.M)
    surface = {"names": names(), "commands": {each: flags(each) for each in commands}}
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in rows.items())
        + "\n}"
        for section, rows in surface.items()
    )
    print("{" + ",\n".join(sections) + "}")
