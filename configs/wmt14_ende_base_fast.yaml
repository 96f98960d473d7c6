# The base model with the optimiser that won on Multi30k. NOT YET RUN ON WMT: the rate and the length are first guesses.
# R-Drop is left out, as it doubles a step's cost to fight overfitting, and this run sees its 4.5M pairs about 5 times.
extends: wmt14_ende_base
model:
  norm: pre
train:
  steps: 30000
  optimizer: muon
  schedule: linear
  learning_rate: 0.002
  warmup_steps: 1000
  weight_decay: 0.1
  clip_norm: 1.0
  ema_decay: 0.999
  valid_beam_size: null
  final_weights: best
