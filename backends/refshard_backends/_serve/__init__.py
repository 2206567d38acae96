"""The worker that serves a backend to the runner."""
