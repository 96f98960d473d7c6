"""Reads tensorflow-datasets without TensorFlow. A split is written out once, as two text files in the cache."""

import importlib
import json
import logging
import os
import re
import shutil
import struct
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from etils import epath

from attn_jax.config.schema import DataConfig
from attn_jax.corpus.downloads import downloaded
from attn_jax.corpus.formats import every_row, read_rows
from attn_jax.corpus.formats.records import record_rows
from attn_jax.corpus.formats.sides import Request, Row, Side
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root, cached
from attn_jax.text.archives import File
from attn_jax.text.languages import primary_language
from attn_jax.text.tokenizer import one_line

log = logging.getLogger(__name__)

_RECIPE_VERSION = 1


def exported(name: str, split: str, sides: tuple[Side, ...], config: DataConfig) -> list[File]:
    """Writes a split to the cache, and returns its two files. `data.dir` holds prepared sets and WMT's archives."""
    data_dir, cache = config.dir and str(Path(config.dir).expanduser().absolute()), cache_root(config.cache_dir)

    def build(folder: Path) -> None:
        log.info("reading %s, split %s", name, split)
        with (folder / "source").open("wb") as source, (folder / "target").open("wb") as target:
            for texts in every_row(_rows(name, split, sides, data_dir, cache, folder), name):
                for file, text in zip((source, target), texts, strict=True):
                    file.write(one_line(text).encode() + b"\n")

    inputs = [_RECIPE_VERSION, name, split, sides, data_dir, *_prepared_files(name, data_dir)]
    folder = cached(cache, "tfds", inputs, build, _is_complete)
    return [File(folder / "source"), File(folder / "target")]


def exported_table(name: str, split: str, config: DataConfig) -> File:
    """Writes a prepared set's split to the cache as JSON Lines, with all its features and their line breaks."""
    data_dir = config.dir and str(Path(config.dir).expanduser().absolute())

    def build(folder: Path) -> None:
        log.info("reading %s, split %s", name, split)
        if (examples := _prepared_examples(name, split, data_dir)) is None:
            raise _not_prepared_error(name, data_dir)
        with (folder / "records.jsonl").open("w", encoding="ascii") as file:
            file.writelines(json.dumps(example) + "\n" for example in examples)

    inputs = [_RECIPE_VERSION, name, split, data_dir, *_prepared_files(name, data_dir)]
    return File(cached(cache_root(config.cache_dir), "tfds", inputs, build) / "records.jsonl")


def has_features(name: str, config: DataConfig) -> bool:
    """Returns whether a data set has columns to choose. WMT's archives, read unless it is prepared, have none."""
    return not name.startswith("wmt") or bool(_prepared_files(name, config.dir))


def _prepared_files(name: str, data_dir: str | None) -> list[tuple[str, int, int]]:
    """Lists the names, sizes and times of a prepared set's files, to notice a change without importing TFDS."""
    root = Path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    files = sorted(filter(Path.is_file, (root / name.partition(":")[0].lstrip("/")).rglob("*")))
    return [(str(file.relative_to(root)), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _is_complete(folder: Path) -> bool:
    """Returns whether both sides of an export have equally many lines, and no runs of zero bytes."""
    counts = []
    for path in (folder / "source", folder / "target"):
        if not path.is_file():
            return False
        lines = 0
        with path.open("rb") as file:
            while block := file.read(2**22):
                if b"\0\0" in block:
                    return False
                lines += block.count(b"\n")
        counts.append(lines)
    return counts[0] == counts[1] > 0


def _rows(
    name: str, split: str, sides: tuple[Side, ...], data_dir: str | None, cache: Path, scratch: Path
) -> Iterator[Row]:
    if (examples := _prepared_examples(name, split, data_dir)) is None:
        return _wmt_rows(_wmt_builder(name, data_dir), split, sides, data_dir, cache, scratch)
    return record_rows(enumerate(examples, 1), name, Request(sides))


def _prepared_examples(name: str, split: str, data_dir: str | None) -> Iterator[Any] | None:
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):  # a namespace would be looked up on the network
        raise UserError(f"{name} is not a data set's name. Write it like wmt14_translate/de-en.")
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        return None
    try:
        parts = builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise UserError(f"{name} has no split {split}. Choose one of {', '.join(builder.info.splits)}.") from None
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        examples = builder.as_data_source(split)
    else:  # its own readers need TensorFlow for TFRecord, and ignore a slice of Parquet
        read = _parquet_records if builder.info.file_format == tfds.core.FileFormat.PARQUET else _tfrecords
        records = (x for part in parts for x in islice(read(part.filename), part.skip, part.skip + part.take))
        examples = map(builder.info.features.deserialize_example_np, records)
    return map(_decode_strings, examples)


def _parquet_records(path: str) -> Iterator[bytes]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096):
        yield from batch.column(0).to_pylist()


