"""Finding the shardings in a text, and completing each from what stands around it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refshard._errors import ShardingError
from refshard._limits import Shape
from refshard._notation import hlo, jax, pmap, sdy, tensorflow, torch
from refshard._notation.axes import AnyMesh, mesh_text, ways
from refshard._notation.context import Module, Value, instruction_between
from refshard._notation.meshes import (
    Draft,
    Setting,
    TextMesh,
    flattened,
    mesh_from_object,
    read_typed_mesh,
)
from refshard._notation.parsed import ParsedSharding, ShardingList, changed, dims_at, reshaped
from refshard._notation.scanner import Scanner, cleaned, shortened
from refshard._notation.values import ArrayType, known_dtype, parse_shape, read_hlo_shape

_DTYPE = r"(?:pred|bool|key<\w{1,9}>|(?:b?f(?:loat)?|[su]|u?i(?:nt)?|c(?:omplex)?)[0-9]\w{0,20}+)"
_PLACEMENT = (
    r"(?:_?(?:Strided)?Shard|Replicate|_?(?:Mask|Norm)?Partial|_?MaskP|_?NormP)\("
    r"|R{0,64}+(?:_?S\((?=\s*+-?[0-9])|P\(\s*+(?:sum|avg|max|min|product|b(?:and|or|xor))\s*+\))"
)
# Stands before "shape", which these words make the shape of something other than the array.
_OF_THE_WHOLE = "".join(
    rf"(?i:(?<!{word}[ .]))" for word in ("shard", "local", "block", "device", "mesh", r"\]\.data")
)

# What the text of a compiler can hold. Where two anchors match, the first counts.
_COMPILER_ANCHORS = {
    "noise": r"metadata=(?=\{)|loc(?=\(\")",
    "mesh_definition": r"sdy\.mesh\s*+@",
    "mesh_attribute": r"#sdy\.mesh\s*+<",
    "hlo": r"(?<!\{)\{[\s{]{0,200}+(?:devices\s*+=|mesh\s*+\[|maximal\s*+device"
    r"|single_device|maximal_mesh|(?:replicated|manual|unreduced|unknown)\s*+(?:\}|metadata|shard_))",
    "hlo_attribute": r"(?<=sharding=)\{",
    "serialised": r"mhlo\.sharding\s*+=\s*+\"(?=\\0)",
    "sdy": r"#sdy\.sharding|\[\s*+<\s*+(?:@|mesh\s*+<)|<\s*+(?:@|mesh\s*+<)",
}
_ANCHORS = _COMPILER_ANCHORS | {
    "named": r"\bNamedSharding\s*+\(",
    "other": r"\b(?:GSPMD|Positional|SingleDevice)Sharding\s*+\(",
    "sdy_array": r"\bSdyArray\(",
    "pmap": r"\b(?:ShardingSpec|PmapSharding)\s*+\(",
    "tensorflow": r"sharding_specs\s*+:|maximal:true",
    "tensorflow_mesh": r"\|(?=[\w.-]{1,80}+=[0-9]{1,19}+[,|])",
    "torch_tensor": r"\bDTensor(?:Spec)?\((?=\s*+\w{1,20}+=)",
    "torch_spec": r"\bSpec\(",
    "torch_mesh": r"\b(?:DeviceMesh:?|init_device_mesh)\(",
    "torch": rf"[(\[]\s*+(?:R\s*+,\s*+){{0,64}}+(?:{_PLACEMENT})|(?<!\w)(?:{_PLACEMENT})"
    r"|(?<!\w)(?:R,\s*+){1,64}+(?=_?S\()|\A\s*+[(\[]?R[R,\s]*+[)\]]?\s*+\Z",
    "jax_mesh": r"\b(?:(?:Abstract)?Mesh|make_mesh)\(",
    "spec": r"\b(?:P|PartitionSpec)\s*+\(",
    "type": rf"\b{_DTYPE}(?:<\w{{1,20}}>)?\[[\w,\s*+]*+(?:@|\]\{{\s*+[^\W\d])",
    "array": rf"\b{_DTYPE}\[",
    "shape": rf"\b(?=shape){_OF_THE_WHOLE}shape\s*+[=:]\s*+(?=\([0-9,\s]{{0,999}}+\))",
    "dtype": r"\bdtype\s*+=\s*+[\w.]{1,40}+",
    "groups": r"replica_groups\s*+=",
}


def _pattern(anchors: dict[str, str]) -> str:
    return "|".join(f"(?P<{name}>{anchor})" for name, anchor in anchors.items())


_READERS: dict[str, Callable[[Scanner], Draft | list[Draft]]] = {
    "hlo": hlo.read,
    "hlo_attribute": hlo.read,
    "sdy": sdy.read,
    "named": jax.read_named,
    "other": jax.read_other,
    "sdy_array": jax.read_sdy_array,
    "spec": jax.read_spec,
    "type": jax.read_type,
    "pmap": pmap.read,
    "tensorflow": tensorflow.read,
    "torch": torch.read,
    "torch_spec": torch.read_spec,
    "torch_tensor": torch.read_tensor,
}
_MESH_READERS = {
    "jax_mesh": jax.read_mesh,
    "torch_mesh": torch.read_mesh,
    "tensorflow_mesh": tensorflow.read_mesh,
}

_DUMP = re.compile(
    r"HloModule\s|ENTRY\s+%?[\w.-]+\s*[({]|module\s+(?:@|attributes|\{)|func\.func\s"
)
_PARTITIONS = re.compile(r"num_partitions\s*=\s*([0-9]{1,8})\b")
_PARTITIONED = re.compile(r"is_scheduled=true|ENTRY\s+%?[\w.-]{0,200}_spmd\b")
_KEY = re.compile(r"""(?<![\w.])([\w.]*shardings?)\s*=\s*\\*["']*$""")
_SYMBOL = re.compile(r"(?<![\w$.-])([\w$.-]+)\s*=\s*\\*\"?$")
_FLAT = re.compile(r"\{[^{}]{0,300}+\}|#sdy\.sharding\w*+<\[?<?@[^<>]{0,300}+>(?:\]>|(?!,\s*<))")
_WARNING = re.compile(r"from\s*sharding\s*$")
_OPERATION = re.compile(r"for\s*HLO\s*operation")
_PLAIN_TYPE = re.compile(rf"\s*+(?:ShapedArray\(|~)?({_DTYPE}\[[0-9,\s]*+\])\)?\s*+")
# A line break that wrapping may have made: one that neither ends nor begins a statement of MLIR.
_WRAP = re.compile(
    r"(?<!\{)\\?\n[ \t]*+"
    r"(?!%[\w.#-]++(?::[0-9]++)?\s*=|[}^]|[\w.]*return\b|func\.|stablehlo\.)"
)
# The inside of a sharding, copied without its brackets, and how to make it whole.
_FRAGMENTS = {
    r"\s*(?:devices\s*=\s*\[[0-9]|maximal\s+device|(?:replicated|manual)\s*$)": "{{{}}}",
    r"\s*\[\s*\{": "<@mesh, {}>",
}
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


