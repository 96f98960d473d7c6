"""The language tag, such as >>de<<, that a model of several languages needs in front of each sentence."""

from collections.abc import Sequence

from attn_jax.config.schema import DataConfig, DecodeConfig
from attn_jax.errors import UserError
from attn_jax.text.directions import default_tag
from attn_jax.text.tokenizer import TAG, Tokenizer


def with_tags(
    texts: Sequence[str], tokenizer: Tokenizer, data: DataConfig, decode: DecodeConfig, first_line: int, name: str = ""
) -> list[tuple[str, str]]:
    """Splits each text into its tag and the rest. If the model needs a tag, a text without gets the default one."""
    known, usual, found = list(tokenizer.tags), default_tag(tokenizer, data, decode), []
    for number, text in enumerate(texts, first_line):
        tag = match[0] if known and (match := TAG.match(text.lstrip())) else ""
        rest = text.lstrip().removeprefix(tag).removeprefix(" ") if tag else text
        is_missing = usual is None and not tag and any(map(str.isalpha, rest))
        if is_missing or (tag and tag not in known):
            fault = "no language tag" if is_missing else f"the unknown tag {tag!r:.40}"
            raise UserError(f"{name}line {number:,} has {fault}. Start it with one of this model's: {' '.join(known)}")
        found.append((tag or usual or "", rest))
    return found
