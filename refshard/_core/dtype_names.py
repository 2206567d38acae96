"""Dtypes by name, as any framework spells them, also those that NumPy lacks."""

import functools
import re

_ALIASES = {
    "pred": "bool",
    "bool_": "bool",
    "i1": "bool",
    "half": "float16",
    "double": "float64",
    "long": "int64",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_KINDS = {"bf": "bfloat", "f": "float", "fp": "float", "c": "complex"}
_KINDS |= dict.fromkeys(("s", "i", "si"), "int") | dict.fromkeys(("u", "ui"), "uint")
_SPELLING = re.compile(r"([a-z]+)([0-9]{1,3})_?(e[0-9]m[0-9][a-z0-9]{0,8})?")
_DTYPE = re.compile(
    r"bool|u?int(?:1|2|4|8|16|32|64)|bfloat16|float(?:16|32|64)|complex(?:64|128)"
    r"|float[468]_e[0-9]m[0-9](?:b11)?(?:fn(?:uz?)?)?"
)


@functools.lru_cache(maxsize=256)
def known_dtype(spelling: str) -> str | None:
    """NumPy's name for a dtype as any framework spells it. Numbers count bits: i8 is int8."""
    name = spelling.lower().rpartition(".")[2]
    name = _ALIASES.get(name, name)
    if parts := _SPELLING.fullmatch(name):
        name = _KINDS.get(parts[1], parts[1]) + parts[2] + (f"_{parts[3]}" if parts[3] else "")
    return name if _DTYPE.fullmatch(name) else None


def itemsize(dtype: str) -> int:
    """The bytes of an element of a dtype that `known_dtype` names. Narrow types take a byte."""
    bits = re.search("[0-9]+", dtype)
    return -(-int(bits[0]) // 8) if bits else 1
