"""Each published family, judged by transformers on a tiny model that it made."""

import json
import shutil

import ctranslate2
import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import attn_jax
from attn_jax.errors import UserError
from attn_jax.interop.opening import open_model
from attn_jax.text.framing import matching
from tests.helpers import write_lines
from tests.published import KINDS, change_json

QUICK = ("t5", "bart", "nllb")
ALL = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in KINDS]
CTRANSLATE2, SHORT = "runtime.engine=ctranslate2", ("decode.max_length=12", "decode.batch_tokens=2048")


class Theirs:
    """The model in transformers, asked for English to German."""

    def __init__(self, folder, name):
        self.kind, self.tokenizer = KINDS[name], transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()

    def batch(self, sources, targets=None):
        sources = [self.kind.prefix + line for line in sources]
        return self.tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")

    def translate(self, sources, **search):
        if self.kind.forced:
            search["forced_bos_token_id"] = self.tokenizer.convert_tokens_to_ids(self.kind.forced)
        written = self.model.generate(**self.batch(sources), **search, forced_eos_token_id=None, max_length=13)
        return self.texts(written)

    def texts(self, ids):
        return [x.removeprefix("__de__").strip() for x in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]


def load(folder, name, *words):
    return attn_jax.load(folder, *SHORT, *words, **KINDS[name].languages)


@pytest.mark.parametrize("name", ALL)
def test_ids_and_logits_are_those_of_transformers(published, text, name):
    ours, theirs = load(published(name), name), Theirs(published(name), name)
    sources, targets = [*text[0], "Two  spaces, a ☃ and 12 more."], [*text[1], " ".join(text[1][:3])]
    batch, pad_id = theirs.batch(sources, targets), theirs.tokenizer.pad_token_id
    rows = [batch[key].numpy().astype(np.int32) for key in ("input_ids", "labels")]
    for role, lines, padded in zip(("source", "target"), (sources, targets), rows, strict=True):
        found = [[*ids, ours.tokenizer.eos_id] for ids in ours.tokenizer.encode(lines, role)]
        assert found == [row[row != pad_id].tolist() for row in padded]
    segments = [(row != pad_id).astype(np.int32) for row in rows]
    logits = jax.jit(ours.model.apply)({"params": jax.device_get(ours.params)}, *rows, *segments)
    expected, real = theirs.model(**batch).logits.detach().numpy(), rows[1] != pad_id
    np.testing.assert_allclose(np.asarray(logits)[real], expected[real], atol=1e-3)


@pytest.mark.parametrize("name", ALL)
def test_both_engines_write_and_score_what_transformers_does(published, text, name):
    theirs = Theirs(published(name), name)
    expected, batch = theirs.translate(text[0], num_beams=1), theirs.batch(*text)
    assert len(set(expected)) > 1
    log_probs = theirs.model(**batch).logits.log_softmax(-1).gather(2, batch["labels"][..., None])[..., 0]
    totals = torch.where(batch["labels"] == theirs.tokenizer.pad_token_id, 0, log_probs).sum(1).tolist()
    for engine in ("runtime.engine=jax", CTRANSLATE2):
        ours = load(published(name), name, engine)
        assert ours.translate(text[0], beam_size=1, split_sentences=False) == expected, engine
        assert [pair.log_probability for pair in ours.score(*text)] == pytest.approx(totals, rel=1e-3), engine


def test_a_models_own_generation_settings_are_the_defaults(published, text):
    theirs, ours = Theirs(published("bart"), "bart"), attn_jax.load(published("bart"))
    decode = ours.config.decode
    assert (decode.beam_size, decode.no_repeat_ngram, decode.min_length, decode.max_length) == (4, 2, 8, 12)
    expected = theirs.texts(theirs.model.generate(**theirs.batch(text[0])))
    assert ours.translate(text[0]) == expected
    assert expected != theirs.translate(text[0], min_length=0, no_repeat_ngram_size=0)


def test_a_prompt_goes_to_the_model_as_it_stands(published):
    prompt = "The DOG sees <b>the</b> child. The child reads {name}."
    theirs = Theirs(published("t5"), "t5_1_1")  # which adds no prefix
    assert [attn_jax.load(published("t5"), *SHORT, CTRANSLATE2).translate(prompt)] == theirs.translate([prompt])


