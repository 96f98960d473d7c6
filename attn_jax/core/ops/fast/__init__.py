"""The fast paths, one file for each kind of hardware. Each has a plain twin that tests compare it with."""
