"""Detects a corpus's languages, and checks that a model would be told the right ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from attn_jax.config.loading import sources_of
from attn_jax.config.schema import Config
from attn_jax.corpus.index import Corpus
from attn_jax.corpus.own_settings import (
    Direction,
    language_tag,
    matches_language,
    names_a_language,
    own_direction,
    settings_of,
    side_names,
    stated_direction,
    task_of,
)
from attn_jax.corpus.selection import Corpora
from attn_jax.corpus.wrong_language import evident_language
from attn_jax.errors import UserError
from attn_jax.text import appearance
from attn_jax.text.directions import tag_languages
from attn_jax.text.framing import Frame, matching
from attn_jax.text.languages import shortest_code
from attn_jax.text.tokenizer import VOCABULARY, Tokenizer

_SAMPLE_PAIRS = 2000


def check_directions(config: Config, corpora: Corpora, tokenizer: Tokenizer) -> None:
    """Refuses a corpus that would get the prefix, language token or tag of another direction."""
    data, framing, tags = config.data, tokenizer.framing, tag_languages(tokenizer)

    def frame_for(source: str | None, target: str | None) -> Frame | None:
        return framing.frame(data.model_code(source), data.model_code(target), plain=config.decode.plain)

    for corpus in (*corpora.train, *corpora.valid, *corpora.test):
        tag, task = language_tag(corpus.spec), task_of(corpus.spec, data)
        told = (task.source_lang, task.target_lang) if task else own_direction(data)
        if (frame := frame_for(*told)) is None:
            languages = ", ".join(framing.sources)
            raise UserError(
                f"{corpus.name}: {config.train.init_from} lacks {told[0]} or {told[1]}. It has {languages}."
            )
        if task and task.prompt:
            continue
        if frame.source != tuple(framing.start):
            source, target = detected_direction(corpus, config)
            if frame_for(source, tag or target) != frame:
                raise UserError(
                    f"{corpus.name}: it goes from {source} to {tag or target}, but {config.train.init_from} would be "
                    f"told {told[0]} to {told[1]}. Give a training corpus of those languages its own source_lang and "
                    "target_lang, or make them data.source_lang and data.target_lang."
                )
        elif tag and VOCABULARY in tokenizer.files:  # a published model's tags surely name target languages
            target = detected_direction(corpus, config)[1]
            if not matches_language(target, tag) and (
                right := next((code for code in tags if matches_language(target, code)), None)
            ):
                raise UserError(f"{corpus.name}: its targets are in {target}. Give it tag: {right}, or other targets.")

    if all(corpus.spec.tag for corpus in corpora.train) and (usual := matching(data.target_lang, tags)):
        for corpus in (*corpora.valid, *corpora.test):
            target = stated_direction(corpus.spec, data)[1]
            if not (corpus.spec.tag or task_of(corpus.spec, data) or matches_language(target, usual)):
                raise UserError(f"{corpus.name}: it would be translated into {usual}. Give it tag: {target}.")


def detected_direction(corpus: Corpus, config: Config) -> Direction:
    """Detects a corpus's languages from its column or file names and, where those say nothing, from its text."""
    spec, as_stored = corpus.spec, replace(corpus, spec=replace(corpus.spec, tag=None, reverse=False))
    sides, names = zip(*islice(as_stored.pairs(), _SAMPLE_PAIRS), strict=True), side_names(spec)
    if len(files := corpus.origin.files) == 2:  # a prefix's or a data set's too
        names = [x or file.suffix[1:] for x, file in zip((spec.source_column, spec.target_column), files, strict=True)]
    # Whoever keeps all pairs in other languages may be lending a language's token to one that the model lacks.
    reads_text = config.data.drop_wrong_language or "data.drop_wrong_language" not in sources_of(config).given

    def language_of(name: str, texts: Sequence[str], stated: str) -> str:
        if matches_language(name, stated) or not stated or appearance.likely_language(texts) == shortest_code(stated):
            return stated
        return name if names_a_language(name) else (reads_text and evident_language(texts, stated)) or stated

    source, target = map(language_of, names, sides, own_direction(settings_of(spec, config.data)))
    return (target, source) if spec.reverse else (source, target)
