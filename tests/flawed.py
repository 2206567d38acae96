"""The reference backend with defects like a partitioner's, for the hunter to find."""

import dataclasses
import os
import sys
import time

import numpy as np

from refshard_conformance._expect.reference import ReferenceBackend
from tools.faults.planting import planted_in


def _sharded(run):
    return run.meshes[0].size > 1


def _off_by_one(result):
    return result + np.ones((), result.dtype) if isinstance(result, np.ndarray) else result


def _wrong_if_sharded(right, run, *args, **params):
    result = right(run, *args, **params)
    return _off_by_one(result) if _sharded(run) else result


def _always_wrong(right, run, *args, **params):
    return _off_by_one(right(run, *args, **params))


def _raises(right, run, *args, **params):
    if _sharded(run):
        raise RuntimeError(f"INTERNAL: no plan for {run.meshes[0].size} devices")
    return right(run, *args, **params)


def _aborts(right, run, *args, **params):
    if _sharded(run):
        print("F0000 halo.cc:12] Check failed: halo <= shard", file=sys.stderr, flush=True)
        os.abort()
    return right(run, *args, **params)


def _hangs(right, run, *args, **params):
    if _sharded(run):
        time.sleep(600)
    return right(run, *args, **params)


class _Planted(ReferenceBackend):
    faults = ()

    def describe(self):
        return dataclasses.replace(super().describe(), name="flawed")

    def run(self, question):
        with planted_in(dict(self.faults)):
            return super().run(question)


class Flawed(_Planted):
    """Its `pad` is wrong on one device too, which is no defect of sharding."""

    faults = (("rev", _wrong_if_sharded), ("gather", _raises), ("pad", _always_wrong))


class Aborts(_Planted):
    faults = (("roll", _aborts),)


class Hangs(_Planted):
    faults = (("roll", _hangs),)
