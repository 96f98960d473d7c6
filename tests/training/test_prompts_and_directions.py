"""Runs on templates and documents, and runs that mix directions or tasks."""

import json
import re
import shutil
import subprocess

import markdown_it
import numpy as np
import pytest
import transformers
import yaml
from rouge_score.rouge_scorer import RougeScorer

import attn_jax
from attn_jax.errors import UserError
from attn_jax.serving.directions import Directions
from attn_jax.storage.run_folder import RunFolder
from attn_jax.training.run.loop import train
from tests.helpers import QUICK_COMPILING, TINY, assert_same_run, process, read_metrics, stop_after, write_lines

QUICK = "train.batch_tokens=256", "train.valid_beam_size=1", "decode.max_length=12", "train.log_every=1"
PROMPT = "English ``` {text}\\nGerman:"


@pytest.fixture(scope="module")
def folder(training_text, tmp_path_factory):
    """Has documents with their first sentences as summaries, and sentences in English, German and backwards."""
    folder, (english, german) = tmp_path_factory.mktemp("texts"), training_text
    documents = [{"text": "\n".join(english[at : at + 3 + at % 9]), "summary": english[at]} for at in range(100)]
    write_lines(folder / "documents.jsonl", map(json.dumps, documents))
    sides = {"en": english[100:200], "de": german[100:200], "fr": [" ".join(x.split()[::-1]) for x in german[100:200]]}
    write_lines(folder / "t.tsv", map("\t".join, [sides, *zip(*sides.values(), strict=True)]))
    return folder


def records_in(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def prepared(*words, preset="finetune"):
    return attn_jax.prepare_run(attn_jax.load_config(preset, *words))


def rows(data, side, *indices):
    return getattr(data.tokens, side).lists(np.array(indices))


def test_documents_are_truncated_and_counted_where_sentences_are_dropped(published, folder):
    words = f"train.init_from={published('t5')}", "data.hold_out=0", f"data.train={folder}/documents.jsonl"
    words += "data.prompt=German: {text}", "data.answer={summary}"
    theirs, records = (
        transformers.AutoTokenizer.from_pretrained(published("t5")),
        records_in(folder / "documents.jsonl"),
    )
    prompts, data = [f"German: {record['text']}" for record in records], prepared(*words, "data.max_length=64")
    assert rows(data, "source", *range(100)) == [
        x[:-1] for x in theirs(prompts, truncation=True, max_length=64).input_ids
    ]
    too_long = sum(len(ids) > 64 for ids in theirs(prompts).input_ids)
    assert data.text.kept.all()
    assert any(line.startswith(f"truncated: {too_long} longer than data.max_length=64") for _, line in data.report())
    assert prepared(*words).config.data.max_length == 512

    dropping = prepared(*words, "data.max_length=48", "data.truncate=false")
    assert dropping.text.kept.sum() == sum(len(ids) <= 48 for ids in theirs(prompts).input_ids) < 50
    assert any(line.endswith("was dropped. Raise data.max_length.") for _, line in dropping.report())


def test_the_log_does_not_call_an_answers_column_the_source(cli, tmp_path):
    write_lines(tmp_path / "chats.csv", ["id,dialogue,summary", *(f"{n},Hello {n} times,Greetings" for n in range(6))])
    log = cli("corpus", "chats.csv", "data.prompt=Sum up: {dialogue}", "data.answer={summary}")[2]
    assert "chats.csv: column dialogue, column summary" in log
    log = cli("corpus", "data.train={path: chats.csv, source_column: dialogue, target_column: summary}")[2]
    assert "chats.csv: source from column dialogue, target from column summary" in log


def test_line_breaks_and_indents_stay_unless_the_pairs_are_translations(cli, tmp_path):
    pairs = [{"source": f"Count to {n}", "target": f"for i in range({n}):\r\n    print(i)"} for n in range(30)]
    write_lines(tmp_path / "code.jsonl", map(json.dumps, pairs))
    found = json.loads(cli("corpus", "code.jsonl", "--pairs")[1].splitlines()[0])["target"]
    assert found == "for i in range(0):\n    print(i)"
    data = prepared("data.train=code.jsonl", preset="small")
    assert data.tokenizer.decode(rows(data, "target", 0)[0]) == found
    for words in (["data.reading_rules=1"], ["--source-lang", "en", "--target-lang", "de", "data.is_translation=true"]):
        assert '"for i in range(0): print(i)"' in cli("corpus", "code.jsonl", "--pairs", *words)[1]


@pytest.mark.parametrize(
    ("files", "corpus", "pair"),
    [
        (
            {"a.csv": "Q,ctx,A\nwhy?,{x},so"},
            "path: a.csv, prompt: '{q} {ctx}', answer: '{A}: {q}'",
            ["why? {x}", "so: why?"],
        ),
        ({"a.csv": "text\nbuy now"}, "path: a.csv, prompt: 'Is {text}', answer: spam", ["Is buy now", "spam"]),
        ({"a.tsv": "Hi there.\tHallo."}, "path: a.tsv, prompt: 'Say {source}'", ["Say Hi there.", "Hallo."]),
        ({"a": "Hi.", "b": "Ho."}, "source: a, target: b, prompt: 'Say {text}', answer: '({x})'", ["Say Hi.", "(Ho.)"]),
        ({"a.jsonl": '{"n": 1.50, "t": "b"}'}, "path: a.jsonl, prompt: 'x{n}', target_column: t", ["x1.50", "b"]),
        (
            {"a.jsonl": '{"s": "a", "t": "b"}'},
            "path: a.jsonl, prompt: '{text}?', source_column: s, answer: {t}",
            ["a?", "b"],
        ),
    ],
)
def test_templates_join_any_corpus_to_a_model(tmp_path, monkeypatch, files, corpus, pair):
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        write_lines(tmp_path / name, [text])
    assert list(map(list, prepared(f"data.train={{{corpus}}}", preset="base").clean_pairs())) == [pair]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.prompt={txt}", "data.answer={summary}"], "has no column 'txt'. It has text, summary"),
        (["data.prompt={text}", "data.is_translation=true", "data.source_lang=en", "data.target_lang=de"], "Leave out"),
        (["data.prompt={text}", "data.train={path: t.tsv, reverse: true}"], "reverse does not go with a template"),
        (["data.train=[{path: t.tsv, source_lang: en, target_lang: de}]", "data.target_lang=fr"], "no training corpus"),
        (
            [
                "data.train=[{path: t.tsv, source_lang: en, target_lang: de}]",
                "data.valid={path: t.tsv, target_lang: fr}",
            ],
            "belongs to none of the run's tasks, which are en-de",
        ),
    ],
)
def test_what_does_not_fit_is_refused_before_training(folder, monkeypatch, words, message):
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match=message):
        prepared("data.train=documents.jsonl", "data.drop_overlap=false", *words, preset="base")


