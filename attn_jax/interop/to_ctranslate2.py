"""Exports a model that CTranslate2 runs."""

from pathlib import Path
from typing import Any

import numpy as np

from attn_jax.errors import require
from attn_jax.interop.exporting import check_expressible, exported_positions, write_sentencepiece
from attn_jax.ops.positions import sinusoids
from attn_jax.storage.saved_model import SavedModel

_BANNED_LOGIT = -1e4


def export_ctranslate2(saved: SavedModel, folder: Path, quantization: str = "float32") -> None:
    model, tokenizer, params = saved.config.model, saved.tokenizer, saved.params
    check_expressible(model, "ctranslate2")
    specs = require("ctranslate2.specs", "--format ctranslate2", "ctranslate2")
    options = {
        "num_heads": model.num_heads,
        "pre_norm": model.norm == "pre",
        "activation": getattr(specs.Activation, model.activation.replace("swiglu", "swish").upper()),
        "ffn_glu": model.activation == "swiglu",
        "rms_norm": model.norm_type == "rms",
    }
    if model.positions == "rotary":
        options |= {"rotary_dim": model.key_size, "rotary_interleave": False}
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(model.encoder_layers, **options),
        specs.TransformerDecoderSpec(model.decoder_layers, **options),
    )
    embedding = np.asarray(params["embedding"])
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = spec.decoder.projection.weight = embedding
    if model.output_bias or tokenizer.pad_id is not None:
        is_pad = np.arange(len(embedding)) == tokenizer.pad_id
        spec.decoder.projection.bias = np.where(is_pad, _BANNED_LOGIT, params.get("bias", 0)).astype(np.float32)
    spec.decoder.start_from_zero_embedding = model.start_id is None

    # Its own sinusoids are in halves, and have other wavelengths.
    table = sinusoids(exported_positions(saved.config), model.d_model)
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        if model.positions != "rotary":
            stack.position_encodings.encodings = np.asarray(params.get(f"{name}_input", {}).get("positions", table))
        elif name == "encoder":  # which always adds a table
            stack.position_encodings.encodings = np.zeros(table.shape, np.float32)
        if model.norm == "pre":
            _set_norm(stack.layer_norm, params[name]["final_norm"])
        for index, layer in enumerate(stack.layer):
            _set_layer(layer, params[name][f"layers_{index}"])

    spec.register_source_vocabulary(tokenizer.pieces)
    spec.register_target_vocabulary(tokenizer.pieces)
    spec.config.unk_token = tokenizer.pieces[tokenizer.unk_id]
    spec.config.bos_token = spec.config.eos_token = tokenizer.pieces[tokenizer.eos_id]
    spec.config.decoder_start_token = tokenizer.pieces[tokenizer.eos_id if model.start_id is None else model.start_id]
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = 1e-5
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))
    write_sentencepiece(tokenizer, folder)


def _set_layer(layer: Any, ours: Any) -> None:
    sublayers: dict[str, Any] = {
        "self_attention": (layer.self_attention, layer.self_attention.linear, ("qkv", "out")),
        "feed_forward": (layer.ffn, (layer.ffn.linear_0, layer.ffn.linear_1), ("hidden", "out")),
    }
    if "cross_attention" in ours:
        sublayers["cross_attention"] = (layer.attention, layer.attention.linear, ("q", "kv", "out"))
    for name, (sublayer, linears, dense_names) in sublayers.items():
        own = ours[name]
        _set_norm(sublayer.layer_norm, ours[f"{name}_norm"]["norm"])
        for linear, dense_name in zip(linears, dense_names, strict=True):
            _set_linear(linear, own[dense_name])
        if "gated" in own:
            _set_linear(sublayer.linear_0_noact, own["gated"])


def _set_linear(linear: Any, ours: Any) -> None:
    linear.weight, linear.bias = np.ascontiguousarray(ours["kernel"].T), np.asarray(ours["bias"])


def _set_norm(norm: Any, ours: Any) -> None:
    norm.gamma = np.asarray(ours["scale"])
    if "bias" in ours:
        norm.beta = np.asarray(ours["bias"])
