"""Backends whose faults a gate might overlook: beside known defects, or behind no verdict."""

import dataclasses
import os

import numpy as np

from refshard_backends import Answer, Buffer, Rejected, Unsupported
from refshard_conformance._expect.reference import ReferenceBackend


def spoilt(answer):
    def wrong(shard):
        array = shard.data.numpy()
        return dataclasses.replace(shard, data=Buffer.of(np.asarray(array + 7, array.dtype)))

    return Answer([wrong(shard) for shard in answer.shards])


def is_split(question):
    return any(question.meshes[s.mesh].ways(s.axes) > 1 for s in question.all_shardings())


def ops_of(question):
    return {step.op for step in question.all_steps()}


class OpsRaise(ReferenceBackend):
    def run(self, question):
        if "cumsum" in ops_of(question):
            raise RuntimeError("no kernel")
        return super().run(question)


class Declines(ReferenceBackend):
    def describe(self):
        return dataclasses.replace(super().describe(), limits={"later": "not written yet"})

    def run(self, question):
        if question.inputs[0].value.shape != (2,):
            raise Unsupported("later")
        return super().run(question)


class Refuses(ReferenceBackend):
    def run(self, question):
        raise Rejected("not today")


class NarrowHardware(ReferenceBackend):
    """It has no 64-bit types on any number of devices, and its sharded `ppermute` is wrong."""

    def run(self, question):
        if question.inputs[0].value.dtype == "int64":
            raise RuntimeError("UNIMPLEMENTED: no 64-bit types")
        answer = super().run(question)
        return spoilt(answer) if "ppermute" in ops_of(question) and is_split(question) else answer


class RaisesAlone(ReferenceBackend):
    """It is wrong when sharded, and raises on one device."""

    def run(self, question):
        if not is_split(question):
            raise RuntimeError("a mesh needs two devices")
        return spoilt(super().run(question))


class Release(ReferenceBackend):
    """Its sharded `rev` is wrong for the lengths in WRONG_LENGTHS, and twice so if WORSE is set."""

    def describe(self):
        return dataclasses.replace(super().describe(), name="toy", version=os.environ["RELEASE"])

    def run(self, question):
        answer = super().run(question)
        length = str(question.inputs[0].value.shape[0])
        if is_split(question) and length in os.environ["WRONG_LENGTHS"].split():
            return spoilt(spoilt(answer)) if os.environ.get("WORSE") else spoilt(answer)
        return answer


class RaisesAlways(ReferenceBackend):
    def run(self, question):
        raise RuntimeError("no kernel")


class WrongWhenTiny(ReferenceBackend):
    """It is wrong when sharded; and so on one device too, but only for the tiniest inputs."""

    def run(self, question):
        answer = super().run(question)
        tiny = sum(each.value.numpy().size for each in question.inputs) <= 4
        return spoilt(answer) if tiny or is_split(question) else answer
