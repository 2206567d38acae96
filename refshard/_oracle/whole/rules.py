"""Rules that give a model's tensors their specs: patterns on names, and logical axis rules."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from refshard._core.errors import ShardingError
from refshard._core.foreign import from_jax
from refshard._core.spec import UNCONSTRAINED, PartitionSpec, entry_axes
from refshard._notation.jax import spec_from_text
from refshard._oracle.report import SCHEMA
from refshard._oracle.whole.tensors import Tensor, file_text

_LOGICAL = "logical_axis_rules"
_EXAMPLE = """[["mlp\\\\.up", "P('tp', 'fsdp')"], [".*", "P()"]]"""
# Inside brackets, YAML cuts such a spec at its commas.
_UNQUOTED_SPEC = re.compile(r",[ \t]*+(?:P|PartitionSpec)\(")


class Pattern(NamedTuple):
    """Tensors in whose name ``regex`` is found get this spec."""

    regex: re.Pattern[str]
    spec: PartitionSpec


class LogicalRule(NamedTuple):
    """A dimension with this logical name may be split over these mesh axes."""

    name: str
    axes: tuple[Any, ...]


@dataclass(frozen=True)
class Rules:
    """Where there are ``logical`` rules, the specs of the ``patterns`` hold logical names."""

    patterns: tuple[Pattern, ...] = ()
    logical: tuple[LogicalRule, ...] = ()

    def first_match(self, tensor: Tensor) -> int | None:
        spellings = set(tensor.spellings)
        for number, pattern in enumerate(self.patterns):
            if any(map(pattern.regex.search, spellings)):
                return number
        return None


def mesh_spec(names: Sequence[Any], rules: Sequence[LogicalRule]) -> PartitionSpec:
    """The spec for dimensions with these logical names (MODEL-3)."""
    logical = [name for name in names if isinstance(name, str)]
    if len(set(logical)) < len(logical):
        raise ShardingError("MODEL-3", f"the logical axes {tuple(names)} repeat a name")
    entries = {dim: name for dim, name in enumerate(names) if not isinstance(name, str)}
    for name, axes in rules:
        taken = {axis for entry in entries.values() for axis in entry_axes(entry)}
        if name in logical and names.index(name) not in entries and taken.isdisjoint(axes):
            entries[names.index(name)] = axes
    return PartitionSpec(*(entries.get(dim) for dim in range(len(names))))


def _fault(where: str, cause: str) -> ShardingError:
    return ShardingError("MODEL-2", f"{where}: {cause}")


class _Table(dict[Any, Any]):
    """A table from a file. JSON and YAML let a key stand twice, and keep only its last value."""

    def __init__(self, items: Iterable[tuple[Any, Any]], keys: Iterable[Any]) -> None:
        super().__init__(items)
        self.repeated = [key for key, count in Counter(keys).items() if count > 1]


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=lambda items: _Table(items, (k for k, _ in items)))


def _yaml(text: str) -> Any:
    import yaml  # late: importing the model needs NumPy alone

    class Loader(yaml.SafeLoader):
        def table(self, node: yaml.MappingNode) -> _Table:
            keys = [str(key.value) for key, _ in node.value]  # before `<<` merges others in
            return _Table(self.construct_mapping(node, deep=True).items(), keys)

    Loader.add_constructor(Loader.DEFAULT_MAPPING_TAG, Loader.table)
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"{error.problem}{place}") from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _document(path: Path) -> Any:
    """The data in a file. JSON and TOML are told by the suffix, and YAML includes JSON."""
    text = re.sub("\r\n?", "\n", file_text(path))
    syntax = {".json": "JSON", ".toml": "TOML"}.get(path.suffix.lower(), "YAML")
    try:
        if syntax == "YAML":
            return _yaml(text)
        return _json(text) if syntax == "JSON" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = ""
        if "escape" in str(error).lower():
            hint = r"; in quotes, a backslash is written \\"
        elif _UNQUOTED_SPEC.search(text):
            hint = "; put each spec in double quotes"
        raise _fault(str(path), f"it is not valid {syntax}: {str(error)[:200]}{hint}") from None


def _pairs(given: Any, where: str) -> list[tuple[str, Any]]:
    """From a table, a list of pairs, or a list of tables with a pattern and a spec."""
    if isinstance(given, _Table) and given.repeated:
        raise _fault(where, f"there are two rules for {given.repeated[0]!r:.60}; keep one")
    entries = list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(entries, list | tuple):
        raise _fault(where, f"rules are a list of pairs, such as {_EXAMPLE}")
    pairs = []
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, Mapping) and entry.keys() == {"pattern", "spec"}:
            entry = entry["pattern"], entry["spec"]
        elif isinstance(entry, Mapping) and len(entry) == 1:
            (entry,) = entry.items()
        if not (isinstance(entry, list | tuple) and len(entry) == 2):
            raise _fault(where, f"rule {number} is no pair; rules look like {_EXAMPLE}")
        name = entry[0].pattern if isinstance(entry[0], re.Pattern) else entry[0]
        if not isinstance(name, str):
            raise _fault(where, f"rule {number} must begin with text; put it in quotes")
        pairs.append((name, from_jax(entry[1])))
    return pairs


def _axes(entry: Any, where: str) -> tuple[Any, ...]:
    """One dimension's axes. TOML has no null, so an empty list or text says none too."""
    names = entry if isinstance(entry, list | tuple) else [entry]
    names = [name for name in names if name not in (None, "", "None", UNCONSTRAINED)]
    if not all(isinstance(name, str) for name in names):
        raise _fault(where, "an axis is named by text, and several by a flat list of it")
    return tuple(names)


