"""The host's share of an update."""
