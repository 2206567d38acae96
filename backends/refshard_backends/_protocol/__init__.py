"""What passes between the runner and a backend."""
