"""Answers for people: what a sharding means, what it equals, and what moving it costs."""
