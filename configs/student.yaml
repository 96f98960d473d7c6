# A model that is quick to run, for learning from a teacher's translations: see docs/serving.md.
# Add data.train, data.valid and train.init_from=TEACHER. The sizes here only matter without the last.
tokenizer:
  vocab_size: 4000
model:
  d_model: 128
  d_ff: 256
  num_heads: 4
  encoder_layers: 4
  decoder_layers: 2   # the encoder runs once a sentence, and the decoder once a token
  dropout: 0.1
  norm: pre
train:
  shrink_decoder: true
  steps: 1500
  batch_tokens: 2048
  row_length: 32
  optimizer: muon
  schedule: linear
  learning_rate: 0.003
  warmup_steps: 100
  weight_decay: 0.1
  clip_norm: 1.0
  ema_decay: 0.99
  valid_every: 500
  checkpoint_every: 500
decode:
  beam_size: 1
