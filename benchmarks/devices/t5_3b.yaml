# The sizes of T5-3B, with the recipe of a fine-tune, to compile without its weights.
tokenizer:
  vocab_size: 32128
model:
  d_model: 1024
  d_ff: 16384
  num_heads: 32
  d_k: 128
  d_v: 128
  encoder_layers: 24
  decoder_layers: 24
  norm: pre
  norm_type: rms
  positions: relative
  scale_attention: false
  scale_embeddings: false
  scale_output: true
  dense_bias: false
  start_id: 0
train:
  batch_tokens: 4096
  learning_rate: 0.0003
  label_smoothing: 0.0
  clip_norm: 1.0
