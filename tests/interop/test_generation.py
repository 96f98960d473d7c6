"""A published model's generation settings are carried out as transformers does, or refused."""

import json
import shutil

import pytest
import transformers

import attn_jax
from attn_jax.translation.loading import engine_for
from tests.helpers import read_lines
from tests.interop.test_families import Theirs
from tests.published import KINDS, change_json

BEAMS = {"num_beams": 4, "max_length": 24}
SEARCHES = {
    "count": BEAMS | {"early_stopping": True},
    "estimate": BEAMS | {"early_stopping": False},
    "never": BEAMS | {"early_stopping": "never", "length_penalty": 2.0},
    "short beams": BEAMS | {"early_stopping": True, "length_penalty": 0.0},
    "long beams": BEAMS | {"early_stopping": True, "length_penalty": 2.0},
    "cut off": BEAMS | {"early_stopping": True, "max_length": 9},
    "closed": BEAMS | {"max_length": 10, "forced_eos_token_id": "EOS"},
    "limits": BEAMS | {"max_length": 14, "min_length": 10, "no_repeat_ngram_size": 2},
    "renormalised": BEAMS | {"min_new_tokens": 16, "no_repeat_ngram_size": 2, "renormalize_logits": True},
    "penalised beams": BEAMS | {"repetition_penalty": 5.0},
    "penalised": {"max_new_tokens": 20, "repetition_penalty": 5.0},
}
QUICK = {
    "t5": list(SEARCHES),
    "marian": ["limits", "penalised beams"],
    "nllb": ["count", "penalised"],
    "bart": ["closed"],
}


@pytest.fixture(scope="module")
def sources(corpus):
    return read_lines(corpus / "train.en")[100:132]


@pytest.fixture
def with_search(published, marian, tmp_path):
    """A copy of a tiny model, whose generation_config.json has its special ids and these settings alone."""

    def copy(name, **search):
        folder = shutil.copytree(marian if name == "marian" else published(name), tmp_path / name)
        own = json.loads((folder / "generation_config.json").read_text())
        own = {key: x for key, x in own.items() if key.endswith(("_id", "_ids")) and key != "forced_eos_token_id"}
        search = {key: own["eos_token_id"] if x == "EOS" else x for key, x in search.items()}
        (folder / "generation_config.json").write_text(json.dumps(own | search))
        return folder

    return copy


@pytest.mark.parametrize(
    ("name", "search"),
    [pytest.param(x, y, marks=() if y in QUICK[x] else pytest.mark.slow) for x in QUICK for y in SEARCHES],
)
def test_the_texts_are_those_of_transformers_in_whichever_engine_is_chosen(with_search, sources, name, search):
    folder = with_search(name, **SEARCHES[search])
    theirs = Theirs(folder, name if name in ("nllb", "bart") else "t5_1_1")  # which adds no prefix
    forced = {"forced_bos_token_id": theirs.tokenizer.convert_tokens_to_ids("deu_Latn")} if name == "nllb" else {}
    written = theirs.model.generate(**theirs.batch(sources), **forced, return_dict_in_generate=True, output_scores=True)
    expected = theirs.texts(written.sequences)
    for engine in {"jax", engine_for([folder], ["runtime.engine=auto"])}:
        ours = attn_jax.load(folder, f"runtime.engine={engine}", **KINDS[name].languages if forced else {})
        found = [best for [best] in ours.n_best(sources, 1, plain=True)]
        assert [best.text for best in found] == expected, engine
        if "sequences_scores" in written:
            assert [best.score for best in found] == pytest.approx(written.sequences_scores.tolist(), rel=2e-3), engine


def test_the_rules_for_stopping_differ_on_these_sources(published, sources):
    """Or the test above could not tell them apart."""
    theirs = Theirs(published("t5"), "t5_1_1")
    names = "count", "estimate", "never", "long beams"
    assert len({tuple(theirs.texts(theirs.model.generate(**theirs.batch(sources), **SEARCHES[x]))) for x in names}) == 4


