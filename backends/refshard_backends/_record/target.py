"""Loading the function that a user names as ``FILE.py:NAME`` or ``MODULE:NAME``."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from refshard_backends._protocol.subject import CannotCheck

_OURS = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), os.path.join(_OURS, ""), "<")


class Call(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    reference: Callable[..., Any] | None = None


def is_users(file: str) -> bool:
    """Whether a source file is the user's own, and not ours, Python's or an installed library's."""
    installed = {"site-packages", "dist-packages", "refshard_conformance"}
    return not file.startswith(_NOT_THE_USERS) and installed.isdisjoint(file.split(os.sep))


def account_of(error: BaseException) -> str:
    """An exception in a few lines, with the last line of the user's own that it passed."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    # Its first paragraph, with those that a colon leads on to.
    message = re.split(r"(?<!:)\n\n", str(error).strip())[0].replace("\n\n", " ")
    return f"{type(error).__name__}: {message[:600]}{place}"


def _imported(source: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    sys.argv = [source]
    if not source.endswith(".py"):
        return importlib.import_module(source)
    folder, file = os.path.split(os.path.abspath(source))
    sys.path.insert(0, folder)
    name = file.removesuffix(".py")
    if name in sys.modules:  # a file named random.py must not take the place of that module
        name = f"checked_{name}"
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, file))
    assert spec is not None and spec.loader is not None  # so it is for any name that ends in .py
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def built_call(target: Mapping[str, Any]) -> Call:
    """Imports the target's ``source`` and calls its ``name``. Raises `CannotCheck`."""
    source, name = target["source"], target["name"]
    try:
        module = _imported(source)
    except (Exception, SystemExit) as error:
        raise CannotCheck(f"cannot import {source}: {account_of(error)}") from None
    build = getattr(module, name, None)
    if not callable(build):
        raise CannotCheck(f"{source} has no function {name}")
    try:
        built = build()
    except (Exception, SystemExit) as error:
        raise CannotCheck(f"{name}() raised {account_of(error)}") from None
    wanted = f"{name}() must return (fn, args) or (fn, args, reference)"
    if not (isinstance(built, tuple | list) and len(built) in (2, 3) and callable(built[0])):
        raise CannotCheck(f"{wanted}, not {built!r:.60}")
    call = Call(*built)
    given: Any = call.args
    if not isinstance(given, tuple | list):
        raise CannotCheck(f"{wanted}, with args a tuple such as (x,), not {type(given).__name__}")
    if not (call.reference is None or callable(call.reference)):
        raise CannotCheck(f"{wanted}, with reference a function")
    return call._replace(args=tuple(given))
