"""What a model attends to, and plots."""