@pytest.mark.parametrize(
    ("search", "engine"), [("count", "CTranslate2"), ("long beams", "devices"), ("never", "devices")]
)
def test_the_command_chooses_its_engine_by_the_models_own_search(cli, with_search, search, engine):
    status, _, log = cli("translate", with_search("t5", **SEARCHES[search]), stdin=b"A dog.\n")
    assert (status, engine in log, log.count("cannot do decode.alpha=2")) == (0, True, engine == "devices"), log


def test_a_direction_brings_its_own_search_to_the_choice(with_search):
    folder = with_search("t5")
    task = {"prefix": "translate English to German: ", "num_beams": 4, "repetition_penalty": 2.0}
    change_json(folder / "config.json", task_specific_params={"translation_en_to_de": task})
    assert engine_for([folder], ["runtime.engine=auto"]) == "ctranslate2"
    assert engine_for([folder], ["runtime.engine=auto"], is_directed=True) == "jax"
    settings = {"target_lang": "de", "max_length": 12}
    as_served, in_jax = attn_jax.load(folder, "runtime.engine=auto"), attn_jax.load(folder)
    assert as_served.n_best("A dog.", 2, **settings) == in_jax.n_best("A dog.", 2, **settings)


@pytest.mark.parametrize("name", ["t5", "bart", "nllb", "marian"])
@pytest.mark.parametrize(
    "search",
    [
        {"encoder_no_repeat_ngram_size": 3},
        {"bad_words_ids": [[7, 8]]},
        {"suppress_tokens": [7]},
        {"forced_bos_token_id": 7},
        {"eos_token_id": [1, 7]},
        {"typical_p": 0.5, "do_sample": True},
    ],
)
def test_a_setting_that_is_not_offered_is_refused_by_name(cli, with_search, name, search):
    status, out, log = cli("import", with_search(name, **search), "--output", "model")
    assert (status, out, f"generation_config.json has {next(iter(search))}=" in log) == (2, "", True), log


@pytest.mark.parametrize("search", [{"early_stopping": "false"}, {"early_stopping": "Never"}, {"max_length": "20"}])
def test_a_value_of_another_kind_is_not_guessed_at(cli, with_search, search):
    status, _, log = cli("translate", with_search("t5", **search))
    assert (status, f"generation_config.json: {next(iter(search))} should be" in log) == (2, True), log


def test_generation_config_json_stands_alone_as_in_transformers(with_search):
    folder = with_search("t5", max_length=20)
    change_json(folder / "config.json", num_beams=3)
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generation_config.num_beams in (None, 1)
    assert attn_jax.load(folder).config.decode.beam_size == 1
    (folder / "generation_config.json").unlink()
    assert attn_jax.load(folder).config.decode.beam_size == 3


def test_a_forced_language_is_the_default_target(with_search, published):
    french = transformers.AutoTokenizer.from_pretrained(published("nllb")).convert_tokens_to_ids("fra_Latn")
    ours = attn_jax.load(with_search("nllb", forced_bos_token_id=french), source_lang="en")
    assert ours.tokenizer.frame.target == (french,)


def test_an_export_has_the_same_search(cli, with_search):
    folder = with_search("t5", **SEARCHES["renormalised"] | SEARCHES["never"] | {"repetition_penalty": 1.5})
    assert cli("export", folder, "--format", "huggingface", "--output", "out")[0] == 0
    assert attn_jax.load("out").config.decode == attn_jax.load(folder).config.decode


def test_a_prompts_answer_is_flagged_like_a_translation(cli, with_search, tmp_path):
    folder = with_search("t5", max_length=60, min_length=60)
    status, _, log = cli("translate", folder, "--report", "r.jsonl", stdin="The child sees 出口 < 5.\n".encode())
    entry = json.loads((tmp_path / "r.jsonl").read_text(encoding="utf-8"))
    assert status == 0, log
    for reason in ("is cut off", "repeats itself", "cannot read '出口<5'"):
        assert reason in entry["reason"]
    assert "warning" not in cli("translate", folder, "decode.warn=false", stdin="出口\n".encode())[2]
