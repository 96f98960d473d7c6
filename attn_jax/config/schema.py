"""Every setting, with its range and default. Model, optimiser and search default to the paper's base model.

These are plain dataclasses, so that the model needs no pydantic; `loading` checks types and ranges.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from attn_jax.errors import UserError


def _within(default: Any, **bounds: float | str) -> Any:
    return field(default=default, metadata=bounds)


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
    delimiter: str | None = _within(None, max_length=1)
    sheet: str | None = None

    weight: float | None = _within(None, gt=0)
    tag: str | None = _within(None, pattern=r"^[\w-]+$")
    reverse: bool = False

    def __post_init__(self) -> None:
        given = {name for name in ("path", "source", "target", "dataset", "tfds", "split") if getattr(self, name)}
        if given not in ({"path"}, {"source", "target"}, {"dataset", "split"}, {"tfds", "split"}):
            raise ValueError("not one of the forms of a corpus")


Corpora = str | CorpusConfig | tuple[str | CorpusConfig, ...]
_LANGUAGE_CODE = r"^[\w.-]+$"


@dataclass(frozen=True, kw_only=True)
class DataConfig(_Settings):
    source_lang: str | None = _within(None, pattern=_LANGUAGE_CODE)
    target_lang: str | None = _within(None, pattern=_LANGUAGE_CODE)
    train: Corpora | None = None
    valid: Corpora | None = None
    test: Corpora | None = None
    dir: str | None = None
    cache_dir: str | None = None
    encoding: str | None = None
    seed: int = _within(0, ge=0, lt=2**31)
    hold_out: int = _within(1000, ge=0)
    max_length: int = _within(256, ge=2, le=8192)
    is_translation: bool | None = None  # between human languages; training fills it in
    max_ratio: float | None = _within(9.0, gt=1)
    drop_duplicates: bool = False
    drop_copies: bool = True
    drop_overlap: bool = True
    drop_wrong_language: bool | None = None  # training fills it in
    tokenized: bool = False
    tsv_quotes_are_text: bool = False

    @property
    def holds_out(self) -> bool:
        """Whether validation and test sets are taken out of the training text."""
        return bool(self.hold_out) and not (self.valid or self.test)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(_Settings):
    type: Literal["bpe", "char"] = "bpe"
    vocab_size: int = _within(37_000, ge=260, le=1_000_000)
    sample_size: int = _within(400_000, ge=1)
    split_digits: bool = False
    model: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig(_Settings):
    """The `model.*` settings, which every layer is made from: `ModelConfig(d_model=64, num_heads=4)`."""

    d_model: int = _within(512, ge=1)
    d_ff: int = _within(2048, ge=1)
    num_heads: int = _within(8, ge=1)
    d_k: int | None = _within(None, ge=1)
    d_v: int | None = _within(None, ge=1)
    encoder_layers: int = _within(6, ge=1)
    decoder_layers: int = _within(6, ge=1)
    dropout: float = _within(0.1, ge=0, lt=1)
    attention_dropout: float = _within(0.0, ge=0, lt=1)
    activation_dropout: float = _within(0.0, ge=0, lt=1)
    norm: Literal["post", "pre", "none"] = "post"
    norm_type: Literal["layer", "rms"] = "layer"
    qk_norm: bool = False
    residual: Literal["add", "concat", "none"] = "add"
    scale_attention: bool = True
    positions: Literal["sinusoidal", "learned", "rotary", "none"] = "sinusoidal"
    position_merge: Literal["add", "concat"] = "add"
    max_positions: int = _within(512, ge=2)
    activation: Literal["relu", "gelu", "swish", "swiglu"] = "relu"
    output_bias: bool = False
    start_id: int | None = _within(None, ge=0)
    custom: str | None = None  # training fills in this and the next
    custom_fields: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for setting in fields(self):  # callers make this one by hand, and a misspelt choice would act as another
            choices, value = get_args(setting.type), getattr(self, setting.name)
            if get_origin(setting.type) is Literal and value not in choices:
                raise UserError(f"model.{setting.name} should be one of {', '.join(choices)}, but is {value}.")
        if self.positions in ("rotary", "none") and self.position_merge == "concat":
            raise UserError(
                f"model.positions={self.positions} leaves nothing to concatenate. Set model.position_merge=add."
            )
        if None in (self.d_k, self.d_v) and self.d_model % self.num_heads:
            raise UserError(
                f"model.num_heads={self.num_heads} does not divide model.d_model={self.d_model}. "
                "Change one of them, or set both model.d_k and model.d_v."
            )
        if self.positions == "rotary" and self.key_size % 2:
            raise UserError(
                f"model.positions=rotary turns pairs of dimensions, but a head has {self.key_size}. "
                "Make model.d_k even."
            )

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


@dataclass(frozen=True, kw_only=True)
class TrainConfig(_Settings):
    steps: int = _within(100_000, ge=1, lt=2**31)
    minutes: float | None = _within(None, gt=0, le=1_000_000)
    fit: bool = False
    batch_tokens: int = _within(25_000, ge=8)
    row_length: int = _within(64, ge=8, multiple_of=8)
    micro_batches: int | None = _within(None, ge=1)
    init_from: str | None = None
    shrink_decoder: bool = False
    custom_loss: str | None = None  # training fills it in

    optimizer: Literal["adam", "muon"] = "adam"
    schedule: Literal["inverse_sqrt", "linear"] = "inverse_sqrt"
    learning_rate: float | None = _within(None, gt=0)
    warmup_steps: int = _within(4000, ge=1)
    adam_beta1: float = _within(0.9, ge=0, lt=1)
    adam_beta2: float = _within(0.98, ge=0, lt=1)
    adam_epsilon: float = _within(1e-9, gt=0)
    weight_decay: float = _within(0.0, ge=0)
    clip_norm: float | None = _within(None, gt=0)
    label_smoothing: float = _within(0.1, ge=0, lt=1)
    r_drop: float = _within(0.0, ge=0)
    subword_dropout: float = _within(0.0, ge=0, lt=1)
    augment: float = _within(0.0, ge=0, le=1)
    ema_decay: float | None = _within(None, gt=0, lt=1)

    log_every: int = _within(100, ge=1)
    valid_every: int = _within(1500, ge=1)
    valid_beam_size: int | None = _within(None, ge=1, le=256)
    best_by: Literal["bleu", "loss", "exact", "cer"] = "bleu"
    patience: int | None = _within(None, ge=1)
    max_minutes: float | None = _within(None, gt=0)
    max_skipped: int = _within(10, ge=1)
    checkpoint_every: int = _within(1500, ge=1)
    average_last: int = _within(5, ge=1)
    average_every: int | None = _within(None, ge=1)
    final_weights: Literal["best", "last", "average"] = "best"
    test_at_end: bool = False
    profile: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.profile and not 1 <= self.profile[0] <= self.profile[1]:
            raise UserError(
                f"train.profile should be a first and a last step, as in [10,12], but is {list(self.profile)}."
            )


# The `decode.*` switches of the rules around a search. `decode.plain` overrules them all.
RULES = ("split_sentences", "copy_wordless", "keep_markup", "recase", "warn")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(_Settings):
    beam_size: int = _within(4, ge=1, le=256)
    length_penalty: Literal["wu", "length"] = "wu"
    alpha: float = _within(0.6, ge=0, le=10)
    extra_length: int = _within(50, ge=0, le=8192)
    max_length: int | None = _within(None, ge=2)
    split_above: int | None = _within(None, ge=2)
    batch_tokens: int | None = _within(None, ge=1)

    plain: bool = False
    split_sentences: bool | None = None  # training fills in this and the next
    needs_tag: bool | None = None
    copy_wordless: bool = True
    keep_markup: bool = True
    recase: bool = True
    warn: bool = True
    plain_eval: bool = False

    sample: bool = False
    temperature: float = _within(1.0, ge=0.001)
    top_k: int | None = _within(None, ge=1)
    top_p: float | None = _within(None, gt=0, le=1)
    seed: int = _within(0, ge=0, lt=2**31)

    def __post_init__(self) -> None:
        if not self.sample and (self.top_k or self.top_p or self.temperature != 1):
            raise UserError("decode.temperature, decode.top_k and decode.top_p shape sampling. Add decode.sample=true.")


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig(_Settings):
    """How the arithmetic is done. None of it is part of a saved model."""

    engine: Literal["jax", "ctranslate2"] = "jax"
    precision: Literal["auto", "float32", "bfloat16", "bfloat16_products", "int8"] = "auto"
    attention: Literal["auto", "xla", "cudnn", "plain"] = "auto"
    loss_chunk_tokens: int | None = _within(None, ge=1)
    remat: bool = False


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(_Settings):
    """How the hosts of one run find each other."""

    coordinator: str | None = _within(None, pattern=r"^(slurm|mpi|tpu|alone|\S+:\d+)$")
    hosts: int | None = _within(None, ge=1)
    index: int | None = _within(None, ge=0)
    timeout_minutes: float = _within(30.0, gt=0, le=10_000)

    def __post_init__(self) -> None:
        is_numbered = self.hosts is not None or self.index is not None  # or else a launcher may do the numbering
        if is_numbered and (self.hosts is None or self.index is None or ":" not in (self.coordinator or "")):
            raise UserError(
                "cluster.coordinator=HOST:PORT, cluster.hosts and cluster.index go together. Set all three."
            )
        if self.index is not None and self.hosts is not None and self.index >= self.hosts:
            raise UserError(f"cluster.index={self.index} should be from 0 to {self.hosts - 1}.")


@dataclass(frozen=True, kw_only=True)
class Config(_Settings):
    """All settings, by section: `config.train.steps`. `load_config` makes and checks one."""

    seed: int = _within(0, ge=0, lt=2**31)
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    cluster: ClusterConfig = ClusterConfig()

    def __post_init__(self) -> None:
        if self.data.max_length > self.model.position_limit:
            raise UserError(
                f"data.max_length={self.data.max_length} is more than the {self.model.max_positions} learned "
                "positions. Lower it, or raise model.max_positions."
            )
