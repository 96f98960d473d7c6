"""Speed and memory beside other implementations, as ratios from one run. See docs/results.md."""
