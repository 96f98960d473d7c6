"""Whole texts and tables through a model: `generate`, its templates and its truncation."""

import csv
import gzip
import io
import json
import random
import shutil
import subprocess

import openpyxl
import pyarrow.parquet
import pytest
import transformers

import attn_jax
from attn_jax.config.schema import Config, DataConfig, DecodeConfig
from attn_jax.config.templates import parse_template
from attn_jax.corpus.formats import read_outputs
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.text.archives import File
from attn_jax.text.truncation import encode_within
from attn_jax.translation.engines.batching import are_documents
from attn_jax.translation.engines.engine import Hypothesis
from attn_jax.translation.translator import Translator
from tests.helpers import process, write_lines
from tests.published import change_json

RECORDS = [
    {"id": "007", "Text": 'A dog, "Rex";\n  runs {x}.', "note": "=1+1"},
    {"id": "8", "Text": "", "note": "é"},
    {"id": "9", "Text": "A cat", "note": ""},
]
PROMPT, ANSWERS = "Say: {text}!", ['Say: A dog, "Rex";\n  runs {x}.!', "", "Say: A cat!"]
ANSWERED = [record | {"output": answer} for record, answer in zip(RECORDS, ANSWERS, strict=True)]


class Echo:
    """An engine that answers with its prompt."""

    origin, runtime, positions = "an echo", "nothing", 64
    config = Config(data=DataConfig(is_translation=False), decode=DecodeConfig(plain=True))

    def __init__(self, tokenizer):
        self.tokenizer, self.searched = tokenizer, 0

    def search(self, decode, n, sources, names, forced):
        self.searched += len(sources)
        return [[Hypothesis(ids, -1.0)] for ids in sources]


@pytest.fixture(scope="module")
def bart_tokenizer(published):
    return attn_jax.load_tokenizer(published("bart"))


@pytest.fixture
def echo(bart_tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Translator.with_engine(Echo(bart_tokenizer))


def write_table(path, records, **options):
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
            csv.writer(file, **{"delimiter": "," if path.suffix == ".csv" else "\t"} | options).writerows(rows)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cell in book.active["C"]:
            cell.data_type = "s"
        book.save(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        write_lines(path, [json.dumps(records, indent=1)] if path.suffix == ".json" else map(json.dumps, records))
    return path


def read_table(path, delimiter=","):
    if path.suffix in (".csv", ".tsv"):
        with path.open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file, delimiter=delimiter if path.suffix == ".csv" else "\t"))
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path).active.values
        return [{name: cell or "" for name, cell in zip(names, row, strict=True)} for row in rows]
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    text = path.read_text("utf-8")
    return json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "xlsx", "parquet"])
def test_each_record_gains_an_output_and_the_other_columns_stay(echo, tmp_path, suffix):
    source = write_table(tmp_path / f"in.{suffix}", RECORDS)
    for name in (f"out.{suffix}", "other.jsonl"):
        echo.generate_file(source, name, prompt=PROMPT)
        assert read_table(tmp_path / name) == ANSWERED
    assert echo.generate(RECORDS, prompt=PROMPT) == ANSWERS


@pytest.mark.parametrize(
    "options",
    [{"delimiter": ";"}, {"encoding": "utf-8-sig"}, {"encoding": "utf-16"}, {"quoting": csv.QUOTE_ALL}],
    ids=str,
)
def test_a_table_as_a_spreadsheet_saves_it(echo, tmp_path, options):
    echo.generate_file(write_table(tmp_path / "in.csv", RECORDS, **options), "out.csv", prompt=PROMPT)
    assert read_table(tmp_path / "out.csv", options.get("delimiter", ",")) == ANSWERED
    assert (tmp_path / "out.csv").read_text("utf-8").startswith("\ufeff") == ("encoding" in options)


