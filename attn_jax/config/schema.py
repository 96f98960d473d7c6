"""Every setting, with its default, its range, and what it may do on a resume and in a fine-tune (see `rules.py`).

The core declares the settings of the model, the update and the search. These are all plain dataclasses, whose types and
ranges `loading.py` checks.
"""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

from attn_jax.config.rules import ChosenBy, InFineTune, OnResume, Rules, setting
from attn_jax.config.templates import parse_prompt, parse_template
from attn_jax.core.decoding.config import SearchConfig
from attn_jax.core.model.config import ModelConfig
from attn_jax.core.update.recipe import Recipe
from attn_jax.errors import UserError

FIXED, WHILE_TRAINING, ANY_TIME = OnResume.FIXED, OnResume.WHILE_TRAINING, OnResume.ANY_TIME
EACH_START, EACH_HOST, OWN_CODE = OnResume.EACH_START, OnResume.EACH_HOST, OnResume.OWN_CODE
PARENTS, INHERITED, SUITED, OWN = InFineTune.PARENTS, InFineTune.INHERITED, InFineTune.SUITED, InFineTune.OWN
BY_TEXT, BY_BUDGET, BY_FIT = ChosenBy.TEXT, ChosenBy.BUDGET, ChosenBy.FIT
_LANGUAGE_CODE = r"^[\w.-]+$"


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    """One corpus: where it is, how to read it, and its part in a mix. A bare string stands for its `path`."""

    path: str | None = None  # a file with both sides, or a prefix: `data/train` for data/train.en and data/train.de
    source: str | None = None
    target: str | None = None
    dataset: Literal["multi30k", "iwslt15", "synthetic"] | None = None
    tfds: str | None = None
    split: str | None = None

    encoding: str | None = None
    source_column: str | None = None
    target_column: str | None = None
    header: bool | None = None
    delimiter: str | None = field(default=None, metadata={"max_length": 1})
    sheet: str | None = None

    weight: float | None = field(default=None, metadata={"gt": 0})
    tag: str | None = field(default=None, metadata={"pattern": r"^[\w-]+$"})
    reverse: bool = False

    # These overrule the `data.*` settings of the same names.
    source_lang: str | None = field(default=None, metadata={"pattern": _LANGUAGE_CODE})
    target_lang: str | None = field(default=None, metadata={"pattern": _LANGUAGE_CODE})
    prompt: str | None = None
    answer: str | None = None

    def __post_init__(self) -> None:
        _check_templates(self.prompt, self.answer, "a corpus's ")
        given = {name for name in ("path", "source", "target", "dataset", "tfds", "split") if getattr(self, name)}
        if given not in ({"path"}, {"source", "target"}, {"dataset", "split"}, {"tfds", "split"}):
            raise ValueError("not one of the forms of a corpus")


Corpora = str | CorpusConfig | tuple[str | CorpusConfig, ...]


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """One thing that a model was trained to do: to translate in a direction or, if it has a `prompt`, to answer it."""

    name: str
    source_lang: str | None = None
    target_lang: str | None = None
    prefix: str | None = None  # the tag or the words that ask for this direction, where the model had none for it
    prompt: str | None = None
    answer: str | None = None


