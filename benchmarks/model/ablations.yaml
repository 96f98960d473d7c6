# What `benchmarks.ablations` varies: the paper's architecture at the size of `multi30k`. It sets the rate itself.
# Pairs above data.max_length are not trained on, and are left to test on.
extends: multi30k_ablation
tokenizer:
  vocab_size: 5000
model:
  d_model: 128
  dropout: 0.0   # so few passes over the corpus need none
train:
  steps: 1000
  optimizer: muon   # learns faster than the paper's Adam, which puts the whole comparison within a CPU's reach
  warmup_steps: 100
