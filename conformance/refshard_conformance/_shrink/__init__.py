"""Edits of a case, and the search for a smaller one that still fails."""
