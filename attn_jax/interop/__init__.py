"""Opens any model, published ones too, and exports models for transformers and CTranslate2."""
