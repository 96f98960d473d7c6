"""Each command's arguments and printing. The work is done by the library."""
