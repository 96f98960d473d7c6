"""The paper's encoder-decoder as pure Flax Linen modules."""
