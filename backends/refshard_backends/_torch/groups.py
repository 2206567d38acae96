"""Keeps a long run's process groups few and cheap. A standalone script has no need of this.

Each `DeviceMesh` creates groups that are never freed, and each gloo group has a thread that
polls. A run builds thousands of meshes, but eight ranks have only 255 subsets.
"""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d


@functools.cache
def _device() -> Any:
    return dist.ProcessGroupGloo.create_default_device()


class _OnOneDevice(dist.ProcessGroupGloo):  # type: ignore[misc]
    """A gloo group that shares the polling thread of every other.

    Releases add keywords. If one of them asks for anything, the group is torch's own.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: Any, **others: Any) -> None:
        if any(others.values()):
            super().__init__(store, rank, size, timeout=timeout, **others)
            return
        options = self._Options()
        options._devices, options._timeout, options._threads = [_device()], timeout, 1
        super().__init__(store, rank, size, options)


class SharedGroups:
    """Once installed, meshes get the same group whenever they ask for the same ranks."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], Any] = {}
        self._passing: list[Any] = []
        self._create = dist.new_group
        device_mesh.new_group = self._for_mesh
        dist.new_group = self._for_case

    def _new(self, ranks: list[int] | None, *more: Any, **options: Any) -> Any:
        with mock.patch.object(distributed_c10d, "ProcessGroupGloo", _OnOneDevice):
            return self._create(ranks, *more, **options)

    def _for_mesh(self, ranks: list[int], **options: Any) -> Any:
        key = tuple(sorted(ranks) if options.get("sort_ranks", True) else ranks)
        if key not in self._kept:
            self._kept[key] = self._new(ranks, **options)
        return self._kept[key]

    def _for_case(self, ranks: list[int] | None = None, *more: Any, **options: Any) -> Any:
        self._passing.append(self._new(ranks, *more, **options))
        return self._passing[-1]

    def end_case(self) -> None:
        """Frees the groups that no mesh has. Call it only once every rank has answered."""
        while self._passing:
            dist.destroy_process_group(self._passing.pop())
