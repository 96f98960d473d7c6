# The paper's architecture and optimiser at the size of `multi30k`: what `benchmarks.ablations` varies.
extends: multi30k
data:
  max_length: 32   # one shape of batch to compile, and longer pairs are left to test on
model:
  d_model: 128
  d_ff: 256
  num_heads: 4
  encoder_layers: 4
  decoder_layers: 4
  dropout: 0.1
  norm: post
  positions: sinusoidal
  activation: relu
train:
  steps: 3000
  optimizer: adam
  learning_rate: 0.002
  warmup_steps: 600
  weight_decay: 0.0
  ema_decay: null
  log_every: 25
  valid_every: 100000   # at the end alone
  valid_beam_size: 4
  checkpoint_every: 500
  final_weights: last