@pytest.mark.parametrize("name", ALL)
def test_both_exports_are_the_same_model(cli, published, text, tmp_path, name):
    original = Theirs(published(name), name)
    assert cli("import", published(name), "--output", "model")[0] == 0
    for kind in ("huggingface", "ctranslate2"):
        assert cli("export", "model", "--format", kind, "--output", kind)[0] == 0
    exported, batch = Theirs(tmp_path / "huggingface", name), original.batch(*text)
    assert type(exported.model) is type(original.model)
    assert exported.batch(*text)["labels"].tolist() == batch["labels"].tolist()
    torch.testing.assert_close(exported.model(**batch).logits, original.model(**batch).logits, atol=0, rtol=0)

    ids = original.tokenizer([KINDS[name].prefix + line for line in text[0]])["input_ids"]
    forced = [[KINDS[name].forced or "<s>"]] * len(ids) if name in ("bart", "m2m100", "nllb") else None
    results = ctranslate2.Translator("ctranslate2").translate_batch(
        list(map(original.tokenizer.convert_ids_to_tokens, ids)), forced, beam_size=1, max_decoding_length=12
    )
    found = [original.tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
    expected = original.translate(text[0], num_beams=1, min_length=0, no_repeat_ngram_size=0)
    assert original.texts(found) == expected


def test_shards_and_other_names_of_the_embedding_give_the_same_weights(published, tmp_path):
    sharded = shutil.copytree(published("t5"), tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    Theirs(published("t5"), "t5").model.save_pretrained(sharded, max_shard_size="20KB")
    assert len(list(sharded.glob("model-*.safetensors"))) > 2
    renamed = shutil.copytree(published("t5"), tmp_path / "renamed")  # as MADLAD has it
    tensors = safetensors.numpy.load_file(renamed / "model.safetensors")
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    safetensors.numpy.save_file(tensors, renamed / "model.safetensors")
    for folder in (sharded, renamed):
        np.testing.assert_equal(open_model(folder).params, open_model(published("t5")).params)

    next(sharded.glob("model-*.safetensors")).unlink()
    with pytest.raises(UserError, match=r"safetensors is missing"):
        open_model(sharded)
    change_json(sharded / "model.safetensors.index.json", weight_map={"shared.weight": "../renamed/model.safetensors"})
    with pytest.raises(UserError, match="names files in another folder"):
        open_model(sharded)


def test_older_tokenizer_files_give_the_same_ids(published, text, tmp_path):
    t5, bart = (shutil.copytree(published(name), tmp_path / name) for name in ("t5", "bart"))
    model = json.loads((bart / "tokenizer.json").read_text())["model"]
    (bart / "vocab.json").write_text(json.dumps(model["vocab"]))
    (bart / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in model["merges"]), encoding="utf-8")
    for folder in (t5, bart):
        expected = open_model(folder).tokenizer.encode(text[1])
        (folder / "tokenizer.json").unlink()
        tokenizer = open_model(folder).tokenizer
        assert tokenizer.encode(text[1]) == expected
        assert [tokenizer.decode([*ids, tokenizer.eos_id]) for ids in expected] == text[1]


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("t5", "--target-lang es", "does not translate into es. It translates en to de, en to fr."),
        ("t5", "--source-lang de --target-lang en", "does not translate from de into en. It translates en to de"),
        ("bart", "--target-lang de", "It names no languages, so leave them out."),
        ("nllb", "", "Give --source-lang and --target-lang"),
        ("nllb", "--target-lang de", "Give --source-lang too."),
        ("nllb", "--source-lang en --target-lang tlh", "Its languages are ace_Arab, "),
    ],
)
def test_a_direction_that_a_model_lacks_is_refused_with_those_that_it_has(cli, published, name, words, message):
    status, out, log = cli("translate", published(name), *words.split(), stdin=b"A dog.\n")
    assert (status, out, message in log) == (2, "", True), log


