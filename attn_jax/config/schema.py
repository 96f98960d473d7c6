"""Every setting, with its default, its range, and what it may do on a resume and in a fine-tune (see `rules.py`).

Model, optimiser and search default to the paper's base model. These are plain dataclasses, so that the model needs no
pydantic; `loading.py` checks types and ranges.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Literal, get_args, get_origin

from attn_jax.config.rules import ChosenBy, InFineTune, OnResume, setting
from attn_jax.errors import UserError

FIXED, WHILE_TRAINING, ANY_TIME = OnResume.FIXED, OnResume.WHILE_TRAINING, OnResume.ANY_TIME
EACH_START, EACH_HOST, OWN_CODE = OnResume.EACH_START, OnResume.EACH_HOST, OnResume.OWN_CODE
PARENTS, INHERITED, SUITED, OWN = InFineTune.PARENTS, InFineTune.INHERITED, InFineTune.SUITED, InFineTune.OWN
BY_TEXT, BY_BUDGET, BY_FIT = ChosenBy.TEXT, ChosenBy.BUDGET, ChosenBy.FIT


class _Settings:
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False, "str_min_length": 1}  # noqa: RUF012


@dataclass(frozen=True, kw_only=True)
class CorpusConfig(_Settings):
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

    def __post_init__(self) -> None:
        given = {name for name in ("path", "source", "target", "dataset", "tfds", "split") if getattr(self, name)}
        if given not in ({"path"}, {"source", "target"}, {"dataset", "split"}, {"tfds", "split"}):
            raise ValueError("not one of the forms of a corpus")


Corpora = str | CorpusConfig | tuple[str | CorpusConfig, ...]
_LANGUAGE_CODE = r"^[\w.-]+$"


@dataclass(frozen=True, kw_only=True)
class DataConfig(_Settings):
    source_lang: str | None = setting(None, FIXED, INHERITED, pattern=_LANGUAGE_CODE)
    target_lang: str | None = setting(None, FIXED, INHERITED, pattern=_LANGUAGE_CODE)
    train: Corpora | None = setting(None, EACH_HOST, OWN)
    valid: Corpora | None = setting(None, EACH_HOST, OWN)
    test: Corpora | None = setting(None, EACH_HOST, OWN)
    dir: str | None = setting(None, EACH_HOST, OWN, incidental=True)
    cache_dir: str | None = setting(None, EACH_HOST, OWN, incidental=True)
    encoding: str | None = setting(None, ANY_TIME, OWN)
    seed: int = setting(0, FIXED, OWN, ge=0, lt=2**31)
    hold_out: int = setting(1000, FIXED, OWN, ge=0)
    max_length: int = setting(256, FIXED, OWN, ge=2, le=8192)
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

    @property
    def holds_out(self) -> bool:
        """Whether validation and test sets are taken out of the training text."""
        return bool(self.hold_out) and not (self.valid or self.test)

    def model_code(self, language: str | None) -> str | None:
        """The code by which a published model is told `language`. It is empty if the model is told nothing."""
        pairs = (entry.partition("=") for entry in self.model_codes or ())
        return next((theirs for ours, _, theirs in pairs if ours == language), language)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(_Settings):
    type: Literal["bpe", "char"] = setting("bpe", FIXED, OWN)
    vocab_size: int = setting(37_000, FIXED, OWN, BY_FIT, ge=260, le=1_000_000)
    sample_size: int = setting(400_000, FIXED, OWN, ge=1)
    split_digits: bool = setting(False, FIXED, OWN)
    model: str | None = setting(None, EACH_HOST, OWN)
    add_characters: bool = setting(False, FIXED, OWN)


# A position scheme is a table that joins the embeddings (`model/variants.py`), or else it acts inside attention.
TablePositions = Literal["sinusoidal", "learned", "fairseq_sinusoidal"]
Positions = Literal[TablePositions, "rotary", "relative", "none"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(_Settings):
    """The `model.*` settings, which every layer is made from: `ModelConfig(d_model=64, num_heads=4)`."""

    d_model: int = setting(512, FIXED, PARENTS, BY_FIT, ge=1)
    d_ff: int = setting(2048, FIXED, PARENTS, BY_FIT, ge=1)
    num_heads: int = setting(8, FIXED, PARENTS, BY_FIT, ge=1)
    kv_heads: int | None = setting(None, FIXED, PARENTS, ge=1)
    d_k: int | None = setting(None, FIXED, PARENTS, ge=1)
    d_v: int | None = setting(None, FIXED, PARENTS, ge=1)
    encoder_layers: int = setting(6, FIXED, PARENTS, BY_FIT, ge=1)
    decoder_layers: int = setting(6, FIXED, PARENTS, BY_FIT, ge=1)
    dropout: float = setting(0.1, FIXED, SUITED, BY_FIT, ge=0, lt=1)
    attention_dropout: float = setting(0.0, FIXED, OWN, ge=0, lt=1)
    activation_dropout: float = setting(0.0, FIXED, OWN, ge=0, lt=1)
    norm: Literal["post", "pre", "none"] = setting("post", FIXED, PARENTS)
    norm_type: Literal["layer", "rms"] = setting("layer", FIXED, PARENTS)
    norm_epsilon: float = setting(1e-5, FIXED, PARENTS, gt=0)
    embedding_norm: bool = setting(False, FIXED, PARENTS)
    qk_norm: bool = setting(False, FIXED, PARENTS)
    residual: Literal["add", "concat", "none"] = setting("add", FIXED, PARENTS)
    scale_attention: bool = setting(True, FIXED, PARENTS)
    scale_embeddings: bool = setting(True, FIXED, PARENTS)
    positions: Positions = setting("sinusoidal", FIXED, PARENTS)
    position_merge: Literal["add", "concat"] = setting("add", FIXED, PARENTS)
    max_positions: int = setting(512, FIXED, PARENTS, ge=2)
    relative_buckets: int = setting(32, FIXED, PARENTS, ge=4, multiple_of=4)
    relative_distance: int = setting(128, FIXED, PARENTS, ge=3)
    activation: Literal["relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu"] = setting("relu", FIXED, PARENTS)
    dense_bias: bool = setting(True, FIXED, PARENTS)
    tie_output: bool = setting(True, FIXED, PARENTS)
    scale_output: bool = setting(False, FIXED, PARENTS)
    output_bias: bool = setting(False, FIXED, PARENTS)
    start_id: int | None = setting(None, FIXED, PARENTS, ge=0)
    rotate_in_project: bool = setting(False, FIXED, PARENTS)
    custom: str | None = setting(None, OWN_CODE, OWN)
    custom_fields: tuple[str, ...] | None = setting(None, OWN_CODE, OWN)

    def __post_init__(self) -> None:
        for one in fields(self):  # callers make this one by hand, and a misspelt choice would act as another
            choices, value = get_args(one.type), getattr(self, one.name)
            if get_origin(one.type) is Literal and value not in choices:
                raise UserError(f"model.{one.name} should be one of {', '.join(choices)}, but is {value}.")
        if not self.has_position_table and self.position_merge == "concat":
            raise UserError(
                f"model.positions={self.positions} leaves nothing to concatenate. Set model.position_merge=add."
            )
        if self.relative_distance <= self.relative_buckets // 2:
            raise UserError("model.relative_distance should be more than half of model.relative_buckets. Raise it.")
        if None in (self.d_k, self.d_v) and self.d_model % self.num_heads:
            raise UserError(
                f"model.num_heads={self.num_heads} does not divide model.d_model={self.d_model}. "
                "Change one of them, or set both model.d_k and model.d_v."
            )
        if self.num_heads % self.key_heads:
            raise UserError(
                f"model.kv_heads={self.kv_heads} does not divide model.num_heads={self.num_heads}. Change it."
            )
        if self.positions == "rotary" and self.key_size % 2:
            raise UserError(
                f"model.positions=rotary turns pairs of dimensions, but a head has {self.key_size}. "
                "Make model.d_k even."
            )

    @property
    def has_position_table(self) -> bool:
        return self.positions in get_args(TablePositions)

    @property
    def is_gated(self) -> bool:
        """Whether the activation is multiplied by a second projection (Shazeer, 2020)."""
        return self.activation in ("swiglu", "geglu")

    @property
    def key_heads(self) -> int:
        """Of keys and values. In grouped-query attention (Ainslie et al., 2023), several heads share them."""
        return self.kv_heads or self.num_heads

    @property
    def aligning_layer(self) -> int:
        """The decoder layer whose attention best shows which words stand for which: one just past the middle."""
        return 3 * self.decoder_layers // 5

    @property
    def key_size(self) -> int:
        return self.d_k or self.d_model // self.num_heads

    @property
    def value_size(self) -> int:
        return self.d_v or self.d_model // self.num_heads

    @property
    def position_limit(self) -> int:
        """The most tokens in one sentence. Sinusoids never run out, but attention's memory does."""
        return self.max_positions if self.positions == "learned" else 8192


