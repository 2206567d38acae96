"""The shardings of a text, each completed from what stands around it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refshard._core.errors import ShardingError
from refshard._core.limits import Shape
from refshard._core.mesh import AnyMesh
from refshard._notation import hlo, jax, sdy
from refshard._notation.anchors import Found, Scan
from refshard._notation.axes import mesh_text, ways
from refshard._notation.context import (
    ManualComputations,
    PythonValues,
    ValueInfo,
    instruction_between,
)
from refshard._notation.meshes import (
    Binder,
    Setting,
    TextMesh,
    distinct,
    flattened,
    mesh_from_object,
    read_typed_mesh,
)
from refshard._notation.mlir import Module
from refshard._notation.parsed import ParsedSharding, ShardingList, changed, dims_at, reshaped
from refshard._notation.scanner import Scanner, shortened
from refshard._notation.transport import cleaned, uncut, unquoted, unwrapped
from refshard._notation.values import DTYPE_PATTERN, WrittenType, parse_shape

_PARTITIONS = re.compile(r"num_partitions\s*=\s*([0-9]{1,8})\b")
_PARTITIONED = re.compile(r"is_scheduled=true|ENTRY\s+%?[\w.-]{0,200}_spmd\b")
_KEY = re.compile(r"""(?<![\w.])([\w.]*shardings?)\s*=\s*\\*["']*$""")
_XLA_KEY, _SHARDY_KEY = "sharding", "xla.sdy.sharding"  # of an instruction's own sharding
_WARNING = re.compile(r"from\s*sharding\s*$")
_OPERATION = re.compile(r"for\s*HLO\s*operation")
_PLAIN_TYPE = re.compile(rf"\s*+(?:ShapedArray\(|~)?({DTYPE_PATTERN}\[[0-9,\s]*+\])\)?\s*+")
# The inside of a sharding, copied without its brackets, and how to make it whole.
_FRAGMENTS = {
    r"\s*(?:devices\s*=\s*\[[0-9]|maximal\s+device|(?:replicated|manual)\s*$)": "{{{}}}",
    r"\s*\[\s*\{": "<@mesh, {}>",
}
_ARRAY = re.compile(r"\s*+(?:Array\(|\[?Shard\(device=)")
_MOST_TO_UNWRAP = 2**20
_ADVICE = (
    "paste one such as {devices=[2,4]<=[8]}, #sdy.sharding<@mesh, [{\"x\"}, {}]>, P('x', None), "
    "f32[8@x,8], (Shard(0), Replicate()) or sharding_specs:x,unsharded, mesh:..."
)


class Unreadable(NamedTuple):
    """A sharding of a longer text that was refused."""

    name: str | None
    line: int | None
    text: str
    error: ShardingError


@dataclass
class Findings:
    """Everything in a text. A warning has two shardings: where its move begins, and ends."""

    entries: list[ParsedSharding | Unreadable] = field(default_factory=list)
    meshes: dict[str, TextMesh] = field(default_factory=dict)
    groups: list[list[int]] | None = None
    is_dump: bool = False
    is_warning: bool = False

    def score(self) -> tuple[bool, int, int, int]:
        """Higher for a reading that makes sense of more of the text. First: is it faultless?"""
        read = [entry for entry in self.entries if isinstance(entry, ParsedSharding)]
        count = len(read) if self.entries else len(self.meshes) + (self.groups is not None)
        faults, shapes = len(self.entries) - len(read), sum(e.shape is not None for e in read)
        return count > 0 and not faults, count, -faults, shapes


