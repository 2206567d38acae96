"""The names of ``jax.lax.linalg`` that the table of ops has."""

from refshard._programs.lax_math import cholesky, triangular_solve

__all__ = ["cholesky", "triangular_solve"]
