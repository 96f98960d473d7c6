# Adapts a trained or published model to new text. Add train.init_from and data.train.
# The architecture, tokenizer, languages and search come from that model.
# T5, BART, M2M-100 and NLLB also bring their own learning rate, dropout and label smoothing.
train:
  init_from: "???"   # must be given
  steps: 5000
  batch_tokens: 4096
  learning_rate: 0.0001
  warmup_steps: 100
  clip_norm: 1.0
  valid_every: 100
  checkpoint_every: 100
  average_last: 1
  patience: 5
