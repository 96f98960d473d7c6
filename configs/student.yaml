# A model that is quick to run, for learning from a teacher's translations: see docs/serving.md.
# Add data.train, data.valid, data.source_lang and data.target_lang. It is sized for a teacher such as `multi30k`.
tokenizer:
  vocab_size: 4000
model:
  d_model: 128
  d_ff: 256
  num_heads: 4
  encoder_layers: 4
  decoder_layers: 1   # the encoder runs once a sentence, and the decoder once a token
  dropout: 0.1
  norm: pre
train:
  steps: 5000
  batch_tokens: 2048
  row_length: 32
  optimizer: muon
  schedule: linear
  learning_rate: 0.006
  warmup_steps: 100
  weight_decay: 0.1
  clip_norm: 1.0
  ema_decay: 0.99
  valid_every: 1000
  checkpoint_every: 500
decode:
  beam_size: 1
  length_penalty: length
  alpha: 1.0
