"""How good a model or a translation is: metrics, test sets, comparisons, and lists of runs."""
