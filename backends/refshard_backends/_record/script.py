"""The end of a script: what its ``run()`` returns, in one process or from several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refshard_backends._protocol.question import Question
from refshard_backends._record.stage import Recorder, with_imports

_RUN_IN_PROCESSES = """
def run():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    forking = multiprocessing.get_context("fork")
    pool = futures.ProcessPoolExecutor({count}, forking, signal.alarm, (120,))  # ends any hang
    try:
        calls = [pool.submit(run_process, process, port) for process in range({count})]
        parts = [call.result() for call in futures.as_completed(calls)]
    finally:  # after a failure, the others may wait for ever
        for child in multiprocessing.active_children():
            child.kill()
    return {joined}
"""
_IMPORTS = (
    *("import multiprocessing", "import signal", "import socket"),
    "from concurrent import futures",
)
_SORTED_SHARDS = "sorted((shard for part in {} for shard in part), key=lambda shard: shard[0])"


def record_return(recorder: Recorder, question: Question, outputs: Sequence[Any]) -> None:
    """Ends the open function. ``outputs`` has, for each output, its list of shards or its facts."""
    returned = list(outputs) if question.lists_outputs else outputs[0]
    recorder.line(f"return {recorder.source_of(returned)}")


def in_processes(source: str, count: int, question: Question, *, facts: bool = False) -> str:
    """Adds ``run()`` to source that defines ``run_process(process, port)``.

    That returns the process's own part of the result, which is empty if it has no device in it.
    """
    if facts:
        joined = "{name: fact for part in parts for name, fact in part.items()}"
    elif question.lists_outputs:
        joined = f"[{_SORTED_SHARDS.format('output')} for output in zip(*filter(None, parts))]"
    else:
        joined = _SORTED_SHARDS.format("parts")
    return with_imports(source + _RUN_IN_PROCESSES.format(count=count, joined=joined), *_IMPORTS)
