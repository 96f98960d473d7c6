"""From a corpus to packed arrays: the vocabulary, the token store, packing and the stream."""
