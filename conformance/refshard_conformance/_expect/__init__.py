"""What the model expects of a case."""
