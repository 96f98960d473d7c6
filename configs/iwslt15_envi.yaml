# TED talks, English to Vietnamese (IWSLT 2015), sized for two hours on a laptop's CPU.
# The files are read from data.dir, or downloaded to it. They are tokenised, and are scored on those tokens.
data:
  source_lang: en
  target_lang: vi
  train: {dataset: iwslt15, split: train}
  valid: {dataset: iwslt15, split: valid}   # tst2012
  test: {dataset: iwslt15, split: test}   # tst2013
  tokenized: true
tokenizer:
  vocab_size: 8000
model:
  d_model: 192
  d_ff: 512
  num_heads: 4
  encoder_layers: 3
  decoder_layers: 3
  dropout: 0.1
  norm: pre
  positions: rotary
train:
  steps: 9000
  batch_tokens: 2048
  row_length: 64
  optimizer: muon
  schedule: linear
  learning_rate: 0.005
  warmup_steps: 200
  weight_decay: 0.1
  clip_norm: 1.0
  ema_decay: 0.99
  valid_every: 1500
  checkpoint_every: 500
decode:
  length_penalty: length
  alpha: 1.0
  plain_eval: true
