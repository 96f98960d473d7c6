# Pretrains a T5 on your own plain text. Add data.train and train.minutes or, to go on from a T5, train.init_from.
data:
  noise_density: 0.15   # of the tokens are hidden, in spans of data.span_length
  max_length: 512
tokenizer:
  vocab_size: 8000
  split_digits: true
model:   # T5 1.1, but for tied embeddings, and for the paper's scales, which an export folds into the weights
  d_model: 192
  d_ff: 512
  num_heads: 4
  encoder_layers: 3
  decoder_layers: 3
  dropout: 0.1
  norm: pre
  norm_type: rms
  norm_epsilon: 1.0e-6
  positions: relative
  activation: geglu
  dense_bias: false
  start_id: 0
train:
  fit: true   # replaces the vocabulary, sizes, rows, batch, dropout and steps here by ones that suit the corpus and the time
  steps: 10000
  batch_tokens: 4096
  optimizer: muon
  schedule: linear
  learning_rate: 0.005
  warmup_steps: 200
  weight_decay: 0.1
  clip_norm: 1.0
  label_smoothing: 0.0
  valid_every: 1000
  checkpoint_every: 500
decode:
  length_penalty: length
  alpha: 1.0
  early_stopping: true
