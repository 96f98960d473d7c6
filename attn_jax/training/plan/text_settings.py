"""Sets how a model is to be given text by what its training text shows, where the user has not said."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attn_jax.batches.training_data import TrainingData
from attn_jax.config.loading import as_typed, sources_of, with_values
from attn_jax.config.schema import Config, DataConfig, DecodeConfig
from attn_jax.corpus.index import Pair
from attn_jax.text.languages import sentence_ends
from attn_jax.translation.sentences.numbers import changed_numbers
from attn_jax.translation.sentences.spans import find_spans, protected_texts
from attn_jax.translation.sentences.splitting import Splitter
from attn_jax.translation.sentences.words import is_in_capitals

log = logging.getLogger(__name__)

_SAMPLE_PAIRS = 5000
_SHORTEST_PROMPT_LIMIT = 4
# Any corpus has odd pairs. So a rule must fail on a third of those that it acts on, and on so many and such a share.
_FEWEST_PAIRS = 5
_LEAST_SHARE = 0.002
_LEAST_SHARE_FOR_SENTENCES = 0.03  # translators join and split sentences freely

# Whether a pair's target is as the rule would make it, or None where the rule does not act on its source.
Judge = Callable[[str, str, DataConfig], bool | None]


def with_what_the_text_shows(config: Config, data: TrainingData, parent: Config | None, *, is_resumed: bool) -> Config:
    decode, given = config.decode, sources_of(config).given
    values: dict[str, Any] = {}
    if decode.split_above is None:
        values["decode.split_above"] = max(data.familiar_length(), (parent and parent.decode.split_above) or 0)
    if decode.split_sentences is None:
        values["decode.split_sentences"] = not data.has_paragraphs()
    if decode.needs_tag is None:
        has_tasks_tag = any(encoding.tokenizer.default_tag for encoding in data.encodings)
        values["decode.needs_tag"] = has_tasks_tag or all(corpus.spec.tag for corpus in data.text.corpora)
    if is_resumed:
        return with_values(config, values)

    has_prompts, are_summaries = data.has_prompts(), data.are_summaries()
    if has_prompts and config.data.truncate and decode.max_prompt_length is None:
        values["decode.max_prompt_length"] = max(_SHORTEST_PROMPT_LIMIT, config.data.max_length)
    if all(are_summaries) and decode.max_length is None and "decode.max_length" not in given:
        # Otherwise a summary that never ends would grow longer than its document.
        values["decode.max_length"] = 2 * int(data.tokens.target.lengths[data.text.kept].max())
    if any(are_summaries) and config.train.best_by == "bleu" and "train.best_by" not in given:
        log.info("the answers are summaries, so ROUGE picks the best checkpoint (train.best_by=rouge)")
        values["train.best_by"] = "rouge"
    if not decode.plain:
        for name in contradicted_rules(data.sample_with_copies(_SAMPLE_PAIRS), config.data):
            if f"decode.{name}" not in given:
                log.info("the training text contradicts decode.%s, so that rule is off", name)
                values[f"decode.{name}"] = False
    # The paper's limit suits translation in subwords, where a target that far outgrows its source is misaligned.
    if "decode.extra_length" not in given and (has_prompts or data.tokenizer.has_only_characters):
        values["decode.extra_length"] = max(decode.extra_length, data.most_extra_tokens())
    for key, value in _loosened_limits(decode, data).items() if parent else ():
        if key not in given:
            log.info("the parent's search would rule out training targets, so %s=%s", key, as_typed(value))
            values[key] = value
    return with_values(config, values)


def _loosened_limits(decode: DecodeConfig, data: TrainingData) -> dict[str, Any]:
    """Returns looser values for those of a parent's limits on its output that the new targets break."""
    side, kept, values = data.tokens.target, np.flatnonzero(data.text.kept), dict[str, Any]()
    shortest, longest = int(side.lengths[kept].min()), int(side.lengths[kept].max())
    if (decode.min_length or 0) > shortest:
        values["decode.min_length"] = shortest
    if decode.max_length and decode.max_length <= longest:
        values["decode.max_length"] = longest + 1
    targets = side.lists(kept[:: max(1, len(kept) // _SAMPLE_PAIRS)])

    def are_repeated(size: int) -> bool:
        runs = ([tuple(ids[at : at + size]) for at in range(len(ids) + 1 - size)] for ids in targets)
        return sum(len(set(own)) < len(own) for own in runs) > _LEAST_SHARE * len(targets)

    if decode.no_repeat_ngram and are_repeated(decode.no_repeat_ngram):
        values["decode.no_repeat_ngram"] = None
    if decode.repetition_penalty > 1 and are_repeated(1):
        values["decode.repetition_penalty"] = 1.0
    return values


def contradicted_rules(pairs: Sequence[Pair], data: DataConfig) -> list[str]:
    """Returns the `decode.*` names of the rules for sentences that the training text contradicts."""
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


def _keeps_the_numbers(source: str, target: str, _: DataConfig) -> bool | None:
    """Any translator spells out a small one now and then."""
    return not changed_numbers(source, target).lost if re.search(r"\d\d", source) else None


def _stays_in_capitals(source: str, target: str, _: DataConfig) -> bool | None:
    """A target without letters, such as a number, shows that the model reads the capitals as they stand."""
    return (target == target.upper() and any(map(str.isalpha, target))) if is_in_capitals(source) else None


_JUDGES: dict[str, tuple[Judge, float]] = {
    "split_sentences": (_has_as_many_sentences, _LEAST_SHARE_FOR_SENTENCES),
    "copy_wordless": (_copies_what_has_no_words, _LEAST_SHARE),
    "keep_markup": (_keeps_the_markup, _LEAST_SHARE),
    "keep_numbers": (_keeps_the_numbers, _LEAST_SHARE),
    "recase": (_stays_in_capitals, _LEAST_SHARE),
}
