# T5 1.1 Base's sizes, with the recipe of Megatron-LM's T5 of 220M weights for 8 GPUs. NOT YET RUN. Add data.train.
# There, the rate ends at a tenth of its peak, and here at 0.
extends: pretrain
tokenizer:
  vocab_size: 32128
  sample_size: 2000000
model:
  d_model: 768
  d_ff: 2048
  num_heads: 12
  encoder_layers: 12
  decoder_layers: 12
  tie_output: false
train:
  fit: false
  steps: 1000000
  batch_tokens: 262144   # 512 rows
  optimizer: adam
  adam_beta2: 0.999
  adam_epsilon: 1.0e-8
  learning_rate: 0.0001
  warmup_steps: 10000
  weight_decay: 0.01
  valid_every: 5000
  checkpoint_every: 5000
