"""The optimiser, the update step and the loop around it."""
