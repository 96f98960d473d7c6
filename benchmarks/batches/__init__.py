"""How the data work grows with the corpus."""
