"""Published architectures, one file each. They are settings of our one model, and need no class of their own.

A family's file has `PREFIX`, with which its tensors' names begin; `TUNING`, the settings under which a
fine-tune does it no harm; and these functions:

- `model_settings(theirs)`: the `model.*` settings, from config.json;
- `links(config)`: which tensors are which of our weights;
- `tokenizer(theirs)`: its tokenizer, with the framing that names its languages.

`FAMILIES` in `interop/published.py` lists them by their `model_type`.
"""
