"""Pairs of texts: where they come from, their file formats, and which of them a run uses."""
