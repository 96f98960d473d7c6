"""The text handling around a search: sentences, placeholders, tags, a glossary and warnings. None of it needs JAX."""
