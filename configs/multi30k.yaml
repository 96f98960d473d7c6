# Multi30k image captions, English to German, sized for a laptop's CPU.
# The files are read from data.dir, or downloaded to it.
data:
  source_lang: en
  target_lang: de
  train: {dataset: multi30k, split: train}
  valid: {dataset: multi30k, split: valid}
  test: {dataset: multi30k, split: test}
tokenizer:
  vocab_size: 5000
model:
  d_model: 128
  d_ff: 256
  num_heads: 4
  encoder_layers: 4
  decoder_layers: 4
  dropout: 0.15
  norm: pre   # learns faster than post-norm in so short a run
train:
  steps: 9000
  batch_tokens: 2048
  row_length: 64   # holds every pair, so there is one shape to compile
  optimizer: muon
  schedule: linear
  learning_rate: 0.006
  warmup_steps: 100
  weight_decay: 0.3
  clip_norm: 1.0
  ema_decay: 0.99
  valid_every: 1500
  checkpoint_every: 500
decode:
  length_penalty: length
  alpha: 1.0
  early_stopping: true   # a third faster, for up to 0.25 BLEU
