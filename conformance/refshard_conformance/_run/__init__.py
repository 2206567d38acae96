"""Running cases on a backend, and confirming their failures."""
