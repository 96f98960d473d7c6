"""The object that turns text into text, and `load`, which makes one from a path.

Engines are imported where they are chosen, so that one without JAX starts without it.
"""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, overload

from attn_jax.config.loading import override, with_decoding
from attn_jax.config.schema import Config, DecodeConfig, RuntimeConfig
from attn_jax.corpus.formats import read_sentences
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.decoding.penalty import length_penalty
from attn_jax.errors import UserError, explaining_lack_of_memory
from attn_jax.files.paths import Name
from attn_jax.storage.model_files import model_path
from attn_jax.text.archives import one_file
from attn_jax.text.reading import plain_lines
from attn_jax.text.writing import check_outputs, write_chunks
from attn_jax.translation.documents.line_files import scored_lines, translated_lines
from attn_jax.translation.pairs import encode_pairs
from attn_jax.translation.sentences.glossary import Glossary
from attn_jax.translation.sentences.pipeline import Engine, Handling, Translation, as_texts, longest_sentence

if TYPE_CHECKING:
    from attn_jax.model.transformer import ModelFactory, Params, Transformer
    from attn_jax.translation.engines.ctranslate2_engine import CTranslate2Engine
    from attn_jax.translation.engines.jax_engine import JaxEngine

log = logging.getLogger(__name__)

MAX_N_BEST = 256
_CHANGEABLE = ("decode.", "runtime.", "model.custom")

Terms = Mapping[str, str] | Name | Glossary | None


class PairScore(NamedTuple):
    score: float  # log-probability / length penalty, as in a search
    log_probability: float  # in nats
    tokens: int  # of the target, EOS included


class Translator:
    """A model with its tokenizer and search. `attn_jax.load` makes one.

    `model` is the Flax module and `params` its weights: `model.apply({"params": params}, source, target)`. Of an
    ensemble, they are the first model's. Each method takes `decode.*` settings for that call alone:

        translator.translate("The child sees a dog.", beam_size=8)
    """

    def __init__(
        self, engine: "JaxEngine | CTranslate2Engine", config: Config, origin: str, paths: Sequence[Name] = ()
    ) -> None:
        self.engine, self.config, self.origin, self.paths = engine, config, origin, paths
        self.tokenizer, self.runtime = engine.tokenizer, engine.runtime
        self.name = _short_name(paths[0]) if paths else ""

    @property
    def model(self) -> "Transformer":
        return self.engine.in_jax("the Flax module").model

    @property
    def params(self) -> "Params":
        return self.engine.in_jax("the weights").params

    @overload
    def translate(self, texts: str, *, glossary: Terms = None, **settings: Any) -> str: ...
    @overload
    def translate(self, texts: Iterable[str], *, glossary: Terms = None, **settings: Any) -> list[str]: ...
    def translate(self, texts: str | Iterable[str], *, glossary: Terms = None, **settings: Any) -> str | list[str]:
        """A translation of each text, in order. Blank stays blank. A bare string is one text, and gives a string.

        A text may hold several sentences, line breaks, placeholders and tags. `glossary` is a dict of source terms and
        their target terms, or the path of a table of them.
        """
        lines = [best.text for best, *_ in self.n_best(texts, 1, glossary=glossary, **settings)]
        return lines[0] if isinstance(texts, str) else lines

    def n_best(
        self, texts: str | Iterable[str], n: int, *, first_line: int | None = 1, glossary: Terms = None, **settings: Any
    ) -> list[list[Translation]]:
        """The `n` best translations of each text, best first. The beam is widened to `n` if it is narrower.

        Under `decode.sample` they are `n` draws, which follow from `decode.seed` and the text's number. Texts are
        numbered from `first_line`; None also turns off the warnings about them.
        """
        if not 1 <= n <= MAX_N_BEST:
            raise UserError(f"the n-best size should be from 1 to {MAX_N_BEST}, but is {n}.")
        texts, data, decode = as_texts(texts, "texts"), self.config.data, self._decoding(settings)
        terms = None if glossary is None else Glossary.of(glossary, data.source_lang, data.target_lang)
        own = self.engine
        engine = Engine(own.tokenizer, own.positions, partial(own.search, decode, n), partial(own.log_probs, decode))
        width = "the n-best size" if n > decode.beam_size and not decode.sample else "decode.beam_size"
        with explaining_lack_of_memory(f"Lower decode.batch_tokens or {width}."):
            return Handling(engine, data, decode, terms)(texts, n, first_line)

    def score(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        *,
        name: str = "the pairs",
        first_line: int = 1,
        **settings: Any,
    ) -> list[PairScore]:
        """How likely the model finds each target, given its source. An error speaks of `name`, from `first_line`."""
        sources, targets = as_texts(sources, "sources"), as_texts(targets, "targets")
        if len(sources) != len(targets):
            raise UserError(f"there are {len(sources):,} sources but {len(targets):,} targets. Give one for each.")
        pairs = encode_pairs(sources, targets, self.tokenizer, self.engine.positions, name, first_line)
        decode = self._decoding(settings)
        with explaining_lack_of_memory("Lower decode.batch_tokens."):
            totals, _, lengths = self.engine.likelihoods(pairs, decode.batch_tokens or self.engine.batch_tokens)
        scores = totals / length_penalty(lengths, decode.alpha, decode.length_penalty)
        return list(map(PairScore, scores.tolist(), totals.tolist(), lengths.tolist()))

    def translate_file(
        self,
        source: Name | IO[bytes],
        output: Name | None,
        *,
        n_best: int | None = None,
        encoding: str | None = None,
        glossary: Terms = None,
    ) -> None:
        """Does what `attn-jax translate` does, as the lines come. Without an `output`, it writes to standard output."""
        data, n = self.config.data, 1 if n_best is None else n_best
        terms = None if glossary is None else Glossary.of(glossary, data.source_lang, data.target_lang, encoding)
        check_outputs([output], [Path(glossary)] if isinstance(glossary, str | os.PathLike) else [])
        if isinstance(source, str | os.PathLike):
            check_outputs([output], [(file := one_file(source)).path])
            lines = read_sentences(file, Request((Side("source", data.source_lang),), encoding))
        else:
            lines = plain_lines(source, "standard input", encoding)
        self.n_best([], n)  # refuses a wrong size before anyone types
        log.info("%s", self.runtime)
        log.info("using %s", self.origin)
        ranked = partial(self.n_best, n=n, glossary=terms)
        write_chunks(translated_lines(ranked, lines, is_numbered=bool(n_best)), output)

    def score_file(
        self, source: Name, target: Name | None, output: Name | None, *, encoding: str | None = None
    ) -> None:
        """Does what `attn-jax rescore` does. Without a `target`, `source` has both sides."""
        files, data = [one_file(path) for path in (source, target) if path], self.config.data
        check_outputs([output], [file.path for file in files])
        request = Request((Side("source", data.source_lang), Side("target", data.target_lang)), encoding)
        write_chunks(scored_lines(self.score, files, request), output)

    def warm_up(self, **settings: Any) -> None:
        """Compiles all that `translate` can need under these settings, so that no later call of it has to."""
        decode = self._decoding(settings)
        longest = longest_sentence(self.config.data, decode, self.engine.positions) + bool(self.tokenizer.tags)
        with explaining_lack_of_memory("Lower decode.batch_tokens or decode.beam_size."):
            self.engine.warm_up(decode, min(longest, self.engine.positions - 1))
        tag = next(iter(self.tokenizer.tags), "")
        text = "A" if decode.plain else "A first sentence. And a <b>second</b> one."
        self.n_best(f"{tag} {text}", 1, first_line=None, **settings)

    def _decoding(self, settings: dict[str, Any]) -> DecodeConfig:
        if "plain_eval" in settings:
            raise UserError("plain_eval is for evaluate. For the bare model here, pass plain=True.")
        decode = with_decoding(self.config, settings).decode
        self.engine.check(decode)
        batch_tokens = decode.batch_tokens if "batch_tokens" in settings else self.engine.batch_tokens
        return dataclasses.replace(decode, batch_tokens=batch_tokens)


