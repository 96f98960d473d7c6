"""The two checks of every translated file: nothing but its text changed, and all its text is accounted for.

Both read the file's outline. That is what a second parse finds in it, whatever the translating pass made of it: each
text that a reader sees, as a string, and each piece of its structure or code, as a tuple.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from attn_jax.translation.sentences.spans import CARRIED, UNNUMBERED, protected_texts, without_spans

Outline = Iterable[str | tuple[object, ...]]
_MOST_TEXTS_TRIED = 500_000  # each try writes and parses the whole file
_WORD = re.compile(r"[^\W\d_]{2,}")


def read(outline: Outline) -> tuple[Counter[int], list[str]]:
    """Returns an outline's structure, and its texts."""
    structure, texts = Counter[int](), []
    for part in outline:
        texts.append(part) if isinstance(part, str) else structure.update([hash(part)])
    return structure, texts


def has_same_markup(text: str, translation: str) -> bool:
    """Returns whether a translation has its source's tags and placeholders, and no new sign that a program acts on."""
    old, new = protected_texts(text), protected_texts(translation)
    added = [x for x in Counter(new) - Counter(old) if not (x[0].isalnum() or x[1:].isdigit())]  # a term's, or %50
    signs = [*"{}|\n", "**", *"%" * any(x.startswith("%") for x in old)]
    return (
        not (added or Counter(old) - Counter(new))
        and list(filter(UNNUMBERED.match, old)) == list(filter(UNNUMBERED.match, new))
        and all(text.count(sign) == translation.count(sign) for sign in signs)
    )


def try_in_halves(texts: list[str], is_sound: Callable[[list[str]], bool]) -> None:
    """Tries the translations of all texts, and halves each group that harms the file. The last sound try has most."""
    accepted, waiting, tries = list[str](), [texts], _MOST_TEXTS_TRIED // (len(texts) + 1) + 32
    while waiting and (tries := tries - 1):
        if is_sound(accepted + (group := waiting.pop())):
            accepted += group
        elif len(group) > 1:
            waiting += [group[len(group) // 2 :], group[: len(group) // 2]]


def left_over(texts: list[str], sources: list[str], explained: Iterable[str]) -> Iterator[str]:
    """Yields each text with a word of the source that is in no translation, and in no text that has a reason."""
    suspects = _words(sources) - _words(CARRIED.sub(gap, text) for text in explained for gap in ("", " "))
    for text in dict.fromkeys(texts):
        if _words([text]) & suspects and _words([without_spans(text)]) & suspects:
            yield " ".join(text.split())


def _words(texts: Iterable[str]) -> set[str]:
    return {word for text in texts for word in _WORD.findall(text.lower())}
