"""Measures the quality of models and translations: metrics, test sets, comparisons, and lists of runs."""
