"""Tasks that are not translation: what training keeps, what it switches off, and what the commands then give."""

import json
import random
import re
from itertools import pairwise

import pytest

import attn_jax
from attn_jax.batches.training_data import prepare
from attn_jax.config.schema import DataConfig
from attn_jax.storage.weights import read_any
from attn_jax.training.plan.text_settings import contradicted_rules
from tests.helpers import TINY, read_lines, read_metrics, write_lines

WITHOUT_LANGUAGES = [word for word in TINY if "_lang=" not in word]
SUMS = [(f"{a}+{b}", str(a + b)) for a in range(10, 40) for b in range(10, 40)]


def table(path, pairs):
    return write_lines(path, ["source\ttarget", *map("\t".join, pairs)])


@pytest.fixture(scope="module")
def prose(corpus):
    return list(zip(read_lines(corpus / "train.en"), read_lines(corpus / "train.de"), strict=True))


@pytest.fixture
def tasks(prose):
    english = [source for source, _ in prose]
    return {
        "sums": SUMS,
        "dates": [(f"{day}-AUG-{year}", f"{year}-08-{day}") for day in range(10, 30) for year in range(1950, 1970)],
        "labels": [(line * 4, "yes" if "dog" in line else "no") for line in english],
        "spelling": [(line.replace("ee", "e"), line) for line in english],
    }


@pytest.mark.parametrize("languages", [(), ("xx", "yy"), ("src", "tgt"), ("en", "en"), ("en", "de")], ids="-".join)
@pytest.mark.parametrize("task", ["sums", "dates", "labels", "spelling"])
def test_training_gets_the_users_pairs_and_a_fair_sample_is_held_out(tasks, task, languages, tmp_path):
    pairs, codes = (
        tasks[task],
        (f"data.{key}_lang={x}" for key, x in zip(("source", "target"), languages, strict=False)),
    )
    config = attn_jax.load_config("small", f"data.train={table(tmp_path / 'a.tsv', pairs)}", *codes)
    data = attn_jax.prepare(config)
    assert (data.config.data.is_translation, data.config.decode.plain) == (False, True)

    trained, eos = [], data.tokenizer.eos_id
    for batch, cursor in data.batches():
        if cursor.epoch:
            break
        sides = batch.source[batch.source_segments > 0], batch.target[batch.target_segments > 0]
        ends = ([0, *(side == eos).nonzero()[0] + 1] for side in sides)
        texts = (
            [data.tokenizer.decode(side[a:b]) for a, b in pairwise(x)] for side, x in zip(sides, ends, strict=True)
        )
        trained += zip(*texts, strict=True)

    held = {source for source, _ in data.valid + data.test}
    assert len(data.valid) == len(data.test) == len(held) // 2 == len({source for source, _ in pairs}) // 20
    assert sorted(trained) == sorted(pair for pair in pairs if pair[0] not in held)
    if task == "spelling":
        assert any(source == target for source, target in data.valid + data.test)


def test_text_in_memory_is_not_augmented_either_and_its_model_is_saved_plain(tmp_path):
    config = attn_jax.load_config("small", *WITHOUT_LANGUAGES)
    data = attn_jax.prepare(config, SUMS)
    assert data.config.train.augment == 0
    model = attn_jax.Transformer(config.model, data.tokenizer.vocab_size)
    attn_jax.save(tmp_path, model, attn_jax.initial_state(model, config).weights, data.tokenizer, config)
    assert attn_jax.load(tmp_path).config.decode.plain


