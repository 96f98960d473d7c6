"""Carrying a plan out: the start, the loop, validation and saving."""
