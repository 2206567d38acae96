"""Undoing what editors, terminals, logs and web pages do to pasted text, in linear time."""

from __future__ import annotations

import gzip
import html
import io
import math
import re
import zlib
from itertools import pairwise

from refshard._core.errors import ShardingError, wrong_type

MAX_TEXT = 256 * 2**20

_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u201b\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u2033", '"')
    | dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000\u2502\u2503", " ")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
    | dict.fromkeys("\u2028\u2029\x85", "\n")
    | {"\u2264": "<=", "\u21d0": "<=", "\u2192": "->", "\u00d7": "x", "\uff0c": ","}
)
_UNDECODED = re.compile("[\udc80-\udcff]+")  # bytes of a command line that its locale lacks
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033)(?:\[[0-9;:]{0,40}[mK]|\(B)")
_ENTITY = re.compile(r"&(?:quot|apos|lt|gt|amp|nbsp|#\d{2,3}|#x[0-9a-fA-F]{2});")
_JSON_ESCAPE = re.compile(r"\\u((?![dD][89a-fA-F])[0-9a-fA-F]{4})")
_ESCAPED_BREAK = re.compile(r"\\(?:\\{0,3}+r\\)?\\{0,3}+n")
_ESCAPED_MARK = re.compile(r"(?<!\\)\\([_*\[\]{}<>#|/])")
_STATEMENT = re.compile(r"\n[^\\\n]{0,120}?(?:func\.func|ENTRY|ROOT) ")
# What loggers and launchers put before a line. No notation has the like, so it always goes.
_LOG_PREFIX = re.compile(
    r"\n(?:(?:\[?[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.,]{8,20}+Z?\]?:?"
    r"(?:[ -]{1,3}+\[?(?:DEBUG|INFO|WARNING|ERROR)\]?(?::| -)?)?"
    r"|[IWEF](?:[0-9]{4} [0-9:.]{8,30}+ ++[0-9]{1,20}+)? [\w./-]{1,200}+:[0-9]{1,9}+\]"
    r"|\[(?:rank|default)[0-9]{1,9}+\]:|\[[0-9,]{3,19}+\]<std(?:out|err)>:"
    r"|\([\w.]{1,80}+ pid=[^()\n]{1,80}+\)) ?){1,4}+"
)
# Marks of quotation, which a wrap might also leave at the start of a line, but hardly of two.
_QUOTATION = re.compile(
    r"\A\s*+((?:> ?){1,8}+|E {3}|# |// )|\n((?:> ){1,8}+|E {3}|# |// )[^\n]*+\n\2"
)
_DIRECTIVE = re.compile(r"// ?(?:CHECK[\w-]{0,40}+:|RUN:|expected-(?:error|note|warning))[^\n]*+")
_COMMENT = re.compile(r"\n[ \t]*+//[^\n]*+")
_LIVE_CODE = re.compile(r"\n[ \t]*+(?:func\.func|sdy\.mesh|module|HloModule|ENTRY)\s")
# A line break that wrapping may have made: one that neither ends nor begins a statement of MLIR.
_WRAP = re.compile(
    r"(?<!\{)\\?\n[ \t]*+"
    r"(?!%[\w.#-]++(?::[0-9]++)?\s*=|[}^]|[\w.]*return\b|func\.|stablehlo\.)"
)


def _check_size(given: str | bytes) -> None:
    if len(given) > MAX_TEXT:
        raise ShardingError(
            "PARSE-12", "the text is past the limit of 256 MiB; cut out the part that matters"
        )


def _unzipped(data: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_TEXT + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ShardingError("PARSE-1", f"the gzip file is damaged: {error}") from None
    _check_size(data)
    return data


def decoded(data: bytes) -> str:
    """Bytes, gzipped or not, as text: by a byte-order mark, else UTF-8, else a Western page."""
    from charset_normalizer import from_bytes  # late: importing the model needs NumPy alone

    # The library favours whatever reads most like prose, and a sharding never does: left to
    # itself, it takes P('x') for Big5. So it gets few encodings and no sample worth judging.
    matches = from_bytes(
        _unzipped(data) if data.startswith(b"\x1f\x8b") else data,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    return str(matches.best())  # never None, since any bytes are Latin-1


def _unescaped(text: str) -> str:
    """A string of JSON or Python, as text. In a dump, an escaped line break is part of a name."""
    text = _JSON_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)
    if not _STATEMENT.search(text):
        text = _ESCAPED_BREAK.sub("\n", text)
    return _ESCAPED_MARK.sub(r"\1", text)


def _without_comments(text: str) -> str:
    """A comment beside code holds no value. A text that is all comment is a quotation."""
    bare = _DIRECTIVE.sub("", text)
    if _LIVE_CODE.search(bare):
        return _COMMENT.sub("\n", bare)
    return bare if bare.strip() else text


def cleaned(given: str | bytes) -> str:
    """The text as it was printed, but for any wrapping of its lines."""
    if not isinstance(given, str | bytes):
        raise wrong_type("the text", "a string", given)
    _check_size(given)
    text = decoded(given) if isinstance(given, bytes) else given
    text = text.replace("\0", "")  # shows as nothing, and pads UTF-16 that has lost its mark
    text = _unescaped(text) if "\\" in text else text
    if not text.isascii():
        text = _UNDECODED.sub(lambda run: decoded(run[0].encode(errors="surrogateescape")), text)
        text = text.translate(_LOOKALIKES)
    text = _COLOUR.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    text = _LOG_PREFIX.sub("\n", f"\n{text}")
    if "//" in text:
        text = _without_comments(text)
    if quotation := _QUOTATION.search(text):
        text = text.replace(f"\n{quotation[1] or quotation[2]}", "\n")
    return text[1:]


def unquoted(given: str) -> str:
    """A flag's value, without the quotes that some shells leave round it."""
    text = cleaned(given).strip()
    quoted = len(text) > 1 and text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if quoted else text


def uncut(text: str) -> str:
    """A dump with its lines joined where a terminal cut several at its last column."""
    lines = text.split("\n")
    width = max(map(len, lines))
    if sum(len(line) == width for line in lines) < 3:
        return text
    pieces = lines[:1]
    for before, line in pairwise(lines):
        continues = len(before) == width and not line.startswith("  ") and line not in ("", "}")
        pieces.append(line if continues else f"\n{line}")
    return "".join(pieces)


def unwrapped(text: str) -> str:
    """The text with its lines joined wherever a wrap may have broken them."""
    return _WRAP.sub("", text)
