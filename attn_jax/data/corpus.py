"""From the `data` settings to sentence pairs."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from attn_jax.config.schema import BuiltIn, CorpusSpec, DataConfig, FilePair
from attn_jax.data import multi30k, synthetic
from attn_jax.data.text import COMPRESSIONS, check_aligned, read_lines
from attn_jax.errors import UserError
from attn_jax.files import cache_root

Pair = tuple[str, str]
Split = Literal["train", "valid", "test"]


@dataclass(frozen=True)
class Corpus:
    """Pairs that were read once and found sound, and can be streamed again."""

    name: str
    size: int
    fingerprint: str  # of the text alone: moving or compressing the files does not change it
    pairs: Callable[[], Iterator[Pair]]
    files: tuple[Path, ...] = ()


def open_corpora(config: DataConfig, split: Split) -> list[Corpus]:
    """The corpora of `data.train`, `data.valid` or `data.test`."""
    return [_open(spec, config, f"data.{split}") for spec in specs(config, split)]


def specs(config: DataConfig, split: Split) -> tuple[CorpusSpec, ...]:
    value = getattr(config, split)
    return value if isinstance(value, tuple) else () if value is None else (value,)


def read_sides(corpora: Sequence[Corpus]) -> tuple[list[str], list[str]]:
    """All sources and all targets in memory, as befits a validation or test set."""
    pairs = [pair for corpus in corpora for pair in corpus.pairs()]
    return [source for source, _ in pairs], [target for _, target in pairs]


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """The same data, named so that a command in another working directory finds it."""

    def absolute(spec: Any) -> Any:
        if isinstance(spec, tuple):
            return tuple(map(absolute, spec))
        if isinstance(spec, FilePair):
            return FilePair(absolute(spec.source), absolute(spec.target))
        return str(Path(spec).expanduser().absolute()) if isinstance(spec, str) else spec

    paths = {name: absolute(getattr(config, name)) for name in ("train", "valid", "test", "dir")}
    return dataclasses.replace(config, **paths)


def _open(spec: CorpusSpec, config: DataConfig, key: str) -> Corpus:
    languages = (config.source_lang or "", config.target_lang or "")
    if isinstance(spec, BuiltIn):
        return _open_built_in(spec, config, languages, key)
    if isinstance(spec, FilePair):
        return _open_files(Path(spec.source).expanduser(), Path(spec.target).expanduser())
    files = []
    for language in languages:
        if not (file := _find(Path(f"{spec}.{language}").expanduser())):
            raise UserError(
                f"{key}: there is no file {spec}.{language}, plain or compressed. Give the path of the two files "
                f"without .{languages[0]} and .{languages[1]}, or {{source: FILE, target: FILE}}."
            )
        files.append(file)
    return _open_files(*files)


def _open_built_in(spec: BuiltIn, config: DataConfig, languages: tuple[str, str], key: str) -> Corpus:
    known = synthetic.LANGUAGES if spec.dataset == "synthetic" else multi30k.LANGUAGES
    if not set(languages) <= set(known):
        raise UserError(
            f"{key}: the {spec.dataset} data has the languages {', '.join(known)}, not {' and '.join(languages)}. "
            f"Set {key} to your own files, or to null."
        )
    if spec.dataset == "synthetic":
        sides = [synthetic.sentences(spec.split, language) for language in languages]
        (size, source), (_, target) = map(_scan, sides)
        name = f"synthetic {spec.split} sentences, made by a small grammar"
        return Corpus(name, size, source + target, lambda: zip(*sides, strict=True))
    folder = Path(config.dir).expanduser() if config.dir else cache_root() / "multi30k"
    paths = [folder / f"{multi30k.FILE_STEMS[spec.split]}.{language}" for language in languages]
    return _open_files(*(_find(path) or multi30k.download(f"{path.name}.gz", folder) for path in paths))


def _find(path: Path) -> Path | None:
    return next((file for suffix in ("", *COMPRESSIONS) if (file := Path(f"{path}{suffix}")).is_file()), None)


def _open_files(source: Path, target: Path) -> Corpus:
    (size, source_hash), (target_size, target_hash) = _scan(read_lines(source)), _scan(read_lines(target))
    check_aligned([(source, size), (target, target_size)])
    return Corpus(
        name=f"{source} and {target}",
        size=size,
        fingerprint=source_hash + target_hash,
        pairs=lambda: zip(read_lines(source), read_lines(target), strict=True),
        files=(source, target),
    )


def _scan(lines: Iterable[str]) -> tuple[int, str]:
    count, digest = 0, hashlib.sha256()
    for line in lines:
        count += 1
        digest.update(line.encode() + b"\n")
    return count, digest.hexdigest()[:16]