class _Found(NamedTuple):
    start: int
    end: int
    drafts: Sequence[Draft] | ShardingError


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
    """One pass over a text for its drafts, meshes and types, and a second to complete them."""

    def __init__(self, text: str, given: TextMesh | None, shape: Shape | None, strict: bool):
        self.text = text
        self.scanner = Scanner(text)
        self.findings = Findings(is_dump=bool(_DUMP.search(text)))
        self.found: list[_Found] = []
        self.arrays: list[ArrayType] = []
        self.bound: dict[tuple[Draft, object], ParsedSharding] = {}
        self.redefined: set[str] = set()
        self._scan()
        if sum(len(f.drafts) if isinstance(f.drafts, Sequence) else 1 for f in self.found) > 1:
            strict = False
        self.setting = Setting(given, shape, strict, self.findings.meshes, self.redefined)
        self.partitioned = bool(
            (_PARTITIONED if self.findings.is_dump else _OPERATION).search(text)
        )
        if self.findings.is_dump:
            partitions = _PARTITIONS.search(text)
            self.setting.partitions = (int(partitions[1]) or None) if partitions else None
        self._complete()

    def _scan(self) -> None:
        text, scanner, dump = self.text, self.scanner, self.findings.is_dump
        # The look-ahead lets the search skip quickly over what begins no anchor.
        anchors = re.compile(
            rf"(?=[mls#{{\[<])(?:{_pattern(_COMPILER_ANCHORS)})" if dump else _pattern(_ANCHORS)
        )
        known: dict[str, list[Draft]] = {}  # a dump repeats a few shardings many times
        while anchor := anchors.search(text, scanner.position):
            kind, start = anchor.lastgroup or "", anchor.start()
            scanner.position, scanner.depth = start, 0
            try:
                if kind not in _READERS:
                    self._note(kind, anchor)
                    continue
                flat = _FLAT.match(text, start)
                if flat and flat[0] in known:
                    drafts, scanner.position = known[flat[0]], flat.end()
                else:
                    read = _READERS[kind](scanner)
                    drafts = read if isinstance(read, list) else [read]
                    if flat and flat.end() == scanner.position:
                        known[flat[0]] = drafts
                self.found.append(_Found(start, scanner.position, drafts))
            except ShardingError as error:
                scanner.position = max(scanner.position, anchor.end())
                if kind not in ("noise", "array", "shape") or error.rule == "PARSE-12":
                    self.found.append(_Found(start, scanner.position, error.with_traceback(None)))

    def _note(self, kind: str, anchor: re.Match[str]) -> None:
        """Reads what is not a sharding."""
        scanner, meshes = self.scanner, self.findings.meshes
        if kind == "mesh_definition":
            symbol, mesh = sdy.read_mesh_definition(scanner)
            self._define(symbol, mesh)
        elif kind == "mesh_attribute":
            name = _SYMBOL.search(self.text[max(anchor.start() - 80, 0) : anchor.start()])
            self._define(f"@{name[1] if name else 'mesh'}", sdy.read_mesh(scanner))
        elif kind in _MESH_READERS:
            mesh = _MESH_READERS[kind](scanner)
            meshes[f"{mesh.mesh!r} {hash(mesh.mesh)}"] = mesh
        elif kind == "groups":
            if self.findings.groups is None:
                self.findings.groups = hlo.read_replica_groups(scanner)
            scanner.position = max(scanner.position, anchor.end())
        elif kind == "serialised":
            raise scanner.error("this sharding is a serialised proto, not text", "PARSE-5")
        elif kind == "array":
            self.arrays += read_hlo_shape(scanner)
        else:
            scanner.position = anchor.end()
            if kind == "noise":
                scanner.skip_brackets()
            elif kind == "shape":
                self.arrays.append(ArrayType(scanner.sizes(least=0)))
            else:
                self.arrays.append(
                    ArrayType(None, known_dtype(anchor[0].partition("=")[2].strip()))
                )

    def _define(self, symbol: str, mesh: TextMesh) -> None:
        known = self.findings.meshes.setdefault(symbol, mesh)
        if known.mesh != mesh.mesh or not np.array_equal(known.order, mesh.order):  # type: ignore[arg-type]
            self.redefined.add(symbol)

    def _values(self) -> Iterator[tuple[_Found, Value, bool]]:
        """Each sharding with its value, and whether that is an HLO instruction."""
        text, reached = self.text, 0
        module = Module(text) if "tensor<" in text or "manual_axes" in text else None
        instruction = None
        keys: set[str] = set()  # those of its attributes that have been seen
        for found in self.found:
            named = _KEY.search(text[max(found.start - 48, reached) : found.start])
            key = named[1] if named else ""
            if later := instruction_between(text, reached, found.start):
                instruction, keys = later, set()
            reached = found.end
            if instruction and key in ("sharding", "xla.sdy.sharding") and key not in keys:
                # The frontend attribute repeats what the instruction's own sharding says.
                if "sharding" not in keys:
                    yield found, instruction, True
                keys.add(key)
            elif instruction and key.startswith("xla.sdy."):
                yield found, Value(f"{instruction.name} {key.rpartition('.')[2]}"), False
            else:
                count = len(found.drafts) if isinstance(found.drafts, Sequence) else 1
                yield found, module.value_at(found.start, count, key) if module else Value(), False

    def _complete(self) -> None:
        values = deque(self._values())
        alone = len(values) == 1 and not self.findings.is_dump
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
        self, found: _Found, value: Value, is_instruction: bool, alone: bool
    ) -> Iterator[ParsedSharding | Unreadable]:
        source, line = self.text[found.start : found.end], self.scanner.locate(found.start)[0]
        if isinstance(found.drafts, ShardingError):
            yield Unreadable(value.name, line, source, found.drafts)
            return
        drafts, arrays = found.drafts, value.arrays
        if len(drafts) == 1 and len(arrays) > 1:  # one sharding serves a whole tuple
            drafts = [drafts[0]] * len(arrays)
        self.setting.manual = value.manual
        for number, draft in enumerate(drafts):
            name = f"{value.name or ''}[{number}]" if len(drafts) > 1 else value.name
            try:
                if (key := (draft, value.manual)) not in self.bound:
                    self.bound[key] = draft(self.setting)
                text = self.bound[key].text or source.strip()
                sharding = changed(self.bound[key], name=name, line=line, text=text)
                if len(arrays) == len(drafts):
                    sharding = self._typed(sharding, arrays[number], is_instruction)
                elif alone and len(drafts) == 1:
                    sharding = self._with_stray_type(sharding)
                yield self._shaped(sharding)
            except ShardingError as error:
                shown = source if len(drafts) == 1 else shortened(source)
                yield Unreadable(name, line, shown, error.with_traceback(None))

    def _typed(self, sharding: ParsedSharding, array: ArrayType, in_hlo: bool) -> ParsedSharding:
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
        shapes = {array.shape for array in self.arrays} - {None}
        dtypes = {array.dtype for array in self.arrays} - {None}
        if sharding.shape is not None or len(shapes) != 1 or self.setting.shape is not None:
            return sharding
        shape, dtype = shapes.pop(), dtypes.pop() if len(dtypes) == 1 else None
        doubt = f"The shape {shape} that the text shows is taken as the whole array's."
        return changed(sharding, doubt, shape=shape, dtype=dtype)

    def _shaped(self, sharding: ParsedSharding) -> ParsedSharding:
        """Checks the rank. The caller's shape replaces the text's, unless there are many values."""
        shape, own = self.setting.shape, sharding.shape
        if shape is not None and (own is None or len(self.found) < 2):
            sharding = reshaped(sharding, shape)
        if sharding.shape is not None:
            dims_at(sharding, sharding.shape)
        return sharding

    def _complete_warning(self, source: _Found, target: _Found, end: int) -> bool:
        """XLA's warning of rematerialization. Says whether it has its instruction, before ``end``.

        That instruction's shape is that of one shard of the source.
        """
        self.findings.is_warning = True
        operation = _OPERATION.search(self.text, target.end, min(end, target.end + 200))
        instruction = operation and instruction_between(self.text, operation.end(), end)
        arrays = instruction.arrays if instruction else ()
        array = arrays[0] if len(arrays) == 1 else ArrayType()
        shown: dict[str, Any] = {"shape": self.setting.shape, "dtype": array.dtype}
        for name, found in (("from", source), ("to", target)):
            text, line = self.text[found.start : found.end], self.scanner.locate(found.start)[0]
            try:
                if isinstance(found.drafts, ShardingError):
                    raise found.drafts
                if len(found.drafts) != 1:
                    raise ShardingError("PARSE-11", "the warning is about a tuple, not one array")
                sharding = changed(found.drafts[0](self.setting), name=name, line=line, text=text)
                if name == "from" and shown["shape"] is None and array.shape is not None:
                    sharding = _from_shard(sharding, array)
                    shown["shape"] = sharding.shape
                self.findings.entries.append(self._shaped(changed(sharding, **shown)))
            except ShardingError as error:
                self.findings.entries.append(Unreadable(name, line, text, error))
        return bool(instruction)


