"""Translates whole files: each format extracts a file's texts, and rewrites the file with their translations.

A new format is a function `(source, Job) -> source`, an outline for `checks.py`, and a line in `kinds.py`.
"""
