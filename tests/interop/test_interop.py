"""Models in and out, judged by transformers and CTranslate2."""

import dataclasses
import json
import os
import re
import shutil
import sys

import ctranslate2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import torch
import transformers

import attn_jax
from attn_jax.config.loading import PRESETS, load_config
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.transformer import Transformer
from attn_jax.errors import UserError
from attn_jax.interop.exporting import check_expressible
from attn_jax.interop.opening import open_model
from attn_jax.storage.saved_model import write_model
from attn_jax.storage.weights import read_any
from tests.helpers import ROOT, read_lines, read_metrics, write_lines
from tests.published import sentencepiece_model

GREEDY = (
    "decode.beam_size=1",
    "decode.max_length=12",
    "decode.extra_length=50",
    "decode.split_sentences=false",
    "decode.needs_tag=false",
)
# What the published OPUS-MT models set, apart from their sizes.
OPUS_MT = {"activation_function": "swish", "scale_embedding": True, "eos_token_id": 0, "forced_eos_token_id": 0}


def make_marian(folder, files, vocab_size, steps, **settings):
    """A model that transformers builds, trains and saves, with a unigram model a side and a vocab.json of both."""
    pieces = {">>de<<", ">>fr<<"}
    for side, lines in zip(("source", "target"), files, strict=True):
        model = sentencepiece_model(folder / f"{side}.spm", lines, vocab_size=vocab_size)
        pieces |= set(map(model.id_to_piece, range(3, model.vocab_size())))
    vocabulary = {piece: index for index, piece in enumerate(["</s>", "<unk>", *sorted(pieces), "<pad>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    paths = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    tokenizer = transformers.MarianTokenizer(*paths, source_lang="en", target_lang="de")

    torch.manual_seed(0)
    sizes = {
        f"{x}_{k}": v
        for x in ("encoder", "decoder")
        for k, v in {"layers": 1, "ffn_dim": 48, "attention_heads": 2}.items()
    }
    ids = dict.fromkeys(("pad_token_id", "decoder_start_token_id"), len(vocabulary) - 1)
    config = transformers.MarianConfig(
        vocab_size=len(vocabulary), d_model=32, init_std=0.1, **sizes, **ids, **OPUS_MT | settings
    )
    model = transformers.MarianMTModel(config)
    model.final_logits_bias.normal_(0, 0.1)
    batch = tokenizer(files[0][:64], text_target=files[1][:64], padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.generation_config.update(num_beams=6, bad_words_ids=[[tokenizer.pad_token_id]], forced_eos_token_id=None)
    tokenizer.save_pretrained(folder)
    return model.eval()


def assert_same_model(ours, folder, text, *, greedy=True):
    """Token ids, logits and greedy translations. The padding token's own logit means nothing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    assert_same_ids(ours, tokenizer, text)
    batch = tokenizer(text[0], text_target=text[1], padding=True, return_tensors="pt")
    rows = [jnp.asarray(batch[name].numpy(), jnp.int32) for name in ("input_ids", "labels")]
    segments = [(row != tokenizer.pad_token_id).astype(jnp.int32) for row in rows]
    found = jax.jit(ours.model.apply)(
        {"params": jax.device_get(ours.params)}, *(row * s for row, s in zip(rows, segments, strict=True)), *segments
    )
    real, words = np.asarray(segments[1], bool), len(tokenizer) - 1
    np.testing.assert_allclose(
        np.asarray(found)[real, :words], model(**batch).logits.detach().numpy()[real, :words], atol=1e-4
    )
    if greedy:
        del batch["labels"]
        generated = model.generate(**batch, num_beams=1, max_length=13, min_length=2)
        assert tokenizer.batch_decode(generated, skip_special_tokens=True) == ours.translate(text[0])


def assert_same_ids(ours, tokenizer, text):
    batch = tokenizer(text[0], text_target=text[1])
    for role, lines, theirs in zip(("source", "target"), text, (batch["input_ids"], batch["labels"]), strict=True):
        assert [[*ids, ours.tokenizer.eos_id] for ids in ours.tokenizer.encode(lines, role)] == theirs


def ctranslate2_greedy(folder, sources):
    source, target = (sentencepiece.SentencePieceProcessor(str(folder / f"{x}.spm")) for x in ("source", "target"))
    found = ctranslate2.Translator(str(folder)).translate_batch(
        source.encode(sources, out_type=str), beam_size=1, max_decoding_length=12
    )
    return [target.decode(result.hypotheses[0]).replace("▁", " ").strip() for result in found]


def test_an_imported_model_is_the_same_model(cli, marian, text):
    assert cli("import", marian, "--output", "model")[0] == 0
    config = attn_jax.load("model").config
    assert (config.decode.beam_size, config.decode.length_penalty, config.decode.alpha) == (6, "length", 1.0)
    assert (config.model.start_id, config.data.target_lang) == (None, "de")
    sources = [f">>de<< {text[0][0]}", "Ｆull-width ☃ and\u00a0unknown", *text[0][2:]]
    ours = attn_jax.load("model", *GREEDY, "decode.keep_markup=false")  # or the snowman would be kept
    assert_same_model(ours, marian, (sources, text[1]))


def test_so_is_one_with_a_trained_start_token_unscaled_embeddings_and_a_bin_file(cli, training_text, text, tmp_path):
    model = make_marian(tmp_path, training_text, 150, steps=10, scale_embedding=False, activation_function="gelu")
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert cli("import", tmp_path, "--output", "model")[0] == 0
    ours = attn_jax.load("model", *GREEDY)
    assert ours.config.model.start_id == ours.tokenizer.pad_id
    assert_same_model(ours, tmp_path, text)
    for name in ("huggingface", "ctranslate2"):
        assert cli("export", "model", "--format", name, "--output", name)[0] == 0
    assert_same_model(ours, tmp_path / "huggingface", text)
    assert ctranslate2_greedy(tmp_path / "ctranslate2", text[0]) == ours.translate(text[0])


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_bin_file_needs_no_pytorch_and_its_stale_output_matrix_is_ignored(cli, marian, tmp_path, monkeypatch, as_zip):
    folder = shutil.copytree(marian, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = transformers.MarianMTModel.from_pretrained(marian).state_dict()
    tensors["lm_head.weight"] = torch.randn_like(tensors["lm_head.weight"])
    name = "model.encoder.layers.0.fc1.weight"
    tensors[name] = tensors[name].T.contiguous().T  # the same values, stored the other way round
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=as_zip)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"source_lang": "zho", "target_lang": "eng"}))

    monkeypatch.setitem(sys.modules, "torch", None)
    status, _, log = cli("import", folder, "--output", "model")
    assert status == 0, log
    ours = read_any("model")
    np.testing.assert_equal(ours.params, open_model(marian).params)
    assert (ours.config.data.source_lang, ours.config.data.target_lang) == ("zh", "en")


def test_a_vocabulary_that_lacks_one_sides_pieces_is_refused(cli, marian, tmp_path):
    folder = shutil.copytree(marian, tmp_path / "separate")
    source = sentencepiece.SentencePieceProcessor(str(folder / "source.spm"))
    ids = json.loads((folder / "vocab.json").read_text())
    ids = {x if source.piece_to_id(x) or x.startswith("<") else f"other{index}": index for x, index in ids.items()}
    (folder / "vocab.json").write_text(json.dumps(ids))
    status, _, log = cli("import", folder, "--output", "model")
    assert (status, "of the pieces in target.spm" in log) == (2, True), log


def test_exported_files_have_the_modes_that_the_umask_gives(cli, finished_run, tmp_path):
    earlier = os.umask(0o027)
    try:
        assert cli("export", finished_run, "--format", "huggingface", "--output", "out")[0] == 0
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}


def test_the_manuals_way_to_serve_keeps_a_tag_whole(cli, marian):
    cli("import", marian, "--output", "model")
    cli("export", "model", "--format", "ctranslate2", "--output", "served")
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    exec(code.replace('"A dog runs."', '">>de<< The child sees a dog."'), names := {})
    tokenizer = read_any("model").tokenizer
    assert names["pieces"] == [
        tokenizer.pieces[index] for index in tokenizer.encode([">>de<< The child sees a dog."])[0]
    ]
    assert names["pieces"][0] == ">>de<<"


def test_half_precision_needs_no_pytorch(marian, tmp_path, monkeypatch):
    tensors = safetensors.torch.load_file(marian / "model.safetensors")
    copy = shutil.copytree(marian, tmp_path / "copy")
    safetensors.torch.save_file({key: x.bfloat16() for key, x in tensors.items()}, copy / "model.safetensors")
    monkeypatch.setitem(sys.modules, "torch", None)
    half, whole = (open_model(name).params["embedding"] for name in (copy, marian))
    np.testing.assert_allclose(half, whole, rtol=2**-8)


@pytest.mark.slow
def test_an_imported_model_fine_tunes_improves_and_exports_again(cli, marian, corpus, text, training_text, tmp_path):
    cli("import", marian, "--output", "model")
    write_lines(tmp_path / "new.en", [*training_text[0], "The child sees ☃☃."])
    write_lines(tmp_path / "new.de", [*training_text[1], "Das Kind sieht."])
    words = "train.init_from=model data.train=new train.steps=30 train.batch_tokens=512 "
    words += "train.learning_rate=0.005 train.warmup_steps=3 train.valid_every=30 train.best_by=loss"
    command = "train", "finetune", *words.split(), f"data.valid={corpus / 'valid'}", "--run", "tuned"
    status, _, log = cli(*command)
    assert status == 0, log
    assert "of source tokens are unknown; the commonest lost characters are '☃' (2)" in log
    loss = read_metrics(tmp_path / "tuned", "valid_loss")
    assert loss[30] < loss[0] - 0.05

    shutil.rmtree(tmp_path / "model")
    assert cli(*command)[0] == 0  # a resume needs the original no more
    ours = attn_jax.load("tuned", *GREEDY)
    for name in ("huggingface", "ctranslate2"):
        assert cli("export", "tuned", "--format", name, "--output", name)[0] == 0
    assert_same_model(ours, tmp_path / "huggingface", text)
    assert ctranslate2_greedy(tmp_path / "ctranslate2", text[0]) == ours.translate(text[0])


def test_fine_tuning_that_does_harm_ends_with_the_weights_it_started_from(cli, finished_run, corpus):
    data = f"data.train={corpus / 'train'}", f"data.valid={corpus / 'valid'}", f"train.init_from={finished_run}"
    words = (
        "train.steps=2",
        "train.learning_rate=5",
        "train.warmup_steps=1",
        "train.best_by=loss",
        "train.batch_tokens=512",
    )
    assert cli("train", "finetune", *data, *words, "--run", "tuned")[0] == 0
    tuned, start = read_any("tuned"), read_any(finished_run)
    assert tuned.origin == "the best checkpoint (step 0)"
    np.testing.assert_equal(tuned.params, start.params)


def with_random_weights(finished_run, folder, **settings):
    saved, rng = read_any(finished_run), np.random.default_rng(0)
    config = dataclasses.replace(saved.config, model=dataclasses.replace(saved.config.model, **settings))
    shapes = param_shapes(Transformer(config.model, saved.tokenizer.vocab_size))
    params = jax.tree.map_with_path(
        lambda path, x: rng.normal(path[-1].key == "scale", 0.3, x.shape).astype("f"), shapes
    )
    params.get("output", params["embedding"])[:258] *= 0.01  # so that it writes words, not stray bytes
    write_model(folder, dataclasses.replace(saved, config=config, params=params))


@pytest.mark.parametrize(
    "settings", [None, {"norm": "pre", "activation": "gelu", "output_bias": True, "decoder_layers": 2}]
)
def test_an_export_is_the_same_model_in_both_formats_and_back(cli, finished_run, text, tmp_path, settings):
    if settings:
        with_random_weights(finished_run, tmp_path / "model", **settings)
    ours = attn_jax.load(model := "model" if settings else finished_run, *GREEDY)
    expected = ours.translate(text[0])
    for name in ("huggingface", "ctranslate2"):
        assert cli("export", model, "--format", name, "--output", name)[0] == 0
    assert_same_model(ours, tmp_path / "huggingface", text)
    assert ctranslate2_greedy(tmp_path / "ctranslate2", text[0]) == expected

    assert cli("import", "huggingface", "--output", "back")[0] == 0
    assert attn_jax.load("back", *GREEDY).translate(text[0]) == expected

    ctranslate2.converters.TransformersConverter("huggingface").convert("converted")
    pieces = [[*map(ours.tokenizer.pieces.__getitem__, ids), "</s>"] for ids in ours.tokenizer.encode(text[0])]
    found = ctranslate2.Translator("converted").translate_batch(pieces, beam_size=1, max_decoding_length=12)
    assert [ours.tokenizer.decode(list(map(ours.tokenizer.pieces.index, x.hypotheses[0]))) for x in found] == expected


def test_int8_is_smaller_and_nearly_as_sure_of_the_references(cli, finished_run, text, tmp_path):
    tokenizer, scores = read_any(finished_run).tokenizer, {}
    pieces = [[[tokenizer.pieces[index] for index in ids] for ids in tokenizer.encode(side)] for side in text]
    for kind in ("float32", "int8"):
        cli("export", finished_run, "--format", "ctranslate2", "--quantization", kind, "--output", kind)
        scores[kind] = np.concatenate([x.log_probs for x in ctranslate2.Translator(kind).score_batch(*pieces)])
    assert 0 < np.abs(scores["int8"] - scores["float32"]).mean() < 0.05 * np.abs(scores["float32"]).mean()
    assert (tmp_path / "int8/model.bin").stat().st_size < (tmp_path / "float32/model.bin").stat().st_size


def test_what_a_format_cannot_express_is_refused_by_its_setting(cli, finished_run, text, tmp_path):
    with_random_weights(finished_run, tmp_path / "narrow", d_k=4)
    with_random_weights(finished_run, tmp_path / "learned", positions="learned")
    with_random_weights(finished_run, tmp_path / "normed", qk_norm=True)
    for model, name, message in (
        ("narrow", "ctranslate2", "model.d_k=4"),
        ("learned", "huggingface", "model.positions"),
        ("normed", "ctranslate2", "model.qk_norm=true"),
        ("normed", "huggingface", "model.qk_norm=true"),
    ):
        status, _, log = cli("export", model, "--format", name, "--output", "out")
        assert (status, f"{name} cannot express {message}" in log, (tmp_path / "out").exists()) == (2, True, False)
    assert cli("export", "learned", "--format", "ctranslate2", "--output", "out")[0] == 0
    assert ctranslate2_greedy(tmp_path / "out", text[0]) == attn_jax.load("learned", *GREEDY).translate(text[0])


TODAYS = {"positions": "rotary", "norm_type": "rms", "activation": "swiglu"}


@pytest.mark.parametrize(
    "settings",
    [
        TODAYS | {"norm": "pre"},
        pytest.param(TODAYS, marks=pytest.mark.slow),
        pytest.param({"scale_attention": False, "tie_output": False}, marks=pytest.mark.slow),
        pytest.param({"positions": "relative"}, marks=pytest.mark.slow),
    ],
)
def test_ctranslate2_runs_todays_transformer_as_we_do(cli, finished_run, text, tmp_path, settings):
    with_random_weights(finished_run, tmp_path / "model", **settings)
    assert cli("export", "model", "--format", "ctranslate2", "--output", "out")[0] == 0
    ours = attn_jax.load("model", *GREEDY)
    assert ctranslate2_greedy(tmp_path / "out", text[0]) == ours.translate(text[0])
    pieces = [[[ours.tokenizer.pieces[index] for index in ids] for ids in ours.tokenizer.encode(side)] for side in text]
    theirs = [sum(x.log_probs) for x in ctranslate2.Translator("out").score_batch(*pieces)]
    assert theirs == pytest.approx([x.log_probability for x in ours.score(*text)], rel=1e-4)


@pytest.mark.parametrize(("key", "value"), TODAYS.items())
def test_huggingface_refuses_todays_transformer_by_name(key, value):
    with pytest.raises(attn_jax.UserError, match=f"cannot express model.{key}={str(value).lower()}. Export to ctr"):
        check_expressible(attn_jax.Config(model=attn_jax.ModelConfig(**{key: value})), "huggingface")


def test_every_preset_but_table_3s_small_keys_can_be_exported():
    refused = []
    for preset in PRESETS.glob("*.yaml"):
        try:
            check_expressible(load_config(preset, "train.init_from=model"), "ctranslate2")
        except UserError:
            refused.append(preset.stem)
    assert sorted(refused) == ["table3_b_dk16", "table3_b_dk32"]


class Payload:
    def __reduce__(self):
        return print, ("this ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "has model_type=bert"),
        ({"share_encoder_decoder_embeddings": False}, "has share_encoder_decoder_embeddings=False"),
        ({"activation_function": "tanh"}, "has activation_function=tanh"),
        ({"decoder_layers": 2}, "lacks the tensor model.decoder.layers.1.self_attn.q_proj.weight"),
        ({"encoder_ffn_dim": 7, "decoder_ffn_dim": 7}, "model.encoder.layers.0.fc1.weight has the shape (48, 32)"),
        ({"vocab_size": 5, "decoder_start_token_id": 0}, "vocab.json does not fit vocab_size=5"),
        ("source.spm", "source.spm or target.spm is damaged"),
        ("model.safetensors", "model.safetensors is damaged"),
        ("pytorch_model.bin", "holds more than tensors"),
    ],
)
def test_any_other_model_is_refused_by_name(cli, marian, tmp_path, change, message):
    folder = shutil.copytree(marian, tmp_path / "other")
    if isinstance(change, dict):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    elif change.endswith("bin"):
        (folder / "model.safetensors").unlink()
        torch.save({"weight": Payload()}, folder / change)
    else:
        (folder / change).write_bytes(b"torn")
    status, out, log = cli("import", folder, "--output", "model")
    assert (status, out, message in log, (tmp_path / "model").exists()) == (2, "", True, False), log


def test_token_ids_agree_both_ways_on_all_of_newstest2014(cli, real_data, finished_run, tmp_path):
    news = {
        year: [read_lines(real_data / f"wmt/newstest{year}.{x}.gz") for x in ("en", "de")]
        for year in ("2013", "2014.en-de")
    }
    (folder := tmp_path / "marian").mkdir()
    make_marian(folder, news["2013"], 4000, steps=0).save_pretrained(folder)
    cli("import", folder, "--output", "model")
    cli("export", finished_run, "--format", "huggingface", "--output", "exported")
    for ours, theirs in (("model", folder), (finished_run, "exported")):
        assert_same_ids(attn_jax.load(ours), transformers.AutoTokenizer.from_pretrained(theirs), news["2014.en-de"])
