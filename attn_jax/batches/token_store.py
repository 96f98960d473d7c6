"""The token store: a corpus tokenised once, in flat arrays that are memory-mapped from the cache."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attn_jax.corpus.index import Corpus
from attn_jax.errors import UserError
from attn_jax.files.cache import cached
from attn_jax.files.manifests import read_manifest, write_manifest
from attn_jax.progress import Progress
from attn_jax.text.languages import Role
from attn_jax.text.tokenizer import JSON, Tokenizer
from attn_jax.text.truncation import encode_within

FORMAT_VERSION = 1
SIDES: tuple[Role, Role] = ("source", "target")
_PAIRS_AT_ONCE = 20_000
_BYTES_AT_ONCE = 2**22  # of a side; a tokenizer takes a hundred times that


class Sentences:
    """The tokens of one side of one or more corpora, with sentences numbered consecutively. No EOS is stored."""

    def __init__(self, parts: Sequence[np.ndarray], lengths: np.ndarray) -> None:
        self.parts, self.lengths = parts, lengths  # each part is a corpus's tokens, end to end
        self._starts = np.cumsum(lengths, dtype=np.int64) - lengths

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]]) -> "Sentences":
        return cls([np.fromiter(chain.from_iterable(sentences), np.int32)], np.array(list(map(len, sentences)), "<i4"))

    def tokens(self, indices: np.ndarray) -> np.ndarray:
        """Returns the tokens of these sentences, concatenated."""
        wanted = spans(self._starts[indices], self.lengths[indices])
        if len(self.parts) == 1:
            return self.parts[0][wanted].astype(np.int32)
        tokens, first = np.empty(len(wanted), np.int32), 0
        for part in self.parts:
            inside = (first <= wanted) & (wanted < first + len(part))
            tokens[inside] = part[wanted[inside] - first]
            first += len(part)
        return tokens

    def lists(self, indices: np.ndarray) -> list[list[int]]:
        """Returns a list of tokens for each of these sentences."""
        tokens = iter(self.tokens(indices).tolist())
        return [list(islice(tokens, length)) for length in self.lengths[indices].tolist()]


class TokenPairs(NamedTuple):
    source: Sentences
    target: Sentences

    @classmethod
    def of(cls, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> "TokenPairs":
        return cls(Sentences.of(sources), Sentences.of(targets))


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenates `range(start, start + length)` for each start and length."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


class Encoding(NamedTuple):
    """How one corpus becomes tokens."""

    tokenizer: Tokenizer  # set to the corpus's task
    limit: int | None = None  # of a side's tokens with EOS, past which it is truncated

    def encode(self, texts: Sequence[str], role: Role) -> tuple[list[list[int]], list[int]]:
        """Returns each text's ids, and the indices of those that were truncated."""
        if self.limit:
            return encode_within(self.tokenizer, texts, role, self.limit)
        return self.tokenizer.encode(texts, role), []


def open_store(corpora: Sequence[Corpus], encodings: Sequence[Encoding], cache: Path) -> tuple[TokenPairs, np.ndarray]:
    """Returns the tokens of `corpora`, concatenated, and whether each pair was truncated. A corpus is tokenised only if
    the cache lacks it."""
    folders = [_cached_folder(corpus, encoding, cache) for corpus, encoding in zip(corpora, encodings, strict=True)]
    is_truncated = [np.zeros(corpus.size, bool) for corpus in corpora]
    for folder, own in zip(folders, is_truncated, strict=True):
        own[read_manifest(folder / "store.json", FORMAT_VERSION, ()).get("truncated", [])] = True
    return TokenPairs(*(_open_side(folders, side) for side in SIDES)), np.concatenate(is_truncated)


def token_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<i4"


def _cached_folder(corpus: Corpus, encoding: Encoding, cache: Path) -> Path:
    tokenizer = encoding.tokenizer
    inputs = [FORMAT_VERSION, corpus.fingerprint, tokenizer.fingerprint]
    inputs += [tokenizer.frame] if any(tokenizer.needed_frame()) else []
    inputs += ["control tokens are text"] if JSON in tokenizer.files else []  # stores from before that are not used
    inputs += [tokenizer.default_tag] if tokenizer.default_tag else []
    inputs += [encoding.limit, corpus.origin.templates] if encoding.limit else []
    return cached(cache, "tokens", inputs, lambda folder: _write(corpus, encoding, folder))


def _write(corpus: Corpus, encoding: Encoding, folder: Path) -> None:
    dtype, done = token_dtype(encoding.tokenizer), 0
    pairs, truncated = corpus.pairs(), set[int]()

    def append(side: Role, texts: Sequence[str]) -> list[int]:
        ids, too_long = encoding.encode(texts, side)
        sentences = Sentences.of(ids)
        for kind, array in (("tokens", sentences.parts[0].astype(dtype)), ("lengths", sentences.lengths)):
            with (folder / f"{side}.{kind}").open("ab") as file:
                file.write(array.tobytes())
        return too_long

    # SentencePiece uses all cores. With a thread for each side, and this one reading on, none of them waits for Python.
    with ThreadPoolExecutor(len(SIDES)) as threads, Progress("tokenising", corpus.size) as progress:
        size = max(1, min(_PAIRS_AT_ONCE, int(_BYTES_AT_ONCE / (1 + corpus.index["bytes"].mean()))))
        chunk = list(islice(pairs, size))
        while chunk:
            writing, first, done = threads.map(append, SIDES, zip(*chunk, strict=True)), done, done + len(chunk)
            chunk = list(islice(pairs, size))
            truncated.update(first + index for index in chain.from_iterable(writing))
            progress.update(done, "pairs")
    if done != corpus.size:
        raise UserError(f"{corpus.name} changed while it was read. Run the command again.")
    content = {"pairs": corpus.size, "token_dtype": dtype, "truncated": sorted(truncated)}
    write_manifest(folder / "store.json", FORMAT_VERSION, content)


def _open_side(folders: Sequence[Path], side: str) -> Sentences:
    parts, lengths = [], []
    for folder in folders:
        dtype = read_manifest(folder / "store.json", FORMAT_VERSION, ("token_dtype",))["token_dtype"]
        lengths.append(np.fromfile(folder / f"{side}.lengths", "<i4"))
        if lengths[-1].any():  # an empty file cannot be mapped
            parts.append(np.memmap(folder / f"{side}.tokens", dtype, "r"))
    return Sentences(parts, np.concatenate(lengths))
