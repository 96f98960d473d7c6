"""The settings of the architecture. This needs no JAX, so that settings can be read without it."""

from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

from attn_jax.core.arguments import bounded
from attn_jax.errors import UserError

# A position scheme is a table that joins the embeddings (`variants.py`), or else it acts inside attention.
TablePositions = Literal["sinusoidal", "learned", "fairseq_sinusoidal"]
Positions = Literal[TablePositions, "rotary", "relative", "none"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture, which every layer is made from. The defaults are the paper's base model.

    These are the `model.*` settings, and can be made by hand: `ModelConfig(d_model=64, num_heads=4)`.
    """

    d_model: int = bounded(512, ge=1)
    d_ff: int = bounded(2048, ge=1)
    num_heads: int = bounded(8, ge=1)
    kv_heads: int | None = bounded(None, ge=1)
    d_k: int | None = bounded(None, ge=1)
    d_v: int | None = bounded(None, ge=1)
    encoder_layers: int = bounded(6, ge=1)
    decoder_layers: int = bounded(6, ge=1)
    dropout: float = bounded(0.1, ge=0, lt=1)
    attention_dropout: float = bounded(0.0, ge=0, lt=1)
    activation_dropout: float = bounded(0.0, ge=0, lt=1)
    norm: Literal["post", "pre", "none"] = "post"
    norm_type: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = bounded(1e-5, gt=0)
    embedding_norm: bool = False
    qk_norm: bool = False
    residual: Literal["add", "concat", "none"] = "add"
    scale_attention: bool = True
    scale_embeddings: bool = True
    positions: Positions = "sinusoidal"
    position_merge: Literal["add", "concat"] = "add"
    max_positions: int = bounded(512, ge=2)
    relative_buckets: int = bounded(32, ge=4, multiple_of=4)
    relative_distance: int = bounded(128, ge=3)
    activation: Literal["relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu"] = "relu"
    dense_bias: bool = True
    tie_output: bool = True
    scale_output: bool = False
    output_bias: bool = False
    start_id: int | None = bounded(None, ge=0)
    rotate_in_project: bool = False  # whether `SelfAttention.project` applies rotary positions itself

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
        """The number of key and value heads, which is smaller in grouped-query attention (Ainslie et al., 2023)."""
        return self.kv_heads or self.num_heads

    @property
    def aligning_layer(self) -> int:
        """The decoder layer whose cross-attention best aligns the two sides' words. It is just past the middle."""
        return 3 * self.decoder_layers // 5

    @property
    def key_size(self) -> int:
        return self.d_k or self.d_model // self.num_heads

    @property
    def value_size(self) -> int:
        return self.d_v or self.d_model // self.num_heads

    @property
    def position_limit(self) -> int:
        """The maximum number of tokens in a sentence. Sinusoids never run out, but attention's memory does."""
        return self.max_positions if self.positions == "learned" else 8192
