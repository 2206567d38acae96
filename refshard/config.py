"""``jax.config``: how many devices and processes the model has."""

from refshard._core.machine import update

__all__ = ["update"]
