"""A model as one value, which `jit`, `grad`, `vmap`, `pmap` and `shard_map` take."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from os import PathLike
from typing import Any, Generic, Literal, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from attn_jax.core.arguments import check_one_for_each, token_ids
from attn_jax.core.batch import Batch
from attn_jax.core.decoding.config import SearchConfig
from attn_jax.core.model.embeddings import PositionalEncoding
from attn_jax.core.model.transformer import DecoderLayer, EncoderLayer, Params, Transformer
from attn_jax.errors import UserError

ATTENTIONS = {
    "encoder": ("encoder", "self_attention"),
    "decoder": ("decoder", "self_attention"),
    "cross": ("decoder", "cross_attention"),
}
_FROM_PYTHON = "weights from Python"


@runtime_checkable
class Tokenizer(Protocol):
    """What the core needs of a tokenizer. Two that read and write alike must be equal, as `jit` compares them."""

    eos_id: int
    unk_id: int
    pad_id: int | None  # a search never writes it

    def forced_ids(self) -> tuple[int, ...]:
        """Returns the ids that every output must begin with, such as its language's."""

    @property
    def blank_ids(self) -> np.ndarray:
        """For each id, whether it decodes to nothing visible."""

    def encode(self, texts: Sequence[str], role: Literal["source", "target"]) -> list[list[int]]:
        """Returns each text's ids behind the prefix that the model needs, without EOS."""

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...


@runtime_checkable
class Settings(Protocol):
    """What the core needs of a model's settings. The toolkit keeps the languages and its rules for text there too."""

    @property
    def decode(self) -> SearchConfig: ...


