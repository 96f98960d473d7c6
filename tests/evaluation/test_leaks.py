"""No model is tested on what it, or a model that it started from, has trained on."""

import json
import shutil

import pytest

import attn_jax
from attn_jax.batches.training_data import prepare
from attn_jax.corpus import synthetic
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.trained_on import past_of
from tests.helpers import TINY, read_lines, write_lines

ALL = zip(synthetic.sentences("train", "en"), synthetic.sentences("train", "de"), strict=True)
PAIRS = list({source: target for source, target in ALL if "," not in target and len(source) < 36}.items())[:900]


def table(path, pairs):
    return write_lines(path, ["en\tde", *map("\t".join, pairs)])


def trained_and_held_out(*words, parent=None):
    text = prepare(attn_jax.load_config("base", *TINY, *words), past=parent and past_of(parent)).text
    held = text.held_out_pairs() if text.held_out else {}
    return set(text.pairs(text.kept)), {pair for pairs in held.values() for pair in pairs}


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    """Two runs on the first 600 pairs, with one tokenizer and different held-out sets."""
    folder = tmp_path_factory.mktemp("parents")
    words = "base", *TINY, f"data.train={table(folder / 'a.tsv', PAIRS[:600])}", "train.steps=1"
    attn_jax.train(*words, run=folder / "first")
    attn_jax.train(*words, "data.seed=1", f"tokenizer.model={folder / 'first/tokenizer.model'}", run=folder / "second")
    return folder / "first", folder / "second"


def trained_by(run):
    held = RunFolder(run).read_held_out("valid") + RunFolder(run).read_held_out("test")
    return set(PAIRS[:600]) - set(held)


def as_the_last_release_left_it(run, copy):
    shutil.copytree(run, copy)
    for record in copy.rglob("trained_on.npy"):
        record.unlink()
    return copy


@pytest.mark.parametrize("preset", ["base", "small", "multi30k"])
def test_new_runs_drop_test_and_validation_sentences_and_untranslated_rows(preset, tmp_path):
    leaks = [PAIRS[100], (PAIRS[101][0].upper(), "Anders."), ("Otherwise.", PAIRS[102][1])]
    copies = [(source, source) for source, _ in PAIRS[200:300]]
    sets = {"train": PAIRS[:100] + leaks + copies, "valid": PAIRS[100:101], "test": PAIRS[101:103]}
    words = [f"data.{split}={table(tmp_path / f'{split}.tsv', pairs)}" for split, pairs in sets.items()]
    text = prepare(attn_jax.load_config(preset, *words, "data.source_lang=en", "data.target_lang=de")).text
    assert list(text.pairs(text.kept)) == PAIRS[:100]
    assert "dropped: 100 with a copy of the source" in str(list(text.report()))


@pytest.mark.parametrize("preset", ["wmt14_ende_base", "wmt14_enfr_big", "table3_base"])
def test_the_papers_presets_keep_all_pairs(preset):
    data = attn_jax.load_config(preset).data
    assert (data.drop_overlap, data.drop_copies, data.drop_wrong_language) == (False, False, False)


@pytest.mark.parametrize("split", ["train", "valid", "test"])
def test_sides_that_are_surely_swapped_are_refused(cli, tiny_words, split, tmp_path):
    swapped = table(tmp_path / "a.tsv", [pair[::-1] for pair in PAIRS[:100]] + [(x, x) for x, _ in PAIRS[100:200]])
    status, _, log = cli("train", "small", *tiny_words, f"data.{split}={swapped}")
    assert (status, "a.tsv: its sides are swapped" in log, (tmp_path / "runs").exists()) == (2, True, False)


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.parametrize("kind", ["run", "its model", "older copied model", "older run", "older run's model"])
def test_a_grown_corpus_holds_out_nothing_that_the_parent_trained_on(parents, kind, seed, tmp_path):
    parent = parents[0]
    if kind == "its model":
        parent /= "model"
    elif kind == "older copied model":  # format 2 had the record in it
        parent = shutil.copytree(parent / "model", tmp_path / "copy")
        shutil.copy(parents[0] / "trained_on.npy", parent)
    elif kind != "run":
        parent = as_the_last_release_left_it(parent, tmp_path / "old") / ("model" if "model" in kind else "")
    words = f"data.train={table(tmp_path / 'grown.tsv', PAIRS[::-1])}", f"data.seed={seed}"
    trained, held = trained_and_held_out(*words, parent=parent)
    assert len(held) > 20
    assert not held & (trained_by(parents[0]) | trained)
    assert len(trained & set(PAIRS[600:])) > 240


