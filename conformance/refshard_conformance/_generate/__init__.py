"""Which cases there are, and which of them a profile runs."""
