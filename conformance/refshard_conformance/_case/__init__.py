"""A case as data: its id, its input values, and the rules and features that it can have."""
