"""What `train` and `decode` are made of: the workload, the contestants, their turns and the results."""
