"""`train.fit`: chooses a model's size, its dropout and the run's length for the corpus and the time at hand."""

import logging
import math
from typing import Any, NamedTuple

from attn_jax.batches.plain_text import PlainText
from attn_jax.batches.shapes import shapes_without_text
from attn_jax.batches.training_data import TrainingData
from attn_jax.config.loading import sources_of, with_values
from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import training_flops
from attn_jax.devices.runtime import Runtime, matrix_rate
from attn_jax.training.plan.parents import Parent

log = logging.getLogger(__name__)


class Size(NamedTuple):
    d_model: int
    d_ff: int
    num_heads: int
    encoder_layers: int
    decoder_layers: int


SIZES = (
    Size(96, 256, 4, 3, 2),
    Size(128, 256, 4, 4, 4),
    Size(192, 512, 4, 3, 3),
    Size(256, 1024, 4, 4, 4),
    Size(512, 2048, 8, 6, 6),
)
# In pretraining, by width. A small model is slow to learn which of many gaps it is to fill.
_ROW_AND_BATCH = {96: (32, 2048), 128: (32, 2048), 192: (64, 4096), 256: (128, 8192), 512: (512, 32_768)}
_SIZE_KEYS = tuple(f"model.{name}" for name in Size._fields)

_MOST_WEIGHTS_A_CORPUS_TOKEN, _FEWEST_TRAINED_TOKENS_A_WEIGHT = 6, 2.5
_SHARE_OF_PEAK, _SHORTEST_UPDATE, _SECONDS_TO_START = 0.25, 0.005, 60


class Facts(NamedTuple):
    corpus_tokens: int  # of the targets or, in pretraining, of all the text
    vocab_size: int
    flops_a_second: float
    most_steps: float = math.inf  # beside a budget


def wants_fit(config: Config, parent: Parent | None) -> bool:
    """A fine-tune is fitted only if its parent has learned no task yet."""
    is_pretrained = bool(parent and parent.seq2seq.config.data.noise_density and not parent.seq2seq.tokenizer.originals)
    return config.train.fit and (is_pretrained or not config.train.init_from)


def facts_of(data: TrainingData | PlainText, runtime: Runtime, most_steps: float = math.inf) -> Facts:
    tokens = data.tokens if isinstance(data, PlainText) else int((data.tokens.target.lengths[data.text.kept] + 1).sum())
    return Facts(tokens, data.tokenizer.vocab_size, _SHARE_OF_PEAK * matrix_rate(runtime), most_steps)


def fitted(config: Config, facts: Facts) -> Config:
    """Applies the choices, and logs them as words that would repeat them on a command line."""
    values = _chosen(config, facts)
    budget = f" and {config.train.minutes:g} minutes" if config.train.minutes else ""
    words = " ".join(f"{key}={value}" for key, value in values.items()) or "nothing, as all is set"
    unit = "tokens" if config.data.noise_density else "target tokens"
    log.info("for %s %s%s, train.fit chose %s", f"{facts.corpus_tokens:,}", unit, budget, words)
    return with_values(config, values)


def _chosen(config: Config, facts: Facts) -> dict[str, Any]:
    """Chooses values for the keys that the user has not set. Sizes belong together, so setting one keeps all."""
    given, values = sources_of(config).given, dict[str, Any]()
    if not (config.train.init_from or config.tokenizer.model or config.tokenizer.type == "char"):
        values["tokenizer.vocab_size"] = facts.vocab_size
    if not (config.train.init_from or set(given) & {*_SIZE_KEYS, "model.d_k", "model.d_v"}):
        values |= _settings_of(_largest_worth_training(config, facts), config)
        config = with_values(config, values)

    updates = _updates(config, facts)
    epochs = updates * _target_tokens(config) / facts.corpus_tokens
    values["model.dropout"] = min(6, round(0.8 * math.log2(max(1, epochs)))) / 20
    if config.train.minutes is None:  # or else the budget's plan decides these
        values |= {"train.steps": updates, "train.valid_every": min(config.train.valid_every, -(-updates // 4))}
    return {key: value for key, value in values.items() if key not in given}


def _settings_of(size: Size, config: Config) -> dict[str, Any]:
    values = dict(zip(_SIZE_KEYS, size, strict=True))
    if config.data.noise_density:
        values |= zip(("data.max_length", "train.batch_tokens"), _ROW_AND_BATCH[size.d_model], strict=True)
    return {key: value for key, value in values.items() if key not in sources_of(config).given}


def _largest_worth_training(config: Config, facts: Facts) -> Size:
    def is_worth_it(size: Size) -> bool:
        sized = with_values(config, _settings_of(size, config))
        weights = training_flops(sized.model, facts.vocab_size, 1, 1) / 6
        trained_tokens = _updates(sized, facts) * _target_tokens(sized)
        has_text = weights <= _MOST_WEIGHTS_A_CORPUS_TOKEN * facts.corpus_tokens
        return has_text and trained_tokens >= _FEWEST_TRAINED_TOKENS_A_WEIGHT * weights

    return max(filter(is_worth_it, SIZES), default=SIZES[0])


def _target_tokens(config: Config) -> int:
    """Returns about how many an update has. Those of pretraining are a small part of its text."""
    shape = shapes_without_text(config)[0]
    return shape.rows * shape.target if config.data.noise_density else config.train.batch_tokens


def _updates(config: Config, facts: Facts) -> int:
    train, model = config.train, config.model
    if train.minutes is not None:
        passes = 2 if train.r_drop else 1
        flops = passes * training_flops(model, facts.vocab_size, train.batch_tokens, _target_tokens(config))
        seconds = max(_SHORTEST_UPDATE, flops / facts.flops_a_second)
        return int(min(facts.most_steps, max(1, (60 * train.minutes - _SECONDS_TO_START) / seconds)))
    if train.steps and "train.steps" in sources_of(config).given:
        return train.steps
    return max(500, int(round(6 * math.sqrt(facts.corpus_tokens), -2)))
