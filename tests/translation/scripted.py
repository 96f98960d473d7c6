"""Engines whose every answer is known."""

import functools
import re
from itertools import accumulate

import numpy as np

from attn_jax.batches.vocabulary import _train
from attn_jax.config.schema import Config, DataConfig, DecodeConfig, TokenizerConfig
from attn_jax.text.sentencepieces import SentencePieceTokenizer
from attn_jax.text.tokenizer import SOURCE
from attn_jax.translation.engines.engine import Hypothesis
from attn_jax.translation.sentences.glossary import Glossary
from attn_jax.translation.sentences.pipeline import Handling

WORDS = {
    **{"the": "das", "a": "ein", "child": "Kind", "sees": "sieht", "dog": "Hund", "cat": "Katze", "red": "rot"},
    **{"car": "Auto", "runs": "rennt", "and": "und", "tennis": "Tennis", "ball": "Ball", "see": "siehe", "has": "hat"},
}


@functools.cache
def small_tokenizer():
    text = [" ".join([*WORDS, *WORDS.values(), "The A Das Ein Tom Max NASA"])] * 20
    return SentencePieceTokenizer({SOURCE: _train(iter(text), TokenizerConfig(vocab_size=500), (">>de<<", ">>fr<<"))})


class Dictionary:
    """Translates word by word, puts `red` after its noun, and writes "Ding" for a word that it does not know."""

    positions = 512

    def __init__(self, tokenizer, copies=True):
        self.tokenizer, self.copies, self.seen = tokenizer, copies, []

    def words(self, ids):
        text = re.sub(r"\b(red) (\w+)", r"\2 \1", self.tokenizer.decode(ids))
        unknown = (lambda word: word) if self.copies else (lambda word: "Ding")
        text = re.sub(r"\w+", lambda word: WORDS.get(word[0].lower()) or unknown(word[0]), text)
        return text[:1].upper() + text[1:]

    def search(self, decode, n, sources, names, forced):
        self.seen += [
            " ".join([self.tokenizer.pieces[x[0]] * (x[0] in (2, 3)), self.tokenizer.decode(x)]).strip()
            for x in sources
        ]
        return [[Hypothesis(self.tokenizer.encode_one(self.words(ids)), -1.0)] for ids in sources]

    def attention(self, decode, sources, targets):
        """Each token attends to those of the word that it translates, and a "Ding" to those that have no entry."""
        found = []
        for source, target in zip(sources, targets, strict=True):
            other = (lambda word: word) if self.copies else (lambda word: "Ding" if word.isalnum() else word)
            meant = [(WORDS.get(word) or other(word)).lower() for word in self.word_of_each(source)]
            same = np.array([[bool(word) and word == x for x in meant] for word in self.word_of_each(target)], float)
            found.append(same / np.maximum(1, same.sum(1, keepdims=True)))
        return found

    def word_of_each(self, ids):
        text = self.tokenizer.decode(ids).lower()
        ends = [len(self.tokenizer.decode(ids[: at + 1])) for at in range(len(ids))]
        words = list(re.finditer(r"\w+|\S", text))
        spans = zip([0, *accumulate(ends, max)], ends, strict=False)
        return [next((x[0] for x in words if start < end and x.start() < end <= x.end()), "") for start, end in spans]


class Script(Dictionary):
    """Gives the answers that it was told, by the text that it is shown."""

    def __init__(self, answers):
        super().__init__(small_tokenizer())
        self.answers = answers

    def words(self, ids):
        return self.answers.get(self.tokenizer.decode(ids)) or super().words(ids)

    def search(self, decode, n, sources, names, forced):
        found = super().search(decode, n, sources, names, forced)
        return [[one._replace(has_ended=not self.tokenizer.decode(one.ids).endswith("~"))] for [one] in found]

    def attention(self, decode, sources, targets):
        return [0.9 * x + 0.001 for x in super().attention(decode, sources, targets)]


def handled(model, texts, glossary=None, n=1, languages=("en", "de"), doubts=None, **settings):
    data = DataConfig(source_lang=languages[0], target_lang=languages[1])
    config = Config(data=data, decode=DecodeConfig(**{"needs_tag": False} | settings))
    handling = Handling(model, model.tokenizer, config, n, Glossary.of(glossary or None, *languages))
    found = handling(texts, 1, lambda *doubt: doubts is None or doubts.append(doubt))
    return [one.text for best in found for one in best]
