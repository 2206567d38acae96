"""Per-device programs: `shard_map`, `pmap`, their collectives and their scheduler."""
