# The paper's English-French experiment with the base model: 38.1 BLEU on newstest2014, as the paper computes it.
extends: base
data:
  source_lang: en
  target_lang: fr
  train: {tfds: wmt14_translate/fr-en, split: train}
  valid: {tfds: wmt14_translate/fr-en, split: validation}   # newstest2013
  test: {tfds: wmt14_translate/fr-en, split: test}          # newstest2014
  drop_overlap: false   # the paper trained on all pairs, even those that stand in a test set
  drop_copies: false
  drop_wrong_language: false
tokenizer:
  vocab_size: 32000
train:
  row_length: 64
  valid_beam_size: 1   # validation only watches this run, whose model is an average
decode:
  plain_eval: true   # test sets go to the model line by line, as they did in the paper
