import bz2
import functools
import gzip
import hashlib
import http.server
import lzma
import re
import threading

import pytest

from attn_jax.config.loading import load_config
from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.corpus import index as corpus
from attn_jax.corpus import origins, synthetic
from attn_jax.corpus.datasets import DATASETS
from attn_jax.corpus.index import open_corpora, read_pairs
from attn_jax.errors import UserError
from tests.helpers import write_lines

MULTI30K = CorpusConfig(dataset="multi30k", split="train")


def open_train(spec, **settings):
    return open_corpora(DataConfig(**{"source_lang": "en", "target_lang": "de", "train": spec} | settings), "train")


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files_are_the_same_corpus_and_broken_ones_are_named(tmp_path, suffix, library):
    for language, text in (("en", b"a\nb\n"), ("de", b"x\ny\n")):
        (tmp_path / f"plain.{language}").write_bytes(text)
        (tmp_path / f"small.{language}{suffix}").write_bytes(library.compress(text))
    plain, small = open_train((str(tmp_path / "plain"), str(tmp_path / "small")))
    assert list(small.pairs()) == [("a", "x"), ("b", "y")]
    assert small.fingerprint == plain.fingerprint

    for broken in (library.compress(b"x\ny\n")[:-6], b"never compressed\n"):
        (tmp_path / f"small.de{suffix}").write_bytes(broken)
        with pytest.raises(UserError, match=f"cannot read .*small.de{suffix}"):
            open_train(str(tmp_path / "small"))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"a\nb\nc\n", b"x\ny\n", r"a\.en has 3 lines but .*a\.de has 2"),
        (b"a\nb\n", b"x\n\xfcber\n", r"a\.de, line 2: not UTF-8"),
        (b"", b"", r"a\.en is empty"),
        (b"a" * (2**20 + 1), b"x", r"a\.en, line 1: over 1,048,576 characters"),
        (b"a\n", None, r"data\.train: there is no file .*a\.de"),
    ],
    ids=["unequal", "latin-1", "empty", "endless-line", "missing"],
)
def test_bad_files_are_refused_by_name(tmp_path, source, target, message):
    (tmp_path / "a.en").write_bytes(source)
    if target is not None:
        (tmp_path / "a.de").write_bytes(target)
    with pytest.raises(UserError, match=message):
        open_train(str(tmp_path / "a"))


def test_a_large_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(origins, "_HASHED_BYTES", 0)
    monkeypatch.setattr(corpus, "_write_index", lambda *parts, write=corpus._write_index: reads.append(write(*parts)))
    path = str(write_lines(tmp_path / "a.tsv", ["one\teins"]))
    assert open_train(path)[0].fingerprint == (first := open_train(path)[0].fingerprint)
    write_lines(tmp_path / "a.tsv", ["two\tzwei!"])
    assert (open_train(path)[0].fingerprint != first, len(reads)) == (True, 2)


def test_a_corpus_can_be_reversed_and_tagged(tmp_path):
    path = str(write_lines(tmp_path / "a.tsv", ["de\ten", "eins\tone"]))
    both = open_train((CorpusConfig(path=path, tag="de"), CorpusConfig(path=path, tag="en", reverse=True)))
    assert read_pairs(both) == [(">>de<< one", "eins"), (">>en<< eins", "one")]


def test_synthetic_splits_share_no_sentence():
    sources = [line for split in ("train", "valid", "test") for line in synthetic.sentences(split, "en")]
    assert len(set(sources)) == len(sources) == 30_500


def test_synthetic_german_is_reordered():
    pairs = read_pairs(open_train(CorpusConfig(dataset="synthetic", split="train")))
    for english, german in [
        ("forty-two", "zweiundvierzig"),
        (r"because the \w+ has sold", r", weil .* verkauft hat\.$"),
        (r"^If .*, the child can buy", r"^Wenn .*, kann das Kind .* kaufen\.$"),
    ]:
        matching = [target for source, target in pairs if re.search(english, source)]
        assert matching
        assert all(re.search(german, target) for target in matching)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a two-line Multi30k on loopback. Yields its folder and the requests that it got."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()
    for name, text in (("train.en.gz", b"a\nb\n"), ("train.de.gz", b"x\ny\n")):
        (folder / name).write_bytes(gzip.compress(text))
        monkeypatch.setitem(DATASETS["multi30k"].sha256, name, hashlib.sha256((folder / name).read_bytes()).hexdigest())

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(DATASETS["multi30k"], "url", f"http://127.0.0.1:{httpd.server_port}/")
        yield folder, requests
        httpd.shutdown()


def test_multi30k_is_downloaded_once(server, tmp_path):
    for _ in range(2):
        [corpus] = open_train(MULTI30K, dir=str(tmp_path / "new/folder"))
        assert list(corpus.pairs()) == [("a", "x"), ("b", "y")]
    assert server[1] == ["/train.en.gz", "/train.de.gz"]


def test_a_file_in_data_dir_is_used_as_it_is(server, tmp_path):
    write_lines(tmp_path / "train.en", ["my", "own"])
    [corpus] = open_train(MULTI30K, dir=str(tmp_path))
    assert list(corpus.pairs()) == [("my", "x"), ("own", "y")]
    assert server[1] == ["/train.de.gz"]


@pytest.mark.parametrize(("tampered", "reason"), [(True, "had the wrong checksum"), (False, "failed")])
def test_a_bad_download_leaves_nothing_and_says_what_to_fetch(server, tmp_path, tampered, reason):
    (server[0] / "train.en.gz").unlink()
    if tampered:
        (server[0] / "train.en.gz").write_bytes(gzip.compress(b"c\nd\n"))
    with pytest.raises(UserError, match=rf"data/train.en.gz is missing.* {reason}.* Fetch http://127.*/train.en.gz"):
        open_train(MULTI30K, dir=str(tmp_path / "data"))
    assert not list((tmp_path / "data").glob("[!.]*"))


def test_iwslt15_is_downloaded_as_plain_files(server, tmp_path, monkeypatch):
    monkeypatch.setattr(DATASETS["iwslt15"], "url", DATASETS["multi30k"].url)
    for name, lines in (("train.en", ["a", "b"]), ("train.vi", ["x", "y"])):
        content = write_lines(server[0] / name, lines).read_bytes()
        monkeypatch.setitem(DATASETS["iwslt15"].sha256, name, hashlib.sha256(content).hexdigest())
    data = load_config("iwslt15_envi", f"data.cache_dir={tmp_path / 'cache'}").data
    for _ in range(2):
        [found] = corpus.open_corpora(data, "train")
        assert list(found.pairs()) == [("a", "x"), ("b", "y")]
        (tmp_path / "cache/iwslt15/train.vi").write_text("damaged\n")
    assert server[1] == ["/train.en", "/train.vi", "/train.vi"]


@pytest.mark.parametrize("name", DATASETS)
def test_the_checksums_are_those_of_the_real_files(real_data, name):
    for served, sha256 in DATASETS[name].sha256.items():
        if name == "iwslt15" and served.startswith("train"):  # copies of these are often cleaned or shuffled
            continue
        content = (real_data / name / f"{served.removesuffix('.gz')}.gz").read_bytes()
        assert hashlib.sha256(content if served.endswith(".gz") else gzip.decompress(content)).hexdigest() == sha256
