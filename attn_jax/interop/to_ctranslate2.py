"""Exports a model that CTranslate2 runs."""

from pathlib import Path
from typing import Any

import numpy as np

from attn_jax.core.model.config import ModelConfig
from attn_jax.core.model.variants import FIXED_TABLES
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.interop.exporting import (
    check_expressible,
    exported_positions,
    import_ctranslate2,
    write_sentencepiece,
    write_their_tokenizer,
)
from attn_jax.interop.published import family_of

_BANNED_LOGIT = -1e4
_ACTIVATIONS = {"swiglu": "SWISH", "geglu": "GELUTanh", "gelu_tanh": "GELUTanh"}


def export_ctranslate2(seq2seq: Seq2Seq, folder: Path, quantization: str = "float32") -> None:
    """Writes CTranslate2's model. It adds the source's EOS, unless the family's tokenizer in transformers does."""
    specs = import_ctranslate2().specs
    model, tokenizer, params = seq2seq.config.model, seq2seq.tokenizer, seq2seq.params
    family, positions = family_of(tokenizer), exported_positions(seq2seq.config)
    check_expressible(seq2seq.config, "ctranslate2")
    options = {
        "num_heads": model.num_heads,
        "pre_norm": model.norm == "pre",
        "activation": getattr(specs.Activation, _ACTIVATIONS.get(model.activation, model.activation.upper())),
        "ffn_glu": model.is_gated,
        "layernorm_embedding": model.embedding_norm,
        "relative_attention_bias": model.positions == "relative",
        "rms_norm": model.norm_type == "rms",
    }
    if model.positions == "rotary":
        options |= {"rotary_dim": model.key_size, "rotary_interleave": False}
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(model.encoder_layers, **options),
        specs.TransformerDecoderSpec(
            model.decoder_layers, alignment_layer=model.aligning_layer, alignment_heads=0, **options
        ),
    )
    embedding = np.asarray(params["embedding"])
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = embedding
    spec.decoder.projection.weight = np.asarray(params.get("output", embedding))
    if model.scale_output:
        spec.decoder.scale_outputs = model.d_model**-0.5
    if model.output_bias or tokenizer.pad_id is not None:
        is_pad = np.arange(len(embedding)) == tokenizer.pad_id
        spec.decoder.projection.bias = np.where(is_pad, _BANNED_LOGIT, params.get("bias", 0)).astype(np.float32)
    spec.decoder.start_from_zero_embedding = model.start_id is None

    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        own, inputs = params[name], params.get(f"{name}_input", {})
        stack.scale_embeddings = model.scale_embeddings
        if model.has_position_table:  # its own sinusoids are in halves, and have other wavelengths
            make = FIXED_TABLES.get(model.positions)
            table = make(positions, model.d_model) if make else inputs["positions"]
            stack.position_encodings.encodings = np.asarray(table)
        elif model.positions == "rotary" and name == "encoder":  # which always adds a table
            stack.position_encodings.encodings = np.zeros((positions, model.d_model), np.float32)
        if model.embedding_norm:
            _set_norm(stack.layernorm_embedding, inputs["norm"])
        if model.norm == "pre":
            _set_norm(stack.layer_norm, own["final_norm"])
        for index, layer in enumerate(stack.layer):
            _set_layer(layer, own[f"layers_{index}"], model)
            if model.positions == "relative":
                layer.self_attention.relative_attention_bias = np.asarray(own["position_bias"]["table"])
                layer.self_attention.relative_attention_max_distance = np.int32(model.relative_distance)

    spec.register_source_vocabulary(tokenizer.pieces)
    spec.register_target_vocabulary(tokenizer.pieces)
    spec.config.unk_token = tokenizer.pieces[tokenizer.unk_id]
    spec.config.bos_token = spec.config.eos_token = tokenizer.pieces[tokenizer.eos_id]
    spec.config.decoder_start_token = tokenizer.pieces[tokenizer.eos_id if model.start_id is None else model.start_id]
    spec.config.add_source_eos = family is None
    spec.config.layer_norm_epsilon = model.norm_epsilon
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))
    if family:
        write_their_tokenizer(tokenizer, folder, family)
    else:
        write_sentencepiece(tokenizer, folder)


def _set_layer(layer: Any, ours: Any, model: ModelConfig) -> None:
    sublayers: dict[str, Any] = {
        "self_attention": (layer.self_attention, layer.self_attention.linear, ("qkv", "out")),
        "feed_forward": (layer.ffn, (layer.ffn.linear_0, layer.ffn.linear_1), ("hidden", "out")),
    }
    if "cross_attention" in ours:
        sublayers["cross_attention"] = (layer.attention, layer.attention.linear, ("q", "kv", "out"))
    for name, (sublayer, linears, dense_names) in sublayers.items():
        own = ours[name]
        if name != "feed_forward" and (not model.scale_attention or model.positions == "relative"):
            sublayer.queries_scale = model.key_size**-0.5 if model.scale_attention else 1.0
        _set_norm(sublayer.layer_norm, ours[f"{name}_norm"]["norm"])
        for linear, dense_name in zip(linears, dense_names, strict=True):
            _set_linear(linear, own[dense_name])
        if "gated" in own:
            _set_linear(sublayer.linear_0_noact, own["gated"])


def _set_linear(linear: Any, ours: Any) -> None:
    linear.weight = np.ascontiguousarray(ours["kernel"].T)
    if "bias" in ours:
        linear.bias = np.asarray(ours["bias"])


def _set_norm(norm: Any, ours: Any) -> None:
    norm.gamma = np.asarray(ours["scale"])
    if "bias" in ours:
        norm.beta = np.asarray(ours["bias"])
