"""Training: a run's plan, its compiled update, and the loop around that."""
