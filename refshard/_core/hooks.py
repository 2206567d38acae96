"""Work that a method of a low layer leaves to a higher one, which it may not import.

`refshard/__init__.py` fills these in, and Python runs that file before any other of the model.
"""

from collections.abc import Callable
from typing import Any

# The SVG that a notebook shows for a layout or a sharding, or None to have it print the `repr`.
picture_in_notebook: Callable[[Any], str | None]

# `ShardingSpec.from_hlo`, which needs the parser.
sharding_spec_from_hlo: Callable[[str, int | None, int | None], Any]

# The sharding that an array or a framework's object has, or None; its placements need the parser.
sharding_of: Callable[[Any], Any]

# The model's twin of a mesh or a spec of JAX, for the constructors that the conversion calls.
from_jax: Callable[[Any], Any]

# The result of a NumPy function of sharded arrays, with the sharding that the ops' rules give it.
sharded_result: Callable[..., Any]