def test_translation_keeps_its_rules_and_what_the_user_sets_stays(prose, tmp_path):
    words = "small", f"data.train={table(tmp_path / 'a.tsv', prose)}"
    config = prepare(attn_jax.load_config(*words, "data.source_lang=en", "data.target_lang=de")).config
    assert (config.data.is_translation, config.decode.plain, config.train.augment) == (True, False, 0.2)
    config = prepare(attn_jax.load_config(*words, "data.max_ratio=3", "train.augment=0.1")).config
    assert (config.data.max_ratio, config.train.augment) == (3, 0.1)
    with pytest.raises(attn_jax.UserError, match=r"data\.target_lang is not set"):
        prepare(attn_jax.load_config(*words, "data.source_lang=en"))
    with pytest.raises(attn_jax.UserError, match=r"Add decode\.plain=false"):
        prepare(attn_jax.load_config(*words, "decode.keep_markup=true"))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("12+30", "42", ["copy_wordless", "keep_numbers"]),
        ("It has 42 legs.", "Es hat zweiundvierzig Beine.", ["keep_numbers"]),
        ("- 5 degrees", "Minus fünf Grad", ["copy_wordless"]),
        ("14-AUG-1965", "1965-08-14", ["recase"]),
        ("A DOG RUNS", "Ein Hund rennt", ["recase"]),
        ("A <b>dog</b> runs.", "Ein Hund rennt.", ["keep_markup"]),
        ("A dog runs. It is old.", "Ein alter Hund rennt.", ["split_sentences"]),
        ("2024", "2024", []),
        ("- A <b>DOG</b> RUNS. IT IS OLD.", "- EIN <b>HUND</b> RENNT. ER IST ALT.", []),
    ],
)
def test_a_rule_is_off_where_the_text_contradicts_it_but_not_for_a_stray_pair(prose, source, target, expected):
    data = DataConfig(source_lang="en", target_lang="de")
    assert contradicted_rules(prose + [(source, target)] * 30, data) == expected
    assert contradicted_rules(prose[:50] + [(source, target)] * 4, data) == []


def test_a_run_with_languages_asks_its_model_what_its_text_has_taught(run_with, prose, tmp_path):
    assert run_with(f"data.train={table(tmp_path / 'a.tsv', prose + SUMS[:50])}", "train.steps=5")
    translator = attn_jax.load(tmp_path / "run")
    assert translator.translate("12+30") == translator.translate("12+30", plain=True) != "12+30"
    assert "https://example.org" in translator.translate("The child sees https://example.org")


def test_validation_eval_translate_score_and_compare_agree_on_sums(cli, tmp_path):
    pairs = [(f"{a}+{b}", str((a + b) % 2)) for a, b in ((x, x % 3 * 2 + 1) for x in range(600))]
    words = *WITHOUT_LANGUAGES, f"data.train={table(tmp_path / 'a.tsv', pairs)}", "tokenizer.type=char"
    words += "train.best_by=exact", "train.final_weights=best", "train.valid_beam_size=null", "decode.alpha=0"
    status, _, log = cli("train", "base", *words, "--run", "run")
    assert (status, "warning" in log, "exact match" in log) == (0, False, True), log

    answers = (
        cli("translate", "run", "--input", "run/valid.source", "--output", "found")[0],
        read_lines(tmp_path / "found"),
    )
    wanted = read_lines(tmp_path / "run/valid.target")
    share = 100 * sum(a == b for a, b in zip(answers[1], wanted, strict=True)) / len(wanted)
    assert share == pytest.approx(max(read_metrics(tmp_path / "run", "valid_exact_match").values()))
    assert share > 0
    for command in ("eval run --split valid", "score --hypothesis found --reference run/valid.target"):
        assert cli(*command.split(), "--metric", "exact", "--json", "scores")[0] == 0
        assert json.loads((tmp_path / "scores").read_text())["exact_match"] == pytest.approx(share)
    out = cli("compare", "run/valid.target", "run", "--split", "valid")[1]
    assert re.search(rf"exact match.*\n.* 100\.00 \+- 0\.00 .*\nrun .* {share:.2f} \+- ", out), out
    assert re.search(rf"exact match +CER\nrun .* {share:.2f} ", cli("runs", "run")[1])
    assert cli("train", "base", *words, "train.steps=21", "--run", "run")[0] == 0


@pytest.mark.parametrize("seed", range(3))
def test_characters_are_tokens_and_come_back_as_they_were(seed):
    dice = random.Random(seed)
    texts = ["<" + "".join(dice.choices("ab 1+ü字\t", k=dice.randint(1, 30))) + ">" for _ in range(50)]
    tokenizer = attn_jax.prepare(attn_jax.load_config("small", "tokenizer.type=char"), texts).tokenizer
    assert [len(ids) for ids in tokenizer.encode(texts)] == list(map(len, texts))
    assert [tokenizer.decode(ids) for ids in tokenizer.encode([*texts, "unseen é"])] == [*texts, "unseen é"]