class _Reading:
    """Gives each sharding of a text its mesh and its value."""

    def __init__(self, text: str, given: TextMesh | None, shape: Shape | None, strict: bool):
        self.text = text
        scan = self.scan = Scan(text)
        self.findings = Findings(meshes=scan.meshes, groups=scan.groups, is_dump=scan.is_dump)
        self.bound: dict[tuple[Binder, object], ParsedSharding] = {}
        strict = strict and sum(found.size for found in scan.found) < 2
        apart = distinct(scan.meshes.values())
        self.setting = Setting(given, shape, strict, scan.meshes, scan.redefined, apart)
        self.partitioned = bool((_PARTITIONED if scan.is_dump else _OPERATION).search(text))
        if scan.is_dump and (partitions := _PARTITIONS.search(text)):
            self.setting.partitions = int(partitions[1]) or None
        self._complete()

    def _values(self) -> deque[tuple[Found, ValueInfo, bool]]:
        """Each sharding with its value, and whether that is an HLO instruction."""
        text, reached = self.text, 0
        module = Module(text) if "tensor<" in text or "manual_axes" in text else None
        computations, printed = ManualComputations(text), PythonValues(text)
        values: deque[tuple[Found, ValueInfo, bool]] = deque()
        instruction = None
        keys: dict[str, int] = {}  # the instruction's own shardings so far, and where in `values`
        for found in self.scan.found:
            named = _KEY.search(text[max(found.start - 48, reached) : found.start])
            key = named[1] if named else ""
            if later := instruction_between(text, reached, found.start):
                instruction, keys = later._replace(manual=computations.axes_at(found.start)), {}
            if instruction and key in (_XLA_KEY, _SHARDY_KEY) and key not in keys:
                # The two say the same, but only Shardy's can be told its manual axes.
                if not keys:
                    values.append((found, instruction, True))
                elif key == (_SHARDY_KEY if instruction.manual else _XLA_KEY):
                    values[min(keys.values())] = found, instruction, True
                keys[key] = len(values) - 1
            elif instruction and key.startswith("xla.sdy."):
                name = f"{instruction.name} {key.rpartition('.')[2]}"
                values.append((found, ValueInfo(name, manual=instruction.manual), False))
            elif module:
                values.append((found, module.value_at(found.start, found.size, key), False))
            else:
                values.append((found, printed.value_between(reached, found.start), False))
            reached = found.end
        return values

    def _complete(self) -> None:
        values = self._values()
        alone = len(values) == 1 and not self.findings.is_dump and not self.partitioned
        while values:
            found, value, is_instruction = values.popleft()
            if values and _WARNING.search(self.text[max(found.start - 40, 0) : found.start]):
                target = values.popleft()[0]
                end = values[0][0].start if values else len(self.text)
                # The warning's instruction repeats the source's sharding.
                if self._complete_warning(found, target, end) and values and values[0][2]:
                    values.popleft()
            else:
                self.findings.entries += self._entries(found, value, is_instruction, alone)

    def _entries(
        self, found: Found, value: ValueInfo, is_instruction: bool, alone: bool
    ) -> Iterator[ParsedSharding | Unreadable]:
        source, line = self.text[found.start : found.end], self.scan.scanner.locate(found.start)[0]
        if isinstance(found.binders, ShardingError):
            yield Unreadable(value.name, line, source, found.binders)
            return
        binders, arrays = found.binders, value.arrays
        if len(binders) == 1 and len(arrays) > 1:  # one sharding serves a whole tuple
            binders = [binders[0]] * len(arrays)
        self.setting.manual = value.manual
        for number, bind in enumerate(binders):
            name = f"{value.name or ''}[{number}]" if len(binders) > 1 else value.name
            try:
                if (key := (bind, value.manual)) not in self.bound:
                    self.bound[key] = bind(self.setting)
                text = self.bound[key].text or source.strip()
                sharding = changed(self.bound[key], name=name, line=line, text=text)
                if len(arrays) == len(binders):
                    sharding = self._typed(sharding, arrays[number], is_instruction)
                elif alone and len(binders) == 1:
                    sharding = self._with_stray_type(sharding)
                yield self._shaped(sharding)
            except ShardingError as error:
                shown = source if len(binders) == 1 else shortened(source)
                yield Unreadable(name, line, shown, error.with_traceback(None))

    def _typed(self, sharding: ParsedSharding, array: WrittenType, in_hlo: bool) -> ParsedSharding:
        doubt = ""
        if in_hlo and array.shape is not None and self.partitioned:
            return _from_shard(sharding, array)
        if in_hlo and not self.findings.is_dump and array.shape and self.setting.shape is None:
            doubt = (
                "The instruction's shape is taken as the whole array's, as it is before SPMD "
                "partitioning. After it, XLA prints the shape of one shard."
            )
        return changed(sharding, doubt, shape=array.shape, dtype=array.dtype)

    def _with_stray_type(self, sharding: ParsedSharding) -> ParsedSharding:
        """Takes the shape and dtype from elsewhere in the text, if it shows only one of each."""
        shapes = {array.shape for array in self.scan.arrays} - {None}
        dtypes = {array.dtype for array in self.scan.arrays} - {None}
        if sharding.shape is not None or len(shapes) != 1 or self.setting.shape is not None:
            return sharding
        shape, dtype = shapes.pop(), dtypes.pop() if len(dtypes) == 1 else None
        doubt = f"The shape {shape} that the text shows is taken as the whole array's."
        return changed(sharding, doubt, shape=shape, dtype=dtype)

    def _shaped(self, sharding: ParsedSharding) -> ParsedSharding:
        """Checks the rank. The caller's shape replaces the text's, unless there are many values."""
        shape, own = self.setting.shape, sharding.shape
        if shape is not None and (own is None or len(self.scan.found) < 2):
            sharding = reshaped(sharding, shape)
        if sharding.shape is not None:
            dims_at(sharding, sharding.shape)
        return sharding

    def _complete_warning(self, source: Found, target: Found, end: int) -> bool:
        """XLA's warning of rematerialization. Says whether it has its instruction, before ``end``.

        That instruction's shape is that of one shard of the source.
        """
        self.findings.is_warning = True
        operation = _OPERATION.search(self.text, target.end, min(end, target.end + 200))
        instruction = operation and instruction_between(self.text, operation.end(), end)
        arrays = instruction.arrays if instruction else ()
        array = arrays[0] if len(arrays) == 1 else WrittenType()
        shown: dict[str, Any] = {"shape": self.setting.shape, "dtype": array.dtype}
        for name, found in (("from", source), ("to", target)):
            text = self.text[found.start : found.end]
            line = self.scan.scanner.locate(found.start)[0]
            try:
                if isinstance(found.binders, ShardingError):
                    raise found.binders
                if len(found.binders) != 1:
                    raise ShardingError("PARSE-11", "the warning is about a tuple, not one array")
                sharding = changed(found.binders[0](self.setting), name=name, line=line, text=text)
                if name == "from" and shown["shape"] is None and array.shape is not None:
                    sharding = _from_shard(sharding, array)
                    shown["shape"] = sharding.shape
                self.findings.entries.append(self._shaped(changed(sharding, **shown)))
            except ShardingError as error:
                self.findings.entries.append(Unreadable(name, line, text, error))
        return bool(instruction)