@pytest.mark.parametrize(
    ("parent", "frames"),
    [
        ("t5", ["translate English to German: ", "translate English to French: ", "translate German to English: "]),
        ("t5_1_1", ["translate English to German: ", "translate English to French: ", "translate German to English: "]),
        ("madlad", ["<2de> ", "<2fr> ", "translate German to English: "]),
        ("m2m100", [("en", "de"), ("en", "fr"), ("de", "en")]),
        ("nllb", [("eng_Latn", "deu_Latn"), ("eng_Latn", "fra_Latn"), ("deu_Latn", "eng_Latn")]),
    ],
)
@pytest.mark.parametrize("last", ["source_lang: de, target_lang: en", "reverse: true"])
def test_each_pair_is_framed_for_its_direction(published, folder, monkeypatch, parent, frames, last):
    monkeypatch.chdir(folder)
    keys = "source_lang: en, target_lang: de", "target_lang: fr", last
    corpora = f"[{', '.join(f'{{path: t.tsv, {own}}}' for own in keys)}]"
    words = f"train.init_from={published(parent)}", f"data.train={corpora}", "data.drop_wrong_language=false"
    data, theirs = prepared(*words), transformers.AutoTokenizer.from_pretrained(published(parent))
    en, de, fr = (folder / "t.tsv").read_text("utf-8").splitlines()[1].split("\t")
    for number, (frame, (source, target)) in enumerate(zip(frames, [(en, de), (en, fr), (de, en)], strict=True)):
        if isinstance(frame, tuple):
            (theirs.src_lang, theirs.tgt_lang), frame = frame, ""
        expected = theirs(frame + source, text_target=target)
        assert rows(data, "source", 100 * number) == [expected.input_ids[:-1]]
        assert rows(data, "target", 100 * number) == [expected.labels[:-1]]
    held, trained = data.text.held_out_pairs(), {text for pair in data.text.pairs(data.text.kept) for text in pair}
    assert len(held) == 6
    assert not trained & {text for pairs in held.values() for pair in pairs for text in pair}