def _tfrecords(path: str) -> Iterator[bytes]:
    """Yields the records of a TFRecord file. Each is stored as its length, a checksum, its bytes and a checksum."""
    with epath.Path(path).open("rb") as file:
        while head := file.read(12):
            size = struct.unpack("<Q", head[:8].ljust(8))[0]
            if size > 2**30 or len(record := file.read(size + 4)) < size + 4:
                raise UserError(f"{path} is cut short or damaged. Prepare the data set again.")
            yield record[:-4]


def _decode_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decode_strings(inner) for key, inner in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return list(map(_decode_strings, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _wmt_builder(name: str, data_dir: str | None) -> Any:
    if not (match := re.fullmatch(r"wmt(1[4-9])_translate/(\w+)-(\w+)(:.*)?", name)):
        raise _not_prepared_error(name, data_dir)
    year, *languages = match.groups()[:3]
    kind = getattr(importlib.import_module(f"tensorflow_datasets.translate.wmt{year}"), f"Wmt{year}Translate")
    for config in kind.BUILDER_CONFIGS:
        if set(config.language_pair) == set(languages):  # one config serves both directions
            return kind(config=config, data_dir=data_dir)
    raise UserError(f"there is no {name}. Choose one of {', '.join(config.name for config in kind.BUILDER_CONFIGS)}.")


def _wmt_rows(
    builder: Any, split: str, sides: tuple[Side, ...], data_dir: str | None, cache: Path, scratch: Path
) -> Iterator[Row]:
    """Streams, in order, the files that the builder lists for a split. The builder's own reader needs TensorFlow,
    holds each file in memory, and shuffles the test sets."""
    from tensorflow_datasets.translate.wmt import DATASET_MAP

    name, pair = f"{builder.name}/{builder.builder_config.name}", list(builder.builder_config.language_pair)
    if split not in builder.subsets:
        raise UserError(f"{name} has no split {split}. Choose one of {', '.join(builder.subsets)}.")
    languages = [primary_language(side.language or "") for side in sides]
    if sorted(languages) != sorted(pair):
        raise UserError(f"{name} has {' and '.join(pair)}, not {' and '.join(languages)}. Correct the languages.")
    subsets = [(part.get_url(pair[0]), part.get_path(pair[0])) for part in map(DATASET_MAP.get, builder.subsets[split])]
    if not all(len(urls) == 1 and len(paths) == 2 and urls[0].endswith((".tgz", ".tar")) for urls, paths in subsets):
        raise _not_prepared_error(name, data_dir)

    folder = Path(data_dir) if data_dir else cache / "downloads"
    sums = {url: info.checksum for url, info in (builder.url_infos or {}).items()}
    archives = [downloaded(url, sums.get(url), folder, is_cache=not data_dir) for (url,), _ in subsets]
    for archive, (_, paths) in zip(archives, subsets, strict=True):
        with tempfile.TemporaryDirectory(dir=scratch) as unpacked:
            files = _unpack(archive, paths if languages == pair else paths[::-1], Path(unpacked))
            yield from ((number, texts) for number, texts in read_rows(files, Request(sides)) if texts and all(texts))


def _unpack(archive: Path, members: list[str], folder: Path) -> list[File]:
    files = {PurePosixPath(member): folder / PurePosixPath(member).name for member in members}
    try:
        with tarfile.open(archive, "r|*") as tar:
            for entry in tar:
                if entry.isfile() and (path := files.get(PurePosixPath(entry.name))):
                    with path.open("wb") as file:
                        shutil.copyfileobj(tar.extractfile(entry), file)  # type: ignore[arg-type]
    except (tarfile.TarError, EOFError, zlib.error):
        raise UserError(f"{archive} is cut short or damaged. Delete it, or fetch it again.") from None
    if missing := [str(member) for member, path in files.items() if not path.exists()]:
        raise UserError(f"{archive} lacks {missing[0]}. Delete it, or fetch it again.")
    return [File(path) for path in files.values()]


def _not_prepared_error(name: str, data_dir: str | None) -> UserError:
    return UserError(
        f"{name} is not prepared in {data_dir or 'the folder of tensorflow-datasets'}. "
        f"Prepare it with `tfds build {name}`, or set data.dir to the folder that has it."
    )
