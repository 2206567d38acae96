"""The JAX adapter. `backend` is the class; the other modules each add steps to `STEPS`."""