def test_our_own_model_gets_tags_and_serves_each_direction(folder, tmp_path, cli):
    corpora = f"data.train=[{{path: {folder}/t.tsv}}, {{path: {folder}/t.tsv, source_lang: de, target_lang: en}}]"
    data = prepared(*TINY, corpora, preset="base")
    assert data.tokenizer.piece_names([ids[0] for ids in rows(data, "source", 0, 100)]) == [">>de<<", ">>en<<"]
    attn_jax.train("base", *TINY, corpora, "train.valid_every=20", run="run")
    backwards = attn_jax.load("run/model", target_lang="en", source_lang="de")
    assert backwards.pass_at("Ein Hund.")[0] == data.tokenizer.encode([">>en<< Ein Hund."])[0]
    assert str(Directions({"run": attn_jax.load("run")})) == "en to de, de to en"

    assert cli("eval", "run", "--split", "valid", "--checkpoint", "last", "--json", "s.json")[0] == 0
    tasks = json.loads((tmp_path / "s.json").read_text())["tasks"]
    for name in ("en-de", "de-en"):
        assert tasks[name]["perplexity"] == pytest.approx(
            read_metrics(tmp_path / "run", f"valid_perplexity/{name}")[20], rel=1e-3
        )
    assert tasks["en-de"]["perplexity"] != tasks["de-en"]["perplexity"]


