"""Verdicts, and the known failures that excuse some."""
