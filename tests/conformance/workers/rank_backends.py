"""A backend of one process a device, whose process 1 misbehaves as the case's input says."""

import os
import signal
import time
from pathlib import Path

from refshard_backends import Answer, Backend, Buffer, Description, Device, Rejected, Shard

# By the first element of the input.
DIES, HANGS, RAISES, REFUSES, SILENT, TWICE, BORROWS, BLOCKS, ALL_REFUSE, CORRUPTS = range(11, 21)


class Ranks(Backend):
    @classmethod
    def group_size(cls, options):
        return options.processes or 3

    def describe(self):
        options = self.options
        (Path(os.environ["RANKS_LOG"]) / f"{os.getpid()}.pid").write_text(options.coordinator)
        devices = tuple(Device(at, at) for at in range(options.processes))
        version = os.environ.get("RANKS_VERSION", "1")
        return Description("ranks", version, "cpu", devices, frozenset({"dtype:int32"}))

    def run(self, question):
        value, me = question.inputs[0].value.numpy(), self.options.process
        fault, own = value.flat[0], [Shard(me, Buffer.of(value))]
        if fault == ALL_REFUSE or (fault in (REFUSES, BLOCKS) and me == 1):
            raise Rejected("no")
        if me != 1:
            if fault in (DIES, RAISES, BLOCKS):
                time.sleep(600)  # as in a collective that process 1 never joins
            return Answer(own)
        if fault == DIES:
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == HANGS:
            time.sleep(600)
        if fault == RAISES:
            raise RuntimeError("rank trouble")
        wrong = {SILENT: [], TWICE: own * 2, BORROWS: [Shard(0, Buffer.of(value))]}
        return Answer((wrong | {CORRUPTS: [Shard(me, Buffer.of(value + 1))]}).get(fault, own))


class Forked(Ranks):
    forkable = True


class OneFailsToStart(Forked):
    def describe(self):
        if self.options.process == 2:
            raise OSError("no such device")
        time.sleep(600)
