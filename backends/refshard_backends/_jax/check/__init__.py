"""JAX programs as subjects of `check`."""