@pytest.fixture(scope="module")
def mixed_words(published, folder):
    parent = shutil.copytree(published("bart"), folder / "parent")
    (parent / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nA parent.\n")
    documents = {"path": f"{folder}/documents.jsonl", "prompt": PROMPT, "answer": "{summary}"}
    directions = [
        {"path": f"{folder}/t.tsv", "source_lang": "en", "target_lang": "de"},
        {"path": f"{folder}/t.tsv", "reverse": True},
    ]
    words = f"train.init_from={parent}", f"data.train={json.dumps([documents, *directions])}", "data.max_length=48"
    return *words, *QUICK, "train.steps=4", "train.warmup_steps=1", "train.learning_rate=0.003"


@pytest.fixture(scope="module")
def mixed(mixed_words, folder):
    attn_jax.train("finetune", *mixed_words, run=folder / "mixed")
    return folder / "mixed"


def test_a_mixed_run_validates_and_evaluates_each_task_apart(mixed, cli, tmp_path):
    assert RunFolder(mixed).read().config.train.best_by == "rouge"
    names, last = ["summary", "en-de", "de-en"], records_in(mixed / "metrics.jsonl")[-1]
    assert last["valid_rouge"] == pytest.approx(np.mean([last[f"valid_rouge{x}/{y}"] for x in "12L" for y in names]))
    words = "eval", mixed, "--split", "valid", "--checkpoint", "last", "decode.beam_size=1", "--json", "s.json"
    status, out, _ = cli(*words)
    tasks = json.loads((tmp_path / "s.json").read_text())["tasks"]
    assert (status, list(tasks), out.count("ROUGE-1")) == (0, names, 1)
    for name in names:
        assert tasks[name]["perplexity"] == pytest.approx(last[f"valid_perplexity/{name}"], rel=1e-3)

    held = records_in(mixed / "valid.jsonl")
    found = attn_jax.load(mixed, checkpoint="last").generate([x["source"]["columns"] for x in held], beam_size=1)
    theirs = RougeScorer(["rouge1"], use_stemmer=True)
    each = [
        theirs.score(x["target"]["columns"]["summary"], y)["rouge1"].fmeasure for x, y in zip(held, found, strict=True)
    ]
    assert tasks["summary"]["rouge1"] == pytest.approx(100 * np.mean(each)) == last["valid_rouge1/summary"]
    assert cli(*words, "--task", "de-en")[0] == 0
    assert json.loads((tmp_path / "s.json").read_text()) == tasks["de-en"]


def test_a_mixed_run_resumes_exactly(mixed, mixed_words, tmp_path):
    config = attn_jax.load_config("finetune", *mixed_words)
    assert not train(config, tmp_path / "run", should_stop=stop_after(2))
    assert train(config, tmp_path / "run")
    assert_same_run(tmp_path / "run", mixed)


def test_the_model_and_its_export_serve_every_task_and_the_card_says_how(mixed, tmp_path):
    attn_jax.save_checkpoint(mixed, tmp_path / "saved", checkpoint="last")
    attn_jax.export(tmp_path / "saved", tmp_path / "out", "huggingface")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for model in map(attn_jax.load, (tmp_path / "saved", tmp_path / "out")):
        assert theirs.decode(model.for_task("summary").pass_at("A {dog}")[0]) == "<s>English ``` A {dog}\nGerman:"
        assert theirs.decode(model.towards("de", "en").pass_at("Hund")[0]) == "<s>translate German to English: Hund"
        assert str(Directions({"": model})) == "en to de, de to en"

    _, head, card = (tmp_path / "out/README.md").read_text("utf-8").split("---\n", 2)
    assert (yaml.safe_load(head)["license"], yaml.safe_load(head)["language"]) == ("cc-by-nc-4.0", ["en", "de"])
    blocks = [token.content for token in markdown_it.MarkdownIt().parse(card) if token.type == "fence"]
    assert "English ``` {text}\nGerman:\n" in blocks
    assert "train.learning_rate=0.003" in blocks[-1]
    assert "a fine-tune of `parent`" in card
    assert "`translate German to English:`" in card
    assert f"| This model, `summary` | {read_metrics(mixed, 'valid_rouge1/summary')[4]:.2f} |" in card
    assert str(mixed.parent) not in head + card + (tmp_path / "saved/model.json").read_text()


def test_a_fine_tune_keeps_its_template_for_generate_eval_compare_and_its_children(published, folder, cli, tmp_path):
    file, parent = folder / "documents.jsonl", published("t5")
    words = f"train.init_from={parent}", f"data.train={file}", "data.prompt=German: {text}", "data.answer={summary}"
    attn_jax.train("finetune", *words, *QUICK, "data.max_length=40", "train.steps=1", run="run")
    model, records = attn_jax.load("run"), [x | {"text": f"New. {x['text']}"} for x in records_in(file)[:4]]
    write_lines(tmp_path / "new.jsonl", map(json.dumps, records))
    assert (
        model.seq2seq.batch("A dog.").source.tolist()
        == attn_jax.pretrained(parent).batch("German: A dog.").source.tolist()
    )

    assert cli("generate", "run", "runtime.engine=jax", "--input", "new.jsonl", "--output", "out.jsonl")[0] == 0
    found = [record["output"] for record in records_in(tmp_path / "out.jsonl")]
    assert found == model.generate([record["text"] for record in records])
    expected = attn_jax.score(found, [record["summary"] for record in records], metrics=["rouge"])["rouge1"]
    for data in (["data.test=new.jsonl"], ["--source", "new.jsonl", "--reference", "new.jsonl"]):
        assert cli("eval", "run", *data, "--json", "s.json", "--output", "s.txt")[0] == 0
        assert (
            json.loads((tmp_path / "s.json").read_text())["rouge1"],
            (tmp_path / "s.txt").read_text().splitlines(),
        ) == (expected, found)
    assert cli("eval", parent, "data.test=new.jsonl", *words[2:], "decode.max_length=12")[1].count("ROUGE") == 3
    compared = attn_jax.compare(["out.jsonl", "run"], source="new.jsonl", references=["new.jsonl"])
    assert [row["rouge1"] for row in compared.rows] == [expected] * 2

    child = prepared("train.init_from=run", f"data.train={file}")
    assert (child.config.data.prompt, child.config.data.max_length) == ("German: {text}", 40)
    other = prepared(
        "train.init_from=run", f"data.train={file}", "data.prompt=English: {text}", "data.answer={summary}"
    )
    held = [source.values["text"] for source, _ in RunFolder(tmp_path / "run").read_held_out("test")]
    assert [
        source.values["text"] for source, _ in other.text.held_out_pairs()["test"]
    ] == held  # the parent saw all others


def test_info_times_a_fine_tune(published, folder, cli):
    words = f"train.init_from={published('t5')}", f"data.train={folder}/documents.jsonl", "data.prompt={text}"
    status, out, _ = cli("info", "finetune", *words, "data.answer={summary}", *QUICK, "data.max_length=40")
    assert (status, "timed here" in out) == (0, True)


@pytest.mark.slow
def test_info_is_within_a_quarter_of_the_real_peak_on_documents(on_the_hub, real_data, tmp_path, monkeypatch):
    for name in QUICK_COMPILING:
        monkeypatch.delenv(name, raising=False)
    words = "finetune", f"train.init_from={on_the_hub('google-t5/t5-small')}", "data.prompt=summarize: {dialogue}"
    words += f"data.train={real_data}/summaries/dialogsum.dev.jsonl.gz", "data.answer={summary}", "train.steps=3"
    with process("info", *words, devices=1, stdout=subprocess.PIPE) as child:
        estimate = float(re.search(r"about ([\d.]+) GB at the peak", child.communicate()[0])[1])
    report = "import atexit, pathlib; atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text()))"
    with process("train", *words, "--run", tmp_path / "run", devices=1, before=report, stdout=subprocess.PIPE) as child:
        peak = int(re.search(r"VmHWM:\s*(\d+)", child.communicate()[0])[1]) * 1024 / 1e9
    assert estimate == pytest.approx(peak, rel=0.25)
