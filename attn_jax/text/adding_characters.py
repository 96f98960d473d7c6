"""Gives a tokenizer pieces for characters that it would lose. Its other ids stay as they are."""

import json
from collections.abc import Sequence
from typing import Any

from attn_jax.errors import UserError
from attn_jax.text.json_tokenizer import JsonTokenizer
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import JSON, SOURCE, TARGET, VOCABULARY, Tokenizer

_SCORE = -20.0  # a log-probability, about that of the rarest pieces


def with_characters(tokenizer: Tokenizer, characters: Sequence[str]) -> Tokenizer:
    """Rows of the embeddings that no piece had are used up first."""
    if "vocab.json" in tokenizer.originals:
        raise UserError(
            "M2M-100's languages follow its last piece, so none can be added. Leave out tokenizer.add_characters."
        )
    pieces, files = list(tokenizer.pieces), dict(tokenizer.files)
    while pieces[-1] == f"<unused{len(pieces) - 1}>":
        pieces.pop()
    new = [character for character in characters if character not in pieces]
    ids, pieces = list(range(len(pieces), len(pieces) + len(new))), pieces + new
    if JSON in files:
        files[JSON] = _json_with(files[JSON], pieces)
    files |= {name: _sentencepiece_with(files[name], characters) for name in (SOURCE, TARGET) if name in files}
    if VOCABULARY in files:
        vocabulary = json.loads(files[VOCABULARY])
        vocabulary["pieces"] = pieces + tokenizer.pieces[len(pieces) :]
        vocabulary["hidden_ids"] = [index for index in vocabulary.get("hidden_ids", ()) if index not in ids]
        files[VOCABULARY] = json.dumps(vocabulary).encode()
    return (JsonTokenizer if JSON in files else SentencePieceTokenizer)(files)


def _json_with(content: bytes, pieces: list[str]) -> bytes:
    """The library numbers special tokens on from its model's last piece, so those join the model too."""
    whole = json.loads(content)
    known = whole["model"]["vocab"]
    if isinstance(known, list):  # a unigram model's
        known += [[piece, _SCORE] for piece in pieces[len(known) :]]
    else:
        known |= {piece: index for index, piece in enumerate(pieces) if piece not in known}
    return json.dumps(whole, ensure_ascii=False).encode()


def _sentencepiece_with(content: bytes, characters: Sequence[str]) -> bytes:
    from sentencepiece import sentencepiece_model_pb2

    model: Any = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    known = {piece.piece for piece in model.pieces}
    for character in characters:
        if character not in known:
            model.pieces.add(piece=character, score=_SCORE)
    return model.SerializeToString()
