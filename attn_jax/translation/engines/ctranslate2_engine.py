"""Runs a model in CTranslate2, on the CPU, with the limits and the scores that it has in JAX."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from attn_jax.batches.token_store import TokenPairs
from attn_jax.config.loading import as_typed
from attn_jax.config.schema import Config, DecodeConfig, RuntimeConfig
from attn_jax.core.decoding.config import length_penalty
from attn_jax.devices.machine import usable_cores
from attn_jax.errors import UserError
from attn_jax.interop.exporting import exported_positions, import_ctranslate2
from attn_jax.translation.engines.batching import (
    are_documents,
    by_length,
    cache_growth,
    scored_at_once,
    tokens_for_beams,
)
from attn_jax.translation.engines.ctranslate2_models import Converted
from attn_jax.translation.engines.engine import Hypothesis, Ids, Likelihoods

_BATCH_TOKENS, _MOST_FOR_DOCUMENTS = 1024, 4096
_SLIGHTEST_PENALTY = 1e-9
_FEWEST_TO_SHARE = 8  # sentences; smaller batches waste more than a second worker gains
_MOST_WORKERS = 8  # a batch on each core is the fastest way, but leaves one sentence with one core


class Workers(NamedTuple):
    number: int
    threads_each: int
    precision: str

    def __str__(self) -> str:
        return f"engine: CTranslate2; CPU cores: {self.number * self.threads_each}; precision: {self.precision}"


class _Found(NamedTuple):
    ids: Ids  # with EOS, unless it was cut off
    log_probability: float


def obstacle(runtime: RuntimeConfig, *, models: int) -> str:
    """Names what only JAX can do of this, or returns "" if there is nothing."""
    if models > 1:
        return "an ensemble"
    if runtime.precision.startswith("bfloat16"):
        return f"runtime.precision={runtime.precision}"
    return "" if runtime.attention == "auto" else f"runtime.attention={runtime.attention}"


def unmatched_setting(decode: DecodeConfig) -> str:
    """Names the setting under which CTranslate2 would give other texts than JAX, or returns "" if there is none."""
    differs = {"sample": decode.sample, "repetition_penalty": decode.repetition_penalty != 1}
    if decode.beam_size > 1:
        differs |= {
            "alpha": decode.alpha > 1,  # long beams then win well after its search has stopped
            "min_length": bool(decode.min_length),  # it shares a banned token's probability out among the others
            "no_repeat_ngram": bool(decode.no_repeat_ngram),
            "ban_unknown": decode.ban_unknown,
            "early_stopping": decode.early_stopping == "estimate",
            "cut_off": decode.cut_off != ("scored" if decode.early_stopping == "count" else "last"),
        }
    return next((f"decode.{name}={as_typed(getattr(decode, name))}" for name in differs if differs[name]), "")


def refusal(what: str) -> UserError:
    return UserError(f"runtime.engine=ctranslate2 does not offer {what}. Use runtime.engine=jax for that.")


class CTranslate2Engine:
    def __init__(self, model: Converted, config: Config, jax_engine: Callable[[], Any] | None = None) -> None:
        """`jax_engine` opens the same model in JAX, for what CTranslate2 cannot do."""
        self._jax_engine = jax_engine and functools.cache(jax_engine)
        self.config, self.tokenizer, self.origin = config, model.tokenizer, model.origin
        self.positions = exported_positions(model.config)
        self.batch_tokens = config.decode.batch_tokens or _BATCH_TOKENS // cache_growth(model.config.model)
        cores = usable_cores()
        count = min(cores, _MOST_WORKERS)
        self.runtime = Workers(count, cores // count, model.precision)
        self.calls_at_once = count
        # Large calls share these threads, which leaves a worker to spare for a small one that comes meanwhile.
        self._threads = ThreadPoolExecutor(count, "ctranslate2")
        self._translator = import_ctranslate2().Translator(
            str(model.folder), compute_type=model.precision, inter_threads=count + 1, intra_threads=cores // count
        )
        self._pieces, self._eos_id = model.tokenizer.pieces, model.tokenizer.eos_id
        self._ids = {piece: index for index, piece in enumerate(self._pieces)}
        self._source_end = [self._eos_id] if model.tokenizer.originals else []  # or else the model adds it
        self._engine_for(config.decode)  # refuses a search that cannot be done, or opens JAX for it now

    def in_jax(self, wanted: str) -> Any:
        if self._jax_engine is None:
            raise refusal(wanted)
        return self._jax_engine()

    def warm_up(self, decode: DecodeConfig, longest: int, forced: Sequence[int]) -> None:
        if (engine := self._engine_for(decode)) is not self:
            engine.warm_up(decode, longest, forced)

    def search(
        self, decode: DecodeConfig, n: int, sentences: list[Ids], names: list[str], forced: Sequence[int] = ()
    ) -> list[list[Hypothesis]]:
        if (engine := self._engine_for(decode)) is not self:
            return engine.search(decode, n, sentences, names, forced)
        found = self._search(decode, n, sentences, forced)
        if silent := [index for index, own in enumerate(found) if len(own) < n and decode.min_length is None]:
            blanks = set(np.flatnonzero(self.tokenizer.blank_ids).tolist()) - {self._eos_id, *forced}
            again = self._search(decode, n, [sentences[index] for index in silent], forced, sorted(blanks))
            for index, own in zip(silent, again, strict=True):
                known = [one.ids for one in found[index]]
                # CTranslate2 shares a banned token's probability out among the others.
                found[index] += [self._rescored(sentences[index], x.ids, forced) for x in own if x.ids not in known]
        return [self._ranked(own, decode, n) for own in found]

    def attention(self, decode: DecodeConfig, sources: list[Ids], targets: list[Ids]) -> list[np.ndarray]:
        """Only a search returns attention here, so one is forced to write the target."""
        if (engine := self._engine_for(decode)) is not self:
            return engine.attention(decode, sources, targets)

        def forced_search(members: list[int]) -> list[Any]:
            return self._translator.translate_batch(
                [self._as_pieces(sources[index] + self._source_end) for index in members],
                [self._as_pieces([*targets[index], self._eos_id]) for index in members],
                beam_size=1,
                max_input_length=0,
                max_decoding_length=max(len(targets[index]) for index in members) + 1,
                return_attention=True,
            )

        results = self._in_batches(forced_search, sources, (decode.batch_tokens or self.batch_tokens) * 2)
        return [np.array(result.attention[0]) for result in results]

    def likelihoods(self, pairs: TokenPairs, batch_tokens: int | None = None) -> Likelihoods:
        """Leaves out the term for label smoothing, which only training needs."""
        sources, targets = (side.lists(np.arange(len(side.lengths))) for side in pairs)
        totals = np.array([found.sum() for found in self._scored(sources, targets, batch_tokens or self.batch_tokens)])
        return Likelihoods(totals, np.full(len(totals), np.nan), pairs.target.lengths + 1)

    def _engine_for(self, decode: DecodeConfig) -> Any:
        """Leaves a search to JAX if it would differ here. A user who named this engine gets its nearest search."""
        setting = (decode.sample or self._jax_engine) and unmatched_setting(decode)
        return self.in_jax(setting) if setting else self

    def _search(
        self, decode: DecodeConfig, n: int, sentences: list[Ids], forced: Sequence[int], banned: Ids | None = None
    ) -> list[list[_Found]]:
        """Returns what each sentence's beams end as, less blank outputs. With `banned`, they cannot end at once."""
        beams, most = max(decode.beam_size, n), min(decode.max_length or self.positions, self.positions)
        limits = [min(len(ids) + 1 + decode.extra_length, most) for ids in sentences]
        batch_tokens = tokens_for_beams(decode.batch_tokens or self.batch_tokens, beams)
        if are_documents(decode, sentences):  # each step reads all the weights, so a large model needs more rows
            tokens = min(_BATCH_TOKENS * cache_growth(self.config.model), _MOST_FOR_DOCUMENTS)
            batch_tokens = tokens_for_beams(tokens, beams)
        # Without a penalty it waits for its likeliest beam to end. With any other, it stops by their count.
        penalty = max(decode.alpha, _SLIGHTEST_PENALTY) if decode.early_stopping == "count" and beams > 1 else 0

        def search(members: list[int]) -> list[Any]:
            longest = max(limits[index] for index in members)
            return self._translator.translate_batch(
                [self._as_pieces(sentences[index] + self._source_end) for index in members],
                [self._as_pieces(forced)] * len(members) if forced else None,
                beam_size=beams,
                num_hypotheses=beams,  # all of them, to be ranked by our own penalty
                length_penalty=penalty,
                repetition_penalty=decode.repetition_penalty,
                max_input_length=0,
                max_decoding_length=longest,
                min_decoding_length=min(longest, (decode.min_length or 0) if banned is None else len(forced) + 1),
                no_repeat_ngram_size=decode.no_repeat_ngram or 0,
                suppress_sequences=[self._as_pieces([index]) for index in banned or ()] or None,
                disable_unk=decode.ban_unknown,
                return_scores=True,
                return_end_token=True,
            )

        results = self._in_batches(search, sentences, batch_tokens)
        found = [self._within(*one, forced, penalty) for one in zip(limits, sentences, results, strict=True)]
        may_be_empty = decode.min_length is not None
        return [[one for one in own if may_be_empty or not self.tokenizer.is_blank(one.ids)] for own in found]

    def _in_batches(self, run: Callable[[list[int]], list[Any]], sentences: list[Ids], batch_tokens: int) -> list[Any]:
        """`run` is given the numbers of a batch's sentences. Its results come back in the order of `sentences`."""
        a_workers_share = max(_FEWEST_TO_SHARE, -(-len(sentences) // self.runtime.number))  # so that each gets some
        lengths, found = [len(ids) + 1 for ids in sentences], dict[int, Any]()
        batches = list(by_length(lengths, lambda longest: min(a_workers_share, max(1, batch_tokens // longest))))
        results = (self._threads.map if len(batches) > 1 else map)(run, batches)
        for members, own in zip(batches, results, strict=True):
            found |= zip(members, own, strict=True)
        return [found[index] for index in range(len(sentences))]

    def _within(self, limit: int, source: Ids, result: Any, forced: Sequence[int], penalty: float) -> list[_Found]:
        """CTranslate2 has one limit for a whole batch, so what runs past a sentence's own is cut back here."""
        found = []
        for pieces, score in zip(result.hypotheses, result.scores, strict=True):
            ids = [self._ids[piece] for piece in pieces]
            if len(ids) <= limit:
                found.append(_Found(ids, score * len(ids) ** penalty))
            elif all(other.ids != ids[:limit] for other in found):
                found.append(self._rescored(source, ids[:limit], forced))
        return found

    def _rescored(self, source: Ids, ids: Ids, forced: Sequence[int]) -> _Found:
        without_eos = [index for index in ids if index != self._eos_id][: self.positions - 1]
        return _Found(ids, self._scored([source], [without_eos], 0)[0][len(forced) : len(ids)].sum())

    def _ranked(self, found: list[_Found], decode: DecodeConfig, n: int) -> list[Hypothesis]:
        """Ranks the outputs, best first. An unused place has the score -inf."""
        penalties = length_penalty(np.array([len(one.ids) for one in found]), decode.alpha, decode.length_penalty)
        scores = np.array([one.log_probability for one in found]) / penalties
        ranked = [
            Hypothesis([index for index in ids if index != self._eos_id], float(score), ids[-1] == self._eos_id)
            for (ids, _), score in zip(found, scores, strict=True)
        ]
        ranked.sort(key=lambda one: (decode.cut_off == "last" and not one.has_ended, -one.score))
        return ranked[:n] + [Hypothesis([], -np.inf)] * (n - len(ranked))

    def _scored(self, sources: list[Ids], targets: list[Ids], batch_tokens: int) -> list[np.ndarray]:
        """Returns the log-probability of each target token, and of EOS."""
        results = self._translator.score_batch(
            [self._as_pieces(ids + self._source_end) for ids in sources],
            list(map(self._as_pieces, targets)),
            max_batch_size=scored_at_once(batch_tokens, len(self._pieces)),
            batch_type="tokens",
            max_input_length=0,
        )
        return [np.array(result.log_probs) for result in results]

    def _as_pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._pieces[index] for index in ids]
