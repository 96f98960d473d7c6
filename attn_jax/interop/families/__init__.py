"""Published architectures, one file each: its settings, and which of its tensors are which of ours."""
