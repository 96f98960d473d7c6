"""Handles the text around a search, without JAX: sentences, placeholders, tags, a glossary and warnings."""
