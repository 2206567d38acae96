"""What the adapters share: running a question, or recording it as a script."""
