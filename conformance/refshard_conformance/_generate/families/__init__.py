"""The families of cases. Each module lists its own in `FAMILIES`."""