def _check_templates(prompt: str | None, answer: str | None, owner: str) -> None:
    if prompt:
        parse_prompt(prompt, f"{owner}prompt")
    if answer:
        parse_template(answer, f"{owner}answer")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    source_lang: str | None = setting(None, FIXED, INHERITED, pattern=_LANGUAGE_CODE)
    target_lang: str | None = setting(None, FIXED, INHERITED, pattern=_LANGUAGE_CODE)
    train: Corpora | None = setting(None, EACH_HOST, OWN)
    valid: Corpora | None = setting(None, EACH_HOST, OWN)
    test: Corpora | None = setting(None, EACH_HOST, OWN)
    prompt: str | None = setting(None, FIXED, OWN, BY_TEXT)
    answer: str | None = setting(None, FIXED, OWN, BY_TEXT)
    tasks: tuple[TaskConfig, ...] | None = setting(None, FIXED, OWN, BY_TEXT)
    dir: str | None = setting(None, EACH_HOST, OWN, incidental=True)
    cache_dir: str | None = setting(None, EACH_HOST, OWN, incidental=True)
    encoding: str | None = setting(None, ANY_TIME, OWN)
    seed: int = setting(0, FIXED, OWN, ge=0, lt=2**31)
    hold_out: int = setting(1000, FIXED, OWN, ge=0)
    max_length: int = setting(256, FIXED, OWN, BY_TEXT, ge=2, le=8192)
    noise_density: float | None = setting(None, FIXED, OWN, gt=0, le=0.5)
    span_length: float = setting(3.0, FIXED, OWN, ge=1)
    truncate: bool = setting(True, FIXED, OWN, BY_TEXT)
    is_translation: bool | None = setting(None, FIXED, OWN, BY_TEXT)
    max_ratio: float | None = setting(9.0, ANY_TIME, OWN, BY_TEXT, gt=1)
    drop_duplicates: bool = setting(False, ANY_TIME, OWN)
    drop_copies: bool = setting(True, ANY_TIME, OWN, BY_TEXT)
    drop_overlap: bool = setting(True, ANY_TIME, OWN)
    drop_wrong_language: bool | None = setting(None, ANY_TIME, OWN, BY_TEXT)
    tokenized: bool = setting(False, FIXED, OWN)
    tsv_quotes_are_text: bool = setting(False, ANY_TIME, OWN)
    reading_rules: int = setting(2, ANY_TIME, OWN, ge=1, le=2)
    model_codes: tuple[str, ...] | None = setting(None, FIXED, INHERITED)

    def __post_init__(self) -> None:
        _check_templates(self.prompt, self.answer, "data.")
        if self.noise_density and self.max_length < 8:
            raise UserError(f"data.max_length={self.max_length} leaves no room for spans. Raise it to 8 or more.")

    @property
    def holds_out(self) -> bool:
        """Whether validation and test sets are taken out of the training text."""
        return bool(self.hold_out) and not (self.valid or self.test)

    @property
    def keeps_line_breaks(self) -> bool:
        """Whether a table's cells are read with their line breaks, which a sentence to translate has no use for."""
        return self.is_translation is False and self.reading_rules > 1

    def model_code(self, language: str | None) -> str | None:
        """Returns the code by which a published model is told `language`. It is empty if the model is told nothing."""
        pairs = (entry.partition("=") for entry in self.model_codes or ())
        return next((theirs for ours, _, theirs in pairs if ours == language), language)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    type: Literal["bpe", "char"] = setting("bpe", FIXED, OWN)
    vocab_size: int = setting(37_000, FIXED, OWN, BY_FIT, ge=260, le=1_000_000)
    sample_size: int = setting(400_000, FIXED, OWN, ge=1)
    split_digits: bool = setting(False, FIXED, OWN)
    model: str | None = setting(None, EACH_HOST, OWN)
    add_characters: bool = setting(False, FIXED, OWN)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Recipe):
    """The `train.*` settings: the recipe of one update, and these for the run around it."""

    minutes: float | None = setting(None, WHILE_TRAINING, OWN, gt=0, le=1_000_000)
    fit: bool = setting(False, WHILE_TRAINING, OWN)
    batch_tokens: int = setting(25_000, FIXED, OWN, BY_TEXT, ge=8)
    row_length: int | tuple[tuple[int, int], ...] | None = setting(None, FIXED, OWN, BY_TEXT)
    micro_batches: int | None = setting(None, EACH_START, OWN, incidental=True, ge=1)
    shrink_decoder: bool = setting(False, WHILE_TRAINING, OWN)
    custom_loss: str | None = setting(None, OWN_CODE, OWN)
    custom_optimizer: str | None = setting(None, OWN_CODE, OWN)
    custom_metric: str | None = setting(None, OWN_CODE, OWN)

    subword_dropout: float = setting(0.0, FIXED, OWN, ge=0, lt=1)
    augment: float = setting(0.0, FIXED, OWN, BY_TEXT, ge=0, le=1)

    log_every: int = setting(100, ANY_TIME, OWN, incidental=True, ge=1)
    valid_every: int = setting(1500, WHILE_TRAINING, OWN, BY_BUDGET | BY_FIT, ge=1)
    valid_beam_size: int | None = setting(None, ANY_TIME, OWN, ge=1, le=256)
    best_by: Literal["bleu", "rouge", "loss", "exact", "cer", "metric"] = setting("bleu", FIXED, OWN, BY_TEXT)
    patience: int | None = setting(None, WHILE_TRAINING, OWN, BY_BUDGET, ge=1)
    max_minutes: float | None = setting(None, EACH_START, OWN, incidental=True, gt=0)
    max_skipped: int = setting(10, ANY_TIME, OWN, ge=1)
    checkpoint_every: int = setting(1500, ANY_TIME, OWN, BY_BUDGET, ge=1)
    average_last: int = setting(5, ANY_TIME, OWN, ge=1)
    average_every: int | None = setting(None, WHILE_TRAINING, OWN, ge=1)
    final_weights: Literal["best", "last", "average"] = setting("best", ANY_TIME, OWN, BY_BUDGET)
    test_at_end: bool = setting(False, ANY_TIME, OWN, incidental=True)
    profile: tuple[int, int] | None = setting(None, EACH_START, OWN, incidental=True)

    def __post_init__(self) -> None:
        if self.row_length is not None:
            _check_row_length(self.row_length)
        if self.profile and not 1 <= self.profile[0] <= self.profile[1]:
            raise UserError(
                f"train.profile should be a first and a last step, as in [10,12], but is {list(self.profile)}."
            )


