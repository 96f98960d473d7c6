"""Whole files: each gives its texts, and is written again with their translations.

A new format is a function `(source, Job) -> source` in this folder, and a line in `kinds.py`.
"""
