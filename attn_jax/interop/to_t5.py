"""Writes one of our own models, such as `pretrain` makes, as a T5 of transformers'."""

from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.interop.families import t5
from attn_jax.interop.generation import as_generation
from attn_jax.interop.links import as_theirs
from attn_jax.interop.tensors import Tensors
from attn_jax.text.json_tokenizer import tokenizers_library
from attn_jax.text.tokenizer import JSON, SOURCE, Tokenizer

_ACTIVATIONS = {"gelu_tanh": "gelu_new", "swish": "silu", "geglu": "gated-gelu", "swiglu": "gated-silu"}


def as_t5(seq2seq: Seq2Seq, folder: Path) -> tuple[Tensors, dict[str, Any]]:
    """Returns the tensors and the JSON files. T5 scales only a tied output, so our scales go into the weights."""
    model, tokenizer = seq2seq.config.model, seq2seq.tokenizer
    tensors, root = as_theirs(seq2seq.params, t5.links(model), model), model.d_model**0.5
    inputs, outputs = root**model.scale_embeddings, root**-model.scale_output
    scales = {key: model.key_size**-0.5 for key in tensors if key.endswith(".q.weight") and model.scale_attention}
    scales["shared.weight"] = inputs
    scales["decoder.final_layer_norm.weight"] = outputs * (root / inputs if model.tie_output else 1)
    tensors |= {key: tensors[key] * scale for key, scale in scales.items()}

    pad_id = tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id
    ids = {"pad_token_id": pad_id, "eos_token_id": tokenizer.eos_id, "decoder_start_token_id": model.start_id}
    architecture = {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "vocab_size": tokenizer.vocab_size,
        **{key: getattr(model, key) for key in ("d_model", "d_ff", "num_heads")},
        "d_kv": model.key_size,
        "num_layers": model.encoder_layers,
        "num_decoder_layers": model.decoder_layers,
        "dropout_rate": model.dropout,
        "layer_norm_epsilon": model.norm_epsilon,
        "relative_attention_num_buckets": model.relative_buckets,
        "relative_attention_max_distance": model.relative_distance,
        "feed_forward_proj": _ACTIVATIONS.get(model.activation, model.activation),
        "tie_word_embeddings": model.tie_output,
    }
    special = {"unk_token": tokenizer.unk_id, "eos_token": tokenizer.eos_id, "pad_token": pad_id}
    _in_their_library(tokenizer, list(special.values())).save(str(folder / JSON))
    return tensors, {
        "config.json": architecture | ids,
        "generation_config.json": as_generation(seq2seq.config.decode, has_forced_eos=False) | ids,
        "tokenizer_config.json": {  # T5's own class would take any vocabulary for a unigram model without bytes
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **{name: tokenizer.pieces[index] for name, index in special.items()},
        },
    }


def _in_their_library(tokenizer: Tokenizer, special_ids: list[int]) -> Any:
    """Returns a tokenizer of the `tokenizers` library that does what our SentencePiece model does."""
    lib, pieces = tokenizers_library(), list(tokenizer.pieces)
    proto = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.files[SOURCE])  # type: ignore[attr-defined]
    rules, trainer, scores = proto.normalizer_spec, proto.trainer_spec, [piece.score for piece in proto.pieces]
    for index in tokenizer.sentinels:
        pieces[index] = pieces[index].lstrip("▁")
    if trainer.model_type == trainer.UNIGRAM:
        model = lib.models.Unigram(list(zip(pieces, scores, strict=True)), tokenizer.unk_id, trainer.byte_fallback)
    else:  # any two pieces that spell a third are joined, the best first
        ids = {piece: index for index, piece in enumerate(pieces)}
        best_first = sorted(pieces, key=lambda piece: -scores[ids[piece]])
        merges = [(x[:at], x[at:]) for x in best_first for at in range(1, len(x)) if x[:at] in ids and x[at:] in ids]
        model = lib.models.BPE(ids, merges, unk_token=pieces[tokenizer.unk_id], byte_fallback=trainer.byte_fallback)

    theirs, start = lib.Tokenizer(model), "first" if rules.add_dummy_prefix else "never"
    steps = [lib.normalizers.NFC()]
    steps += [lib.normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    steps += [lib.normalizers.Replace(lib.Regex(" +"), " ")] if rules.remove_extra_whitespaces else []
    theirs.normalizer = lib.normalizers.Sequence(steps)
    theirs.pre_tokenizer = lib.pre_tokenizers.Metaspace(prepend_scheme=start, split=False)
    steps = [lib.decoders.Replace("▁", " "), lib.decoders.ByteFallback(), lib.decoders.Fuse()]
    theirs.decoder = lib.decoders.Sequence([*steps, lib.decoders.Strip(" ", 1, 0)])
    whole = [*special_ids, *tokenizer.sentinels, *tokenizer.tags.values()]
    theirs.add_special_tokens([lib.AddedToken(pieces[index], lstrip=True, normalized=False) for index in whole])
    eos = pieces[tokenizer.eos_id]
    theirs.post_processor = lib.processors.TemplateProcessing(f"$A {eos}", special_tokens=[(eos, tokenizer.eos_id)])
    return theirs
