"""M2M-100 (Fan et al., 2021) and NLLB (NLLB Team, 2022). A token before each side names its language."""

from typing import Any

from attn_jax.errors import UserError
from attn_jax.interop import their_tokenizers
from attn_jax.interop.families import bart
from attn_jax.interop.generation import check_first_token
from attn_jax.interop.their_files import Theirs
from attn_jax.text.framing import Framing
from attn_jax.text.tokenizer import LANGUAGE_TOKEN, Tokenizer

PREFIX, SENTENCEPIECE = "model.", "sentencepiece.bpe.model"
links, TUNING = bart.links, bart.TUNING
# In the order of their ids, which follow those in vocab.json. No file of a model's need list them.
_M2M100_LANGUAGES = """
    af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy
    id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru
    sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu
"""
_LANGUAGES = {"m2m100": _M2M100_LANGUAGES, "wmt21": "en ha is ja cs ru zh de"}


def model_settings(theirs: Theirs) -> dict[str, Any]:
    if theirs.get("pad_token_id", 1) != 1:
        raise theirs.refusal("pad_token_id", "positions are counted from it, and it must be 1")
    return bart.shared_settings(theirs) | {"norm": "pre", "positions": "fairseq_sinusoidal"}


def tokenizer(theirs: Theirs) -> Tokenizer:
    if (theirs.folder / "vocab.json").exists():  # M2M-100's
        ids = theirs.json("vocab.json")
        codes = _LANGUAGES.get(theirs.json("tokenizer_config.json").get("language_codes", "m2m100"), "").split()
        ids |= {f"__{code}__": len(ids) + place for place, code in enumerate(codes)}
        found = their_tokenizers.from_sentencepiece(theirs, SENTENCEPIECE, ids, "vocab.json")
    else:
        found = their_tokenizers.from_library(theirs, their_tokenizers.read_library(theirs))
    languages = {piece.strip("_"): index for index, piece in enumerate(found.pieces) if LANGUAGE_TOKEN.fullmatch(piece)}
    if not languages:
        raise UserError(f"{theirs.folder}: its tokenizer names no languages. Save it again with transformers.")
    check_first_token(theirs, list(languages.values()))
    return their_tokenizers.with_framing(found, Framing(language_ids=languages))
