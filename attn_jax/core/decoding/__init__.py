"""Searches over a step function. They know nothing of the model."""
