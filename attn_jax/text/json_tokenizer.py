"""The tokenizer of published models that come with a `tokenizer.json`, which the `tokenizers` library runs."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from attn_jax.errors import UserError
from attn_jax.text.languages import Role
from attn_jax.text.tokenizer import JSON, VOCABULARY, Tokenizer, is_control, normalize

_SPACE_TO_CLOSE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")
_NOT_IN_TEXT = "\u212b"  # the angstrom sign, which `normalize` turns into a letter


class JsonTokenizer(Tokenizer):
    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files, json.loads(files[VOCABULARY]))
        self._library, self._hidden = _without_control_tokens(files[JSON], self.vocab_size)
        self._is_byte_level = type(self._library.decoder).__name__ == "ByteLevel"
        # As transformers does, where the model's makers ask for it.
        is_asked = self.originals.get("tokenizer_config.json", {}).get("clean_up_tokenization_spaces")
        self._closes_spaces = bool(is_asked) and type(self._library.model).__name__ != "BPE"

    def encode_one(self, text: str) -> list[int]:
        return self._library.encode(normalize(text), add_special_tokens=False).ids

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
        return [found.ids for found in self._library.encode_batch_fast(texts, add_special_tokens=False)]

    def _text(self, ids: list[int]) -> str:
        text = self._library.decode([index for index in ids if index not in self._hidden], skip_special_tokens=False)
        if spaced := [self.pieces[index] for index in ids if index in self._taking_a_space]:
            text = re.sub(rf"(?<=\S)(?={'|'.join(map(re.escape, spaced))})", " ", text)
        return _SPACE_TO_CLOSE.sub("", text.replace(" ' ", "'")) if self._closes_spaces else text

    @functools.cached_property
    def _taking_a_space(self) -> set[int]:
        """The sentinels, masks and other added tokens that swallow the space before them."""
        added = {x: self.pieces[x] for x in self._library.get_added_tokens_decoder() if x not in self._hidden}
        return {x for x, piece in added.items() if self.encode_one(f"a {piece}") == self.encode_one(f"a{piece}")}


def tokenizers_library() -> Any:
    import tokenizers

    if not tokenizers.__version__.startswith("0."):  # pip lets a later install replace the one that we ask for
        raise UserError(f"attn-jax cannot use tokenizers {tokenizers.__version__}. Run pip install 'tokenizers<1'")
    return tokenizers


def _without_control_tokens(content: bytes, rows: int) -> tuple[Any, set[int]]:
    """Returns a tokenizer that reads a user's "</s>" as plain text, and the ids of the tokens that it cannot read.

    They get names that no text holds, since removing them would renumber the others. So do tokens that the model
    has no row for, such as bart-large-cnn's <mask>.
    """
    whole = json.loads(content)
    hidden = [token for token in whole["added_tokens"] if is_control(token["content"]) or token["id"] >= rows]
    names, model = {token["content"]: _NOT_IN_TEXT + token["content"] for token in hidden}, whole["model"]
    for token in hidden:
        token |= {"content": names[token["content"]], "normalized": False}
    if isinstance(model["vocab"], list):  # a unigram model's
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    whole |= {"truncation": None, "padding": None}  # the file keeps whatever its last user had set
    return tokenizers_library().Tokenizer.from_str(json.dumps(whole)), {token["id"] for token in hidden}
