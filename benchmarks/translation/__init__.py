"""How soon translating starts, and how it copes with real text."""