Schedule = Literal["inverse_sqrt", "linear", "cosine", "constant"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig(_Settings):
    steps: int | None = setting(100_000, WHILE_TRAINING, OWN, BY_BUDGET | BY_FIT, ge=1, lt=2**31)
    minutes: float | None = setting(None, WHILE_TRAINING, OWN, gt=0, le=1_000_000)
    fit: bool = setting(False, WHILE_TRAINING, OWN)
    batch_tokens: int = setting(25_000, FIXED, OWN, ge=8)
    row_length: int = setting(64, FIXED, OWN, ge=8, multiple_of=8)
    micro_batches: int | None = setting(None, EACH_START, OWN, incidental=True, ge=1)
    init_from: str | None = setting(None, EACH_HOST, OWN)
    shrink_decoder: bool = setting(False, WHILE_TRAINING, OWN)
    freeze: tuple[str, ...] | None = setting(None, FIXED, OWN)
    lora_rank: int | None = setting(None, FIXED, OWN, ge=1, le=1024)
    custom_loss: str | None = setting(None, OWN_CODE, OWN)
    custom_optimizer: str | None = setting(None, OWN_CODE, OWN)
    custom_metric: str | None = setting(None, OWN_CODE, OWN)

    optimizer: Literal["adam", "muon"] = setting("adam", FIXED, SUITED)
    schedule: Schedule = setting("inverse_sqrt", WHILE_TRAINING, OWN, BY_BUDGET)
    learning_rate: float | None = setting(None, WHILE_TRAINING, SUITED, BY_BUDGET, gt=0)
    warmup_steps: int = setting(4000, WHILE_TRAINING, OWN, BY_BUDGET, ge=1)
    adam_beta1: float = setting(0.9, WHILE_TRAINING, OWN, ge=0, lt=1)
    adam_beta2: float = setting(0.98, WHILE_TRAINING, OWN, ge=0, lt=1)
    adam_epsilon: float = setting(1e-9, WHILE_TRAINING, OWN, gt=0)
    weight_decay: float = setting(0.0, WHILE_TRAINING, OWN, ge=0)
    clip_norm: float | None = setting(None, WHILE_TRAINING, OWN, gt=0)
    label_smoothing: float = setting(0.1, WHILE_TRAINING, SUITED, ge=0, lt=1)
    r_drop: float = setting(0.0, WHILE_TRAINING, OWN, ge=0)
    subword_dropout: float = setting(0.0, FIXED, OWN, ge=0, lt=1)
    augment: float = setting(0.0, FIXED, OWN, BY_TEXT, ge=0, le=1)
    ema_decay: float | None = setting(None, FIXED, OWN, gt=0, lt=1)

    log_every: int = setting(100, ANY_TIME, OWN, incidental=True, ge=1)
    valid_every: int = setting(1500, WHILE_TRAINING, OWN, BY_BUDGET | BY_FIT, ge=1)
    valid_beam_size: int | None = setting(None, ANY_TIME, OWN, ge=1, le=256)
    best_by: Literal["bleu", "loss", "exact", "cer", "metric"] = setting("bleu", FIXED, OWN)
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
        if self.profile and not 1 <= self.profile[0] <= self.profile[1]:
            raise UserError(
                f"train.profile should be a first and a last step, as in [10,12], but is {list(self.profile)}."
            )

    @property
    def has_frozen_weights(self) -> bool:
        return bool(self.freeze or self.lora_rank)

    @property
    def decays_to_zero(self) -> bool:
        """At the last step, so that the number of steps shapes the whole schedule."""
        return self.schedule in ("linear", "cosine")

    @property
    def last_step(self) -> float:
        """`steps` is None until a budget of time has planned them."""
        return math.inf if self.steps is None else self.steps


# The `decode.*` switches of the rules around a search. `decode.plain` overrules them all.
SENTENCE_RULES = ("split_sentences", "copy_wordless", "keep_markup", "keep_numbers", "recase")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(_Settings):
    beam_size: int = setting(4, ANY_TIME, INHERITED, ge=1, le=256)
    length_penalty: Literal["wu", "length"] = setting("wu", ANY_TIME, INHERITED)
    alpha: float = setting(0.6, ANY_TIME, INHERITED, ge=0, le=10)
    extra_length: int = setting(50, ANY_TIME, INHERITED, BY_TEXT, ge=0, le=8192)
    max_length: int | None = setting(None, ANY_TIME, INHERITED, BY_TEXT, ge=2)
    min_length: int | None = setting(None, ANY_TIME, INHERITED, BY_TEXT, ge=0)
    no_repeat_ngram: int | None = setting(None, ANY_TIME, INHERITED, BY_TEXT, ge=1, le=16)
    repetition_penalty: float = setting(1.0, ANY_TIME, INHERITED, BY_TEXT, gt=0)
    renormalize: bool = setting(False, ANY_TIME, INHERITED)
    ban_unknown: bool = setting(False, ANY_TIME, INHERITED)
    early_stopping: bool | Literal["count", "estimate"] = setting(False, ANY_TIME, INHERITED)
    cut_off: Literal["last", "scored", "closed"] = setting("last", ANY_TIME, INHERITED)
    split_above: int | None = setting(None, ANY_TIME, OWN, BY_TEXT, ge=2)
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

    sample: bool = setting(False, ANY_TIME, INHERITED)
    temperature: float = setting(1.0, ANY_TIME, INHERITED, ge=0.001)
    top_k: int | None = setting(None, ANY_TIME, INHERITED, ge=1)
    top_p: float | None = setting(None, ANY_TIME, INHERITED, gt=0, le=1)
    seed: int = setting(0, ANY_TIME, INHERITED, ge=0, lt=2**31)

    def __post_init__(self) -> None:
        if not self.sample and (self.top_k or self.top_p or self.temperature != 1):
            raise UserError("decode.temperature, decode.top_k and decode.top_p shape sampling. Add decode.sample=true.")


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig(_Settings):
    """How the arithmetic is done. None of it is part of a saved model."""

    engine: Literal["jax", "ctranslate2", "auto"] = setting("jax", EACH_START, OWN)
    precision: Literal["auto", "float32", "bfloat16", "bfloat16_products", "int8"] = setting("auto", EACH_START, OWN)
    attention: Literal["auto", "xla", "cudnn", "plain"] = setting("auto", EACH_START, OWN)
    loss_chunk_tokens: int | None = setting(None, EACH_START, OWN, incidental=True, ge=1)
    remat: bool = setting(False, EACH_START, OWN, incidental=True)
    shard_state: bool | None = setting(None, EACH_START, OWN, incidental=True)


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(_Settings):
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


# A run knows a user's loss or class by a digest of all that it reads, which may be a `Config` or a `Transformer`. Our
# dataclasses have gained these fields since runs first stored digests. At these values they are left out of one.
LATER_FIELDS = {
    "reading_rules": 2,
    "model_codes": None,
    "repetition_penalty": 1.0,
    "renormalize": False,
    "cut_off": "last",
    "matmul_precision": None,
}


@dataclass(frozen=True)
class Sources:
    """Where a `Config`'s values came from. Read it through `loading.sources_of`."""

    given: tuple[str, ...]  # the keys that the user set, in words or in files of their own, sorted
    presets: tuple[str, ...]  # those that the rest came from, over the defaults
    checksum: int = field(default=0, compare=False)  # of those values, which a caller may since have replaced


@dataclass(frozen=True, kw_only=True)
class Config(_Settings):
    """All settings, by section: `config.train.steps`. `load_config` makes and checks one."""

    seed: int = setting(0, FIXED, OWN, ge=0, lt=2**31)
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    cluster: ClusterConfig = ClusterConfig()
    sources: Sources | None = field(default=None, compare=False, repr=False)  # no setting, and not stored as one

    def __post_init__(self) -> None:
        if self.train.steps is None and self.train.minutes is None:
            raise UserError("train.steps=null leaves the run without an end. Give a number, or set train.minutes.")
        if self.data.max_length > self.model.position_limit:
            raise UserError(
                f"data.max_length={self.data.max_length} is more than the {self.model.max_positions} learned "
                "positions. Lower it, or raise model.max_positions."
            )
