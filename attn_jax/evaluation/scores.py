"""BLEU and chrF, by sacreBLEU, on plain detokenised text."""

from collections.abc import Sequence
from typing import NamedTuple

from sacrebleu.metrics import BLEU, CHRF

from attn_jax.errors import UserError


class Scores(NamedTuple):
    bleu: float
    chrf: float
    signature: str  # BLEU's
    chrf_signature: str


class Scorer:
    """Scores against fixed references: one list of lines for each reference translation."""

    def __init__(self, references: Sequence[Sequence[str]], target_lang: str) -> None:
        self._lengths = {len(lines) for lines in references}
        language = target_lang.lower().replace("_", "-").partition("-")[0]
        try:  # `force` stops a warning about a model that happens to write " ."
            self._bleu = BLEU(trg_lang=language, references=references, force=True)
        except RuntimeError:
            raise UserError(f"BLEU for {language} needs a word splitter: pip install 'sacrebleu[{language}]'") from None
        self._chrf = CHRF(references=references)

    def __call__(self, hypotheses: Sequence[str]) -> Scores:
        if self._lengths != {len(hypotheses)}:  # sacreBLEU would drop the surplus in silence
            raise ValueError(f"{len(hypotheses)} hypotheses do not match references of {self._lengths} lines.")
        bleu, chrf = (metric.corpus_score(hypotheses, None).score for metric in (self._bleu, self._chrf))
        return Scores(bleu, chrf, str(self._bleu.get_signature()), str(self._chrf.get_signature()))
