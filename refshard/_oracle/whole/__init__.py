"""Answers for a whole model: what each device holds, which meshes fit, and what a move costs."""
