"""Sizes and figures, as people write and read them."""

from __future__ import annotations

import math
import re

from refshard_conformance._case.errors import SetupError

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:([kmg])i?)?b?")
_MULTIPLES = {None: 1, "k": 2**10, "m": 2**20, "g": 2**30}
_UNITS = ("B", "KiB", "MiB", "GiB")


def parse_size(size: int | str) -> int:
    """Bytes, from ``4096``, ``64K`` or ``1.5 MiB``. As in nccl-tests, K, M and G are binary."""
    found = _SIZE.fullmatch(str(size).strip().lower())
    count = round(float(found[1]) * _MULTIPLES[found[2]]) if found else 0
    if not count:
        raise SetupError(f"{size!r} is not a size; give bytes, as in 4096, 64KiB or 16MiB")
    return count


def figure(value: float | None) -> str:
    """Three significant digits, more only before the point, and never an exponent."""
    if not value:
        return "" if value is None else "0"
    rounded = float(f"{value:.3g}")
    return f"{value:,.{max(2 - math.floor(math.log10(abs(rounded))), 0)}f}"


def format_size(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"
