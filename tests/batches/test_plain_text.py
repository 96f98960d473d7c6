"""From files of plain text to the batches of pretraining."""

import csv
import gzip
import json
import tracemalloc
import unicodedata
import zipfile
from itertools import islice

import numpy as np
import pyarrow.parquet
import pytest

import attn_jax
from attn_jax.batches.corrupted_stream import CorruptedStream
from attn_jax.batches.packing import Shape
from attn_jax.batches.stream import Cursor, Share
from attn_jax.config.schema import DataConfig
from attn_jax.corpus.documents import open_documents, passages
from tests.batches.test_span_corruption import corrupt, restored

DOCUMENTS = ['Zwölf Boxkämpfer jagen Viktor.\nThey say "hi", twice.', "一只狗在跑。", "The last one"]
READ = [" ".join(text.split()) for text in DOCUMENTS]


def prepared(path, *words):
    small = "data.max_length=32", "tokenizer.vocab_size=700", "train.batch_tokens=256"
    return attn_jax.prepare_run(attn_jax.load_config("pretrain", f"data.train={path}", *small, *words))


@pytest.fixture(scope="module")
def text(training_text, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n\n".join(2 * training_text[0] + training_text[1]), "utf-8")
    return path


def test_every_kind_of_file_gives_the_same_documents(tmp_path):
    plain, records = "\n \n\n".join(DOCUMENTS), [{"id": 1, "text": text} for text in [*DOCUMENTS, None, ""]]
    lines = "".join(f"{json.dumps(record)}\n" for record in records).encode()
    files = {
        "a.txt": plain.encode(),
        "windows.txt": plain.replace("\n", "\r\n").encode("utf-16"),
        "mac.md": unicodedata.normalize("NFD", plain).replace("\n", "\r").encode("utf-8-sig"),
        "a.txt.gz": gzip.compress(plain.encode()),
        "a.jsonl": lines,
        "c4.json.gz": gzip.compress(lines),
        "array.json": json.dumps(records).encode(),
        **{
            f"folder/{name}": x.encode()
            for name, x in zip(("a/x.txt", "b", "licensed/d/e.txt"), DOCUMENTS, strict=True)
        },
        **dict.fromkeys(("folder/.git/index", "folder/README.md"), b"\xff"),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(DOCUMENTS)])
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner.jsonl", lines)

    found = {path.name: open_documents(DataConfig(train=str(path)), "train") for path in tmp_path.iterdir()}
    assert {name: list(x.texts()) for name, x in found.items()} == dict.fromkeys(found, READ)
    assert (len(found), len({x.fingerprint for x in found.values()})) == (11, 1)


@pytest.mark.parametrize("name", ["books.jsonl", "books.json", "books.parquet", "books.txt"])
def test_whole_books_are_read_one_at_a_time(name, tmp_path):
    books, path = [f"{number}" + "x" * 1_200_000 for number in range(60)], tmp_path / name
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": books}), path)
    else:
        path.write_text("\n".join(x if path.suffix == ".txt" else json.dumps({"text": x}) for x in books))
    tracemalloc.start()
    documents = open_documents(DataConfig(train=str(path)), "train")
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert documents.characters == sum(map(len, books))
    assert peak < 0.7 * documents.characters


