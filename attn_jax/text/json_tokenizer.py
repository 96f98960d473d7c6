"""The tokenizer of published models that come with a `tokenizer.json`, which the `tokenizers` library runs."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from attn_jax.text.languages import Role
from attn_jax.text.tokenizer import JSON, VOCABULARY, Tokenizer, normalize

_SPACE_TO_CLOSE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")


class JsonTokenizer(Tokenizer):
    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files, json.loads(files[VOCABULARY]))
        self._library = library_tokenizer(files[JSON])
        self._is_byte_level = type(self._library.decoder).__name__ == "ByteLevel"
        # As transformers does, where the model's makers ask for it.
        is_asked = self.originals.get("tokenizer_config.json", {}).get("clean_up_tokenization_spaces")
        self._closes_spaces = bool(is_asked) and type(self._library.model).__name__ != "BPE"

    def encode_one(self, text: str) -> list[int]:
        return self._with_rows(self._library.encode(normalize(text), add_special_tokens=False).ids)

    def unknown_text(self, texts: Sequence[str], role: Role) -> list[str]:
        texts, own = list(map(normalize, texts)), self._library.normalizer
        texts = list(map(own.normalize_str, texts)) if own else texts  # as its pieces would have to be written
        found = zip(texts, self._library.encode_batch(texts, add_special_tokens=False), strict=True)
        return [
            text[a:b] for text, x in found for id_, (a, b) in zip(x.ids, x.offsets, strict=True) if id_ == self.unk_id
        ]

    def piece_names(self, ids: Sequence[int]) -> list[str]:
        if not self._is_byte_level:
            return super().piece_names(ids)
        return [self._library.decoder.decode([self.pieces[index]]).replace(" ", "▁") for index in ids]

    def byte_counts(self, ids: Sequence[int]) -> list[int]:
        if not self._is_byte_level:
            return super().byte_counts(ids)
        return [len(self.pieces[index].replace("Ġ", "")) for index in ids]  # a character for each byte

    def _encode(self, texts: list[str], role: Role) -> list[list[int]]:
        return [
            self._with_rows(found.ids) for found in self._library.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _with_rows(self, ids: list[int]) -> list[int]:
        """The library may know more pieces than the model has rows for: bart-large's <mask> is one."""
        return [index if index < self.vocab_size else self.unk_id for index in ids]

    def _text(self, ids: list[int]) -> str:
        text = self._library.decode(ids, skip_special_tokens=True)
        return _SPACE_TO_CLOSE.sub("", text.replace(" ' ", "'")) if self._closes_spaces else text


def library_tokenizer(content: bytes) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_buffer(content)
    tokenizer.no_truncation()  # the file keeps whatever its last user had set
    tokenizer.no_padding()
    return tokenizer
