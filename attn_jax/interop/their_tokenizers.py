"""Turns a published model's tokenizer files into one of our tokenizers, which keeps what an export needs."""

import json
import re
from collections.abc import Mapping, Sequence

from attn_jax.errors import UserError
from attn_jax.interop.their_files import Theirs, read_file
from attn_jax.text.framing import Framing
from attn_jax.text.json_tokenizer import JsonTokenizer, library_tokenizer
from attn_jax.text.sentencepieces import SentencePieceTokenizer, pieces_of, processor_of
from attn_jax.text.tokenizer import JSON, SOURCE, VOCABULARY, Tokenizer

_ORIGINALS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")


def from_json(theirs: Theirs, content: bytes, unknown: str = "<unk>") -> Tokenizer:
    try:
        library = library_tokenizer(content)
    except Exception:  # the library raises no narrower kind
        raise UserError(f"{theirs.folder / JSON} is damaged. Fetch or save the model again.") from None
    # BART's <mask> may lie past the last row.
    ids = {
        piece: index
        for piece, index in library.get_vocab().items()
        if piece != "<mask>" or index < theirs["vocab_size"]
    }
    return JsonTokenizer({JSON: content, VOCABULARY: _vocabulary(theirs, ids, unknown)})


def from_sentencepiece(theirs: Theirs, name: str, ids: Mapping[str, int] | None = None, *kept: str) -> Tokenizer:
    """Without `ids`, they are the SentencePiece model's own. `kept` names further JSON files of the maker's."""
    content = read_file(theirs.folder / name)
    try:
        processor = processor_of(content)
    except RuntimeError:
        raise UserError(f"{theirs.folder / name} is damaged. Fetch or save the model again.") from None
    pieces = pieces_of(processor)
    ids = ids or {piece: index for index, piece in enumerate(pieces)}
    text = {piece for index, piece in enumerate(pieces) if not processor.is_control(index)}
    special = [index for piece, index in ids.items() if piece not in text and re.fullmatch(r"<.+>|__.+__", piece)]
    hidden = special + sorted(set(range(theirs["vocab_size"])) - set(ids.values()))
    return SentencePieceTokenizer({SOURCE: content, VOCABULARY: _vocabulary(theirs, ids, "<unk>", kept, hidden)})


def with_framing(tokenizer: Tokenizer, framing: Framing) -> Tokenizer:
    vocabulary = json.loads(tokenizer.files[VOCABULARY]) | {"framing": framing._asdict()}
    return type(tokenizer)(tokenizer.files | {VOCABULARY: json.dumps(vocabulary).encode()})  # type: ignore[call-arg]


def pieces_by_id(theirs: Theirs, ids: Mapping[str, int], unknown: str, name: str = "the tokenizer") -> list[str]:
    """One for each row of the embeddings, which may outnumber the tokenizer's pieces."""
    size = theirs["vocab_size"]
    if unknown not in ids or any(index not in range(size) for index in [*ids.values(), theirs["eos_token_id"]]):
        raise UserError(f"{theirs.folder}: {name} does not fit vocab_size={size}, or lacks {unknown}. Restore it.")
    pieces = {index: piece for piece, index in ids.items()}
    return [pieces.get(index, f"<unused{index}>") for index in range(size)]


def _vocabulary(
    theirs: Theirs, ids: Mapping[str, int], unknown: str, kept: Sequence[str] = (), hidden: Sequence[int] = ()
) -> bytes:
    vocabulary = {
        "pieces": pieces_by_id(theirs, ids, unknown),
        "eos_id": theirs["eos_token_id"],
        "unk_id": ids[unknown],
        "pad_id": None,  # transformers lets these models write it
        "hidden_ids": hidden,
        "originals": {name: content for name in (*_ORIGINALS, *kept) if (content := theirs.json(name))},
    }
    return json.dumps(vocabulary).encode()
