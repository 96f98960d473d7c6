"""transformers' MarianMTModel, and the Pegasus models with Marian's tokenizer that pre-norm exports to."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from attn_jax.config.loading import flatten, from_flat_dict
from attn_jax.config.schema import Config, ModelConfig
from attn_jax.errors import UserError
from attn_jax.interop.hub_files import model_folder, read_file, read_json, read_tensors
from attn_jax.model.inspection import param_shapes
from attn_jax.model.transformer import Params, Transformer
from attn_jax.ops.positions import sinusoids
from attn_jax.storage.saved_model import SavedModel
from attn_jax.text.languages import Role, shortest_code
from attn_jax.text.tokenizer import SOURCE, TARGET, VOCABULARY, Tokenizer

log = logging.getLogger(__name__)

EMBEDDING, BIAS = "model.shared.weight", "final_logits_bias"
POSITION_TABLES = ("model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight")
_NORMS = {"marian": "post", "pegasus": "pre"}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "swish", "silu": "swish"}
_EMBEDDINGS = (EMBEDDING, "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")
_OUTPUT = "lm_head.weight"
_PIECE_FILES: dict[Role, str] = {"source": "source.spm", "target": "target.spm"}
_FEWEST_KNOWN_PIECES = 0.7  # a shared vocabulary lacks only some rare ones
_SPLIT_ABOVE = 200  # their training lengths are not recorded, but they learned from single sentences


class _Settings(dict[str, Any]):
    """config.json, where a missing key is the user's error."""

    def __init__(self, path: Path) -> None:
        super().__init__(read_json(path))
        self.path = path

    def __missing__(self, key: str) -> Any:
        raise UserError(f"{self.path} lacks {key}. Save the model again with transformers.")

    def refusal(self, key: str, why: str) -> UserError:
        return UserError(f"{self.path} has {key}={self.get(key)}, but {why}. Give a Marian model such as OPUS-MT's.")


def read_marian(name: str) -> SavedModel:
    """`name` is a folder, or a name on the hub."""
    theirs = _Settings(model_folder(name, ["config.json"]) / "config.json")
    _check_architecture(theirs)
    folder = model_folder(name, ["*.json", "*.spm"])
    if theirs["model_type"] == "pegasus" and not (folder / "source.spm").exists():
        raise theirs.refusal("model_type", "not Marian's tokenizer")
    tokenizer_settings = read_json(folder / "tokenizer_config.json", optional=True)
    if tokenizer_settings.get("separate_vocabs"):
        raise UserError(f"{folder} has separate_vocabs, but both sides must share one vocabulary. Give another model.")
    tokenizer, tensors = _tokenizer(folder, theirs, tokenizer_settings), _with_one_embedding(read_tensors(name), name)
    embedding = checked(tensors, EMBEDDING, (tokenizer.vocab_size, theirs["d_model"]), name)

    start_id = theirs["decoder_start_token_id"]
    if start_id not in range(tokenizer.vocab_size):
        raise theirs.refusal("decoder_start_token_id", "the vocabulary has no such id")
    # Marian itself starts from zeros. Training in transformers moves that row, since the output projection shares it.
    model = {
        "start_id": start_id if embedding[start_id].any() else None,
        "output_bias": bool(np.any(tensors.get(BIAS))),
    }
    search = dict(theirs) | read_json(folder / "generation_config.json", optional=True)
    config = _config(theirs, model, search, tokenizer_settings)
    for key in set(POSITION_TABLES) & set(tensors):
        table = position_table(len(tensors[key]), config.model)
        if not np.allclose(checked(tensors, key, table.shape, name), table, atol=0.01):
            raise UserError(f"{name}: {key} does not hold sinusoids. Give a model with static positions.")
    params = from_marian(tensors, Transformer(config.model, tokenizer.vocab_size), name)
    if not theirs.get("scale_embedding"):
        _undo_embedding_scale(params, config)
    return SavedModel(
        config, tokenizer, Transformer(config.model, tokenizer.vocab_size), params, f"the weights of {Path(name).name}"
    )


def _check_architecture(theirs: _Settings) -> None:
    if theirs.get("model_type") not in _NORMS:
        raise theirs.refusal("model_type", "only Marian's architecture can be imported")
    if theirs["activation_function"] not in _ACTIVATIONS:
        raise theirs.refusal("activation_function", f"the activations are {', '.join(_ACTIVATIONS)}")
    for key in ("share_encoder_decoder_embeddings", "tie_word_embeddings"):
        if not theirs.get(key, True):
            raise theirs.refusal(key, "one matrix must serve both embeddings and the output")
    for key in ("attention_heads", "ffn_dim"):
        if theirs[f"decoder_{key}"] != theirs[f"encoder_{key}"]:
            raise theirs.refusal(f"decoder_{key}", f"it must equal encoder_{key}")


