"""`check`: a program that the model cannot compute, held to its own run on one device."""
