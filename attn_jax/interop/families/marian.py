"""Marian, the architecture of OPUS-MT, and Pegasus with Marian's tokenizer, which our pre-norm models export to."""

import json
import logging
import re
from typing import Any

import numpy as np

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.ops.positions import sinusoids
from attn_jax.errors import UserError
from attn_jax.interop.families import bart
from attn_jax.interop.generation import check_first_token
from attn_jax.interop.links import OUTPUT, checked, in_halves
from attn_jax.interop.tensors import Tensors
from attn_jax.interop.their_files import AGAIN, Theirs, read_file, read_json
from attn_jax.interop.their_tokenizers import added_tokens, pieces_by_id, tokenizer_settings
from attn_jax.text.framing import ANY, Framing
from attn_jax.text.languages import Role, is_a_group, shortest_code
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import SOURCE, TAG, TARGET, VOCABULARY, Tokenizer, is_control

log = logging.getLogger(__name__)

PREFIX, EMBEDDING = "model.", "model.shared.weight"
POSITION_TABLES = ("model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight")
_PIECE_FILES: dict[Role, str] = {"source": "source.spm", "target": "target.spm"}
_MIN_KNOWN_SHARE = 0.7  # a shared vocabulary lacks only some rare ones
links = bart.links


def model_settings(theirs: Theirs) -> dict[str, Any]:
    for key in ("share_encoder_decoder_embeddings", "tie_word_embeddings"):
        if not theirs.get(key, True):
            raise theirs.refusal(key, "one matrix must serve both embeddings and the output")
    if theirs["model_type"] == "pegasus" and theirs.get("tokenizer_class") != "MarianTokenizer":
        raise theirs.refusal("model_type", "not Marian's tokenizer")
    return bart.shared_settings(theirs) | {"norm": "pre" if theirs["model_type"] == "pegasus" else "post"}


def tokenizer(theirs: Theirs) -> Tokenizer:
    check_first_token(theirs, [])
    folder, settings = theirs.folder, tokenizer_settings(theirs)
    ids, unknown = read_json(folder / "vocab.json"), settings.get("unk_token") or "<unk>"
    unknown = str(unknown.get("content") if isinstance(unknown, dict) else unknown)
    added = {token["content"]: index for index, token in added_tokens(theirs).items()}
    ids |= added
    vocabulary: dict[str, Any] = {
        "pieces": pieces_by_id(theirs, ids, unknown, "vocab.json"),
        "eos_id": theirs["eos_token_id"],
        "unk_id": ids[unknown],
        "pad_id": None if theirs.get("pad_token_id") == theirs["eos_token_id"] else theirs.get("pad_token_id"),
        "added": [piece for piece in added if not (is_control(piece) or piece == unknown or TAG.fullmatch(piece))],
    }
    if "attn_jax_split_above" not in theirs:  # one of our own exports may have invented codes, and tags for styles
        vocabulary["framing"] = _framing(settings, [piece[2:-2] for piece in ids if TAG.fullmatch(piece)])._asdict()
    files = {SOURCE: read_file(folder / "source.spm"), TARGET: read_file(folder / "target.spm")}
    try:
        found = SentencePieceTokenizer(files | {VOCABULARY: json.dumps(vocabulary).encode()})
    except RuntimeError:
        raise UserError(f"{folder}: source.spm or target.spm is damaged. {AGAIN}") from None
    for role, name in _PIECE_FILES.items():
        if (share := found.known_share(role)) < _MIN_KNOWN_SHARE:
            raise UserError(
                f"{folder}: vocab.json has only {share:.0%} of the pieces in {name}, so the two sides do not share "
                "one vocabulary. Give another model."
            )
    return found


def _framing(settings: dict[str, Any], tags: list[str]) -> Framing:
    """Returns the framing. A model of a group of source languages accepts any, as its files do not list them."""
    source, target = (_language_code(settings.get(key)) for key in ("source_lang", "target_lang"))
    takes_any = settings.get("source_lang") and (source is None or is_a_group(source))
    prefixes: dict[str, list[int]] = {code: [] for code in [*tags, target] if code}
    return Framing(prefixes={ANY: prefixes} if takes_any and prefixes else {}, tags_are_languages=True)


def own_settings(theirs: Theirs, tensors: Tensors, model: ModelConfig, name: str) -> dict[str, Any]:
    """Returns the languages and the settings that only the tensors show, and drops a stale output matrix."""
    for key in set(POSITION_TABLES) & set(tensors):
        table = position_table(len(tensors[key]), model)
        if not np.allclose(checked(tensors, key, table.shape, name), table, atol=0.01):
            raise UserError(f"{name}: {key} does not hold sinusoids. Give a model with static positions.")
    if tensors.pop(OUTPUT, None) is not None:  # some were saved from before their weights were tied
        log.warning("%s: ignoring a stale %s, since config.json ties it to the embeddings", name, OUTPUT)
    tokenizer = tokenizer_settings(theirs)
    embedding = checked(tensors, EMBEDDING, (theirs["vocab_size"], model.d_model), name)
    return {
        **{f"data.{key}": _language_code(tokenizer.get(key)) for key in ("source_lang", "target_lang")},
        # Marian itself starts from zeros. Training in transformers moves that row, since the output shares it.
        "model.start_id": model.start_id if embedding[model.start_id].any() else None,
    }


def position_table(length: int, config: ModelConfig) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(sinusoids(length, config.d_model))[:, in_halves(config)])


def _language_code(code: Any) -> str | None:
    """Shortens a language code as file names usually do, such as zh for zho. A list of languages gives None."""
    if not re.fullmatch(r"[\w.-]+", str(code or "")):
        return None
    return shortest_code(code) if re.fullmatch("[a-z]{3}", str(code)) else str(code)
