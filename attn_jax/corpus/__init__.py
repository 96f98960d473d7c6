"""Reads pairs of texts from their sources and file formats, and selects those that a run uses."""
