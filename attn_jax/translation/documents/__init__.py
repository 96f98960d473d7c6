"""Whole documents: each gives its texts, and is written again with their translations."""
