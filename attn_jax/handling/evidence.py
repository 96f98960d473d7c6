"""Finds the rules that a model's training text contradicts. What the text shows outranks a rule."""

from collections.abc import Callable, Sequence

from attn_jax.config.schema import DataConfig
from attn_jax.data.corpus import Pair
from attn_jax.data.languages import sentence_ends
from attn_jax.handling.sentences import Splitter
from attn_jax.handling.spans import find_spans, protected_texts
from attn_jax.handling.words import is_in_capitals

SAMPLE_PAIRS = 5000
# Any corpus has odd pairs. So a rule must fail on a third of those that it acts on, and on so many and such a share.
_FEWEST_PAIRS = 5
_LEAST_SHARE = 0.002
_LEAST_SHARE_FOR_SENTENCES = 0.03  # translators join and split sentences freely

# Whether a pair's target is as the rule would make it, or None where the rule does not act on its source.
Judge = Callable[[str, str, DataConfig], bool | None]


def contradicted_rules(pairs: Sequence[Pair], data: DataConfig) -> list[str]:
    """By their names among the `decode.*` settings."""
    contradicted = []
    for name, (judge, least_share) in _JUDGES.items():
        verdicts = [judge(source, target, data) for source, target in pairs]
        against = verdicts.count(False)
        if 2 * against > verdicts.count(True) and against >= max(_FEWEST_PAIRS, least_share * len(pairs)):
            contradicted.append(name)
    return contradicted


def _has_as_many_sentences(source: str, target: str, data: DataConfig) -> bool | None:
    if not (ends := sentence_ends(source, data.source_lang or "")):
        return None
    return len(ends) <= len(sentence_ends(target, data.target_lang or ""))


def _copies_what_has_no_words(source: str, target: str, data: DataConfig) -> bool | None:
    """That is a whole line without letters, or the bullet or number before one with letters."""

    def cut(copy_wordless: bool) -> tuple[bool, str]:
        line = Splitter(data.source_lang or "", False, copy_wordless, lambda _: True)(source, find_spans(source))
        return bool(line.sentences), line.gaps[0]

    has_words, copied = cut(copy_wordless=True)
    if (has_words, copied) == cut(copy_wordless=False):
        return None
    return target.startswith(copied.strip()) if has_words else target == source


def _keeps_the_markup(source: str, target: str, _: DataConfig) -> bool | None:
    kept = [text for text in protected_texts(source) if not text.startswith("&")]  # entities are left-overs of the web
    return all(text in target for text in kept) if kept else None


def _stays_in_capitals(source: str, target: str, _: DataConfig) -> bool | None:
    """A target without letters, such as a number, shows that the model reads the capitals as they stand."""
    return (target == target.upper() and any(map(str.isalpha, target))) if is_in_capitals(source) else None


_JUDGES: dict[str, tuple[Judge, float]] = {
    "split_sentences": (_has_as_many_sentences, _LEAST_SHARE_FOR_SENTENCES),
    "copy_wordless": (_copies_what_has_no_words, _LEAST_SHARE),
    "keep_markup": (_keeps_the_markup, _LEAST_SHARE),
    "recase": (_stays_in_capitals, _LEAST_SHARE),
}