def test_a_model_that_is_handed_on_says_nothing_of_its_training_text(cli, parents, tmp_path):
    assert cli("save", parents[0], "--output", "kept")[0] == 0
    for model in (parents[0] / "model", tmp_path / "kept"):
        assert {file.name for file in model.iterdir()} == {"model.json", "weights.npz", "tokenizer.model"}
    words = *TINY, "train.steps=1", "train.init_from=kept", f"data.train={table(tmp_path / 'a.tsv', PAIRS)}"
    assert "warning: kept does not record what it trained on" in cli("train", "base", *words, "--run", "child")[2]


def test_on_the_same_corpus_a_fine_tune_keeps_its_parents_sets_whatever_drew_them(parents, tmp_path):
    _, held = trained_and_held_out(f"data.train={table(tmp_path / 'same.tsv', PAIRS[:600])}", parent=parents[1])
    assert held == set(PAIRS[:600]) - trained_by(parents[1])


def test_an_older_run_without_held_out_sets_is_known_by_the_start_of_its_grown_file(parents, tmp_path):
    old, grown = as_the_last_release_left_it(parents[0], tmp_path / "old"), table(tmp_path / "a.tsv", PAIRS)
    record = json.loads((old / "run.json").read_text())
    record["settings"]["data"] |= {"train": str(grown), "hold_out": 0}
    (old / "run.json").write_text(json.dumps(record))
    _, held = trained_and_held_out(f"data.train={grown}", parent=old)
    assert set() < held < set(PAIRS[600:])


def test_a_fine_tune_hands_its_parents_past_on_and_refuses_a_test_set_from_it(cli, parents, tmp_path):
    words = "train", "base", *TINY, "train.steps=1", f"train.init_from={parents[0]}"
    words += (f"data.train={table(tmp_path / 'new.tsv', PAIRS[600:])}",)
    assert cli(*words, "--run", "child")[0] == 0
    _, held = trained_and_held_out(
        f"data.train={table(tmp_path / 'all.tsv', PAIRS)}", "data.seed=7", parent="child/model"
    )
    assert not held & trained_by(parents[0])

    status, _, log = cli(*words, f"data.test={table(tmp_path / 'seen.tsv', PAIRS[:50])}", "--run", "other")
    assert (status, "of the 50 sources in" in log) == (2, True)


@pytest.mark.parametrize("is_older", [False, True])
def test_compare_and_ensembles_refuse_a_set_that_one_model_trained_on(cli, parents, is_older, tmp_path):
    first, second = parents[0], as_the_last_release_left_it(parents[1], tmp_path / "old") if is_older else parents[1]
    sources, references = (read_lines(first / f"test.{side}") for side in ("en", "de"))
    count = len(set(zip(sources, references, strict=True)) & trained_by(second))
    files = "--source", first / "test.en", "--reference", first / "test.de"
    for words in (
        ["compare", first, second],
        ["eval", first, "--ensemble", second],
        ["compare", second / "model", first, *files],
    ):
        status, _, log = cli(*words)
        assert (status, f"trained on {count} of the {len(sources)} sources" in log) == (2, True), log
    with pytest.raises(attn_jax.UserError, match="trained on"):
        attn_jax.evaluate(attn_jax.load([first, second]), sources, references)

    unseen = table(tmp_path / "unseen.tsv", PAIRS[600:604])
    assert cli("compare", first, second, "--source", unseen, "--reference", unseen)[0] == 0
    assert is_older or "flatters its scores" in cli("eval", second, *files)[2]