def test_what_is_not_answered_keeps_its_bytes_and_no_answer_is_a_formula(echo, tmp_path):
    write_lines(tmp_path / "in.jsonl", ['{"n":1.10,"big":1e400, "text":"\\u00e9 1" , "output": [1]}', ""])
    echo.generate_file("in.jsonl", "out.jsonl", prompt="{text} {n}")
    expected = '{"n":1.10,"big":1e400, "text":"\\u00e9 1" , "output": [1], "output_2": "é 1 1.10"}\n'
    assert (tmp_path / "out.jsonl").read_text("utf-8") == expected
    (tmp_path / "in.csv").write_bytes(b'A title\r\na,a,text,,x\r\n 1,"2",=cmd()\r\n')
    echo.generate_file("in.csv", "out.csv", prompt="{text}")
    assert (tmp_path / "out.csv").read_bytes() == b'A title\r\na,a,text,,x,output\r\n 1,"2",=cmd(),,,\'=cmd()\r\n'


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_answers_are_read_back_as_the_model_gave_them(echo, tmp_path, suffix):
    texts = ['"Hi" he said.', '"Yes"', '"No", "no".', "-5 degrees", "'tis so", "=1", '"+a" b']
    for seed in range(10):
        chosen = random.Random(seed).choices(texts, k=4)
        write_lines(tmp_path / "in.tsv", ["id\ttext", *(f"{n}\t{text}" for n, text in enumerate(chosen))])
        echo.generate_file("in.tsv", f"out.{suffix}", prompt="{text}")
        assert read_outputs(File(tmp_path / f"out.{suffix}"), Request((Side("target", None),))) == chosen


@pytest.mark.parametrize("lines", [["text", "a", "", "b", "", ""], ["id,text", "1,a", "", ",", "3,b", ","]])
def test_a_blank_row_between_others_keeps_its_place(echo, tmp_path, lines):
    echo.generate_file(write_lines(tmp_path / "in.csv", lines), "out.txt", prompt="{text}")
    echo.generate_file("in.csv", "out.jsonl", prompt="{text}")
    assert (tmp_path / "out.txt").read_text() == "a\n\nb\n"
    assert [record["text"] for record in read_table(tmp_path / "out.jsonl")] == ["a", "", "b"]


def test_the_sheet_with_the_templates_columns_is_answered(echo, tmp_path):
    book = openpyxl.Workbook()
    for title, rows in {"Other": [["id", "note"], [1, "x"]], "Data": [["id", "text"], [2, "y"]]}.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("in.xlsx")
    echo.generate_file("in.xlsx", "out.xlsx", prompt="{text}")
    assert list(openpyxl.load_workbook("out.xlsx")["Data"].values) == [("id", "text", "output"), (2, "y", "y")]
    with pytest.raises(UserError, match="the sheets Other and Data both have"):
        echo.generate_file("in.xlsx", "out.xlsx", prompt="{id}")


def test_another_kind_of_output_is_what_its_name_says(echo, tmp_path):
    write_lines(tmp_path / "in.jsonl", ['{"text": "a", "n": 1.10, "more": {"b": [1, 2.5, "3", null]}}'])
    echo.generate_file("in.jsonl", "out.csv", prompt="{text}")
    [row] = read_table(tmp_path / "out.csv")
    assert (row["n"], json.loads(row["more"])) == ("1.10", {"b": [1, 2.5, "3", None]})
    echo.generate_file("in.jsonl", "out.txt.gz", prompt="{text}")
    packed = (tmp_path / "out.txt.gz").read_bytes()
    assert (packed[10:].split(b"\0")[0], gzip.decompress(packed)) == (b"out.txt", b"a\n")  # the name in its header
    for name in ("out.xls", "out.docx"):
        with pytest.raises(UserError, match="cannot be written to"):
            echo.generate_file("in.jsonl", name, prompt="{text}")


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (b"\xef\xbb\xbfOne\r\n\r\n  two\r\n", {}, "Say: One\n\n  two!\n"),
        (b"One\n\ntwo", {"format": "lines"}, "Say: One!\n\nSay: two!\n"),
        (
            b'{"text": "a"}\n{"text": "b"}',
            {},
            '{"text": "a", "output": "Say: a!"}\n{"text": "b", "output": "Say: b!"}\n',
        ),
        (b'{"other": "a"}', {"format": "text"}, 'Say: {"other": "a"}!\n'),
        (b"text\na;b\n", {"format": "csv"}, "text,output\na;b,Say: a;b!\n"),
        (b"", {}, "\n"),
    ],
)
def test_a_stream_is_one_prompt_unless_it_holds_records(echo, tmp_path, content, options, expected):
    echo.generate_file(io.BytesIO(content), "out", prompt=PROMPT, **options)
    assert (tmp_path / "out").read_text() == expected