@pytest.mark.parametrize(
    ("name", "content", "words", "message"),
    [
        ("a.jsonl", b'{"body": "A dog."}\n', (), "a.jsonl: looked for text, but found body.*source_column"),
        ("a.jsonl", b'{"text": "A dog."}\n{"text": [1]}\n', (), "a.jsonl, line 2"),
        ("a.txt", b"A dog.\n\xe4\n", (), "a.txt, line 2: not UTF-8"),
        ("a.txt", b" \n\n", (), "a.txt has no text"),
        ("a.txt", b"A dog.", (), "tokens to train on, and one row takes 34"),
        ("a.txt", b"A dog.", ("data.train=nowhere",), "there is no file at nowhere"),
        ("a.txt", b"A dog.", ("data.train={path: a.txt, source_column: body}",), "not read by columns"),
        ("a.txt", b"A dog.", ("data.train={path: a.txt, weight: 2}",), "no use for weight"),
        ("a.txt", b"A dog.", ("data.valid=a.txt",), "all of a.txt is in data.valid too"),
        ("a.txt", b"A dog.", ("data.source_lang=en",), "data.source_lang is for pairs"),
        ("a.txt", b"A dog.", ("data.max_length=2048",), "114 spans, but the tokenizer has 100 sentinels"),
    ],
)
def test_bad_input_is_named(name, content, words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(attn_jax.UserError, match=message):
        (data := prepared(name, *words)).stream(data.config)


@pytest.mark.parametrize("seed", range(10))
def test_passages_lose_nothing_and_end_between_words_where_they_can(seed):
    rng = np.random.default_rng(seed)
    words = ["x" * size for size in rng.choice([1, 7, 999, 1000, 2500], 60, p=[0.4, 0.45, 0.05, 0.05, 0.05])]
    cut = passages(" ".join(words))
    assert max(map(len, cut)) <= 1000
    assert " ".join(cut).split() == [word[at : at + 1000] for word in words for at in range(0, len(word), 1000)]


def test_a_document_is_trained_on_or_held_out_with_all_its_copies(text):
    data = prepared(text)
    train, valid = (data.tokenizer.decode(np.fromfile(data.folder / f"{x}.tokens", "<u2")) for x in ("train", "valid"))
    documents = text.read_text("utf-8").split("\n\n")
    held_out = [x for x in dict.fromkeys(documents) if x in valid]
    assert valid == " ".join(held_out)
    assert train == " ".join(x for x in documents if x not in held_out)
    assert 0.04 < 1 - len(train) / len(" ".join(documents)) < 0.055

    pairs = data.validation_pairs(data.config)
    sources, targets = (side.lists(np.arange(len(side.lengths))) for side in pairs)
    rows = [restored([*a, 1], [*b, 1], data.tokenizer.sentinels) for a, b in zip(sources, targets, strict=True)]
    assert valid.startswith(whole := data.tokenizer.decode(sum(rows, []))) and len(whole) > len(valid) - 15  # noqa: RUF017
    other = prepared(text, "seed=5")
    assert np.array_equal(other.validation_pairs(other.config).source.parts[0], pairs.source.parts[0])


def test_a_given_validation_set_is_not_trained_on(text, tmp_path):
    (tmp_path / "valid.txt").write_text(first := text.read_text("utf-8").partition("\n")[0], "utf-8")
    data = prepared(text, f"data.valid={tmp_path / 'valid.txt'}")
    train, valid = (data.tokenizer.decode(np.fromfile(data.folder / f"{x}.tokens", "<u2")) for x in ("train", "valid"))
    assert (valid, first in train) == (first, False)


def test_a_sentinel_in_a_prompt_is_one_token_but_in_the_corpus_it_is_text(text, tmp_path):
    (tmp_path / "a.txt").write_text("Write <extra_id_0> for a gap. " * 30)
    data = prepared(tmp_path / "a.txt")
    tokenizer = data.tokenizer
    assert len(tokenizer.sentinels) == 100
    assert not np.isin(np.fromfile(data.folder / "train.tokens", "<u2"), tokenizer.sentinels).any()
    for prompt in ("<extra_id_1> for", "Write <extra_id_1>.", "a (<extra_id_1>)"):
        [ids] = tokenizer.encode([prompt])
        assert (ids.count(tokenizer.sentinels[1]), ids) == (1, tokenizer.encode_one(prompt))
        assert tokenizer.decode(ids) == prompt.replace("(", "( ")


def counting_stream(path, tokens, rows=5, seed=0):
    """A stream of the text 2, 3, 4 and so on."""
    np.arange(2, 2 + tokens, dtype="<i4").tofile(path)
    return CorruptedStream(path, "<i4", 34, corrupt, Shape(rows, 32, 8), seed)


@pytest.mark.parametrize("tokens", [34, 35, 169, 170, 171, 5000])
def test_an_epoch_has_all_the_text_in_full_rows_and_the_next_has_other_rows(tokens, tmp_path):
    stream, epochs = counting_stream(tmp_path / "tokens", tokens), []
    for epoch in range(2):
        batches = [batch for batch, _ in stream.epoch(Cursor(epoch))]
        assert all(batch.source_segments.all() and batch.target_segments.all() for batch in batches)
        rows = np.array([restored(*pair) for x in batches for pair in zip(x[0].tolist(), x[1].tolist(), strict=True)])
        assert (set(rows.flat), rows.size < tokens + 5 * 34) == (set(range(2, 2 + tokens)), True)
        assert (np.diff(rows) % tokens == 1).all()
        epochs.append(rows[:, 0])
    if tokens == 5000:
        assert len(set(epochs[0]) & set(epochs[1])) < 5
        assert len(set(np.diff(epochs[0]) % tokens)) > 70  # of 149 steps from one row to the next


@pytest.mark.parametrize(("hosts", "parts"), [(1, 4), (2, 1), (3, 2), (8, 1)])
def test_a_cursor_resumes_exactly_and_hosts_share_one_update(hosts, parts, tmp_path):
    stream = counting_stream(tmp_path / "tokens", 500)
    whole = list(islice(stream.from_cursor(Cursor()), 8))
    for (_, cursor), (expected, after) in zip(whole, whole[1:], strict=False):  # noqa: RUF007
        shares, cursors = zip(
            *(next(stream.from_cursor(cursor, Share(x, hosts, parts))) for x in range(hosts)), strict=True
        )
        assert (set(cursors), {len(x.source) % parts for x in shares}) == ({after}, {0})
        for found, wanted in zip(map(np.concatenate, zip(*shares, strict=True)), expected, strict=True):
            assert np.array_equal(found[:5], wanted) and not found[5:].any()


def test_a_stream_of_a_huge_file_takes_no_memory(tmp_path):
    with (tmp_path / "tokens").open("wb") as file:
        file.truncate(2**36)  # which takes no room on the disk
    tracemalloc.start()
    next(CorruptedStream(tmp_path / "tokens", "<u2", 34, corrupt, Shape(5, 32, 8), 0).from_cursor(Cursor(3, 0, 10**8)))
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 10**6
