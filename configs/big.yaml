# The paper's big model (Table 3). Like base, it names no data.
extends: base
model:
  d_model: 1024
  d_ff: 4096
  num_heads: 16
  dropout: 0.3
train:
  steps: 300000
  average_last: 20
  average_every: 600   # the paper's 10 minutes
