"""Turns a published model's tokenizer files into one of our tokenizers, which keeps what an export needs."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from attn_jax.errors import UserError
from attn_jax.interop.their_files import AGAIN, Theirs, read_file, read_json
from attn_jax.text.framing import Framing
from attn_jax.text.json_tokenizer import JsonTokenizer, tokenizers_library
from attn_jax.text.sentencepieces import SentencePieceTokenizer, pieces_of, processor_of
from attn_jax.text.tokenizer import JSON, SOURCE, VOCABULARY, Tokenizer, is_control

_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_ORIGINALS = ("config.json", "generation_config.json", _CONFIG, _SPECIAL, _ADDED)
_UNSUPPORTED = ("legacy_behaviour", "separate_vocabs", "sp_model_kwargs", "split_special_tokens", "auto_map")
_TOKEN_OPTIONS = ("lstrip", "rstrip", "single_word", "normalized", "special")


def tokenizer_settings(theirs: Theirs) -> dict[str, Any]:
    """Returns the model's tokenizer_config.json, and refuses options that we do not support."""
    settings = theirs.json(_CONFIG)
    for key in _UNSUPPORTED:
        if settings.get(key):
            raise UserError(f"{theirs.folder / _CONFIG} has {key}, which attn-jax does not offer. Give another model.")
    return settings


def added_tokens(theirs: Theirs) -> dict[int, dict[str, Any]]:
    """Returns the tokens that were added to the vocabulary, by id, each with its `content` and its options."""
    ids, listed = theirs.json(_ADDED), tokenizer_settings(theirs).get("added_tokens_decoder") or {}
    try:
        found = {int(index): {"content": piece} for piece, index in ids.items()}
        found |= {int(index): token | {"content": token["content"] + ""} for index, token in listed.items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise UserError(f"{theirs.folder}: {_ADDED} or {_CONFIG} lists a token without its id. {AGAIN}") from None
    return dict(sorted(found.items()))


def read_library(theirs: Theirs) -> Any:
    """Loads the model's tokenizer.json with the `tokenizers` library."""
    tokenizers, path = tokenizers_library(), theirs.folder / JSON
    content = read_file(path)
    try:
        return tokenizers.Tokenizer.from_buffer(content)
    except ValueError as error:
        read_json(path)  # says so if the file is damaged
        raise UserError(f"tokenizers {tokenizers.__version__} cannot read {path} ({error}). {AGAIN}") from None


def from_library(theirs: Theirs, library: Any) -> Tokenizer:
    known = {token.content for token in library.get_added_tokens_decoder().values()}
    for token in added_tokens(theirs).values():
        options = {key: bool(token[key]) for key in _TOKEN_OPTIONS if key in token}
        if options or token["content"] not in known:
            library.add_tokens([tokenizers_library().AddedToken(token["content"], **options)])
    ids = library.get_vocab()
    if "<mask>" in ids and ids["<mask>"] >= theirs["vocab_size"]:  # BART's may lie past the last row
        del ids["<mask>"]
    return JsonTokenizer({JSON: library.to_str().encode(), VOCABULARY: _vocabulary(theirs, ids)})


def has_class(theirs: Theirs, families: str) -> bool:
    """Returns whether transformers would use a tokenizer class of these `families`, which overrides tokenizer.json."""
    name = tokenizer_settings(theirs).get("tokenizer_class") or theirs.get("tokenizer_class")
    return not name or bool(re.fullmatch(f"({families})Tokenizer(Fast)?", str(name)))


def check_template(theirs: Theirs, library: Any, start: list[int]) -> None:
    """Refuses a tokenizer that does not put `start` and EOS around each text."""
    if library.encode("a").ids != [*start, *library.encode("a", add_special_tokens=False).ids, theirs["eos_token_id"]]:
        raise UserError(
            f"{theirs.folder / JSON} puts other special tokens around a text than its family does. Give another model."
        )


def from_sentencepiece(
    theirs: Theirs, name: str, ids: Mapping[str, int] | None = None, *kept: str, sentinels: int = 0
) -> Tokenizer:
    """Builds a tokenizer from the SentencePiece model `name`. `kept` names more JSON files to keep for an export.

    Without `ids`, the ids are SentencePiece's own, followed by T5's `sentinels` in descending order.
    """
    content = read_file(theirs.folder / name)
    try:
        processor = processor_of(content)
    except RuntimeError:
        raise UserError(f"{theirs.folder / name} is damaged. {AGAIN}") from None
    pieces, size = pieces_of(processor), theirs["vocab_size"]
    extra = [] if "▁<extra_id_0>" in pieces else [f"<extra_id_{number}>" for number in reversed(range(sentinels))]
    ids = ids or {piece: index for index, piece in enumerate([*pieces, *extra][: max(len(pieces), size)])}
    added = {token["content"]: index for index, token in added_tokens(theirs).items()}
    ids = {**ids, **added}
    hidden = [ids[piece] for piece in ids if is_control(piece)] + sorted(set(range(size)) - set(ids.values()))
    whole = [piece for piece in dict.fromkeys([*extra, *added]) if piece in ids and not is_control(piece)]
    vocabulary = _vocabulary(theirs, ids, kept, hidden_ids=hidden, added=whole)
    return SentencePieceTokenizer({SOURCE: content, VOCABULARY: vocabulary})


def with_framing(tokenizer: Tokenizer, framing: Framing) -> Tokenizer:
    vocabulary = json.loads(tokenizer.files[VOCABULARY]) | {"framing": framing._asdict()}
    framed = copy.copy(tokenizer)  # a large vocabulary takes seconds to load again
    Tokenizer.__init__(framed, tokenizer.files | {VOCABULARY: json.dumps(vocabulary).encode()}, vocabulary)
    return framed


def pieces_by_id(theirs: Theirs, ids: Mapping[str, int], unknown: str, name: str = "the tokenizer") -> list[str]:
    """Returns a piece for each row of the embeddings, with placeholders for rows that the tokenizer lacks."""
    size = theirs["vocab_size"]
    if unknown not in ids or any(index not in range(size) for index in [*ids.values(), theirs["eos_token_id"]]):
        raise UserError(f"{theirs.folder}: {name} does not fit vocab_size={size}, or lacks {unknown}. Restore it.")
    pieces = {index: piece for piece, index in ids.items()}
    return [pieces.get(index, f"<unused{index}>") for index in range(size)]


def _vocabulary(theirs: Theirs, ids: Mapping[str, int], kept: Sequence[str] = (), **others: Any) -> bytes:
    vocabulary = {
        "pieces": pieces_by_id(theirs, ids, "<unk>"),
        "eos_id": theirs["eos_token_id"],
        "unk_id": ids["<unk>"],
        "pad_id": None,  # transformers lets these models write it
        "originals": {name: content for name in (*_ORIGINALS, *kept) if (content := theirs.json(name))},
    }
    return json.dumps(vocabulary | others).encode()
