"""Scores on the validation set, as `eval` would give them, and which step is the best so far."""

import dataclasses
import logging
import math
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from attn_jax.batches.token_store import TokenPairs
from attn_jax.config.loading import as_typed, with_values
from attn_jax.config.schema import Config, DecodeConfig, TaskConfig
from attn_jax.core.model.transformer import Params
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.corpus.index import Pair
from attn_jax.devices.hosts import Hosts
from attn_jax.devices.runtime import Runtime
from attn_jax.errors import explaining_lack_of_memory
from attn_jax.evaluation.evaluate import translations_to_score
from attn_jax.evaluation.metrics import rouge_in_words
from attn_jax.evaluation.scores import scorer_for
from attn_jax.storage.checkpoints import Bookmark
from attn_jax.storage.history import History, MetricsLog
from attn_jax.text.directions import default_tag, set_to_task, with_tags
from attn_jax.text.tokenizer import framed_for
from attn_jax.training.plan.own_parts import Metric
from attn_jax.translation.engines.engine import Likelihoods, encode_pairs, perplexity_of
from attn_jax.translation.engines.jax_engine import JaxEngine
from attn_jax.translation.sentences.tasks import prompt_limit_of
from attn_jax.translation.translator import Translator

log = logging.getLogger(__name__)

Sets = dict[TaskConfig | None, list[Pair]]  # None stands for the task of a run that has only one

_LEAVES_THE_OUTPUT_ALONE = ("batch_tokens", "warn", "seed")  # of the `decode.*` settings
_RANKS = {
    "metric": ("metric", 1),
    "loss": ("loss", -1),
    "bleu": ("bleu", 1),
    "rouge": ("rouge", 1),
    "exact": ("exact_match", 1),
    "cer": ("cer", -1),
}


def measure_of(config: Config) -> str:
    """Describes the settings that a validation's score depends on. Scores are comparable where these are equal."""
    if config.train.best_by == "loss":
        return f"the loss with train.label_smoothing={config.train.label_smoothing}"
    decode, usual = dataclasses.asdict(_decoding(config)), dataclasses.asdict(DecodeConfig())
    changed = [key for key in decode if decode[key] != usual[key] and key not in _LEAVES_THE_OUTPUT_ALONE]
    search = " ".join(f"decode.{key}={as_typed(decode[key])}" for key in changed) or "the paper's search"
    name = config.train.custom_metric if config.train.best_by == "metric" else config.train.best_by
    return f"{name} with {search}"


def _decoding(config: Config) -> DecodeConfig:
    beam_size = config.train.valid_beam_size or config.decode.beam_size
    return dataclasses.replace(config.decode.without_sampling(), beam_size=beam_size)


class _TaskSet:
    """One task's validation pairs. Each host takes its share to its own devices, and all get the same scores."""

    def __init__(self, pairs: Sequence[Pair], config: Config, seq2seq: Seq2Seq, hosts: Hosts) -> None:
        config = dataclasses.replace(config, decode=_decoding(config))
        (sources, self._references), tokenizer = zip(*pairs, strict=True), framed_for(seq2seq.tokenizer, config)
        self.scorer = scorer_for(config.data, sources, [self._references])
        if not (config.decode.plain or config.decode.plain_eval):  # now, and not after the first updates
            with_tags(sources, tokenizer, config, 1, "data.valid, ")
        if config.data.tasks and not config.decode.plain:
            tokenizer = framed_for(tokenizer, config, default_tag(tokenizer, config) or "")
        positions = config.model.position_limit
        encode = partial(encode_pairs, tokenizer=tokenizer, positions=positions)
        encode = partial(encode, prompt_limit=prompt_limit_of(config, positions))
        encode(sources, self._references, name="data.valid")  # so that all hosts refuse or report a line too long
        share = np.array_split(np.arange(len(pairs)), hosts.count)[hosts.index]
        self._sources = [sources[index] for index in share]
        self._tokens = encode(self._sources, [self._references[index] for index in share], name="")
        self._config, self._hosts = config, hosts

    def scores(self, engine: JaxEngine, has_rouge: bool, metric: Metric | None) -> dict[str, float]:
        losses = _losses(engine, self._tokens, self._config, self._hosts)
        own_texts = translations_to_score(Translator.with_engine(engine).with_config(self._config), self._sources)
        texts = [text for share in self._hosts.gather(own_texts) for text in share]
        rouge = self.scorer.percentages(texts, ["rouge"]) if has_rouge or self.scorer.are_summaries else {}
        return {
            **losses,
            "bleu": self.scorer.bleu(texts),
            **self.scorer.percentages(texts),
            **(rouge and rouge | {"rouge": statistics.fmean(rouge.values())}),
            **({"metric": float(metric(texts, list(self._references)))} if metric else {}),
        }


class _CorruptedSet:
    """The held-out text of pretraining, under fixed masks. It has a loss, but nothing to search for."""

    def __init__(self, pairs: TokenPairs, config: Config, hosts: Hosts) -> None:
        share = np.array_split(np.arange(len(pairs.source.lengths)), hosts.count)[hosts.index]
        self._tokens, self._config, self._hosts = TokenPairs.of(*(side.lists(share) for side in pairs)), config, hosts

    def scores(self, engine: JaxEngine, has_rouge: bool, metric: Metric | None) -> dict[str, float]:
        return _losses(engine, self._tokens, self._config, self._hosts)


def _losses(engine: JaxEngine, own_share: TokenPairs, config: Config, hosts: Hosts) -> dict[str, float]:
    with explaining_lack_of_memory("Lower decode.batch_tokens."):
        sums = [float(values.sum()) for values in engine.likelihoods(own_share)]
    total = Likelihoods(*np.array(hosts.gather(sums)).T)
    return {"loss": total.loss(config.train.label_smoothing), "perplexity": perplexity_of(total.loss())}


