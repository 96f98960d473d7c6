"""The object that turns text into text, and `load`, which makes one from a path.

Engines are imported where they are chosen, so that one without JAX starts without it.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from attn_jax.config.loading import override, with_decoding
from attn_jax.config.schema import Config, DecodeConfig, RuntimeConfig
from attn_jax.data.store import TokenPairs
from attn_jax.decoding.penalty import length_penalty
from attn_jax.errors import UserError, explaining_lack_of_memory
from attn_jax.handling.glossary import Glossary
from attn_jax.handling.lines import Engine, Handling, Translation, as_texts, longest_sentence
from attn_jax.storage.model_files import model_path
from attn_jax.translation.pairs import Likelihoods, encode_pairs

if TYPE_CHECKING:
    from attn_jax.devices.runtime import Runtime
    from attn_jax.model.transformer import ModelFactory, Params, Transformer
    from attn_jax.storage.saved_model import SavedModel
    from attn_jax.translation.ctranslate2_engine import CTranslate2Engine
    from attn_jax.translation.jax_engine import JaxEngine

MAX_N_BEST = 256
_CHANGEABLE = ("decode.", "runtime.", "model.custom")

Name = str | os.PathLike[str]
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

    def __init__(self, saved: "SavedModel", runtime: "Runtime", others: Sequence["SavedModel"] = ()) -> None:
        from attn_jax.translation.jax_engine import JaxEngine

        self._use(JaxEngine(saved, runtime, others), saved.config, saved.origin)

    def _use(self, engine: "JaxEngine | CTranslate2Engine", config: Config, origin: str) -> None:
        self._engine, self.config, self.origin, self.name = engine, config, origin, ""
        self.paths: list[Name] = []  # that it was loaded from
        self.tokenizer, self.runtime, self.batch_tokens = engine.tokenizer, engine.runtime, engine.batch_tokens

    @property
    def model(self) -> "Transformer":
        return self._engine.in_jax("the Flax module").model

    @model.setter
    def model(self, model: "Transformer") -> None:
        self._engine.in_jax("the Flax module").model = model

    @property
    def params(self) -> "Params":
        return self._engine.in_jax("the weights").params

    @params.setter
    def params(self, params: "Params") -> None:
        self._engine.in_jax("the weights").params = params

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
        own = self._engine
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
        pairs = encode_pairs(sources, targets, self.tokenizer, self._engine.positions, name, first_line)
        decode = self._decoding(settings)
        totals, _, lengths = likelihoods_of(self, pairs, decode.batch_tokens)
        scores = totals / length_penalty(lengths, decode.alpha, decode.length_penalty)
        return list(map(PairScore, scores.tolist(), totals.tolist(), lengths.tolist()))

    def warm_up(self, **settings: Any) -> None:
        """Compiles all that `translate` can need under these settings, so that no later call of it has to."""
        decode = self._decoding(settings)
        longest = longest_sentence(self.config.data, decode, self._engine.positions) + bool(self.tokenizer.tags)
        with explaining_lack_of_memory("Lower decode.batch_tokens or decode.beam_size."):
            self._engine.warm_up(decode, min(longest, self._engine.positions - 1))
        tag = next(iter(self.tokenizer.tags), "")
        text = "A" if decode.plain else "A first sentence. And a <b>second</b> one."
        self.n_best(f"{tag} {text}", 1, first_line=None, **settings)

    def _decoding(self, settings: dict[str, Any]) -> DecodeConfig:
        if "plain_eval" in settings:
            raise UserError("plain_eval is for evaluate. For the bare model here, pass plain=True.")
        decode = with_decoding(self.config, settings).decode
        self._engine.check(decode)
        return decode if "batch_tokens" in settings else dataclasses.replace(decode, batch_tokens=self.batch_tokens)


def engine_of(translator: Translator) -> "JaxEngine | CTranslate2Engine":
    return translator._engine


def likelihoods_of(translator: Translator, pairs: TokenPairs, batch_tokens: int | None = None) -> Likelihoods:
    with explaining_lack_of_memory("Lower decode.batch_tokens."):
        return translator._engine.likelihoods(pairs, batch_tokens or translator.batch_tokens)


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
        from attn_jax.translation.jax_engine import read_members

        is_vouched_for = any(str(word).startswith("model.custom=") for word in overrides)
        translator = Translator(*read_members(names, with_overrides, checkpoint, model, is_vouched_for))
    else:
        from attn_jax.translation.ctranslate2_engine import CTranslate2Engine, checked_precision
        from attn_jax.translation.ctranslate2_models import converted

        precision = checked_precision(runtime, models=len(names))
        with converted(str(model_path(names[0])), checkpoint, model, precision) as found:
            config = with_overrides(found.config)
            translator = Translator.__new__(Translator)  # its constructor takes weights for JAX
            translator._use(CTranslate2Engine(found, config.decode), config, found.origin)
    translator.name, translator.paths = _short_name(names[0]), names
    return translator


def _short_name(path: Name) -> str:
    """Pages that users hand on show it, so it leaves out where the model lies."""
    *_, parent, name = "", *PurePath(os.path.abspath(path)).parts  # noqa: PTH100
    return parent if name == "model" and parent != os.sep else name
