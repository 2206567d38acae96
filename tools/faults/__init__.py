"""Plants faults that show only when sharded, and counts those that `quick` catches."""
