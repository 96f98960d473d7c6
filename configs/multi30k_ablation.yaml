# The paper's architecture and optimiser at a size that trains in minutes, to try a setting quickly.
extends: multi30k
data:
  max_length: 32   # one shape of batch to compile
tokenizer:
  vocab_size: 3000
model:
  d_model: 64
  d_ff: 256
  num_heads: 4
  encoder_layers: 4
  decoder_layers: 4
  dropout: 0.1
  norm: post
  positions: sinusoidal
  activation: relu
train:
  steps: 1000
  row_length: 32
  optimizer: adam
  learning_rate: 0.004
  warmup_steps: 300
  weight_decay: 0.0
  ema_decay: null
  log_every: 25
  valid_every: 100000   # at the end alone
  checkpoint_every: 500
  final_weights: last