def _config(theirs: _Settings, model: dict[str, Any], search: dict[str, Any], tokenizer: dict[str, Any]) -> Config:
    languages = {key: _language(tokenizer.get(key)) for key in ("source_lang", "target_lang")}
    settings = {
        "data": languages,
        "model": {
            **{key: theirs[key] for key in ("d_model", "encoder_layers", "decoder_layers")},
            "d_ff": theirs["encoder_ffn_dim"],
            "num_heads": theirs["encoder_attention_heads"],
            "dropout": theirs.get("dropout", 0.1),
            "norm": _NORMS[theirs["model_type"]],
            "activation": _ACTIVATIONS[theirs["activation_function"]],
            **model,
        },
        "decode": {
            "beam_size": search.get("num_beams") or 1,
            "length_penalty": "length",
            "alpha": 1.0 if search.get("length_penalty") is None else search["length_penalty"],
            "split_above": theirs.get("attn_jax_split_above") or _SPLIT_ABOVE,
        },
    }
    return from_flat_dict(dict(flatten(settings)), theirs.path)


def _language(code: Any) -> str | None:
    """As files are usually named: zh for zho. A list of languages gives none."""
    if not re.fullmatch(r"[\w.-]+", str(code or "")):
        return None
    return shortest_code(code) if re.fullmatch("[a-z]{3}", str(code)) else str(code)


def _tokenizer(folder: Path, theirs: _Settings, settings: dict[str, Any]) -> Tokenizer:
    ids, size = read_json(folder / "vocab.json"), theirs["vocab_size"]
    unknown = settings.get("unk_token") or "<unk>"
    unknown = unknown.get("content") if isinstance(unknown, dict) else unknown
    if unknown not in ids or any(index not in range(size) for index in [*ids.values(), theirs["eos_token_id"]]):
        raise UserError(f"{folder / 'vocab.json'} does not fit vocab_size={size}, or lacks {unknown}. Restore it.")
    pieces = {index: piece for piece, index in ids.items()}
    vocabulary = {
        "pieces": [pieces.get(index, f"<unused{index}>") for index in range(size)],
        "eos_id": theirs["eos_token_id"],
        "unk_id": ids[unknown],
        "pad_id": None if theirs.get("pad_token_id") == theirs["eos_token_id"] else theirs.get("pad_token_id"),
    }
    files = {SOURCE: read_file(folder / "source.spm"), TARGET: read_file(folder / "target.spm")}
    try:
        tokenizer = Tokenizer(files | {VOCABULARY: json.dumps(vocabulary).encode()})
    except RuntimeError:
        raise UserError(f"{folder}: source.spm or target.spm is damaged. Fetch or save the model again.") from None
    for role, name in _PIECE_FILES.items():
        if (share := tokenizer.known_share(role)) < _FEWEST_KNOWN_PIECES:
            raise UserError(
                f"{folder}: vocab.json has only {share:.0%} of the pieces in {name}, so the two sides do not share "
                "one vocabulary. Give another model."
            )
    return tokenizer


