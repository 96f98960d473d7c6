"""Text in, text out: a tokenizer, weights and a search."""
