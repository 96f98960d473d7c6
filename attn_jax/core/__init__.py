"""The pure core: the model, its search and its update. It imports nothing of the toolkit around it."""
