"""Works out a corpus's languages, and checks that a published model would be prompted with them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from attn_jax.config.loading import sources_of
from attn_jax.config.schema import Config, CorpusConfig, DataConfig
from attn_jax.corpus.formats.sides import Side, fit, is_language, is_role
from attn_jax.corpus.index import Corpus
from attn_jax.corpus.selection import Corpora
from attn_jax.corpus.wrong_language import evident_language
from attn_jax.errors import UserError
from attn_jax.text import appearance
from attn_jax.text.archives import File
from attn_jax.text.directions import tag_languages
from attn_jax.text.framing import matching
from attn_jax.text.languages import is_well_known, shortest_code
from attn_jax.text.tokenizer import VOCABULARY, Tokenizer

Direction = tuple[str, str]  # the source's language and the target's
_SAMPLE_PAIRS = 2000


def stated_direction(spec: CorpusConfig, data: DataConfig) -> Direction:
    """Returns the run's languages, unless a corpus's columns, file suffixes, `reverse` or tag state others."""
    source, target = (
        name if name and _names_a_language(name) and not _matches_language(name, language) else language
        for name, language in zip(_side_names(spec), own_direction(data), strict=True)
    )
    source, target = (target, source) if spec.reverse else (source, target)
    return source, language_tag(spec) or target


def own_direction(data: DataConfig) -> Direction:
    return data.source_lang or "", data.target_lang or ""


def language_tag(spec: CorpusConfig) -> str | None:
    """Returns the corpus's tag if it names a language, rather than a domain or a style."""
    return spec.tag if spec.tag and is_well_known(spec.tag) else None


def is_same_direction(found: Direction, wanted: Direction) -> bool:
    return all(map(_matches_language, found, wanted))


def check_directions(config: Config, corpora: Corpora, tokenizer: Tokenizer) -> None:
    """Refuses a corpus that would get the prompt, language token or tag of another direction."""
    data, framing = config.data, tokenizer.framing
    has_a_prompt = tokenizer.needed_frame().source != tuple(framing.start)
    tags = tag_languages(tokenizer)
    for corpus in (*corpora.train, *corpora.valid, *corpora.test):
        tag = language_tag(corpus.spec)
        if has_a_prompt:
            source, target = _detected_direction(corpus, config)
            if framing.frame(data.model_code(source), data.model_code(tag or target), plain=False) != tokenizer.frame:
                raise UserError(
                    f"{corpus.name}: it goes from {source} to {tag or target}, but {config.train.init_from} would be "
                    f"told {data.source_lang} to {data.target_lang}, as a run has one direction. Give it a run of its "
                    "own, with its languages as data.source_lang and data.target_lang, and no tag or reverse."
                )
        elif tag and VOCABULARY in tokenizer.files:  # a published model's tags surely name target languages
            target = _detected_direction(corpus, config)[1]
            if not _matches_language(target, tag) and (
                right := next((code for code in tags if _matches_language(target, code)), None)
            ):
                raise UserError(f"{corpus.name}: its targets are in {target}. Give it tag: {right}, or other targets.")

    if all(corpus.spec.tag for corpus in corpora.train) and (usual := matching(data.target_lang, tags)):
        for corpus in (*corpora.valid, *corpora.test):
            if not (corpus.spec.tag or _matches_language(target := stated_direction(corpus.spec, data)[1], usual)):
                raise UserError(f"{corpus.name}: it would be translated into {usual}. Give it tag: {target}.")


def _detected_direction(corpus: Corpus, config: Config) -> Direction:
    """Detects a corpus's languages from its column or file names and, where those say nothing, from its text."""
    as_stored = replace(corpus, spec=replace(corpus.spec, tag=None, reverse=False))
    sides = zip(*islice(as_stored.pairs(), _SAMPLE_PAIRS), strict=True)
    names = _side_names(corpus.spec)
    if len(files := corpus.origin.files) == 2:  # a prefix's or a data set's too
        names = [column or file.suffix[1:] for column, file in zip(_columns(corpus.spec), files, strict=True)]
    # Whoever keeps all pairs in other languages may be lending a language's token to one that the model lacks.
    reads_text = config.data.drop_wrong_language or "data.drop_wrong_language" not in sources_of(config).given

    def language_of(name: str, texts: Sequence[str], stated: str) -> str:
        if _matches_language(name, stated) or not stated or appearance.likely_language(texts) == shortest_code(stated):
            return stated
        return name if _names_a_language(name) else (reads_text and evident_language(texts, stated)) or stated

    source, target = map(language_of, names, sides, own_direction(config.data))
    return (target, source) if corpus.spec.reverse else (source, target)


def _columns(spec: CorpusConfig) -> list[str | None]:
    return [spec.source_column, spec.target_column]


def _side_names(spec: CorpusConfig) -> list[str]:
    """Returns the name that the settings give each side: its column, or the suffix of its file."""
    suffixes = (File(Path(path)).suffix[1:] if path else "" for path in (spec.source, spec.target))
    return [column or suffix for column, suffix in zip(_columns(spec), suffixes, strict=True)]


def _names_a_language(name: str) -> bool:
    return not is_role(name) and (is_language(name) or is_well_known(name))


def _matches_language(name: str, language: str) -> bool:
    return name == language or (bool(name and language) and fit(name, Side("target", language)) > 2)
