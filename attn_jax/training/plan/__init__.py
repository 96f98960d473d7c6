"""What a run will do: its settings, size, length and folder. Nothing here trains."""
