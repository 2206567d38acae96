"""`check` and `hunt --library` for torch: the same code on DTensors and on plain tensors."""
