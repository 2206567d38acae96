"""Programs for those who work on refshard. They are not installed."""
