"""Backends with nothing but `run`, whose faults a benchmark must not time."""

import os
import time
from dataclasses import replace

from refshard_backends import Answer, Buffer
from refshard_conformance._expect.reference import ReferenceBackend


class Faulty(ReferenceBackend):
    """One element of the last replica is off in psum, pmax raises, and pmin dies."""

    def run(self, question):
        answer, ops = super().run(question), {step.op for step in question.all_steps()}
        if len(answer.shards) == 1:
            return answer
        if "pmax" in ops:
            raise RuntimeError("no maximum")
        if "pmin" in ops:
            os._exit(3)
        *others, last = answer.shards
        if "psum" in ops:
            data = last.data.numpy()
            data[-1, -1] += 1
            return Answer([*others, replace(last, data=Buffer.of(data))])
        return Answer(others) if "all_gather" in ops else answer


class SlowSecondProcess(ReferenceBackend):
    @classmethod
    def group_size(cls, options):
        return 2

    def run(self, question):
        time.sleep(0.03 * self.options.process)
        shards = super().run(question).shards
        return Answer([shard for shard in shards if shard.device == self.options.process])
