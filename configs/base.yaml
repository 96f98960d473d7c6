# The paper's base model and recipe (Table 3), which are also the defaults of every setting.
# It names no data: add data.train and data.valid, and for translation data.source_lang and data.target_lang.
train:
  final_weights: average   # of the last 5 snapshots, 1,500 steps apart
