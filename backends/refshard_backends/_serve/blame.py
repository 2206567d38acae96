"""Whose code an exception comes from: a shipped adapter's, or the framework's."""

from __future__ import annotations

import dis
import re
import traceback
from pathlib import Path
from types import TracebackType

_PACKAGE = Path(__file__).parents[1]
# These folders also raise on behalf of a user's backend, as when its answer is malformed.
_NOT_ADAPTERS = ("_serve", "_protocol")
_BAD_CALL = re.compile(
    r"([\w.<>]+)\(\) (got an unexpected|got multiple values|missing \d+ required|takes )"
)
# What an instruction raises only by a mistake of the code that it stands in.
_MISTAKES: dict[str, tuple[type[Exception], ...]] = {
    "LOAD_": (NameError, AttributeError),
    "STORE_ATTR": (AttributeError,),
    "IMPORT_": (ImportError,),
    "UNPACK_": (TypeError, ValueError),
    "GET_ITER": (TypeError,),
    "BINARY_": (KeyError, ZeroDivisionError),
    "CALL": (ModuleNotFoundError,),
}


def _is_ours(filename: str) -> bool:
    return _PACKAGE in Path(filename).parents


def _is_adapter(filename: str) -> bool:
    return _is_ours(filename) and Path(filename).parent.name not in _NOT_ADAPTERS


def _defines(name: str, folder: Path) -> bool:
    """Whether an adapter's folder has the class or function with which a qualified name begins."""
    definition = re.compile(rf"^(class|def) {re.escape(name.partition('.')[0])}\b", re.MULTILINE)
    return any(definition.search(path.read_text("utf-8")) for path in folder.glob("*.py"))


def _is_mistake(error: BaseException, at: TracebackType) -> bool:
    """``at`` is the adapter's innermost frame.

    That it is the last one proves nothing: native code has no frames.
    """
    code, is_last = at.tb_frame.f_code, at.tb_next is None
    if isinstance(error, TypeError) and (call := _BAD_CALL.match(str(error))):
        return is_last or _defines(call[1], Path(code.co_filename).parent)
    if isinstance(error, AttributeError) and str(error).startswith("module "):
        # The adapter looked it up, directly or through the module's own `__getattr__`.
        return all("getattr" in frame.name for frame in traceback.extract_tb(at.tb_next))
    reached = [each for each in dis.get_instructions(code) if each.offset <= at.tb_lasti]
    name = reached[-1].opname if reached else ""
    if name == "RAISE_VARARGS":
        return is_last and not _is_reply(error)
    if name.startswith("BINARY_") and re.match("(list|tuple) index|unsupported op", str(error)):
        return is_last
    return any(name.startswith(op) and isinstance(error, kinds) for op, kinds in _MISTAKES.items())


def _is_reply(error: BaseException) -> bool:
    """Whether it is one of the protocol's exceptions, which an adapter raises on purpose."""
    return type(error).__module__.startswith("refshard_backends._protocol")


def own_mistake(error: BaseException) -> str | None:
    """What a shipped adapter did wrong and where, if that is where this exception began."""
    while error.__context__ is not None and _is_rewording(error):
        error = error.__context__
    frames, each = [], error.__traceback__
    while each is not None:
        frames.append(each)
        each = each.tb_next
    ours = [each for each in frames if _is_adapter(each.tb_frame.f_code.co_filename)]
    if not ours or not _is_mistake(error, ours[-1]):
        return None
    place = Path(ours[-1].tb_frame.f_code.co_filename).relative_to(_PACKAGE.parent)
    return f"{type(error).__name__}: {error} (at {place}:{ours[-1].tb_lineno})"


def _is_rewording(error: BaseException) -> bool:
    """Whether an adapter raised it in place of one that it caught."""
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and _is_adapter(frames[-1].filename) and error.__suppress_context__


def foreign_traceback(error: BaseException) -> str:
    """The traceback, less refshard's own frames."""
    whole = traceback.TracebackException.from_exception(error)
    pending = [whole]
    for part in pending:
        part.stack[:] = [frame for frame in part.stack if not _is_ours(frame.filename)]
        pending += filter(None, [part.__cause__, part.__context__])
    return "".join(whole.format())
