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

FORMAT_VERSION = 1
SIDES: tuple[Role, Role] = ("source", "target")
_PAIRS_AT_ONCE, _PAIRS_BETWEEN_REPORTS = 20_000, 500_000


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


def open_store(corpora: Sequence[Corpus], tokenizer: Tokenizer, cache: Path) -> TokenPairs:
    """Returns the tokens of `corpora`, concatenated. A corpus is tokenised only if the cache lacks it."""
    folders = [_cached_folder(corpus, tokenizer, cache) for corpus in corpora]
    return TokenPairs(*(_open_side(folders, side) for side in SIDES))


def _cached_folder(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> Path:
    inputs = [FORMAT_VERSION, corpus.fingerprint, tokenizer.fingerprint]
    inputs += [tokenizer.frame] if any(tokenizer.needed_frame()) else []
    inputs += ["control tokens are text"] if JSON in tokenizer.files else []  # stores from before that are not used
    return cached(cache, "tokens", inputs, lambda folder: _write(corpus, tokenizer, folder))


def _write(corpus: Corpus, tokenizer: Tokenizer, folder: Path) -> None:
    dtype, done = "<u2" if tokenizer.vocab_size <= 2**16 else "<i4", 0
    pairs = corpus.pairs()

    def append(side: Role, texts: Sequence[str]) -> None:
        sentences = Sentences.of(tokenizer.encode(texts, side))
        for kind, array in (("tokens", sentences.parts[0].astype(dtype)), ("lengths", sentences.lengths)):
            with (folder / f"{side}.{kind}").open("ab") as file:
                file.write(array.tobytes())

    # SentencePiece uses all cores. With a thread for each side, and this one reading on, none of them waits for Python.
    with ThreadPoolExecutor(len(SIDES)) as threads, Progress("tokenising", corpus.size) as progress:
        chunk = list(islice(pairs, _PAIRS_AT_ONCE))
        while chunk:
            writing, done = threads.map(append, SIDES, zip(*chunk, strict=True)), done + len(chunk)
            chunk = list(islice(pairs, _PAIRS_AT_ONCE))
            list(writing)
            progress.update(done, "pairs", milestone=done % _PAIRS_BETWEEN_REPORTS == 0)
    if done != corpus.size:
        raise UserError(f"{corpus.name} changed while it was read. Run the command again.")
    write_manifest(folder / "store.json", FORMAT_VERSION, {"pairs": corpus.size, "token_dtype": dtype})


def _open_side(folders: Sequence[Path], side: str) -> Sentences:
    parts, lengths = [], []
    for folder in folders:
        dtype = read_manifest(folder / "store.json", FORMAT_VERSION, ("token_dtype",))["token_dtype"]
        lengths.append(np.fromfile(folder / f"{side}.lengths", "<i4"))
        if lengths[-1].any():  # an empty file cannot be mapped
            parts.append(np.memmap(folder / f"{side}.tokens", dtype, "r"))
    return Sentences(parts, np.concatenate(lengths))
