"""A backend of one process a device, whose process 1 misbehaves as the case's input says."""

import ctypes
import os
import signal
import socket
import time
from pathlib import Path

from refshard_backends import Answer, Backend, Buffer, Description, Device, Rejected, Shard

# By the first element of the input.
DIES, HANGS, RAISES, REFUSES, SILENT, TWICE, BORROWS, BLOCKS, ALL_REFUSE, CORRUPTS = range(11, 21)
HOLDS_THE_LOCK = 21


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
        if fault == HOLDS_THE_LOCK:
            (Path(os.environ["RANKS_LOG"]) / f"{me}.busy").touch()
            ctypes.PyDLL(None).sleep(600)  # a native call during which no Python thread runs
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


class Placed(Forked):
    """It notes its place among the processes that share its accelerators."""

    def describe(self):
        options = self.options
        place = f"{options.local_process} of {options.local_processes}"
        (Path(os.environ["RANKS_LOG"]) / f"{options.process}.place").write_text(place)
        return super().describe()


class Elsewhere(Ranks):
    """Each worker goes by another machine's name."""

    @classmethod
    def group_size(cls, options):
        socket.gethostname = lambda: os.environ["RANKS_MACHINE"]
        return 2


class OneFailsToStart(Forked):
    def describe(self):
        if self.options.process == 2:
            raise OSError("no such device")
        time.sleep(600)