@pytest.mark.parametrize(
    ("name", "lines", "prompt", "message"),
    [
        ("a.csv", ["id,text", "1,a"], "{txt}", "a.csv has no column 'txt'. It has id, text"),
        ("a.csv", ["id,text", "1,a"], None, "has the columns id, text. Name one"),
        ("a.csv", ["id,text", "1,a", "2,b,c"], "{text}", "line 3: it has more cells than the header"),
        ("a.jsonl", ['{"text": "a"}'] * 300 + ['{"id": 1}'], "{text}", "line 301 has no column 'text'"),
        ("a.jsonl", ['{"text": "a"}', '{"text": ["b"]}'], "{text}", "line 2: the column text holds"),
        ("a.jsonl", ['{"text": "a"}', "{"], "{text}", "line 2: not one whole JSON record"),
        ("a.txt", ['{"dialogue": "a"}'], "{dialog}", "has no column 'dialog'. It has dialogue"),
        ("a.csv", ["A dog runs.", "A cat."], None, "has the columns A dog runs."),
        ("a.txt", ["a"], "{b} {c}", "has no columns, but the template names b, c"),
        ("a.txt", ["a"], "{b", "without its partner"),
        ("a.txt", ["a" * 2**21] * 3, None, "would be one prompt"),
        ("a.pdf", ["a"], None, "Save it as"),
    ],
)
def test_bad_input_is_named_before_any_work(echo, tmp_path, name, lines, prompt, message):
    with pytest.raises(UserError, match=message):
        echo.generate_file(write_lines(tmp_path / name, lines), "out.jsonl", prompt=prompt)
    assert (echo.engine.searched, (tmp_path / "out.jsonl").exists()) == (0, False)


def test_the_command_names_a_missing_column_before_it_looks_for_the_model(cli, tmp_path):
    status, _, log = cli(
        "generate", "no/model", "--prompt", "{txt}", "--input", write_table(tmp_path / "a.csv", RECORDS)
    )
    assert (status, "has no column 'txt'" in log) == (2, True)


@pytest.mark.parametrize("family", ["t5", "bart", "nllb"])
def test_truncation_takes_the_end_of_the_longest_fields_and_nothing_else(published, training_text, family):
    languages = {"source_lang": "en", "target_lang": "de"} if family == "nllb" else {}
    tokenizer, dice = attn_jax.pretrained(published(family), **languages).tokenizer, random.Random(0)
    words, template = " ".join(training_text[0]).replace(".", "").split(), parse_template("the {a} German {b} English")
    for _ in range(50):
        record, limit = {x: " ".join(dice.choices(words, k=dice.randint(1, 40))) for x in "ab"}, dice.randint(30, 90)
        [whole], frame = tokenizer.encode([template.fill(record)]), len(tokenizer.needed_frame().source)
        ends = [
            len(tokenizer.encode([x.format_map(record)])[0])
            for x in ("the", "the {a}", "the {a} German", "the {a} German {b}")
        ]
        fields = [whole[ends[0] : ends[1]], whole[ends[2] : ends[3]]]
        while len(whole[: ends[0]] + whole[ends[1] : ends[2]] + whole[ends[3] :] + fields[0] + fields[1]) >= limit:
            fields = [x[: max(map(len, fields)) - 1] for x in fields]
        expected = whole[: ends[0]] + fields[0] + whole[ends[1] : ends[2]] + fields[1] + whole[ends[3] :]
        assert encode_within(tokenizer, [template.fill(record)], "source", limit) == (
            [expected],
            [0] * (expected != whole),
        )
        assert expected[:frame] == list(tokenizer.needed_frame().source)
    with pytest.raises(UserError, match="the template's own words take more"):
        encode_within(tokenizer, [template.fill(record)], "source", 4)


def test_truncated_prompts_are_counted_and_named(echo, tmp_path, caplog):
    records = [{"text": "A dog runs. " * count} for count in (1, 90, 2, 70)]
    echo.generate_file(
        write_table(tmp_path / "a.jsonl", records), "b.jsonl", prompt=PROMPT, report="r.jsonl", warn=False
    )
    assert "2 of 4 (lines 2, 4): the prompt was truncated to 64 tokens (the model's limit)" in caplog.text
    assert [entry["place"] for entry in read_table(tmp_path / "r.jsonl")] == ["line 2", "line 4"]
    assert all(
        x["output"].startswith("Say: A dog") and x["output"][-1] == "!" for x in read_table(tmp_path / "b.jsonl")
    )