def _check_row_length(value: Any) -> None:
    sides = [[value]] if isinstance(value, int) else [list(side) for side in zip(*value, strict=True)]
    if not sides or any(side != sorted(side) or any(x < 8 or x % 8 for x in side) for side in sides):
        raise UserError(
            "train.row_length should be a multiple of 8, or pairs of those for source and target that never fall, "
            f"as in [[256,48],[512,64]], but is {value}."
        )


# The `decode.*` switches of the rules around a search. `decode.plain` overrules them all.
SENTENCE_RULES = ("split_sentences", "copy_wordless", "keep_markup", "keep_numbers", "recase")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(SearchConfig):
    """The `decode.*` settings: those of the search, and these for the text around it."""

    split_above: int | None = setting(None, ANY_TIME, OWN, BY_TEXT, ge=2)
    max_prompt_length: int | None = setting(None, ANY_TIME, OWN, BY_TEXT, ge=4, le=65_536)
    batch_tokens: int | None = setting(None, ANY_TIME, INHERITED, incidental=True, ge=1)

    plain: bool = setting(False, ANY_TIME, OWN, BY_TEXT)
    split_sentences: bool | None = setting(None, ANY_TIME, OWN, BY_TEXT)
    needs_tag: bool | None = setting(None, ANY_TIME, OWN, BY_TEXT)
    copy_wordless: bool = setting(True, ANY_TIME, INHERITED, BY_TEXT)
    keep_markup: bool = setting(True, ANY_TIME, INHERITED, BY_TEXT)
    keep_numbers: bool = setting(True, ANY_TIME, INHERITED, BY_TEXT)
    recase: bool = setting(True, ANY_TIME, INHERITED, BY_TEXT)
    warn: bool = setting(True, ANY_TIME, INHERITED, BY_TEXT)
    plain_eval: bool = setting(False, EACH_START, OWN)


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """How the arithmetic is done. None of it is part of a saved model."""

    engine: Literal["jax", "ctranslate2", "auto"] = setting("jax", EACH_START, OWN)
    precision: Literal["auto", "float32", "bfloat16", "bfloat16_products", "int8"] = setting("auto", EACH_START, OWN)
    attention: Literal["auto", "xla", "cudnn", "plain"] = setting("auto", EACH_START, OWN)
    loss_chunk_tokens: int | None = setting(None, EACH_START, OWN, incidental=True, ge=1)
    remat: bool = setting(False, EACH_START, OWN, incidental=True)
    shard_state: bool | None = setting(None, EACH_START, OWN, incidental=True)


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """How the hosts of one run find each other."""

    coordinator: str | None = setting(None, EACH_HOST, OWN, incidental=True, pattern=r"^(slurm|mpi|tpu|alone|\S+:\d+)$")
    hosts: int | None = setting(None, EACH_HOST, OWN, incidental=True, ge=1)
    index: int | None = setting(None, EACH_HOST, OWN, incidental=True, ge=0)
    timeout_minutes: float = setting(30.0, EACH_HOST, OWN, incidental=True, gt=0, le=10_000)

    def __post_init__(self) -> None:
        is_numbered = self.hosts is not None or self.index is not None  # or else a launcher may do the numbering
        if is_numbered and (self.hosts is None or self.index is None or ":" not in (self.coordinator or "")):
            raise UserError(
                "cluster.coordinator=HOST:PORT, cluster.hosts and cluster.index go together. Set all three."
            )
        if self.index is not None and self.hosts is not None and self.index >= self.hosts:
            raise UserError(f"cluster.index={self.index} should be from 0 to {self.hosts - 1}.")


