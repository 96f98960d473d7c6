# For your own corpus of 3,000 to a million pairs. Add data.train and train.minutes.
# For translation, add data.source_lang and data.target_lang too.
data:
  max_length: 512   # translation memories hold whole paragraphs
tokenizer:
  vocab_size: 8000
  split_digits: true
model:
  d_model: 192
  d_ff: 512
  num_heads: 4
  encoder_layers: 3
  decoder_layers: 3
  dropout: 0.15
  norm: pre
train:
  fit: true   # replaces the vocabulary, sizes, dropout and steps given here by ones that suit the corpus and the time
  steps: 10000
  batch_tokens: 2048
  optimizer: muon
  schedule: linear
  learning_rate: 0.005
  warmup_steps: 200
  weight_decay: 0.1
  clip_norm: 1.0
  augment: 0.2   # for translation: capitals, slips, and numbers and names to copy
  ema_decay: 0.99
  valid_every: 1000
  checkpoint_every: 500
  test_at_end: true
decode:
  length_penalty: length
  alpha: 1.0
  early_stopping: true
