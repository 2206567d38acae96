"""`hunt --library` for JAX: its own functions, each run sharded and on one device."""