@dataclass(frozen=True, kw_only=True)
class Config:
    """All settings, by section: `config.train.steps`. `load_config` makes and checks one."""

    seed: int = setting(0, FIXED, OWN, ge=0, lt=2**31)
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    cluster: ClusterConfig = ClusterConfig()
    custom: str | None = setting(None, OWN_CODE, OWN)  # the names of the user's classes in the model
    custom_fields: tuple[str, ...] | None = setting(None, OWN_CODE, OWN)  # and the values that those were given
    presets: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # Training may adapt a setting that still has the value suggested here. None stands for the defaults.
    suggested: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False, "str_min_length": 1}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.train.steps is None and self.train.minutes is None:
            raise UserError("train.steps=null leaves the run without an end. Give a number, or set train.minutes.")
        if self.data.max_length > self.model.position_limit:
            raise UserError(
                f"data.max_length={self.data.max_length} is more than the {self.model.max_positions} learned "
                "positions. Lower it, or raise model.max_positions."
            )


SECTIONS = {x.name: x.default for x in fields(Config) if is_dataclass(x.default)}
# The keys of `Config`'s own fields.
UNSECTIONED = {"seed": "seed", "model.custom": "custom", "model.custom_fields": "custom_fields"}

# The core knows nothing of runs, so the rules for its settings stand here: by section, and then the exceptions.
_CORE_RULES = {
    "model": Rules(FIXED, PARENTS),
    "model.d_model model.d_ff model.num_heads model.encoder_layers model.decoder_layers": Rules(FIXED, PARENTS, BY_FIT),
    "model.dropout": Rules(FIXED, SUITED, BY_FIT),
    "model.attention_dropout model.activation_dropout": Rules(FIXED, OWN),
    "train": Rules(WHILE_TRAINING, OWN),
    "train.steps": Rules(WHILE_TRAINING, OWN, BY_BUDGET | BY_FIT),
    "train.init_from": Rules(EACH_HOST, OWN),
    "train.freeze train.lora_rank train.ema_decay": Rules(FIXED, OWN),
    "train.optimizer": Rules(FIXED, SUITED),
    "train.schedule train.warmup_steps": Rules(WHILE_TRAINING, OWN, BY_BUDGET),
    "train.learning_rate": Rules(WHILE_TRAINING, SUITED, BY_BUDGET),
    "train.r_drop": Rules(WHILE_TRAINING, OWN, BY_TEXT),
    "train.label_smoothing": Rules(WHILE_TRAINING, SUITED),
    "decode": Rules(ANY_TIME, INHERITED),
    "decode.extra_length decode.max_length decode.min_length": Rules(ANY_TIME, INHERITED, BY_TEXT),
    "decode.no_repeat_ngram decode.repetition_penalty": Rules(ANY_TIME, INHERITED, BY_TEXT),
}
_BY_KEY = {key: rules for keys, rules in _CORE_RULES.items() for key in keys.split()}
# Every key, with what it may do.
RULES: dict[str, Rules] = {
    key: Config.__dataclass_fields__[name].metadata["rules"] for key, name in UNSECTIONED.items()
} | {
    f"{name}.{x.name}": x.metadata.get("rules") or _BY_KEY.get(f"{name}.{x.name}") or _BY_KEY[name]
    for name, section in SECTIONS.items()
    for x in fields(section)
}