def _from_shard(sharding: ParsedSharding, shard: WrittenType) -> ParsedSharding:
    extents = shard.shape or ()
    dims = dims_at(sharding, extents)
    shape = parse_shape([n * ways(dim.parts) for n, dim in zip(extents, dims, strict=True)])
    doubt = (
        f"Here XLA shows the shape of one shard, {extents}. The whole array is taken to be "
        f"{shape}; it is smaller if XLA padded it."
    )
    return changed(sharding, doubt if shape != extents else "", shape=shape, dtype=shard.dtype)


def _best_reading(text: str, given: TextMesh | None, shape: Shape | None, strict: bool) -> Findings:
    """Reads the text as it is and, since a wrap may cut a word or a number, with lines joined."""
    plain = _Reading(text, given, shape, strict).findings
    if len(text) > _MOST_TO_UNWRAP or "\n" not in text.strip():
        return plain
    whole_lines = uncut(text) if plain.is_dump else text
    joined = _Reading(unwrapped(whole_lines), given, shape, strict).findings
    if plain.entries and not joined.entries:
        return plain
    # Between equals, joining mends a word that was cut in two, but loses the line numbers.
    is_list = whole_lines == text and (plain.is_dump or len(plain.entries) > 2)
    keeps_lines = is_list or not joined.score()[0]
    if joined.score() < plain.score() or (joined.score() == plain.score() and keeps_lines):
        return plain
    joined.entries = [
        changed(entry, line=None)
        if isinstance(entry, ParsedSharding)
        else entry._replace(line=None)
        for entry in joined.entries
    ]
    return joined


