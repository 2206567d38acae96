"""Transfer plans, by the rules of `docs/spec/plans.md`."""