def _with_one_embedding(tensors: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    """A file may hold the tied matrix under any of its names, or under several."""
    copies = [key for key in _EMBEDDINGS if key in tensors]
    for key in copies[1:]:
        if not np.array_equal(tensors[key], tensors[copies[0]]):
            raise UserError(f"{name}: {key} differs from {copies[0]}. Give a model with tied embeddings.")
    if not copies:
        return tensors | {EMBEDDING: tensors[_OUTPUT]} if _OUTPUT in tensors else tensors
    if _OUTPUT in tensors and not np.array_equal(tensors[_OUTPUT], tensors[copies[0]]):
        log.warning("%s: ignoring a stale %s, since config.json ties it to the embeddings", name, _OUTPUT)
    return tensors | {EMBEDDING: tensors[copies[0]]}


def _undo_embedding_scale(params: Params, config: Config) -> None:
    """We always multiply embeddings by sqrt(d_model). So shrink them, and let the last norm make up the logits."""
    scale, decoder = np.float32(config.model.d_model**0.5), params["decoder"]
    norm = (
        decoder.get("final_norm") or decoder[f"layers_{config.model.decoder_layers - 1}"]["feed_forward_norm"]["norm"]
    )
    params["embedding"], norm["scale"], norm["bias"] = (
        params["embedding"] / scale,
        norm["scale"] * scale,
        norm["bias"] * scale,
    )


# Which of their tensors are which of our weights. They put all sines before all cosines, where the paper interleaves
# them. Nothing else gives the `d_model` axis an order, so permuting it in every weight turns one model into the other.


class _Link(NamedTuple):
    ours: str
    theirs: list[str]  # side by side in ours
    model_axis: int | None  # in ours


def to_marian(params: Params, config: ModelConfig) -> dict[str, np.ndarray]:
    """All but the output bias."""
    ours = flatten_dict(params, sep="/")
    tensors: dict[str, np.ndarray] = {}
    for link in _links(config):
        weight = _permuted(np.asarray(ours[link.ours]), link.model_axis, _halves(config))
        weight = weight.T if link.ours.endswith("kernel") else weight
        tensors |= dict(zip(link.theirs, map(np.ascontiguousarray, np.split(weight, len(link.theirs))), strict=True))
    return tensors


def from_marian(tensors: Mapping[str, np.ndarray], model: Transformer, name: object) -> Params:
    shapes, ours = flatten_dict(param_shapes(model), sep="/"), {}
    for link in _links(model.config):
        is_kernel = link.ours.endswith("kernel")
        rows, *others = shapes[link.ours].shape[:: -1 if is_kernel else 1]
        parts = [checked(tensors, key, (rows // len(link.theirs), *others), name) for key in link.theirs]
        weight = np.concatenate(parts).T if is_kernel else np.concatenate(parts)
        ours[link.ours] = np.ascontiguousarray(_permuted(weight, link.model_axis, np.argsort(_halves(model.config))))
    if model.config.output_bias:
        ours["bias"] = checked(tensors, BIAS, (1, model.vocab_size), name)[0]
    return unflatten_dict(ours, sep="/")


def position_table(length: int, config: ModelConfig) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(sinusoids(length, config.d_model))[:, _halves(config)])


def checked(tensors: Mapping[str, np.ndarray], key: str, shape: tuple[int, ...], name: object) -> np.ndarray:
    if key not in tensors:
        raise UserError(f"{name} lacks the tensor {key}. Fetch or save the model again, whole.")
    if (found := tensors[key].shape) != shape:
        raise UserError(f"{name}: {key} has the shape {found}, but config.json implies {shape}. Restore the originals.")
    return tensors[key]


def _halves(config: ModelConfig) -> np.ndarray:
    return np.r_[0 : config.d_model : 2, 1 : config.d_model : 2]


def _permuted(weight: np.ndarray, axis: int | None, order: np.ndarray) -> np.ndarray:
    return weight if axis is None else weight.take(order, axis)


def _links(config: ModelConfig) -> Iterator[_Link]:
    yield _Link("embedding", [EMBEDDING], 1)
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        attentions = [("self_attention", "self_attn", ["qkv"])]
        if stack == "decoder":
            attentions.append(("cross_attention", "encoder_attn", ["q", "kv"]))
        for index in range(layers):
            ours, theirs = f"{stack}/layers_{index}", f"model.{stack}.layers.{index}"
            for our_name, their_name, projections in attentions:
                for letters in projections:
                    yield from _dense(
                        f"{ours}/{our_name}/{letters}", [f"{theirs}.{their_name}.{x}_proj" for x in letters]
                    )
                yield from _dense(f"{ours}/{our_name}/out", [f"{theirs}.{their_name}.out_proj"])
                yield from _norm(f"{ours}/{our_name}_norm/norm", f"{theirs}.{their_name}_layer_norm")
            yield from _dense(f"{ours}/feed_forward/hidden", [f"{theirs}.fc1"])
            yield from _dense(f"{ours}/feed_forward/out", [f"{theirs}.fc2"])
            yield from _norm(f"{ours}/feed_forward_norm/norm", f"{theirs}.final_layer_norm")
        if config.norm == "pre":
            yield from _norm(f"{stack}/final_norm", f"model.{stack}.layer_norm")


def _dense(ours: str, theirs: list[str]) -> Iterator[_Link]:
    writes = ours.endswith("/out")  # to the residual stream; the others read from it
    yield _Link(f"{ours}/kernel", [f"{name}.weight" for name in theirs], int(writes))
    yield _Link(f"{ours}/bias", [f"{name}.bias" for name in theirs], 0 if writes else None)


def _norm(ours: str, theirs: str) -> Iterator[_Link]:
    yield _Link(f"{ours}/scale", [f"{theirs}.weight"], 0)
    yield _Link(f"{ours}/bias", [f"{theirs}.bias"], 0)
