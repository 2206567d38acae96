"""What the adapters share: one interpreter, which runs a question or records it as a script."""