def _from_shard(sharding: ParsedSharding, shard: ArrayType) -> ParsedSharding:
    extents = shard.shape or ()
    dims = dims_at(sharding, extents)
    shape = parse_shape([n * ways(dim.parts) for n, dim in zip(extents, dims, strict=True)])
    doubt = (
        f"Here XLA shows the shape of one shard, {extents}. The whole array is taken to be "
        f"{shape}; it is smaller if XLA padded it."
    )
    return changed(sharding, doubt * (shape != extents), shape=shape, dtype=shard.dtype)


def _best_reading(text: str, given: TextMesh | None, shape: Shape | None, strict: bool) -> Findings:
    """Reads the text as it is and, since a wrap may cut a word or a number, with lines joined."""
    plain = _Reading(text, given, shape, strict).findings
    if len(text) > _MOST_TO_UNWRAP or "\n" not in text.strip():
        return plain
    joined = _Reading(_WRAP.sub("", text), given, shape, strict).findings
    if plain.entries and not joined.entries:
        return plain
    # Between equals, joining mends a word that was cut in two, but loses the line numbers.
    keeps_lines = plain.is_dump or len(plain.entries) > 2 or not joined.score()[0]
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
    text = cleaned(mesh).strip()
    scanner = Scanner(text)
    if text.startswith(("mesh[", "<", "OrderedDict")):
        readers = {"m": hlo.read_mesh, "<": sdy.read_mesh, "O": jax.read_mesh}
        scanner.take("mesh")
        read = readers[text[0]](scanner)
    elif re.search(r"[Mm]esh\s*[(:@<]|\|", text):
        findings = _best_reading(text, None, None, True)
        meshes = list(findings.meshes.values())
        meshes += [TextMesh(s.mesh, s._order, s._named) for s in _read(findings) if s.mesh]
        if len(meshes) != 1:
            raise ShardingError("PARSE-3", f"the mesh given holds {len(meshes)} meshes; give one")
        return meshes[0]
    else:
        try:
            read = read_typed_mesh(scanner)
            scanner.finish()
        except ShardingError as error:
            advice = "a mesh is written x=2,y=4, or as a framework prints it"
            raise ShardingError(error.rule, f"{advice}; {error.message}") from None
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
    raise ShardingError("PARSE-1", f"there is {what}; {_ADVICE}")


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
