"""Works out from a corpus's settings where its text is and how to read it."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.corpus import synthetic, tfds
from attn_jax.corpus.datasets import DATASETS
from attn_jax.corpus.downloads import downloaded
from attn_jax.corpus.formats import UnusedOptionError, check_options, is_plain_side, read_rows
from attn_jax.corpus.formats.sides import Request, Row, Side
from attn_jax.corpus.own_settings import settings_of
from attn_jax.errors import UserError
from attn_jax.files.cache import cache_root
from attn_jax.text.archives import COMPRESSIONS, File, files_at, one_file

Split = Literal["train", "valid", "test"]
_HASHED_BYTES = 2**25
_READERS_VERSION = 4  # raise it when a table or a memory would give other rows


class Origin(NamedTuple):
    name: str
    files: list[File]
    request: Request
    read: Callable[[list[File], Request], Iterator[Row]] = read_rows
    templates: tuple[str | None, str | None] = (None, None)  # of the prompt and of the answer

    def identity(self) -> list[Any]:
        """Returns a cache key that changes whenever the rows might, and is quick to work out."""
        files = [[file.member, Path(str(file)).suffixes, _file_identity(file.path)] for file in self.files]
        *how, _note, quotes_are_text, rules, keeps_line_breaks, _longest = self.request
        identity = [files or self.name, [*how, None], *([self.templates] if any(self.templates) else [])]
        if all(map(is_plain_side, self.files)) and len(files) != 1:
            return identity
        return [*identity, quotes_are_text, rules, _READERS_VERSION, *(["line breaks"] if keeps_line_breaks else [])]


def specs(config: DataConfig, split: Split) -> list[CorpusConfig]:
    value = getattr(config, split)
    values = value if isinstance(value, tuple) else () if value is None else (value,)
    return [CorpusConfig(path=spec) if isinstance(spec, str) else spec for spec in values]


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """Returns `config` with absolute paths, so that a command in another working directory finds the data."""

    def absolute(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(absolute, value))
        if isinstance(value, CorpusConfig):
            return within(value, "path", "source", "target")
        return value and str(Path(value).expanduser().absolute())

    def within(settings: Any, *names: str) -> Any:
        return dataclasses.replace(settings, **{name: absolute(getattr(settings, name)) for name in names})

    return within(config, "train", "valid", "test", "dir", "cache_dir")


def locate(spec: CorpusConfig, config: DataConfig, key: str) -> Origin:
    """Finds a corpus's files, to be read from its `source_lang` to its `target_lang` even if it is reversed."""
    config = settings_of(spec, config)
    if spec.reverse and (config.prompt or config.answer):
        raise UserError(f"{key}: reverse does not go with a template. Swap the columns in prompt and answer instead.")
    return _locate(spec, config, key)._replace(templates=(config.prompt, config.answer))


def _locate(spec: CorpusConfig, config: DataConfig, key: str) -> Origin:
    request = _request(spec, config)
    sides = request.sides
    if spec.tfds and request.keeps_line_breaks and tfds.has_features(spec.tfds, config):
        file = tfds.exported_table(spec.tfds, spec.split or "", config)
        return Origin(f"{spec.tfds}, split {spec.split}", [file], request)
    if spec.tfds:
        files = tfds.exported(spec.tfds, spec.split or "", sides, config)
        return Origin(f"{spec.tfds}, split {spec.split}", files, Request(sides))
    if spec.dataset:
        return _locate_built_in(spec, config, Request(sides), key)
    if spec.path:
        files = _files_for_path(spec.path, [side.language or side.role for side in sides], key)
    else:
        files = [one_file(spec.source or ""), one_file(spec.target or "")]
    for file in files:
        if not file.path.is_file():
            raise UserError(f"{key}: {file} is a pipe or a device, which cannot be read twice. Save it as a file.")
    return Origin(" and ".join(map(str, files)), files, request)


