"""The modules of ``jax.experimental`` that sharded programs import. Here they are stable."""

from refshard.experimental import mesh_utils, multihost_utils, pjit, shard_map

__all__ = ["mesh_utils", "multihost_utils", "pjit", "shard_map"]