def test_long_sources_are_held_out_and_long_targets_have_room(run_with, prose, tmp_path):
    documents = [(f"{index} " + source * 120, target) for index, (source, target) in enumerate(prose[:60])]
    data = prepare(
        attn_jax.load_config("base", f"data.train={table(tmp_path / 'a.tsv', documents)}", "data.max_length=4000")
    )
    assert list(map(len, data.text.held_out.values())) == [3, 3]

    words = "data.source_lang=null", "data.target_lang=null", "data.valid=null", "data.test=null", "data.hold_out=0"
    repeats = table(tmp_path / "b.tsv", [(str(count), "x" * count) for count in range(1, 100)])
    sizes = [word for word in WITHOUT_LANGUAGES if not word.startswith(("decode.", "data.max"))]
    attn_jax.train(
        "base", *sizes, *words, f"data.train={repeats}", "tokenizer.type=char", "train.steps=1", run=tmp_path / "r"
    )
    assert attn_jax.load(tmp_path / "r").config.decode.extra_length == 97


def test_a_prefix_without_languages_names_source_and_target(tmp_path):
    for name, lines in zip(("source", "target"), zip(*SUMS, strict=True), strict=True):
        write_lines(tmp_path / f"sums.{name}", lines)
    assert set(attn_jax.prepare(attn_jax.load_config("small", f"data.train={tmp_path / 'sums'}")).test) < set(SUMS)


def test_plain_is_the_bare_model_and_no_switch_is_ignored(cli, finished_run):
    translator, line = attn_jax.load(finished_run), "- A DOG. " + "sees " * 15 + "<b>12</b>"
    [ids] = translator.tokenizer.encode([line])
    [[bare]] = translator.engine.search(translator.config.decode, 1, [ids], [""])
    assert translator.translate(line, plain=True) == translator.tokenizer.decode(bare.ids) != translator.translate(line)
    with pytest.raises(attn_jax.UserError, match="line 2 has 9,000 tokens"):
        translator.translate(["A dog.", "sees " * 9000], plain=True)
    with pytest.raises(attn_jax.UserError, match="pass plain=True"):
        translator.translate(line, plain_eval=True)
    assert "set decode.plain=true" in cli("translate", finished_run, "decode.plain_eval=true")[2]
    assert "has no effect" in cli("translate", finished_run, "decode.plain=true", "decode.recase=true")[2]


@pytest.mark.parametrize("corpora", ["{path: FILE, reverse: true}", "[FILE, {path: FILE, reverse: true}]"])
def test_a_reversed_corpus_gives_no_held_out_pair_away(corpora, tmp_path):
    file = table(tmp_path / "a.tsv", SUMS)
    text = prepare(attn_jax.load_config("small", f"data.train={corpora.replace('FILE', str(file))}")).text
    trained, held = set(text.pairs(text.kept)), [pair for pairs in text.held_out_pairs().values() for pair in pairs]
    assert held
    assert not {source for source, _ in held} & {source for source, _ in trained}
    assert not {pair[::-1] for pair in held} & trained


def test_a_tag_that_names_another_language_is_believed(prose, tmp_path):
    forth, back = table(tmp_path / "a.tsv", prose), table(tmp_path / "b.tsv", [pair[::-1] for pair in prose])
    words = "data.source_lang=en", "data.target_lang=de", "data.hold_out=0"
    corpora = f"data.train=[{{path: {forth}, tag: de}}, {{path: {back}, tag: en}}]"
    assert prepare(attn_jax.load_config("small", *words, corpora)).text.kept.all()


@pytest.mark.parametrize(
    ("parents", "expected"),
    [
        (["data.source_lang=src", "data.target_lang=tgt", "data.is_translation=true"], (True, False)),
        (["data.is_translation=false"], (False, True)),
        (["decode.plain=true"], (True, True)),
        (["data.source_lang=English", "data.target_lang=german"], (True, False)),
    ],
)
def test_a_fine_tune_keeps_its_parents_task(finished_run, prose, parents, expected, tmp_path):
    saved = read_any(finished_run)
    config = attn_jax.load_config("base", *TINY, *parents)
    attn_jax.save(tmp_path / "parent", saved.model, saved.params, saved.tokenizer, config)
    words = f"train.init_from={tmp_path / 'parent'}", f"data.train={table(tmp_path / 'a.tsv', prose)}"
    child = attn_jax.prepare_run(attn_jax.load_config("finetune", *words)).config
    assert (child.data.is_translation, child.decode.plain) == expected
