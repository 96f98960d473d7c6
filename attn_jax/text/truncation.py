"""Truncates prompts and answers that are too long. Each loses the end of its longest field, and nothing else."""

from bisect import bisect_right
from collections.abc import Sequence

from attn_jax.config.schema import Config
from attn_jax.config.templates import Filled, parse_template
from attn_jax.errors import UserError
from attn_jax.text.languages import Role
from attn_jax.text.tokenizer import Tokenizer

_USUAL_PROMPT_LENGTH = 512  # T5 has no limit of its own, and was trained on this many tokens
_LINES_NAMED = 5


def prompt_limit(config: Config) -> int:
    """Returns the maximum number of tokens in a prompt, EOS included."""
    positions = config.model.position_limit
    usual = positions if config.model.positions == "learned" else max(_USUAL_PROMPT_LENGTH, config.data.max_length)
    return min(config.decode.max_prompt_length or usual, positions)


def encode_within(
    tokenizer: Tokenizer, texts: Sequence[str], role: Role, limit: int
) -> tuple[list[list[int]], list[int]]:
    """Encodes texts so that each has at most `limit` tokens with its EOS. It also lists those that were truncated."""
    texts = list(map(tokenizer.in_template, texts)) if role == "source" else texts
    sentences = tokenizer.encode(texts, role)
    too_long = [index for index, ids in enumerate(sentences) if len(ids) >= limit]
    for index in too_long:
        sentences[index] = _truncated(sentences[index], _fields(tokenizer, texts[index], role, sentences[index]), limit)
    return sentences, too_long


def listed(numbers: Sequence[int], unit: str = "line") -> str:
    """Names the first few of some lines, as in "lines 3, 8"."""
    shown = ", ".join(map(str, numbers[:_LINES_NAMED])) + (", ..." if len(numbers) > _LINES_NAMED else "")
    return f"{unit}{'s' * (len(numbers) != 1)} {shown}"


def _fields(tokenizer: Tokenizer, text: str, role: Role, ids: list[int]) -> list[range]:
    """Finds the tokens that each field can lose. Its first stays, as that may hold some of the template's own text."""
    if not isinstance(text, Filled):
        return [range(len(ids))]  # its prefix, language token or tag comes first, so a cut at the end spares it

    def tokens_before(offset: int) -> int:
        if not text[offset:].strip():
            return len(ids)
        [start] = tokenizer.encode([parse_template("{start}").around(text[:offset])], role)  # so that it gets no other
        return next((at for at, (a, b) in enumerate(zip(start, ids, strict=False)) if a != b), len(start))

    return [range(tokens_before(start) + 1, tokens_before(end)) for start, end in text.spans()]


def _truncated(ids: list[int], fields: list[range], limit: int) -> list[int]:
    """Cuts the longest fields down to one length, the greatest at which all fits."""
    room = limit - 1 - (len(ids) - sum(map(len, fields)))
    if room < 0:
        raise UserError(
            f"the template's own words take more than the {limit:,} tokens that a text may have. Shorten it, or raise "
            "data.max_length in training and decode.max_prompt_length afterwards."
        )
    most = bisect_right(range(room + 1), room, key=lambda cap: sum(min(len(field), cap) for field in fields)) - 1
    kept = list(ids)
    for field in reversed(fields):
        del kept[field.start + most : field.stop]
    return kept