def _pattern(pattern: str, spec: Any, where: str) -> Pattern:
    where = f"{where}, rule {pattern!r:.60}"
    try:
        regex = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        hint = "; write .* for any text" if "*" in pattern else ""
        raise _fault(where, f"it is no regular expression: {error}{hint}") from None
    if isinstance(spec, str):
        try:
            spec = None if spec == "None" else spec_from_text(spec)  # YAML takes None for text
        except ShardingError as error:
            cause = " ".join(error.message.split("\n")[0].split())
            advice = f"a spec looks like P('tp', None), and logical rules go under {_LOGICAL}"
            raise _fault(where, f"{cause} {advice}") from None
    if not isinstance(spec, PartitionSpec | list | tuple | None):
        raise _fault(where, "a spec looks like P('tp', None), or [\"tp\", null]")
    return Pattern(regex, PartitionSpec(*(_axes(entry, where) for entry in spec or ())))


def _are_logical(pairs: Sequence[tuple[str, Any]], logical_names: set[Any]) -> bool:
    """Whether a bare list is as Flax writes its rules: names of dimensions, and no spec."""
    texts = (str(value) for _, value in pairs if isinstance(value, PartitionSpec | str))
    has_specs = any("(" in text for text in texts)
    return not has_specs and any(name in logical_names for name, _ in pairs)


def _rules(document: Any, where: str, logical_names: set[Any]) -> Rules:
    if isinstance(document, Mapping) and document.keys() & {"rules", _LOGICAL}:
        if document.get("schema", SCHEMA) != SCHEMA:
            raise _fault(where, f"this release reads schema {SCHEMA}")
        # Other keys are left alone, since MaxText keeps its rules among all its settings.
        patterns, logical = (_pairs(document.get(key, []), where) for key in ("rules", _LOGICAL))
    elif _are_logical(pairs := _pairs(document, where), logical_names):
        patterns, logical = [], pairs
    else:
        patterns, logical = pairs, []
    if not patterns and not logical:
        raise _fault(where, f"there is no rule; rules look like {_EXAMPLE}")
    return Rules(
        tuple(_pattern(*pair, where) for pair in patterns),
        tuple(LogicalRule(name, _axes(axes, f"{where}, {name!r:.60}")) for name, axes in logical),
    )


def read_rules(given: Any, tensors: Sequence[Tensor]) -> Rules:
    """The rules of a file, of several in turn, or of the data that such a file would hold."""
    if given is None:
        return Rules()
    logical_names = {name for tensor in tensors for name in tensor.logical_axes or ()}
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not (
        isinstance(paths, list) and paths and all(isinstance(p, str | os.PathLike) for p in paths)
    ):
        return _rules(given, "the rules", logical_names)
    parts = [_rules(_document(Path(path)), str(path), logical_names) for path in paths]
    patterns = tuple(each for part in parts for each in part.patterns)
    return Rules(patterns, tuple(each for part in parts for each in part.logical))
