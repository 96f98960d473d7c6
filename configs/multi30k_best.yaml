# The `multi30k` model with R-Drop, trained for 15,000 updates: for a GPU, or a few hours of a CPU.
extends: multi30k
train:
  steps: 15000
  row_length: 32
  r_drop: 1.0
  ema_decay: 0.995
  valid_every: 1000
  checkpoint_every: 1000
