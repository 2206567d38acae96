"""Locating the shardings, meshes and types in a text, and reading each where it stands."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from refshard._core.dtype_names import known_dtype
from refshard._core.errors import ShardingError
from refshard._notation import hlo, jax, pmap, sdy, tensorflow, torch
from refshard._notation.meshes import Binder, TextMesh, placement_key
from refshard._notation.scanner import Scanner
from refshard._notation.values import DTYPE_PATTERN, WrittenType, read_hlo_shape

_PLACEMENT = (
    r"(?:_?(?:Strided)?Shard|Replicate|_?(?:Mask|Norm)?Partial|_?MaskP|_?NormP)\((?!device=)"
    r"|R{0,64}+(?:_?S\((?=\s*+-?[0-9])|P\(\s*+(?:sum|avg|max|min|product|b(?:and|or|xor))\s*+\))"
)
# Stands before "shape", which these words make the shape of something other than the array.
_OF_THE_WHOLE = "".join(
    rf"(?i:(?<!{word}[ .]))" for word in ("shard", "local", "block", "device", "mesh", r"\]\.data")
)

# What the text of a compiler can hold. Where two anchors match, the first counts.
_COMPILER_ANCHORS = {
    "noise": r"(?:metadata|backend_config)=(?=\{)|loc(?=\(\")",
    "mesh_definition": r"sdy\.mesh\s*+@|@[\w$.-]{1,200}+\s*+=\s*+\{?<\s*+\[",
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
    "tensorflow": r"sharding_specs\s*+:|maximal:true|\bparted:(?=[\w.,-]{0,999}+\s*+mesh:)",
    "tensorflow_mesh": r"\|(?=[\w.-]{1,80}+=[0-9]{1,19}+[,|])",
    "torch_tensor": r"\bDTensor(?:Spec)?\((?=\s*+\w{1,20}+=)",
    "torch_spec": r"\bSpec\(",
    "torch_mesh": r"\b(?:DeviceMesh:?|init_device_mesh)\(",
    "torch": rf"[(\[]\s*+(?:R\s*+,\s*+){{0,64}}+(?:{_PLACEMENT})|(?<!\w)(?:{_PLACEMENT})"
    r"|(?<!\w)(?:R,\s*+){1,64}+(?=_?S\()|\A\s*+[(\[]?R[R,\s]*+[)\]]?\s*+\Z"
    # Elsewhere a lone R is just a letter, but not on one side of a move or after a type.
    rf"|(?:(?<=\)->)|(?<=\) -> )|(?<=\]\| ))R{{1,64}}+\b|\bR{{1,64}}+(?= ?-> ?(?:{_PLACEMENT}))",
    "jax_mesh": r"\b(?:(?:Abstract)?Mesh|make_mesh)\(",
    "spec": r"\b(?:P|PartitionSpec)\s*+\(",
    "type": rf"\b{DTYPE_PATTERN}(?:<\w{{1,20}}>)?\[[\w,\s*+]*+(?:@|\]\{{\s*+[^\W\d])",
    "array": rf"\b{DTYPE_PATTERN}\[",
    "shape": rf"\b(?=shape){_OF_THE_WHOLE}shape\s*+[=:]\s*+(?=\([0-9,\s]{{0,999}}+\))",
    "dtype": r"\bdtype\s*+=\s*+[\w.]{1,40}+",
    "groups": r"replica_groups\s*+=",
}


def _pattern(anchors: dict[str, str]) -> str:
    return "|".join(f"(?P<{name}>{anchor})" for name, anchor in anchors.items())


_READERS: dict[str, Callable[[Scanner], Binder | list[Binder]]] = {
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
    r'|"(?:builtin\.module|func\.func)"\('
)
_SYMBOL = re.compile(r"(?<![\w$.-])([\w$.-]+)\s*=\s*\\*\"?$")
_FLAT = re.compile(r"\{[^{}]{0,300}+\}|#sdy\.sharding\w*+<\[?<?@[^<>]{0,300}+>(?:\]>|(?!,\s*<))")
_SYMBOL_AFTER = re.compile(r',\s*+sym_name\s*+=\s*+"([^"\n]{1,200}+)"')  # in MLIR's generic form


class Found(NamedTuple):
    """A stretch of the text, with its shardings or the reason why they cannot be read."""

    start: int
    end: int
    binders: Sequence[Binder] | ShardingError

    @property
    def size(self) -> int:
        return len(self.binders) if isinstance(self.binders, Sequence) else 1


class Scan:
    """One pass over a text. ``meshes`` is keyed by symbol, or else by a number."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.scanner = Scanner(text)
        self.is_dump = bool(_DUMP.search(text))
        self.found: list[Found] = []
        self.arrays: list[WrittenType] = []
        self.meshes: dict[str, TextMesh] = {}
        self.redefined: set[str] = set()
        self.groups: list[list[int]] | None = None
        self._scan()

    def _scan(self) -> None:
        text, scanner, dump = self.text, self.scanner, self.is_dump
        # The look-ahead lets the search skip quickly over what begins no anchor.
        anchors = re.compile(
            rf"(?=[mls#{{\[<])(?:{_pattern(_COMPILER_ANCHORS)})" if dump else _pattern(_ANCHORS)
        )
        known: dict[str, list[Binder]] = {}  # a dump repeats a few shardings many times
        while anchor := anchors.search(text, scanner.position):
            kind, start = anchor.lastgroup or "", anchor.start()
            scanner.position, scanner.depth = start, 0
            try:
                if kind not in _READERS:
                    self._note(kind, anchor)
                    continue
                flat = _FLAT.match(text, start)
                if flat and flat[0] in known:
                    binders, scanner.position = known[flat[0]], flat.end()
                else:
                    read = _READERS[kind](scanner)
                    binders = read if isinstance(read, list) else [read]
                    if flat and flat.end() == scanner.position:
                        known[flat[0]] = binders
                self.found.append(Found(start, scanner.position, binders))
            except ShardingError as error:
                scanner.position = max(scanner.position, anchor.end())
                if kind not in ("noise", "array", "shape") or error.rule == "PARSE-12":
                    self.found.append(Found(start, scanner.position, error.with_traceback(None)))

    def _note(self, kind: str, anchor: re.Match[str]) -> None:
        """Reads what is not a sharding."""
        scanner = self.scanner
        if kind == "mesh_definition":
            symbol, mesh = sdy.read_mesh_definition(scanner)
            self._define(symbol, mesh)
        elif kind == "mesh_attribute":
            name = _SYMBOL.search(self.text[max(anchor.start() - 80, 0) : anchor.start()])
            mesh = sdy.read_mesh(scanner)
            name = scanner.match(_SYMBOL_AFTER) or name
            self._define(f"@{name[1] if name else 'mesh'}", mesh)
        elif kind in _MESH_READERS:
            self.meshes[str(len(self.meshes))] = _MESH_READERS[kind](scanner)
        elif kind == "groups":
            if self.groups is None:
                self.groups = hlo.read_replica_groups(scanner)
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
                self.arrays.append(WrittenType(scanner.sizes(least=0)))
            else:
                self.arrays.append(
                    WrittenType(None, known_dtype(anchor[0].partition("=")[2].strip()))
                )

    def _define(self, symbol: str, mesh: TextMesh) -> None:
        if placement_key(self.meshes.setdefault(symbol, mesh)) != placement_key(mesh):
            self.redefined.add(symbol)
