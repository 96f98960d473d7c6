"""Tiny models of each published family, which transformers builds, trains a little and saves."""

import json
from collections.abc import Callable
from typing import NamedTuple

import sentencepiece
import tokenizers
import torch
import transformers

torch.set_num_threads(1)  # on tiny models, its threads only wait for each other

PREFIXES = {"de": "translate English to German: ", "fr": "translate English to French: "}
T5_SIZES = {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 1}
T5_SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0}
BART_SIZES = {"d_model": 32, "max_position_embeddings": 256, "init_std": 0.1} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 1, "ffn_dim": 48, "attention_heads": 2}.items()
}


def sentencepiece_model(path, lines, **options):
    with path.open("wb") as file:
        options = {"vocab_size": 150, "hard_vocab_limit": False, "minloglevel": 2} | options
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    return sentencepiece.SentencePieceProcessor(str(path))


def t5_tokenizer(folder, lines, tags=()):
    lines, ids = [*lines, *list(PREFIXES.values()) * 9], {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece_model(folder / "spiece.model", lines, user_defined_symbols=list(tags), **ids)
    return transformers.T5Tokenizer.from_pretrained(folder, extra_ids=0 if tags else 4)


def t5(folder, lines):
    tokenizer = t5_tokenizer(folder, lines)
    search = {"num_beams": 4, "early_stopping": True, "max_length": 300}
    tasks = {f"translation_en_to_{code}": search | {"prefix": prefix} for code, prefix in PREFIXES.items()}
    config = transformers.T5Config(vocab_size=len(tokenizer) + 3, task_specific_params=tasks, **T5_SIZES)
    return tokenizer, transformers.T5ForConditionalGeneration(config)


def with_own_output(model_class, config):
    model = model_class(config)
    model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
    return model


def t5_1_1(folder, lines, tags=()):
    tokenizer = t5_tokenizer(folder, lines, tags)
    own = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_heads": 3, "d_kv": 8}
    config = transformers.T5Config(vocab_size=len(tokenizer), **T5_SIZES | own)
    return tokenizer, with_own_output(transformers.T5ForConditionalGeneration, config)


def madlad(folder, lines):
    return t5_1_1(folder, lines, ["<2de>", "<2fr>", "<2zh_Hant>"])


def mt5(folder, lines):
    tokenizer = t5_tokenizer(folder, lines)
    config = transformers.MT5Config(vocab_size=len(tokenizer), **T5_SIZES)
    return tokenizer, with_own_output(transformers.MT5ForConditionalGeneration, config)


def learned_bpe(trainer, lines, size):
    trainer.train_from_iterator(lines, size, show_progress=False, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
    model = json.loads(trainer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def bart(folder, lines):
    tokenizer = transformers.BartTokenizer(**learned_bpe(tokenizers.ByteLevelBPETokenizer(), lines, 400))
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=len(tokenizer), **BART_SIZES))
    model.final_logits_bias.normal_(0, 0.1)
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=2, min_length=9, max_length=14)
    model.generation_config.update(forced_bos_token_id=0, forced_eos_token_id=2, early_stopping=True)
    return tokenizer, model


def fairseq_model(vocab_size):
    config = transformers.M2M100Config(vocab_size=vocab_size, **BART_SIZES)
    config.encoder_layerdrop = config.decoder_layerdrop = 0.0
    return transformers.M2M100ForConditionalGeneration(config)


def m2m100(folder, lines):
    model = sentencepiece_model(folder / "sentencepiece.bpe.model", lines, model_type="bpe")
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(map(model.id_to_piece, range(3, model.vocab_size())))]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    files = str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model")
    tokenizer = transformers.M2M100Tokenizer(*files, src_lang="en", tgt_lang="de")
    return tokenizer, fairseq_model(len(pieces) + 108)  # its languages, and 8 unused rows


def nllb(folder, lines):
    pieces = learned_bpe(tokenizers.SentencePieceBPETokenizer(), lines, 150)
    tokenizer = transformers.NllbTokenizer(**pieces, src_lang="eng_Latn", tgt_lang="deu_Latn")
    return tokenizer, fairseq_model(len(tokenizer) + 2)


class Kind(NamedTuple):
    make: Callable
    languages: dict  # what asks attn-jax for English to German
    prefix: str = ""  # and what asks transformers
    forced: str | None = None


BOTH = {"source_lang": "en", "target_lang": "de"}
KINDS = {
    "t5": Kind(t5, {"target_lang": "de"}, PREFIXES["de"]),
    "t5_1_1": Kind(t5_1_1, {}),
    "mt5": Kind(mt5, {}),
    "madlad": Kind(madlad, {"target_lang": "de"}, "<2de> "),
    "bart": Kind(bart, {}),
    "m2m100": Kind(m2m100, BOTH, forced="__de__"),
    "nllb": Kind(nllb, BOTH, forced="deu_Latn"),
}


def save_tiny(name, folder, sources, targets, **saving):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    tokenizer, model = KINDS[name].make(folder, [*sources, *targets])
    sources = [KINDS[name].prefix + line for line in sources[:48]]
    batch = tokenizer(sources, text_target=targets[:48], padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    optimizer = torch.optim.Adam([weight for weight in model.eval().parameters() if weight.requires_grad], 0.01)
    for _ in range(25):  # enough to write words that depend on the source, and to end
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder, **saving)
    return folder


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
