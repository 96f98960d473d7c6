"""How good a model or a translation is: BLEU, chrF and perplexity."""

import enum


class Metric(enum.StrEnum):
    """The scores that can be asked for beside BLEU and chrF. It stands here so that help needs no sacreBLEU."""

    CHRF_PLUS_PLUS = "chrf++"
    PAPER = "paper"
    LOWERCASED = "lowercased"
    EXACT = "exact"
    CER = "cer"
