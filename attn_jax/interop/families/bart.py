"""BART (Lewis et al., 2020). M2M-100 and Marian use the same names for their sizes and tensors."""

from collections.abc import Iterator
from typing import Any

from attn_jax.core.model.config import ModelConfig
from attn_jax.errors import UserError
from attn_jax.interop import their_tokenizers
from attn_jax.interop.generation import check_first_token
from attn_jax.interop.links import OUTPUT, Link, attention, dense, norm
from attn_jax.interop.their_files import AGAIN, Theirs, read_json
from attn_jax.text.framing import Framing
from attn_jax.text.json_tokenizer import tokenizers_library
from attn_jax.text.tokenizer import JSON, Tokenizer

PREFIX = "model."
TUNING = {"train.learning_rate": 3e-5, "train.label_smoothing": 0.1}  # as its makers fine-tuned it
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "swish": "swish", "silu": "swish"}


def model_settings(theirs: Theirs) -> dict[str, Any]:
    own = {"embedding_norm": True, "positions": "learned", "max_positions": theirs["max_position_embeddings"]}
    return shared_settings(theirs) | own


def shared_settings(theirs: Theirs) -> dict[str, Any]:
    if theirs["activation_function"] not in _ACTIVATIONS:
        raise theirs.refusal("activation_function", f"the activations are {', '.join(_ACTIVATIONS)}")
    for key in ("attention_heads", "ffn_dim"):
        if theirs[f"decoder_{key}"] != theirs[f"encoder_{key}"]:
            raise theirs.refusal(f"decoder_{key}", f"it must equal encoder_{key}")
    return {
        **{key: theirs[key] for key in ("d_model", "encoder_layers", "decoder_layers")},
        "d_ff": theirs["encoder_ffn_dim"],
        "num_heads": theirs["encoder_attention_heads"],
        "dropout": theirs.get("dropout", 0.1),
        "scale_embeddings": bool(theirs.get("scale_embedding")),
        "activation": _ACTIVATIONS[theirs["activation_function"]],
        "start_id": theirs["decoder_start_token_id"],
    }


def links(config: ModelConfig) -> Iterator[Link]:
    yield Link("embedding", ["model.shared.weight"], 1)
    if not config.tie_output:
        yield Link("output", [OUTPUT], 1)
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        if config.positions == "learned":
            yield Link(f"{stack}_input/positions", [f"model.{stack}.embed_positions.weight"], 1, unused_rows=2)
        if config.embedding_norm:
            yield from norm(f"{stack}_input/norm", f"model.{stack}.layernorm_embedding", config)
        if config.norm == "pre":
            yield from norm(f"{stack}/final_norm", f"model.{stack}.layer_norm", config)
        parts = {"self_attention": "self_attn"} | ({"cross_attention": "encoder_attn"} if stack == "decoder" else {})
        for index in range(layers):
            ours, theirs = f"{stack}/layers_{index}", f"model.{stack}.layers.{index}"
            for part, their_part in parts.items():
                yield from attention(f"{ours}/{part}", f"{theirs}.{their_part}.{{}}_proj", config, out="out")
                yield from norm(f"{ours}/{part}_norm/norm", f"{theirs}.{their_part}_layer_norm", config)
            yield from dense(f"{ours}/feed_forward/hidden", [f"{theirs}.fc1"], config)
            yield from dense(f"{ours}/feed_forward/out", [f"{theirs}.fc2"], config)
            yield from norm(f"{ours}/feed_forward_norm/norm", f"{theirs}.final_layer_norm", config)


def tokenizer(theirs: Theirs) -> Tokenizer:
    """Returns BART's byte-level BPE tokenizer. Both sides begin with <s>."""
    has_json = (theirs.folder / JSON).exists() or not (theirs.folder / "merges.txt").exists()
    library = their_tokenizers.read_library(theirs) if has_json else _from_merges(theirs)
    start = theirs.get("bos_token_id") or 0
    if not their_tokenizers.has_class(theirs, "Bart|Roberta"):
        their_tokenizers.check_template(theirs, library, [start])
    elif their_tokenizers.tokenizer_settings(theirs).get("add_prefix_space"):
        library.pre_tokenizer = tokenizers_library().pre_tokenizers.ByteLevel(add_prefix_space=True)
    check_first_token(theirs, [start])
    framing = Framing([start], forces_start=theirs.search.get("forced_bos_token_id") == start)
    return their_tokenizers.with_framing(their_tokenizers.from_library(theirs, library), framing)


def _from_merges(theirs: Theirs) -> Any:
    """Builds the tokenizer of an older model from its vocab.json and merges.txt."""
    tokenizers, paths = tokenizers_library(), [theirs.folder / name for name in ("vocab.json", "merges.txt")]
    read_json(paths[0])  # says so if the file is missing or damaged
    try:
        library = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*map(str, paths)))
    except Exception as error:  # the library raises no narrower kind
        raise UserError(f"tokenizers cannot read {paths[1]} with its vocab.json ({error}). {AGAIN}") from None
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = tokenizers.decoders.ByteLevel()
    library.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    return library