def given_mesh(mesh: Any) -> TextMesh | None:
    """The caller's mesh: an object, or text in any notation."""
    if not isinstance(mesh, str):
        return None if mesh is None else mesh_from_object(mesh)
    text = unquoted(mesh)
    scanner = Scanner(text)
    if text.startswith("mesh["):
        scanner.expect("mesh")
        read = hlo.read_mesh(scanner)
    elif text.startswith("<"):
        read = sdy.read_mesh(scanner)
    elif text.startswith("OrderedDict"):
        read = jax.read_mesh(scanner)
    elif re.search(r"[Mm]esh\s*[(:@<]|\|", text):
        findings = _best_reading(text, None, None, True)
        used = (TextMesh(s.mesh, s._order, s._named) for s in _read(findings) if s.mesh)
        meshes = distinct([*findings.meshes.values(), *used])
        if len(meshes) != 1:
            raise ShardingError("PARSE-3", f"the mesh given holds {len(meshes)} meshes; give one")
        return meshes[0]
    else:
        try:
            read = read_typed_mesh(scanner)
            scanner.finish()
        except ShardingError as error:
            advice = "a mesh is written x=2,y=4, or as a framework prints it; "
            message = advice + error.message if error.rule == "PARSE-1" else error.message
            raise ShardingError(error.rule, message) from None
    scanner.finish()
    return read


def parse_mesh(mesh: Any) -> AnyMesh:
    """Reads ``x=2,y=4``, ``x:2 y:4``, ``2x4``, or a mesh as any of the frameworks prints it.

    The result is abstract unless the text lists devices.
    """
    return flattened(given_mesh(mesh) or mesh_from_object(mesh))


def find(text: str | bytes, mesh: Any = None, shape: Any = None, strict: bool = True) -> Findings:
    """Everything in the text. Refuses a text that holds nothing, unless it is a dump."""
    clean = cleaned(text)
    given, extents = given_mesh(mesh), None if shape is None else parse_shape(shape)
    findings = _best_reading(clean, given, extents, strict)
    if findings.entries or findings.meshes or findings.groups is not None or findings.is_dump:
        return findings
    if plain := _PLAIN_TYPE.fullmatch(clean):  # a type of JAX that names no axis
        sharding = jax.read_type(Scanner(plain[1]))(Setting(given))
        shape = sharding.shape if extents is None else extents
        return Findings([changed(sharding, text=plain[1], shape=shape)])
    for fragment, whole in _FRAGMENTS.items():
        if re.match(fragment, clean):
            return _best_reading(whole.format(clean.strip()), given, extents, strict)
    if clean.lstrip().startswith("{"):
        hlo.read(Scanner(clean))  # for its message, which points at the fault
    what = f"no sharding in {shortened(clean)!r}" if clean.strip() else "no text"
    advice = "print the array's .sharding" if _ARRAY.match(clean) else _ADVICE
    raise ShardingError("PARSE-1", f"there is {what}; {advice}")


def _read(findings: Findings) -> list[ParsedSharding]:
    """The shardings, unless one was refused."""
    for entry in findings.entries:
        if isinstance(entry, Unreadable):
            raise entry.error
    return [entry for entry in findings.entries if isinstance(entry, ParsedSharding)]


def shardings_of(findings: Findings) -> list[ParsedSharding]:
    """At least one sharding, or a refusal that says what the text holds instead."""
    if shardings := _read(findings):
        return shardings
    if findings.meshes:
        axes = mesh_text(next(iter(findings.meshes.values())).mesh)
        held = f"a mesh ({axes}) but no sharding; give it as the mesh of one, such as P('x')"
    elif findings.groups is not None:
        held = "the replica groups of a collective, but no sharding"
    else:
        held = "a module in which no value has a sharding"
    raise ShardingError("PARSE-11", f"the text holds {held}")


def parse(
    text: str | bytes, mesh: Any = None, *, shape: str | Sequence[int] | None = None
) -> ParsedSharding | ShardingList:
    """Reads the sharding in a text of HLO, Shardy, JAX, pmap, TensorFlow or torch.

    ``mesh`` is for a text that shows none: a `Mesh`, a mapping of names to sizes, or text such as
    ``"x=2,y=4"``. ``shape`` stands in for the text's. A text with several shardings gives a list.
    """
    shardings = shardings_of(find(text, mesh, shape))
    return shardings[0] if len(shardings) == 1 else ShardingList(tuple(shardings))
