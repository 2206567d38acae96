"""Backends that misbehave as processes do. The first input's length says how."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

from refshard_backends import Answer, Buffer, Rejected, Shard, Unsupported
from refshard_conformance._expect.reference import ReferenceBackend

ACTS = dict(
    enumerate(
        [
            *("behave", "abort", "exit", "hang", "flood", "flood_forever", "raise", "refuse"),
            *("garble", "short_buffer", "undeclared", "declared", "wrong", "markup"),
            *("poison", "after_poison", "huge", "swell"),
        ],
        1,
    )
)


def case(act, family="case"):
    length = next(length for length, name in ACTS.items() if name == act)
    return f"{family}/x=2/f32[{length},2]@P(_,x)"


class Unruly(ReferenceBackend):
    poisoned = False

    def describe(self):
        description = super().describe()
        return dataclasses.replace(description, name="unruly", limits={"gap": "it is declared"})

    def run(self, question):
        answer = super().run(question)
        act = ACTS.get(question.inputs[0].value.shape[0], "behave")
        return getattr(self, f"_{act}")(answer) or answer

    def _behave(self, answer):
        pass

    def _abort(self, answer):
        print("F0000 file.cc:12] Check failed: size == 4", file=sys.stderr, flush=True)
        os.abort()

    def _exit(self, answer):
        os._exit(3)

    def _hang(self, answer):
        child = subprocess.Popen(["sleep", "600"])
        if path := os.environ.get("UNRULY_PIDS"):
            Path(f"{path}.new").write_text(f"{os.getpid()} {child.pid}")
            os.rename(f"{path}.new", path)
        time.sleep(600)

    def _flood(self, answer):
        print('{"type": "noise"}\n' * 500_000, flush=True)

    def _flood_forever(self, answer):
        while True:
            os.write(1, b"noise" * 1000)

    def _raise(self, answer):
        raise KeyError("inner")

    def _refuse(self, answer):
        raise Rejected("no")

    def _garble(self, answer):
        os.write(4, b"\xff not json\n")  # the worker's duplicate of standard output

    def _huge(self, answer):
        for _ in range(257):
            os.write(4, b"x" * 2**20)

    def _short_buffer(self, answer):
        return Answer([Shard(0, Buffer("float32", (4,), b"abc"))])

    def _undeclared(self, answer):
        raise Unsupported("anything")

    def _declared(self, answer):
        raise Unsupported("gap")

    def _wrong(self, answer):
        first, second = answer.shards
        return Answer([first, dataclasses.replace(second, data=first.data)])

    def _markup(self, answer):
        raise RuntimeError("\x1b[2J[bold]<b>&\x00</b>[/nothing]")

    def _poison(self, answer):
        self.poisoned = True

    def _after_poison(self, answer):
        return self._wrong(answer) if self.poisoned else None

    def _swell(self, answer):
        self.ballast = b"x" * 2**26


class Sorting(Unruly):
    """It also takes no notice of a mesh's order of devices."""

    def run(self, question):
        meshes = [dataclasses.replace(m, devices=tuple(sorted(m.devices))) for m in question.meshes]
        return super().run(dataclasses.replace(question, meshes=tuple(meshes)))


class NeverReady(Unruly):
    def describe(self):
        self._hang(None)


class Stillborn(ReferenceBackend):
    def describe(self):
        print("LinkError: no such library\n  at start\nRuntime 1.0", file=sys.stderr, flush=True)
        os._exit(1)


class AnyPlatform(ReferenceBackend):
    def __init__(self, options):
        super().__init__(dataclasses.replace(options, platform="cpu"))


class OneDevice(ReferenceBackend):
    def describe(self):
        description = super().describe()
        return dataclasses.replace(description, devices=description.devices[:1])