AnyTokenizer = TypeVar("AnyTokenizer", bound=Tokenizer)
AnySettings = TypeVar("AnySettings", bound=Settings)


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["params"],
    meta_fields=["model", "tokenizer", "config", "writer"],
    drop_fields=["origin"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Seq2Seq(Generic[AnyTokenizer, AnySettings]):
    """A Transformer with its weights, tokenizer and search. `attn_jax.pretrained` and `attn_jax.prepare` make one.

        t5 = attn_jax.pretrained("google-t5/t5-small", target_lang="de")
        loss, gradient = jax.value_and_grad(attn_jax.Seq2Seq.loss)(t5, t5.batch(["A dog."], ["Ein Hund."]))

    It is a pytree whose leaves are `params`, so its gradient is a `Seq2Seq` too. `batch`, `decode` and `save` work on
    the host. The other methods are pure, and take a batch with any leading axes, or with none, as under `vmap`.
    """

    model: Transformer
    params: Params
    tokenizer: AnyTokenizer
    config: AnySettings
    writer: Callable[[Any, Any], None]  # stores a model in a folder, so that the core need know no format
    origin: str = _FROM_PYTHON  # says which weights these are, until a transformation changes them

    def __repr__(self) -> str:
        count = sum(map(np.size, jax.tree.leaves(self.params)))
        return f"Seq2Seq({self.origin}: {count:,} parameters, {self.model.vocab_size:,} token ids)"

    def replace(self, **changes: Any) -> "Seq2Seq[AnyTokenizer, AnySettings]":
        """Returns a copy with other `params`, or with another `model` that takes the same weights."""
        if isinstance(changes.get("params"), Seq2Seq):
            raise UserError("params should be a tree of weights, but is a whole Seq2Seq. Pass its .params.")
        changes.setdefault("origin", _FROM_PYTHON if "params" in changes else self.origin)
        return dataclasses.replace(self, **changes)

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes a saved model, for `pretrained`, `load` and the command line. It may replace one in `folder`."""
        self.writer(self, folder)

    def batch(
        self,
        sources: str | Iterable[str],
        targets: str | Iterable[str] | None = None,
        *,
        length: int | tuple[int, int] | None = None,
    ) -> Batch:
        """Tokenises texts into padded NumPy arrays, with the prefix, language tokens and EOS that this model needs.

        Each side is padded to its longest text, or to `length`, which may be a pair. Fixed lengths save compiling for
        each batch. Nothing is truncated: a text that is too long is an error.
        """
        positions, sides, widths = self.model.config.position_limit, [], []
        lengths = length if isinstance(length, tuple | list) else (length, length)
        for texts, role, width in zip((sources, targets), ("source", "target"), lengths, strict=True):
            limit = (width, "length is") if width and width < positions else (positions, "the model takes")
            sides.append([] if texts is None else token_ids(self.tokenizer, texts, role, *limit))
            widths.append(width or max(map(len, sides[-1]), default=0))
        if not sides[0]:
            raise UserError("the list of sources is empty. Give one text or more.")
        if targets is not None:
            check_one_for_each(*sides)
        return Batch.padded(sides[0], sides[1] or None, (widths[0], widths[1]))

    def decode(self, found: Any, *, special_tokens: bool = False) -> list[str]:
        """Turns what `generate` has found, or an array of ids, into a flat list of texts. Each ends at its EOS."""
        tokens, texts = np.asarray(getattr(found, "tokens", found)), []
        lengths = np.full(tokens.shape[:-1], getattr(found, "lengths", tokens.shape[-1]))
        for row, length in zip(tokens.reshape(-1, tokens.shape[-1]).tolist(), lengths.flat, strict=True):
            end = [*row[:length], self.tokenizer.eos_id].index(self.tokenizer.eos_id) + special_tokens
            texts.append(self.tokenizer.decode(row[: min(end, length)], special_tokens=special_tokens))
        return texts

    def loss(self, batch: Batch, key: PRNGKeyArray | None = None, *, smoothing: float = 0.0) -> Float[Array, ""]:
        """Returns the mean cross entropy of the real target tokens. A `key` turns dropout on."""
        sums = self._apply(*_rows_of(batch), key=key, smoothing=smoothing, method="loss")
        return sums.smoothed / jnp.maximum(sums.tokens, 1).astype(jnp.float32)

    def logits(self, batch: Batch, key: PRNGKeyArray | None = None) -> Float[Array, "*rows tgt vocab"]:
        """Returns the logits that predict each token of `batch.target`. The model shifts the target itself."""
        return _with_axes_of(batch, self._apply(*_rows_of(batch), key=key))

    def log_probs(self, batch: Batch, key: PRNGKeyArray | None = None) -> Float[Array, "*rows tgt"]:
        """Returns the log-probability of each target token, and 0 for padding. A row's sum is that of its text."""
        chosen = jnp.take_along_axis(jax.nn.log_softmax(self.logits(batch, key)), batch.target[..., None], axis=-1)
        return jnp.where(batch.target_segments != 0, chosen[..., 0], 0)

    def states(self, batch: Batch) -> dict[str, Array]:
        """Returns the hidden states of the "encoder" and, given targets, of the "decoder".

        Each is [..., 1 + layers, length, d_model]: the stack's input, then each layer's output. The last is the stack's
        own output, after its final norm if it has one.
        """

        def is_captured(module: Any, method: str) -> bool:
            return method == "__call__" and isinstance(module, PositionalEncoding | EncoderLayer | DecoderLayer)

        def run(stack: str, method: str, *inputs: Any) -> list[Array]:
            output, kept = self._apply(*inputs, method=method, capture_intermediates=is_captured)
            first, layers = kept["intermediates"][f"{stack}_input"], kept["intermediates"][stack]
            earlier = [first, *(layers[f"layers_{index}"] for index in range(len(layers) - 1))]
            return [*(module["__call__"][0] for module in earlier), output]

        rows = _rows_of(batch, needs_targets=False)
        found = {"encoder": run("encoder", "encode", rows.source, rows.source_segments)}
        if rows.target is not None:
            memory = found["encoder"][-1], rows.source_segments
            found["decoder"] = run("decoder", "decode", rows.target, rows.target_segments, *memory)
        return {stack: _with_axes_of(batch, jnp.stack(layers, axis=1)) for stack, layers in found.items()}

    def attention(self, batch: Batch) -> dict[str, Array]:
        """Returns the "encoder", "decoder" and "cross" attention weights, each [..., layers, heads, queries, keys].

        A kind is left out if a custom attention class does not sow its weights.
        """
        sown, found = flatten_dict(self._apply(*_rows_of(batch), mutable="intermediates")[1]), {}
        for kind, (stack, part) in ATTENTIONS.items():
            layers = range(getattr(self.model.config, f"{stack}_layers"))
            paths = [("intermediates", stack, f"layers_{index}", part, "weights") for index in layers]
            if all(path in sown for path in paths):
                found[kind] = _with_axes_of(batch, jnp.stack([sown[path][0] for path in paths], axis=1))
        return found

    def _apply(self, *arrays: Any, key: PRNGKeyArray | None = None, **options: Any) -> Any:
        dropout = {} if key is None else {"train": True, "rngs": {"dropout": key}}
        return self.model.apply({"params": self.params}, *arrays, **dropout, **options)


def _rows_of(batch: Batch, *, needs_targets: bool = True) -> Batch:
    """Joins all leading axes into one axis of rows."""
    if needs_targets and batch.target is None:
        raise UserError("this batch has no targets. Make it with batch(sources, targets).")
    return jax.tree.map(lambda x: jnp.asarray(x).reshape(-1, x.shape[-1]), batch)


def _with_axes_of(batch: Batch, x: Array) -> Array:
    return x.reshape(*batch.source.shape[:-1], *x.shape[1:])
