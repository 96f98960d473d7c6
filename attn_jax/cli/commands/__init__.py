"""The commands parse arguments and print results. The library does the work."""
