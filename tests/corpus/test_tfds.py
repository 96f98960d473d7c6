"""tensorflow-datasets as a source: the real WMT 2014 builder on small archives, and prepared sets."""

import gzip
import io
import json
import shutil
import struct
import sys
import tarfile

import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.translate import wmt, wmt14

from attn_jax.config.loading import load_config
from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.corpus.documents import open_documents
from attn_jax.corpus.index import open_corpora, read_pairs
from attn_jax.errors import UserError

tfds.core.utils.gcs_utils._is_gcs_disabled = True
ARCHIVES = {
    "training-parallel-europarl-v7.tgz": ["training/europarl-v7.{x}-en.{side}"],
    "training-parallel-commoncrawl.tgz": ["commoncrawl.{x}-en.{side}"],
    "training-parallel-nc-v9.tgz": ["training/news-commentary-v9.{x}-en.{side}"],
    "training-parallel-un.tgz": ["un/undoc.2000.{x}-en.{side}"],
    "training-giga-fren.tar": ["giga-fren.release2.fixed.{side}.gz"],
    "dev.tgz": [
        "dev/newstest2013.{side}",
        "dev/newstest2014-{x}en-src.{side}.sgm",
        "dev/newstest2014-{x}en-ref.{side}.sgm",
    ],
}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    for archive, patterns in ARCHIVES.items():
        members = {p.format(x=x, side=side): side for p in patterns for x in ("de", "fr") for side in (x, "en")}
        with tarfile.open(folder / archive, "w:gz" if archive.endswith("tgz") else "w") as tar:
            for name, side in members.items():
                lines = [f"{side} sentence {n} of {name[:14]}" for n in range(12)]
                lines[3] = "" if side == "en" and archive != "dev.tgz" else f"{side} with\u2028odd\x85breaks"
                if name.endswith("sgm"):
                    lines = ["<srcset>", '<doc docid="a">', *(f'<seg id="{n}">{x}</seg>' for n, x in enumerate(lines))]
                content = "".join(f"{line}\n" for line in lines).encode()
                content = gzip.compress(content) if name.endswith("gz") else content
                (entry := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    return folder


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    for part in wmt.DATASET_MAP.values():
        monkeypatch.setattr(part, "_urls", [url.replace("http", "unreachable", 1) for url in part._urls])


@pytest.mark.parametrize(("language", "train_pairs"), [("de", 33), ("fr", 55)])
def test_wmt_gives_what_the_builder_itself_reads_in_file_order(archives, tmp_path, language, train_pairs):
    for archive in ARCHIVES:
        with tarfile.open(archives / archive) as tar:
            tar.extractall(tmp_path, filter="data")
    builder = wmt14.Wmt14Translate(config=f"{language}-en", data_dir=tmp_path / "unused")
    data = load_config(f"wmt14_en{language}_base", f"data.dir={archives}").data
    for ours, theirs, size in (("train", "train", train_pairs), ("valid", "validation", 12), ("test", "test", 12)):
        subsets = builder.subsets[theirs]
        examples = builder._generate_examples(subsets, {name: [str(tmp_path)] for name in subsets})
        found = read_pairs(open_corpora(data, ours))
        assert found == [(example["en"], example[language]) for _, example in examples]
        assert len(found) == size
    assert "tensorflow" not in sys.modules


def test_prepare_leaves_nothing_for_the_run_to_do(cli, archives, tmp_path, monkeypatch):
    words = "wmt14_ende_base", f"data.dir={archives}", "data.cache_dir=moved"
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / "usual"))
    first, second = (cli("prepare", *words)[2] for _ in "12")
    assert ["training a tokenizer" in log for log in (first, second)] == [True, False]
    assert ["reading wmt14" in log for log in (first, second)] == [True, False]
    assert "33 pairs read, 33 kept" in second
    assert list((tmp_path / "moved/tokens").glob("*/store.json"))
    assert not (tmp_path / "usual").exists()


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [
        (
            "wmt14_translate/de-en",
            "train",
            r"europarl-v7.tgz is missing.* Fetch unreachable://.*v7.tgz into that folder",
        ),
        ("wmt14_translate/de-en", "test", "dev.tgz .* Delete it, or fetch it again"),
        ("wmt14_translate/de-en", "dev", "Choose one of train, validation, test"),
        ("wmt14_translate/fr-en", "test", "has fr and en, not en and de"),
        ("wmt14_translate/xx-en", "test", "Choose one of cs-en, de-en"),
        ("ted_hrlr_translate/pt_to_en", "test", "is not prepared in"),
        ("community:name", "test", "is not a data set's name"),
    ],
)
def test_what_cannot_be_read_says_what_to_do(archives, tmp_path, name, split, message):
    (tmp_path / "dev.tgz").write_bytes((archives / "dev.tgz").read_bytes()[:300])
    with pytest.raises(UserError, match=message):
        open_corpora(
            DataConfig(
                source_lang="en", target_lang="de", train=CorpusConfig(tfds=name, split=split), dir=str(tmp_path)
            ),
            "train",
        )


