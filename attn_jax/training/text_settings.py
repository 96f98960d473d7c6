"""Sets how a model is to be given text by what its training text shows, where the user has not said."""

import logging
from typing import Any

from attn_jax.config.loading import sources_of, with_values
from attn_jax.config.schema import Config
from attn_jax.data.preparation import TrainingData
from attn_jax.handling.evidence import SAMPLE_PAIRS, contradicted_rules

log = logging.getLogger(__name__)


def with_what_the_text_shows(config: Config, data: TrainingData, parent: Config | None, *, is_resumed: bool) -> Config:
    decode, given = config.decode, sources_of(config).given
    values: dict[str, Any] = {}
    if decode.split_above is None:
        values["decode.split_above"] = max(data.familiar_length(), (parent and parent.decode.split_above) or 0)
    if decode.split_sentences is None:
        values["decode.split_sentences"] = not data.has_paragraphs()
    if decode.needs_tag is None:
        values["decode.needs_tag"] = all(corpus.spec.tag for corpus in data.text.corpora)
    if is_resumed:
        return with_values(config, values)

    if not decode.plain:
        for name in contradicted_rules(data.sample_with_copies(SAMPLE_PAIRS), config.data):
            if f"decode.{name}" not in given:
                log.info("the training text contradicts decode.%s, so that rule is off", name)
                values[f"decode.{name}"] = False
    # The paper's limit suits translation in subwords, where a target that far outgrows its source is misaligned.
    if "decode.extra_length" not in given and (not config.data.is_translation or data.tokenizer.has_only_characters):
        values["decode.extra_length"] = max(decode.extra_length, data.most_extra_tokens())
    return with_values(config, values)
