"""Benchmarks: `workloads` are cases, `runner` checks and times them, `results` holds the figures."""
