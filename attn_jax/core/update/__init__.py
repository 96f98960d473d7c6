"""Section 5: the loss, the optimiser and one update, as pure functions."""
