"""How good a model or a translation is: BLEU, chrF and perplexity."""
