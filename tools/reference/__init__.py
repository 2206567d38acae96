"""Writes the pages of docs/ that list what the code and data hold. `make docs` runs it."""
