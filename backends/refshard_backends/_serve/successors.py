"""Serving from forked children, so that a crash costs no second import of the framework."""

from __future__ import annotations

import gc
import json
import os
import select
from typing import BinaryIO


def fork_successors(requests: BinaryIO, replies: BinaryIO) -> int:
    """Returns in a child, with the number of children that came before it.

    The parent never returns. When a signal ends a child, it writes ``{"died": STATUS}`` in place
    of the reply, and forks the next child once there is another request. Otherwise it ends too.
    """
    gc.freeze()  # or each child's first collection would copy the whole heap
    predecessors = 0
    while child := os.fork():
        predecessors += 1
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status >= 0:
            os._exit(status)
        replies.write(json.dumps({"died": status}).encode() + b"\n")
        replies.flush()
        select.select([requests], [], [])
    return predecessors
