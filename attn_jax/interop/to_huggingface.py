"""Exports a folder that transformers loads with no code of ours.

A published model and its fine-tunes keep their family. Our own become T5 if their positions are relative, or else
Marian if post-norm, and Pegasus if pre-norm.
"""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from attn_jax.config.schema import Config
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.interop.exporting import (
    check_expressible,
    exported_positions,
    settings_to_export,
    write_sentencepiece,
    write_their_tokenizer,
)
from attn_jax.interop.families import marian
from attn_jax.interop.families.marian import EMBEDDING, POSITION_TABLES, position_table
from attn_jax.interop.generation import as_generation
from attn_jax.interop.hub import CARD
from attn_jax.interop.links import OUTPUT, OUTPUT_BIAS, as_theirs
from attn_jax.interop.model_card import model_card
from attn_jax.interop.published import family_of
from attn_jax.interop.tensors import Tensors
from attn_jax.interop.to_t5 import as_t5

log = logging.getLogger(__name__)

_CLASSES = {"post": ("marian", "MarianMTModel"), "pre": ("pegasus", "PegasusForConditionalGeneration")}
_SPECIAL_IDS = [f"{name}_token_id" for name in ("bos", "eos", "pad", "decoder_start", "forced_bos", "forced_eos")]
_PAD_LOGIT = -30.0  # takes no probability from real tokens, and adds little to a smoothed loss


def export_huggingface(seq2seq: Seq2Seq, folder: Path, facts: dict[str, Any]) -> None:
    """`facts` are for the model card, as `facts_of` gives them."""
    family = family_of(seq2seq.tokenizer)
    check_expressible(seq2seq.config, "huggingface", has_a_family=family is not None)
    as_a_family = as_t5 if seq2seq.config.model.positions == "relative" else _as_marian
    tensors, files = _as_published(seq2seq, folder, family) if family else as_a_family(seq2seq, folder)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    files["config.json"] |= settings_to_export(seq2seq.config)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    (folder / CARD).write_text(model_card(seq2seq, facts, files["generation_config.json"]), encoding="utf-8")


def _as_published(seq2seq: Seq2Seq, folder: Path, family: Any) -> tuple[Tensors, dict[str, Any]]:
    """Reuses the parent's files, as a fine-tune changes only the vocabulary's size and the decoder's depth in them."""
    model, originals = seq2seq.config.model, seq2seq.tokenizer.originals
    tensors, theirs = as_theirs(seq2seq.params, family.links(model), model), dict(originals["config.json"])
    if theirs.get("tie_word_embeddings") is False:
        tensors.setdefault(OUTPUT, tensors[f"{family.PREFIX}shared.weight"])
    if model.output_bias:
        tensors[OUTPUT_BIAS] = np.asarray(seq2seq.params["bias"])[None]
    theirs["decoder_layers" if "decoder_layers" in theirs else "num_decoder_layers"] = model.decoder_layers
    theirs["vocab_size"] = seq2seq.tokenizer.vocab_size
    theirs |= {key: "float32" for key in ("dtype", "torch_dtype") if key in theirs}
    search = {
        key: x for key, x in (theirs | originals.get("generation_config.json", {})).items() if key in _SPECIAL_IDS
    }
    search |= as_generation(seq2seq.config.decode, has_forced_eos=search.get("forced_eos_token_id") is not None)
    if (frame := seq2seq.tokenizer.frame) and frame.is_forced:
        search["forced_bos_token_id"] = frame.target[0]
    write_their_tokenizer(seq2seq.tokenizer, folder, family)
    return tensors, {"config.json": theirs, "generation_config.json": search}


def _as_marian(seq2seq: Seq2Seq, folder: Path) -> tuple[Tensors, dict[str, Any]]:
    config, tokenizer = seq2seq.config, seq2seq.tokenizer
    tensors = as_theirs(seq2seq.params, marian.links(config.model), config.model)
    pieces, pad_id = tokenizer.pieces, tokenizer.pad_id
    bias = np.asarray(seq2seq.params.get("bias", np.zeros(len(pieces))), np.float32)
    if pad_id is None:  # last, where CTranslate2's converter drops it
        pad_id, pieces, bias = len(pieces), [*pieces, "<pad>"], np.append(bias, np.float32(_PAD_LOGIT))
        tensors[EMBEDDING] = np.pad(tensors[EMBEDDING], [(0, 1), (0, 0)])
    if pad_id != config.model.start_id:  # its row is the zero vector that the decoder starts from
        tensors[EMBEDDING][pad_id] = 0
    positions = exported_positions(config)
    tensors |= {OUTPUT_BIAS: bias[None]} | {key: position_table(positions, config.model) for key in POSITION_TABLES}

    start_id = pad_id if config.model.start_id is None else config.model.start_id
    ids = {"pad_token_id": pad_id, "eos_token_id": tokenizer.eos_id, "decoder_start_token_id": start_id}
    special = {"unk_token": tokenizer.unk_id, "eos_token": tokenizer.eos_id, "pad_token": pad_id}
    files = {
        "config.json": _architecture(config) | ids | {"vocab_size": len(pieces), "max_position_embeddings": positions},
        "generation_config.json": _search(config) | ids | {"bad_words_ids": [[pad_id]]},
        "vocab.json": {piece: index for index, piece in enumerate(pieces)},
        "tokenizer_config.json": {
            "tokenizer_class": "MarianTokenizer",
            "source_lang": config.data.source_lang,
            "target_lang": config.data.target_lang,
            "model_max_length": positions,
            "clean_up_tokenization_spaces": False,
            **{name: pieces[index] for name, index in special.items()},
        },
    }
    write_sentencepiece(tokenizer, folder)
    return tensors, files


def _architecture(config: Config) -> dict[str, Any]:
    model, (model_type, class_name) = config.model, _CLASSES[config.model.norm]
    sizes = {"attention_heads": model.num_heads, "ffn_dim": model.d_ff}
    return {
        "model_type": model_type,
        "architectures": [class_name],
        "tokenizer_class": "MarianTokenizer",
        "is_encoder_decoder": True,
        "d_model": model.d_model,
        "encoder_layers": model.encoder_layers,
        "decoder_layers": model.decoder_layers,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        "activation_function": model.activation,
        "dropout": model.dropout,
        "scale_embedding": model.scale_embeddings,
        "forced_eos_token_id": None,
        # transformers ignores these, but CTranslate2's converter reads them.
        "normalize_before": model.norm == "pre",
        "normalize_embedding": False,
    }


def _search(config: Config) -> dict[str, Any]:
    decode = config.decode
    if decode.beam_size > 1 and decode.length_penalty == "wu":
        log.info("transformers lacks the paper's length penalty, so its beams will rank by length^%g", decode.alpha)
    return as_generation(decode, has_forced_eos=False) | ({"min_length": 2} if decode.min_length is None else {})
