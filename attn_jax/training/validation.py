"""Loss, perplexity and BLEU on the validation set, and which step is the best so far."""

import dataclasses
import logging
from collections.abc import Sequence

from attn_jax.config.schema import Config
from attn_jax.data.corpus import Corpus, read_sides
from attn_jax.data.tokenizer import Tokenizer
from attn_jax.devices import Runtime
from attn_jax.evaluation.likelihood import encode_pairs, likelihood
from attn_jax.evaluation.scores import Scorer
from attn_jax.model.transformer import Params
from attn_jax.storage.checkpoints import Bookmark
from attn_jax.storage.metrics import MetricsLog
from attn_jax.storage.saved_model import SavedModel
from attn_jax.translation.translator import Translator

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, corpora: Sequence[Corpus], config: Config, tokenizer: Tokenizer, runtime: Runtime) -> None:
        self._sources, references = read_sides(corpora)
        self._pairs = encode_pairs(self._sources, references, tokenizer, config.model, "data.valid")
        self._scorer = Scorer([references], config.data.target_lang or "")
        self._train = config.train
        decode = dataclasses.replace(config.decode, beam_size=config.train.valid_beam_size)
        unweighted = SavedModel(dataclasses.replace(config, decode=decode), tokenizer, None, "in training")
        self._translator = Translator(unweighted, runtime)

    def __call__(self, weights: Params, bookmark: Bookmark, metrics: MetricsLog) -> Bookmark:
        """Logs the scores of `weights`, and returns the bookmark with its best step brought up to date."""
        self._translator.params = weights
        loss, perplexity = likelihood(self._translator, self._pairs, smoothing=self._train.label_smoothing)
        bleu = self._scorer(self._translator.translate(self._sources)).bleu
        metrics.write(bookmark.step, {"valid_loss": loss, "valid_perplexity": perplexity, "valid_bleu": bleu})

        score = bleu if self._train.best_by == "bleu" else -loss
        is_best = bookmark.best_score is None or score > bookmark.best_score
        log.info(
            f"step {bookmark.step:,}  validation: loss {loss:.3f}  perplexity {perplexity:.2f}  "
            f"BLEU {bleu:.2f} (beam {self._train.valid_beam_size}){'  best so far' if is_best else ''}"
        )
        if is_best:
            return bookmark._replace(best_step=bookmark.step, best_score=score, stale=0)
        # A tie goes to the later weights, which matters while BLEU is still 0, but it is no improvement.
        best_step = bookmark.step if score == bookmark.best_score else bookmark.best_step
        return bookmark._replace(best_step=best_step, stale=bookmark.stale + 1)
