"""Programs on whole arrays, as JAX writes them: `jit`, `lax`, and the shardings of results."""
