"""A lowered StableHLO module as a subject of `check`, with no Python program behind it."""
