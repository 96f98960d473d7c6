"""Loss, perplexity and BLEU on the validation set, and which step is the best so far."""

import dataclasses
import logging
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from attn_jax.config.loading import as_typed, with_values
from attn_jax.config.schema import Config
from attn_jax.data.corpus import Pair
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.devices.hosts import Hosts
from attn_jax.devices.runtime import Runtime
from attn_jax.devices.stacking import unstacked
from attn_jax.evaluation.scores import scorer_for
from attn_jax.handling.lines import NO_HANDLING
from attn_jax.model.transformer import Params, Transformer
from attn_jax.storage.checkpoints import Bookmark
from attn_jax.storage.metrics import MetricsLog
from attn_jax.storage.saved_model import SavedModel
from attn_jax.translation.pairs import Likelihoods, encode_pairs, perplexity_of
from attn_jax.translation.translator import Translator, likelihoods_of

log = logging.getLogger(__name__)

_NO_SAMPLING: dict[str, Any] = {"sample": False, "temperature": 1.0, "top_k": None, "top_p": None}


def measure_of(config: Config) -> str:
    """The settings that a validation's score depends on. Scores are comparable where these are equal."""
    if config.train.best_by == "loss":
        return f"the loss with train.label_smoothing={config.train.label_smoothing}"
    names = ("length_penalty", "alpha", "extra_length", "max_length", "split_above")
    search = " ".join(f"decode.{name}={as_typed(getattr(config.decode, name))}" for name in names)
    return f"BLEU with train.valid_beam_size={config.train.valid_beam_size} {search}"


class Validator:
    """Each host takes its share of the pairs to its own devices, and all get the same scores."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        config: Config,
        tokenizer: Tokenizer,
        model: Transformer,
        runtime: Runtime,
        hosts: Hosts,
    ) -> None:
        sources, references = zip(*pairs, strict=True)
        self._scorer = scorer_for(config.data, [references])
        self._by_loss = config.train.best_by == "loss" or not self._scorer.bleu_can_tell
        if config.train.best_by == "bleu" and self._by_loss:
            log.warning("most validation targets have under four words, too few for BLEU, so the loss picks the best")
        self.measure = measure_of(with_values(config, {"train.best_by": "loss"}) if self._by_loss else config)
        if self._scorer.splits_by_script and not self._by_loss:
            self.measure += " by characters"
        limit = config.model.position_limit
        encode_pairs(sources, references, tokenizer, limit, "data.valid")  # so that all hosts refuse a line too long
        share = np.array_split(np.arange(len(pairs)), hosts.count)[hosts.index]
        self._sources = [sources[index] for index in share]
        self._tokens = encode_pairs(self._sources, [references[index] for index in share], tokenizer, limit, "")
        self._first_line: int | None = int(share[0]) + 1 if len(share) else None
        decode = dataclasses.replace(config.decode, beam_size=config.train.valid_beam_size, **_NO_SAMPLING)
        self._config = dataclasses.replace(config, decode=dataclasses.replace(decode, **NO_HANDLING))
        self._saved = SavedModel(self._config, tokenizer, model.clone(remat=False), None, "in training")
        self._runtime, self._hosts = dataclasses.replace(runtime, hosts=1), hosts

    def __call__(self, weights: Params, mark: Bookmark, metrics: MetricsLog) -> Bookmark:
        """Logs the scores of `weights`, and returns the bookmark with its best step brought up to date."""
        loss, perplexity, bleu = self._scores(weights)
        metrics.write(mark.step, {"valid_loss": loss, "valid_perplexity": perplexity, "valid_bleu": bleu})

        score = self._ranked_by(loss, bleu) if math.isfinite(loss) else None
        is_best = score is not None and (mark.best_score is None or score > mark.best_score)
        log.info(
            f"step {mark.step:,}  validation: loss {loss:.3f}  perplexity {perplexity:.2f}  "
            f"BLEU {bleu:.2f} (beam {self._config.train.valid_beam_size}){'  best so far' if is_best else ''}"
        )
        mark = mark._replace(score=score, measure=self.measure)
        if is_best:
            return mark._replace(best_step=mark.step, best_score=score, stale=0)
        # A tie goes to the later weights, which matters while BLEU is still 0, but it is no improvement.
        best_step = mark.step if score is not None and score == mark.best_score else mark.best_step
        return mark._replace(best_step=best_step, stale=mark.stale + 1)

    def score(self, weights: Params) -> float:
        """Higher is better."""
        loss, _, bleu = self._scores(weights)
        return self._ranked_by(loss, bleu) if math.isfinite(loss) else -sys.float_info.max

    def _ranked_by(self, loss: float, bleu: float) -> float:
        return -loss if self._by_loss else bleu

    def _scores(self, weights: Params) -> tuple[float, float, float]:
        """The loss, the perplexity and BLEU."""
        translator = Translator(dataclasses.replace(self._saved, params=unstacked(weights)), self._runtime)
        sums = [float(values.sum()) for values in likelihoods_of(translator, self._tokens)]
        texts = [best.text for best, *_ in translator.n_best(self._sources, 1, first_line=self._first_line)]
        self._first_line = None  # so a long line is warned of once
        sums_by_host, texts_by_host = zip(*self._hosts.gather((sums, texts)), strict=True)
        total = Likelihoods(*np.array(sums_by_host).T)
        bleu = self._scorer.bleu([text for share in texts_by_host for text in share])
        return total.loss(self._config.train.label_smoothing), perplexity_of(total.loss()), bleu
