"""The language tag, such as >>de<<, that a model of several languages needs in front of each sentence."""

from collections.abc import Sequence

from attn_jax.config.schema import DataConfig, DecodeConfig
from attn_jax.errors import UserError
from attn_jax.text.directions import tag_languages
from attn_jax.text.framing import matching
from attn_jax.text.tokenizer import TAG, Tokenizer


def with_tags(
    texts: Sequence[str], tokenizer: Tokenizer, data: DataConfig, decode: DecodeConfig, first_line: int, name: str = ""
) -> list[tuple[str, str]]:
    """Each text's tag and the rest of it. If the model needs one, a text without gets its target language's."""
    known, found = list(tokenizer.tags), []
    usual = _usual_tag(known, data.model_code(data.target_lang) or "", decode.needs_tag)
    # A model that does not say needs a tag if it has one for its target language, or for several others.
    seems_to = bool(usual) or len(tag_languages(tokenizer)) > 1
    needs_one = bool(known) and (seems_to if decode.needs_tag is None else decode.needs_tag)
    for number, text in enumerate(texts, first_line):
        tag = match[0] if known and (match := TAG.match(text.lstrip())) else ""
        rest = text.lstrip().removeprefix(tag).removeprefix(" ") if tag else text
        is_missing = needs_one and not (tag or usual) and any(map(str.isalpha, rest))
        if is_missing or (tag and tag not in known):
            fault = "no language tag" if is_missing else f"the unknown tag {tag!r:.40}"
            raise UserError(f"{name}line {number:,} has {fault}. Start it with one of this model's: {' '.join(known)}")
        found.append((tag or usual, rest))
    return found


def _usual_tag(known: list[str], target_lang: str, is_needed: bool | None) -> str:
    if is_needed is False:
        return ""
    if code := matching(target_lang, [tag[2:-2] for tag in known]):
        return f">>{code}<<"
    return known[0] if is_needed and len(known) == 1 else ""
