# A small model on synthetic English-German sentences. It needs no files and no network.
data:
  source_lang: en
  target_lang: de
  train: {dataset: synthetic, split: train}
  valid: {dataset: synthetic, split: valid}
  test: {dataset: synthetic, split: test}
tokenizer:
  vocab_size: 800
model:
  d_model: 64
  d_ff: 128
  num_heads: 4
  encoder_layers: 2
  decoder_layers: 2
  dropout: 0.0   # there is more data than the run can overfit
  norm: pre
train:
  steps: 600
  batch_tokens: 1024
  row_length: 32
  learning_rate: 0.01
  warmup_steps: 150
  clip_norm: 1.0
  ema_decay: 0.98
  valid_every: 200
  checkpoint_every: 200
  final_weights: last
  test_at_end: true
