"""Reading the files that users write or keep."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from refshard_conformance._case.errors import SetupError


def read_text(path: Path) -> str:
    """A user's file, in UTF-8 or, as Windows may save it, with a byte-order mark or in UTF-16."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    return re.sub("\r\n?", "\n", text)
