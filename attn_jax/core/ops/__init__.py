"""Arrays in, arrays out: attention, dropout, the loss and positions."""
