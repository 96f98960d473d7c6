"""Answers prompts: whole texts, or the records of a table, each of which the model reads once."""
