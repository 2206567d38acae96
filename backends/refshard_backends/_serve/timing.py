"""Serving a ``time`` request. It is timed here, where the cost of the pipe does not count."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from refshard_backends._protocol.backend import Backend, Phase, Shard
from refshard_backends._protocol.question import Question, numpy_dtype
from refshard_backends._protocol.timing import Schedule, digest, filled, time_trial
from refshard_backends._protocol.wire import Message


def _digested(shard: Shard) -> Message:
    data = shard.data
    hashed = digest(np.frombuffer(data.data, numpy_dtype(data.dtype)))
    return {"device": shard.device, "dtype": data.dtype, "shape": data.shape, "digest": hashed}


def time_question(backend: Backend, question: Question, phase: Phase, plan: Schedule) -> Message:
    """The reply: the times, and a digest of each shard that the last run left."""
    if backend.options.coordinator:  # the processes of a group must agree on the number of runs
        plan = replace(plan, seconds=0)
    trial = backend.prepare(filled(question), phase)
    timing, result = time_trial(trial, plan)
    return {"type": "timing", **timing, "shards": list(map(_digested, trial.read(result).shards))}