PAIRS = [(f"one {n}", f"eins ü {n}") for n in range(10)]


class TinyTranslate(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.Translation(languages=["de", "en"]))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from ((source, {"en": source, "de": target}) for source, target in PAIRS)


def rewrite_as_tfrecord(builder):
    """tensorflow-datasets' default format, which only TensorFlow would write."""
    [shard] = builder.data_path.glob("*.parquet*")
    records = [builder.info.features.serialize_example({"en": source, "de": target}) for source, target in PAIRS]
    framed = b"".join(struct.pack("<Q4x", len(record)) + record + bytes(4) for record in records)
    shard.with_name(shard.name.replace("parquet", "tfrecord")).write_bytes(framed)
    shard.unlink()
    info = builder.data_path / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))


@pytest.mark.parametrize("kind", ["array_record", "parquet", "tfrecord"])
def test_a_prepared_set_is_read_in_any_file_format(tmp_path, kind):
    builder = TinyTranslate(data_dir=tmp_path, file_format="parquet" if kind == "tfrecord" else kind)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    if kind == "tfrecord":
        rewrite_as_tfrecord(builder)

    def read(split):
        spec = CorpusConfig(tfds="tiny_translate", split=split)
        return read_pairs(
            open_corpora(DataConfig(source_lang="en", target_lang="de", train=spec, dir=str(tmp_path)), "train")
        )

    assert sorted(whole := read("train")) == PAIRS
    assert read("train[2:5]") == whole[2:5]
    spec = CorpusConfig(tfds="tiny_translate", split="train", source_column="de")
    assert list(open_documents(DataConfig(train=spec, dir=str(tmp_path)), "train").texts()) == [de for _, de in whole]
    spec = CorpusConfig(tfds="tiny_translate", split="train", prompt="{de}\n{en}?", answer="{en}")
    filled = read_pairs(open_corpora(DataConfig(train=spec, dir=str(tmp_path)), "train"))
    assert filled == [(f"{de}\n{en}?", en) for en, de in whole]


def test_a_set_that_is_prepared_anew_gives_its_new_text(tmp_path, monkeypatch):
    corpus = CorpusConfig(tfds="tiny_translate", split="train")
    data = DataConfig(source_lang="en", target_lang="de", train=corpus, dir=str(tmp_path))
    for pairs in (PAIRS, [(source, target.upper()) for source, target in PAIRS]):
        shutil.rmtree(tmp_path / "tiny_translate", ignore_errors=True)
        monkeypatch.setitem(globals(), "PAIRS", pairs)
        builder = TinyTranslate(data_dir=tmp_path, file_format="parquet")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        assert sorted(read_pairs(open_corpora(data, "train"))) == pairs
