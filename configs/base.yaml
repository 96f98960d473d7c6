# The paper's base model and recipe (Table 3), which are also the defaults of every setting.
# It names no data: add data.source_lang, data.target_lang, data.train and data.valid.
train:
  final_weights: average   # of the last 5 snapshots, 1,500 steps apart
