"""The JAX adapter. `backend` is the class, and `program` has the registry that the others fill."""
