"""Self-contained pages. Templates escape every value, and a page may load nothing."""

from __future__ import annotations

import base64
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2

from refshard import __version__

_TEMPLATES = Path(__file__).with_name("templates")
# Controls, lone surrogates (which UTF-8 cannot hold), and marks that would reorder a line.
_UNSHOWABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    style, script = ((_TEMPLATES / name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The page's policy lets this one script run, and no other.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(
        style=style, script=script, script_hash=script_hash, version=__version__
    )
    return environment


def render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(values)
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], page) + "\n"
