"""No corpus of a fine-tune stands under another direction's prompt, language token or tag."""

import shutil

import numpy as np
import pytest
import transformers

import attn_jax
from attn_jax.batches import training_data
from attn_jax.config.loading import with_values
from attn_jax.errors import UserError
from attn_jax.interop.opening import open_model
from attn_jax.training.plan.settings import settle
from tests.helpers import read_lines, write_lines
from tests.published import PREFIXES

FRENCH = [
    f"{who} {what} dans le jardin de la vieille maison."
    for who in ("Le chien", "Une femme", "Mon frère", "Notre voisine", "Le petit garçon")
    for what in ("se promène", "mange une pomme", "cherche ses clés", "attend depuis longtemps")
]


@pytest.fixture
def prepared(published, training_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sides = {"en": training_text[0][:20], "de": training_text[1][:20], "fr": FRENCH}
    write_lines(tmp_path / "t.tsv", map("\t".join, [sides, *zip(*sides.values(), strict=True)]))
    for language, lines in (sides | {"txt": FRENCH}).items():
        write_lines(tmp_path / f"t.{language}", lines)

    def prepare(parent, corpora, *words):
        given = f"train.init_from={published(parent)}", "data.source_lang=en", "data.target_lang=de", "data.hold_out=0"
        return attn_jax.prepare_run(attn_jax.load_config("finetune", *given, f"data.train={corpora}", *words))

    return prepare


@pytest.mark.parametrize("parent", ["t5", "madlad", "m2m100", "nllb"])
@pytest.mark.parametrize("other", ["{path: t.tsv, target_column: 3}", "{source: t.en, target: t.txt}"])
def test_a_corpus_whose_text_alone_shows_another_direction_is_refused(prepared, parent, other):
    with pytest.raises(UserError, match=r"it goes from en to fr, but .* would be told en to de"):
        prepared(parent, f"[t.tsv, {other}]")


@pytest.mark.parametrize("other", ["{path: t.tsv, target_column: fr}", "{source: t.en, target: t.fr}"])
def test_a_column_or_a_suffix_gives_a_corpus_its_direction(prepared, other):
    data = prepared("t5", f"[t.tsv, {other}]")
    for ids, prefix in zip(data.tokens.source.lists(np.array([0, 20])), PREFIXES.values(), strict=True):
        assert ids[: len(start := data.tokenizer.encode_one(prefix))] == start


def test_a_suffix_that_only_looks_like_a_language_does_not(prepared, tmp_path):
    shutil.copy(tmp_path / "t.en", tmp_path / "t.mt")
    assert prepared("t5", "[t.tsv, {source: t.mt, target: t.de}]").config.data.tasks is None


def test_so_is_such_a_validation_set(prepared):
    with pytest.raises(UserError, match="reversed: it goes from de to en"):
        prepared("t5", "t.tsv", "data.valid={path: t, reverse: true}", "data.drop_overlap=false")


def test_the_advice_gives_the_corpus_its_own_prompt(prepared, published, tmp_path):
    data = prepared("t5", "{path: t.tsv, target_column: fr}", "data.target_lang=fr")
    theirs = transformers.AutoTokenizer.from_pretrained(published("t5"))
    expected = theirs(PREFIXES["fr"] + read_lines(tmp_path / "t.en")[0], add_special_tokens=False).input_ids
    assert data.tokens.source.lists(data.text.kept.nonzero()[0][:1]) == [expected]


@pytest.mark.parametrize(
    ("parent", "corpora", "words"),
    [
        ("t5", "[t, {path: t.tsv, source_column: 1, target_column: 2}]", ()),
        ("madlad", "[t, {path: t.tsv, source_column: fr}]", ()),  # which is not told the source's language
        ("t5_1_1", "[t, {path: t.tsv, reverse: true}]", ()),  # which is told nothing
        ("nllb", "[t, {source: t.en, target: t.txt}]", ("data.drop_wrong_language=false",)),
    ],
)
def test_corpora_that_the_model_is_told_nothing_wrong_of_are_taken(prepared, parent, corpora, words):
    assert prepared(parent, corpora, *words).text.kept[20:].all()


def test_a_marian_tag_must_name_the_targets_language(prepared, published, tmp_path):
    tokenizer = open_model(published("t5_1_1")).tokenizer
    tokenizer.tags = {">>deu<<": 5, ">>fra<<": 6}

    def prepare(tag):
        corpora = f"data.train=[{{path: t, tag: deu}}, {{path: t.tsv, target_column: fr, tag: {tag}}}]"
        config = attn_jax.load_config("base", "data.source_lang=en", "data.target_lang=de", corpora)
        return training_data.prepare(config, tokenizer)

    with pytest.raises(UserError, match=r"its targets are in fr\. Give it tag: fra"):
        prepare("deu")
    assert prepare("fra").tokens.source.parts[1][0] == 6


def test_a_reversed_validation_set_needs_its_tag(tiny_words, corpus):
    train = f"data.train={{path: {corpus}/train, tag: de}}"
    config = attn_jax.load_config("base", *tiny_words, train, f"data.valid={{path: {corpus}/valid, reverse: true}}")
    with pytest.raises(UserError, match=r"would be translated into de\. Give it tag: en"):
        attn_jax.prepare_run(config)


def test_a_run_that_began_with_such_a_corpus_resumes(published, corpus, tmp_path, monkeypatch):
    words = f"train.init_from={published('t5')}", "data.source_lang=en", "data.target_lang=de", "data.hold_out=0"
    words += (f"data.train=[{corpus}/valid, {{path: {corpus}/test, reverse: true}}]",)
    words += "train.batch_tokens=256", "data.max_length=64", "train.log_every=1"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(training_data, "check_directions", lambda *_: None)
        earlier_release.setattr(
            training_data, "with_tasks", lambda config, *_: with_values(config, {"data.tasks": None})
        )
        attn_jax.train("finetune", *words, "train.steps=1", run=tmp_path)
    assert attn_jax.train("finetune", *words, "train.steps=2", run=tmp_path).curve("loss")[0].tolist() == [1, 2]


@pytest.mark.parametrize("words", [["data.hold_out=0"], []], ids=["by the settings", "too few pairs"])
def test_a_presets_patience_gives_way_where_there_is_no_validation(finished_run, tmp_path, words):
    table = write_lines(tmp_path / "new.tsv", ["A cat.\tEine Katze.", "A cow.\tEine Kuh."])
    words = "finetune", f"train.init_from={finished_run}", f"data.train={table}", "train.batch_tokens=256", *words
    for steps in (1, 2):  # the second resumes
        history = attn_jax.train(*words, f"train.steps={steps}", "train.log_every=1", run=tmp_path / "run")
    assert history.curve("loss")[0].tolist() == [1, 2]
    with pytest.raises(UserError, match=r"train\.patience needs a validation set"):
        attn_jax.train(*words, "train.patience=2", run=tmp_path / "other")


@pytest.mark.parametrize(("key", "value"), [("patience", "3"), ("test_at_end", "true"), ("subword_dropout", "0.1")])
def test_what_cannot_apply_is_refused_before_any_reading_if_it_was_typed(published, changed_presets, key, value):
    words = "finetune", f"train.init_from={published('t5')}", "data.train=absent.tsv", "data.hold_out=0"
    with pytest.raises(UserError, match=f"^train.{key} "):
        attn_jax.train(*words, f"train.{key}={value}")
    changed_presets("finetune", {"patience: 5": f"{key}: {value}"})
    assert not getattr(settle(attn_jax.load_config(*words)).config.train, key)