def test_line_breaks_survive_where_the_tokenizer_has_them(published, bart_tokenizer):
    tokenizer = attn_jax.pretrained(published("bart")).tokenizer
    assert tokenizer.decode(tokenizer.encode(["a\n    b"], "target")[0]) == "a\n    b"
    for family, languages in (("t5", {}), ("nllb", {"source_lang": "en", "target_lang": "de"})):
        tokenizer = attn_jax.pretrained(published(family), **languages).tokenizer
        assert tokenizer.encode(["the\r\n dog"]) == tokenizer.encode(["the dog"])


@pytest.mark.parametrize(("family", "limit"), [("bart", 256), ("t5", 512)])
def test_long_documents_get_transformers_answers(published, training_text, cli, tmp_path, family, limit):
    folder = shutil.copytree(published(family), tmp_path / family)
    search = {"num_beams": 2, "min_length": 4, "max_length": 9, "no_repeat_ngram_size": 2, "early_stopping": True}
    change_json(folder / "config.json", task_specific_params={"summarization": search | {"prefix": "German: "}})
    texts = ["\n".join(training_text[0][first : first + count]) for first, count in ((0, 200), (200, 150))]
    tokenizer, model = (
        x.from_pretrained(folder) for x in (transformers.AutoTokenizer, transformers.AutoModelForSeq2SeqLM)
    )
    batch = tokenizer([f"German: {x}" for x in texts], truncation=True, max_length=limit, return_tensors="pt")
    expected = [x.strip() for x in tokenizer.batch_decode(model.generate(**batch, **search), skip_special_tokens=True)]

    ours = attn_jax.load(folder).for_task("summarization")
    assert [ours.pass_at(text)[0] for text in texts] == batch.input_ids[:, :-1].tolist()
    assert ours.generate(texts) == ours.translate(texts) == expected
    status, out, log = cli("generate", folder, "--task", "summarization", stdin=texts[0].encode())
    assert (status, out, f"{limit} tokens" in log) == (0, f"{expected[0]}\n", True)
    with pytest.raises(UserError, match=r"has no task summary\. Choose from summarization"):
        ours.generate("A dog.", task="summary")


@pytest.mark.parametrize("search", [{"bad_words_ids": [[5]]}, {"do_sample": True, "num_beams": 2}, {"max_length": "9"}])
def test_a_task_is_refused_if_its_search_cannot_be_honoured(published, tmp_path, search):
    folder = shutil.copytree(published("t5"), tmp_path / "t5")
    change_json(folder / "config.json", task_specific_params={"summarization": search})
    model = attn_jax.load(folder)
    with pytest.raises(UserError, match=rf"config\.json.* {list(search)[-1]}"):
        model.for_task("summarization")


def test_one_long_line_does_not_make_documents_of_many_short_ones():
    decode, short, long = DecodeConfig(plain=True), [5] * 10, [5] * 300
    assert [are_documents(decode, x) for x in ([long, *[short] * 100], [long, long, short])] == [False, True]


@pytest.mark.parametrize("beams", [1, 3])
def test_documents_get_the_same_answers_together_as_alone(published, training_text, beams):
    model, dice = attn_jax.load(published("t5"), f"decode.beam_size={beams}", "decode.max_length=8"), random.Random(0)
    texts = [" ".join(dice.sample(training_text[0], dice.randint(1, 12))) for _ in range(37)]
    assert max(map(len, model.tokenizer.encode(texts))) > 128
    assert are_documents(model.config.decode, model.tokenizer.encode(texts))
    together, usual = (model.n_best(texts, 1, first_line=None, **x) for x in ({}, {"batch_tokens": 1024}))
    assert [x.text for [x] in together] == [x.text for [x] in usual]
    assert [x.score for [x] in together] == pytest.approx([x.score for [x] in usual], abs=1e-4)


def test_a_translation_is_never_truncated(finished_run):
    translator, text = attn_jax.load(finished_run), "The child sees a dog. " * 200 + "A cat."
    assert translator.generate(text) == translator.translate(text)
    assert translator.generate(text).endswith(translator.translate("A cat."))


@pytest.mark.slow
def test_records_are_answered_as_they_come(published):
    with process(
        "generate", published("t5"), "--prompt", "{a}", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        for text in ("A dog.", "A cat."):
            print(json.dumps({"a": text}), file=child.stdin, flush=True)
            assert json.loads(child.stdout.readline()).keys() == {"a", "output"}
