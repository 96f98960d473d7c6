# `multi30k` with rotary positions, SwiGLU and a deeper encoder, at about the same cost for an update.
# The Marian model of transformers cannot express it.
extends: multi30k
model:
  positions: rotary
  activation: swiglu
  d_ff: 192
  encoder_layers: 5
  decoder_layers: 3
train:
  steps: 5000
  row_length: 32
  weight_decay: 0.1
  valid_every: 900
