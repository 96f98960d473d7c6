"""Text on its own: languages, reading and writing lines, and the tokenizer."""