def runtime_named_in(overrides: Sequence[str]) -> RuntimeConfig:
    chosen = [word for word in overrides if str(word).startswith("runtime")]
    return override(Config(), chosen, allowed=_CHANGEABLE).runtime


def load(
    path: Name | Sequence[Name],
    *overrides: str,
    checkpoint: str | int | None = None,
    model: "ModelFactory | None" = None,
) -> Translator:
    """Opens a saved model, or a run folder: the model that the run ended with, or else its best checkpoint so far.

    A list of them is an ensemble, with the search settings of the first. They must share their tokenizer.
    `checkpoint` picks a run's "best", "last" or "average" weights, or a step. `model` is the one that was given to
    `train`, if any. `overrides` are `decode.*` and `runtime.*` settings, written as on the command line:

        attn_jax.load("runs/demo", "decode.beam_size=8").translate(["The child sees a dog."])

    With "runtime.engine=ctranslate2", CTranslate2 runs the model, which is much faster on a CPU.
    """
    if not (names := [path] if isinstance(path, str | os.PathLike) else list(path)):
        raise UserError("the list of models is empty. Give one or more.")
    with_overrides = partial(override, overrides=overrides, allowed=_CHANGEABLE)
    runtime = runtime_named_in(overrides)
    if runtime.engine == "jax":
        from attn_jax.translation.engines.jax_engine import JaxEngine, read_members

        is_vouched_for = any(str(word).startswith("model.custom=") for word in overrides)
        saved, devices, others = read_members(names, with_overrides, checkpoint, model, is_vouched_for)
        return Translator(JaxEngine(saved, devices, others), saved.config, saved.origin, names)

    from attn_jax.translation.engines.ctranslate2_engine import CTranslate2Engine, checked_precision
    from attn_jax.translation.engines.ctranslate2_models import converted

    precision = checked_precision(runtime, models=len(names))
    with converted(str(model_path(names[0])), checkpoint, model, precision) as found:
        config = with_overrides(found.config)
        return Translator(CTranslate2Engine(found, config.decode), config, found.origin, names)


def _short_name(path: Name) -> str:
    """Pages that users hand on show it, so it leaves out where the model lies."""
    *_, parent, name = "", *Path(os.path.abspath(path)).parts  # noqa: PTH100
    return parent if name == "model" and parent != os.sep else name
