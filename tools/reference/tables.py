"""The rows of each table, read from the code and data. The templates lay them out."""

from __future__ import annotations

import importlib
import inspect
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import refshard
from refshard._internals import OPS
from refshard_conformance import KnownFailure, load_known_failures
from refshard_conformance._case.features import CORNER_MEANINGS, DECLARED
from refshard_conformance._case.rules import rules
from refshard_conformance._expect.steps import step_parameters, step_summaries
from refshard_conformance._judge.known import DOUBTS, KINDS
from tools.reference import counts, signatures

Row = dict[str, Any]

PACKAGES = ("refshard", "refshard_backends", "refshard_conformance")


def _notes(file: str, table: str, subjects: Collection[str]) -> dict[str, Any]:
    """What was written by hand about some of ``subjects``. A note on nothing is an error."""
    path = Path(__file__).with_name(file)
    notes: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8"))[table]
    if orphans := sorted(notes.keys() - set(subjects)):
        raise SystemExit(f"{path}: [{table}] has notes on {orphans}, which do not exist")
    return notes


def _public_modules() -> list[str]:
    files = Path(refshard.__file__).parent.glob("[!_]*.py")
    return sorted([*PACKAGES, *(f"refshard.{file.stem}" for file in files)])


def _markdown(docstring: str) -> str:
    return docstring.replace("``", "`")


def _summary(thing: object) -> str:
    """The first paragraph of its own docstring, in Markdown."""
    return _markdown(inspect.cleandoc(thing.__doc__ or "").partition("\n\n")[0])


def names() -> Iterator[tuple[str, list[Row]]]:
    """Each public module, with its exports. A value has no docstring, so a note describes it."""
    exports = {
        module: {name: getattr(imported, name) for name in imported.__all__}
        for module in _public_modules()
        for imported in [importlib.import_module(module)]
    }
    notes = _notes("notes.toml", "value", {name for each in exports.values() for name in each})
    for module, things in exports.items():
        rows = []
        for name, thing in sorted(things.items(), key=lambda item: (item[0].casefold(), item[0])):
            if inspect.isclass(thing):
                kind = "exception" if issubclass(thing, BaseException) else "class"
            elif inspect.ismodule(thing):
                kind = "module"
            else:
                kind = "function" if inspect.isroutine(thing) else "value"
            summary = notes.get(name, "") if kind == "value" else _summary(thing)
            rows.append({"name": name, "kind": kind, "summary": summary})
        yield module, rows


def ops() -> Iterator[Row]:
    """In the order of their rules."""
    notes, order = _notes("notes.toml", "op", OPS), list(rules())
    found = step_parameters()
    for op in sorted(OPS.values(), key=lambda op: order.index(op.rule)):
        signature = found[op.name]
        yield {
            "name": op.name,
            "rule": op.rule,
            "kinds": op.kinds,
            "operands": signatures.operands(signature),
            "parameters": signatures.parameters(signature),
            "note": notes.get(op.name, ""),
        }


def steps() -> Iterator[Row]:
    """All but the ops, by name."""
    found = {name: each for name, each in step_parameters().items() if name not in OPS}
    notes, summaries = _notes("notes.toml", "step", found), step_summaries()
    for name, signature in sorted(found.items()):
        yield {
            "name": name,
            "operands": signatures.operands(signature),
            "parameters": signatures.parameters(signature),
            "summary": _markdown(summaries[name]),
            "note": notes.get(name, ""),
        }


def features() -> dict[str, Mapping[str, str]]:
    return {"declared": DECLARED, "corners": CORNER_MEANINGS}


def _defect(entry: KnownFailure, example: dict[str, str] | None) -> Row:
    needs = [f"{name}={value}" for name, value in entry.config.items()]
    return {
        "name": entry.name.removeprefix(f"{entry.backend}-"),
        "entry": entry,
        "releases": " or ".join(f"`{each}`" for each in entry.versions) or "all",
        "conditions": [each for each in (*needs, entry.mode, entry.platform) if each],
        "example": example,
        "doubt": DOUBTS.get(entry.doubt),
    }


def defects() -> Iterator[Row]:
    """For each backend that has any: its notes, and its defects by name."""
    entries = sorted(load_known_failures(), key=lambda entry: entry.name)
    backends = sorted({entry.backend for entry in entries})
    notes = _notes("defects.toml", "backend", backends)
    examples = _notes("defects.toml", "example", [entry.name for entry in entries])
    for backend in backends:
        rows = [_defect(e, examples.get(e.name)) for e in entries if e.backend == backend]
        yield {
            "title": backend,
            "before": "",
            "after": "",
            **notes.get(backend, {}),
            "name": backend,
            "counts": counts.tally(row["entry"] for row in rows),
            "entries": len(rows),
            "causes": counts.causes(row["entry"] for row in rows),
            "stages": counts.stages(row["entry"] for row in rows),
            "by_kind": {kind: [r for r in rows if r["entry"].kind == kind] for kind in KINDS},
        }