def check_reading_options(config: DataConfig, *splits: Split) -> None:
    """Refuses a key of a corpus that its files have no use for. It reads and downloads nothing."""
    for split in splits:
        for spec in specs(config, split):
            files = [] if spec.dataset or spec.tfds else locate(spec, config, f"data.{split}").files
            if spec.tfds and tfds.has_features(spec.tfds, config):
                spec = dataclasses.replace(spec, source_column=None, target_column=None)
            try:
                check_options(files, _request(spec, settings_of(spec, config)))
            except UnusedOptionError as error:
                raise UnusedOptionError(f"data.{split}: {error}") from None


def _request(spec: CorpusConfig, config: DataConfig) -> Request:
    source = Side("source", config.source_lang or "", spec.source_column)
    target = Side("target", config.target_lang or "", spec.target_column)
    request = Request((source, target), spec.encoding or config.encoding, spec.header, spec.delimiter, spec.sheet)
    rules: dict[str, Any] = {"tsv_quotes_are_text": config.tsv_quotes_are_text, "reading_rules": config.reading_rules}
    return request._replace(keeps_line_breaks=config.keeps_line_breaks, **rules)


def _files_for_path(path: str, languages: list[str], key: str) -> list[File]:
    """Returns the one file at `path`, or one for each side, whose suffixes are `languages`."""
    if files := files_at(path):
        by_language = [[file for file in files if file.suffix == f".{code.lower()}"] for code in languages]
        if all(len(found) == 1 for found in by_language) and len(files) > 1:  # an archive with a file a side
            return [found[0] for found in by_language]
        return [one_file(path)]
    for language in languages:
        if not (file := _find_plain_or_compressed(f"{path}.{language}")):
            raise UserError(
                f"{key}: there is no file {path}.{language}, plain or compressed, and no {path}. Give one file with "
                f"both sides, the path of two without .{languages[0]} and .{languages[1]}, or {{source: F, target: F}}."
            )
        files.append(file)
    return files


def _find_plain_or_compressed(path: str) -> File | None:
    return next((one_file(path + end) for end in ("", *COMPRESSIONS, ".zip", ".xml") if files_at(path + end)), None)


def _locate_built_in(spec: CorpusConfig, config: DataConfig, request: Request, key: str) -> Origin:
    dataset = DATASETS.get(spec.dataset or "")
    known = dataset.languages if dataset else synthetic.LANGUAGES
    languages, split = [side.language or "" for side in request.sides], spec.split or ""
    if not set(languages) <= set(known):
        given = " and ".join(language or "none" for language in languages)
        raise UserError(
            f"{key}: the {spec.dataset} data has the languages {', '.join(known)}, not {given}. "
            f"Set {key} to your own files, or to null."
        )
    if split not in get_args(Split):
        raise UserError(f"{key}: the {spec.dataset} data has no split {split}. Choose train, valid or test.")
    if dataset is None:
        pairs = list(zip(*(synthetic.sentences(split, language) for language in languages), strict=True))
        name = f"synthetic {split} sentences, made by a small grammar"
        return Origin(name, [], request, lambda *_: enumerate(pairs, 1))
    folder = Path(config.dir).expanduser() if config.dir else cache_root(config.cache_dir) / str(spec.dataset)
    files = []
    for name in (f"{dataset.stems[split]}.{language}" for language in languages):
        found, served = _find_plain_or_compressed(str(folder / name)), name + dataset.suffix
        if not found or (found.path.name == served and not config.dir):  # a download in the cache is checked again
            found = File(downloaded(dataset.url + served, dataset.sha256[served], folder, is_cache=not config.dir))
        files.append(found)
    return Origin(" and ".join(map(str, files)), files, request)


def _file_identity(path: Path) -> Any:
    status = path.stat()
    if status.st_size < _HASHED_BYTES:  # it could be rewritten within one tick of the file system's clock
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