def test_a_model_of_our_own_has_its_one_direction(cli, finished_run):
    assert cli("translate", finished_run, "--target-lang", "de-AT", stdin=b"A dog.\n")[0] == 0
    assert "It translates en to de." in cli("translate", finished_run, "--target-lang", "fr", stdin=b"A dog.\n")[2]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("de", "deu_Latn"), ("DE-at", "deu_Latn"), ("zh", "zho_Hans"), ("zh-TW", "zho_Hant"), ("fr", None)],
)
def test_a_language_is_found_by_any_of_its_codes(wanted, expected):
    assert matching(wanted, ["zho_Hant", "zho_Hans", "deu_Latn", "eng_Latn"]) == expected


def test_one_translator_takes_each_direction(published, text):
    ours = attn_jax.load(published("t5"), *SHORT, CTRANSLATE2, target_lang="de")
    for code, language in (("de", "German"), ("fr", "French"), (None, "German")):
        prompts = [f"translate English to {language}: {line}" for line in text[0]]
        assert ours.score(*text, target_lang=code) == ours.score(prompts, text[1], plain=True)
    assert ours.score(*text, target_lang="fr") != ours.score(*text)


def test_the_other_commands_take_a_published_model(cli, published, text, tmp_path):
    for name, lines in zip(("t.en", "t.de"), text, strict=True):
        write_lines(tmp_path / name, lines)
    model = published("t5"), "--target-lang", "de", *SHORT
    status, out, log = cli("eval", *model, CTRANSLATE2, "--source", "t.en", "--reference", "t.de", "--json", "s.json")
    assert status == 0, log
    expected = attn_jax.evaluate(load(published("t5"), "t5", CTRANSLATE2), *text)
    assert json.loads((tmp_path / "s.json").read_text())["chrf"] == pytest.approx(expected.chrf)
    status, out, log = cli("rescore", *model, "--source", "t.en", "--target", "t.de")
    assert (status, len(out.splitlines())) == (0, len(text[0])), log


@pytest.mark.parametrize("name", ["t5", pytest.param("nllb", marks=pytest.mark.slow)])
def test_attention_maps_are_those_of_transformers(published, text, name):
    theirs, pair = Theirs(published(name), name), (text[0][0], text[1][0])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(published(name), attn_implementation="eager").eval()
    expected = model(**theirs.batch([pair[0]], [pair[1]]), output_attentions=True)
    maps = attn_jax.attention_maps(load(published(name), name), *pair)
    for ours, own in ((maps.encoder, "encoder"), (maps.decoder, "decoder"), (maps.cross, "cross")):
        np.testing.assert_allclose(ours, torch.cat(expected[f"{own}_attentions"]).detach().numpy(), atol=1e-4)


@pytest.mark.parametrize("name", ["t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_packing_and_the_cache_change_nothing(published, name):
    attn_jax.check_model(open_model(published(name)).model)


def test_the_attention_command_takes_a_direction(cli, published, tmp_path):
    status, _, log = cli(
        "attention", published("t5"), "--source", "A dog.", "--target-lang", "fr", *SHORT, "--output", "a.html"
    )
    assert (status, (tmp_path / "a.html").exists()) == (0, True), log


@pytest.mark.parametrize("name", ["t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_states_and_embeddings_are_those_of_transformers(published, text, name):
    ours, theirs = load(published(name), name), Theirs(published(name), name)
    sources, targets = [*text[0][:2], " ".join(text[0][:6])], text[1][:3]
    for source, target, states, vector in zip(
        sources, targets, ours.states(sources, targets), ours.embed(sources), strict=True
    ):
        expected = theirs.model(**theirs.batch([source], [target]), output_hidden_states=True)
        for found, stack in ((states.encoder, "encoder"), (states.decoder, "decoder")):
            np.testing.assert_allclose(found, torch.cat(expected[f"{stack}_hidden_states"]).detach(), atol=1e-3)
        np.testing.assert_allclose(vector, expected.encoder_last_hidden_state[0].mean(0).detach(), atol=1e-4)
        assert (len(states.source_tokens), states.target_tokens[-1]) == (states.encoder.shape[1], "</s>")
    assert (ours.embed("A dog.").shape, ours.embed([]).shape, ours.states("A dog.")[0].decoder) == (
        (32,),
        (0, 32),
        None,
    )
