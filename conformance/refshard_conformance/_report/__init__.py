"""Saving, comparing and showing the results of a run."""