class Validator:
    """Scores each task apart. The mean of their scores picks the best checkpoint."""

    def __init__(
        self,
        sets: Sets | TokenPairs,
        config: Config,
        seq2seq: Seq2Seq,
        runtime: Runtime,
        hosts: Hosts,
        metric: Metric | None = None,
    ) -> None:
        has_several = len(config.data.tasks or ()) > 1
        self._sets: dict[str, Any] = {}
        if isinstance(sets, TokenPairs):
            self._sets[""] = _CorruptedSet(sets, config, hosts)
        else:
            for task, pairs in sets.items():
                ending = f"/{task.name}" if task and has_several else ""
                self._sets[ending] = _TaskSet(pairs, set_to_task(config, task), seq2seq, hosts)
        self._best_by, self._metric = config.train.best_by, metric
        if self._best_by == "bleu" and not all(own.scorer.bleu_can_tell for own in self._sets.values()):
            log.info("most validation targets have under four words, too few for BLEU, so the loss picks the best")
            self._best_by = "loss"
        self.measure = measure_of(with_values(config, {"train.best_by": self._best_by}))
        self._config = dataclasses.replace(config, decode=_decoding(config))
        self._seq2seq = seq2seq.replace(model=seq2seq.model.clone(remat=False))
        self._runtime = dataclasses.replace(runtime, hosts=1)

    def __call__(self, weights: Params, mark: Bookmark, metrics: MetricsLog) -> Bookmark:
        """Logs the scores of `weights`, and returns the bookmark with its best step brought up to date."""
        scores = self._scores(weights)
        metrics.write(mark.step, {f"valid_{name}": value for name, value in scores.items()})

        score = self._rank_of(scores)
        is_best = score is not None and (mark.best_score is None or score > mark.best_score)
        for ending in filter(None, self._sets):
            log.info("step %s  validation of %s: %s", f"{mark.step:,}", ending[1:], self._in_words(scores, ending))
        words = self._in_words(scores, "") + f" (beam {self._config.decode.beam_size})" * ("bleu" in scores)
        log.info("step %s  validation: %s%s", f"{mark.step:,}", words, "  best so far" * is_best)
        mark = mark._replace(score=score, measure=self.measure)
        if is_best:
            return mark._replace(best_step=mark.step, best_score=score, stale=0)
        # A tie is no improvement. It goes to the later weights, as BLEU may still be 0, unless a parent has a score.
        wins_a_tie = score is not None and score == mark.best_score and (mark.best_step != 0 or score == 0)
        return mark._replace(best_step=mark.step if wins_a_tie else mark.best_step, stale=mark.stale + 1)

    def log_the_gain(self, history: History, mark: Bookmark) -> None:
        """Logs what a fine-tune has gained over its parent, which was validated before the first update."""
        name = _RANKS[self._best_by][0]
        label = name.upper() if name in ("bleu", "rouge") else name
        for ending in dict.fromkeys([*(self._sets if mark.best_step else ()), ""]):
            scores = dict(zip(*history.curve(f"valid_{name}{ending}"), strict=True))
            before = f"validation {label}{ending and f' of {ending[1:]}'} was {scores[0]:.2f} before the fine-tune"
            if mark.best_step:
                log.info("%s, and %.2f at its best (step %s)", before, scores[mark.best_step], f"{mark.best_step:,}")
            else:
                advice = 'For the last step\'s, give --checkpoint last or, in Python, checkpoint="last"'
                log.warning(
                    "%s, and no later step beat that, so the parent's weights stay the best. %s.", before, advice
                )

    def score(self, weights: Params) -> float:
        """Returns the score that picks the best checkpoint. Higher is better."""
        score = self._rank_of(self._scores(weights))
        return -sys.float_info.max if score is None else score

    def _rank_of(self, scores: dict[str, float]) -> float | None:
        name, sign = _RANKS[self._best_by]
        return sign * scores[name] if math.isfinite(scores["loss"] + scores[name]) else None

    def _in_words(self, scores: dict[str, float], ending: str) -> str:
        """Describes the scores whose names have this `ending`, which is a task's or else empty."""
        own = {name.removesuffix(ending): value for name, value in scores.items() if name.endswith(ending)}
        words = f"loss {own['loss']:.4g}  perplexity {own['perplexity']:.4g}"
        if "bleu" not in own:
            return words
        suits_bleu = all(x.scorer.suits_bleu for name, x in self._sets.items() if ending in ("", name))
        words += f"  BLEU {own['bleu']:.2f}{rouge_in_words(own)}"
        if self._best_by in ("exact", "cer") or not (suits_bleu or "rouge" in own):
            words += f"  exact match {own['exact_match']:.2f}%  CER {own['cer']:.2f}%"
        if self._metric:
            words += f"  metric {own['metric']:.4g}"
        return words

    def _scores(self, weights: Params) -> dict[str, float]:
        """Returns the means over the tasks and, if there are several, each one's own, as in "bleu/en-de"."""
        engine = JaxEngine([self._seq2seq.replace(params=weights)], self._config, self._runtime)
        by_task = {x: own.scores(engine, self._best_by == "rouge", self._metric) for x, own in self._sets.items()}
        shared = [name for name in next(iter(by_task.values())) if all(name in own for own in by_task.values())]
        means = {name: sum(own[name] for own in by_task.values()) / len(by_task) for name in shared}
        return {name + ending: value for ending, own in by_task.items() for name, value in own.items()} | means
