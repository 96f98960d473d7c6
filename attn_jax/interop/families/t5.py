"""T5 (Raffel et al., 2020), and T5 1.1, Flan-T5, mT5 and MADLAD, which are built like it."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from attn_jax.core.model.config import ModelConfig
from attn_jax.interop import their_tokenizers
from attn_jax.interop.generation import TRANSLATION_TASK, check_first_token, search_settings
from attn_jax.interop.links import OUTPUT, Link, attention, dense, norm
from attn_jax.interop.their_files import Theirs
from attn_jax.text.framing import ANY, Framing
from attn_jax.text.json_tokenizer import tokenizers_library
from attn_jax.text.languages import is_known
from attn_jax.text.tokenizer import JSON, Tokenizer

PREFIX, SENTENCEPIECE = "", "spiece.model"
# Its weights are many times as large as others', and it never met smoothed labels.
TUNING = {"train.learning_rate": 3e-4, "train.label_smoothing": 0.0}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "swish"}
_GATED = {"gelu_new": "geglu", "silu": "swiglu"}
_SUBLAYERS = {"self_attention": "SelfAttention", "cross_attention": "EncDecAttention", "feed_forward": "DenseReluDense"}


def model_settings(theirs: Theirs) -> dict[str, Any]:
    # transformers 5 calls every T5 tied, and says by the first key what the second said before.
    is_scaled = theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True)) and not _is_mt5(theirs)
    return {
        **{key: theirs[key] for key in ("d_model", "d_ff", "num_heads")},
        "d_k": theirs["d_kv"],
        "d_v": theirs["d_kv"],
        "encoder_layers": theirs["num_layers"],
        "decoder_layers": theirs.get("num_decoder_layers") or theirs["num_layers"],
        "dropout": theirs.get("dropout_rate", 0.1),
        "norm": "pre",
        "norm_type": "rms",
        "norm_epsilon": theirs.get("layer_norm_epsilon", 1e-6),
        "scale_attention": False,
        "scale_embeddings": False,
        "positions": "relative",
        "relative_buckets": theirs.get("relative_attention_num_buckets", 32),
        "relative_distance": theirs.get("relative_attention_max_distance", 128),
        "activation": _activation(theirs),
        "dense_bias": False,
        "scale_output": is_scaled,
        "start_id": theirs.search.get("decoder_start_token_id") or 0,
    }


def links(config: ModelConfig) -> Iterator[Link]:
    yield Link("embedding", ["shared.weight"])
    if not config.tie_output:
        yield Link("output", [OUTPUT])
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        first = f"{stack}.block.0.layer.0.SelfAttention"
        yield Link(f"{stack}/position_bias/table", [f"{first}.relative_attention_bias.weight"])
        yield from norm(f"{stack}/final_norm", f"{stack}.final_layer_norm", config)
        parts = {part: name for part, name in _SUBLAYERS.items() if (stack, part) != ("encoder", "cross_attention")}
        for index, (place, (part, their_part)) in product(range(layers), enumerate(parts.items())):
            ours, theirs = f"{stack}/layers_{index}/{part}", f"{stack}.block.{index}.layer.{place}"
            yield from norm(f"{ours}_norm/norm", f"{theirs}.layer_norm", config)
            if part != "feed_forward":
                yield from attention(ours, f"{theirs}.{their_part}.{{}}", config, out="o")
                continue
            inputs = {"hidden": "wi_0", "gated": "wi_1"} if config.is_gated else {"hidden": "wi"}
            for name, their_name in (inputs | {"out": "wo"}).items():
                yield from dense(f"{ours}/{name}", [f"{theirs}.{their_part}.{their_name}"], config)


def tokenizer(theirs: Theirs) -> Tokenizer:
    """Returns the tokenizer, with the prefixes that name directions: T5's task prompts, or MADLAD's such as <2de>."""
    check_first_token(theirs, [])
    if (theirs.folder / JSON).exists():
        library = their_tokenizers.read_library(theirs)
        if their_tokenizers.has_class(theirs, "M?T5"):  # or else Flan-T5 would read a space before each sentinel
            splits = tokenizers_library().pre_tokenizers
            library.pre_tokenizer = splits.Sequence([splits.WhitespaceSplit(), splits.Metaspace()])
        else:
            their_tokenizers.check_template(theirs, library, [])
        found = their_tokenizers.from_library(theirs, library)
    else:
        sentinels = their_tokenizers.tokenizer_settings(theirs).get("extra_ids", 100)
        found = their_tokenizers.from_sentencepiece(theirs, SENTENCEPIECE, sentinels=sentinels)
    prefixes: dict[str, dict[str, list[int]]] = {}
    for name, task in (theirs.get("task_specific_params") or {}).items():
        if (languages := TRANSLATION_TASK.fullmatch(name)) and task.get("prefix"):
            prefixes.setdefault(languages[1], {})[languages[2]] = found.encode_one(task["prefix"])
    for piece in found.pieces:
        if (language := re.fullmatch(r"<2(\w+)>", piece)) and is_known(language[1]):
            prefixes.setdefault(ANY, {})[language[1]] = found.encode_one(piece)
    framing = Framing(prefixes=prefixes, translating=search_settings(theirs, translating=True))
    return their_tokenizers.with_framing(found, framing)


def _activation(theirs: Theirs) -> str:
    """Returns our name for the activation. `dense_act_fn` and `is_gated_act` override `feed_forward_proj`."""
    implied = str(theirs.get("feed_forward_proj", "gated-gelu" if _is_mt5(theirs) else "relu"))
    name = theirs.get("dense_act_fn", "gelu_new" if implied == "gated-gelu" else implied.removeprefix("gated-"))
    choices = _GATED if theirs.get("is_gated_act", implied.startswith("gated-")) else _ACTIVATIONS
    if name not in choices:
        key = "dense_act_fn" if "dense_act_fn" in theirs else "feed_forward_proj"
        raise theirs.refusal(key, f"the activations are {', '.join(_ACTIVATIONS)} or, gated, {' and '.join(_GATED)}")
    return choices[name]


def _is_mt5(theirs: Theirs) -> bool:
    return theirs["model_type"] == "mt5"
