"""Text as a row of words, and the form of a sentence that a model is shown."""

import unicodedata
from typing import NamedTuple

import regex

from attn_jax.text.languages import UNSPACED_LETTERS
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.sentences.spans import AMPERSAND, Kind, Span, stretches_between
from attn_jax.translation.sentences.splitting import Sentence

# A run of letters and digits, or else one character: so in scripts without spaces, each counts as a word.
WORD = regex.compile(rf"(?V1)[\w--[{UNSPACED_LETTERS}]]+|\p{{Regional_Indicator}}|(?!\s)\X")

# What a model is shown in place of placeholders. If it does not copy one kind, it gets the next.
_NAMES = ("Tom", "Max", "Kim", "Bob", "Sam", "Ben", "Leo", "Eva", "Ali", "Jim")
_CODES = ("X", "Y", "Z", "Q", "K", "V", "W", "J")
_DIGITS = ("7", "4", "5", "8", "3", "6", "9", "2")
_NUMBERS = ("25", "47", "36", "58", "64", "73")  # which a model does not spell out
_FOR_WORDS, _FOR_COUNTS = (_NAMES, _CODES, _DIGITS), (_NUMBERS, _DIGITS, _CODES)
ONE = "{:one}"  # a placeholder for a count that is known to be 1
_FOR_ONE = (("1",), ("1",), _DIGITS)
ATTEMPTS = len(_FOR_WORDS)
_COUNTS = regex.compile(
    r"\d+|%[^A-Za-z]*(?:\(\w+\))?[^A-Za-z]*l*[dfiu]|\{\w*:[^{}]*[df]\}|.*[{(]\s*(?:n|num|number|\w*[cC]ount(?:er)?)\s*[})].*"
)
_ENGLISH_PLURAL = regex.compile(r" (?!does)[a-z]{2,}[^\Wsui]s\b")
_OF_A_WORD = regex.compile(rf"(?V1)[\w--[{UNSPACED_LETTERS}]]")
_LONG_IN_LOWER_CASE = regex.compile(r"(?<![\w-])\p{Ll}{5}")


class Shown(NamedTuple):
    """A sentence without its marks, and with stand-ins for what is kept."""

    text: str
    spans: list[Span]  # where they are in `text`, in which marks take no room
    expected: list[str]  # for each span, what to look for in the translation: a stand-in or a term. For a mark, the
    # spaces before it.
    in_capitals: bool


def shown(sentence: Sentence, tokenizer: Tokenizer, language: str, recase: bool, attempt: int = 0) -> Shown:
    prose = [sentence.text[start:end] for start, end in stretches_between(sentence.spans, len(sentence.text))]
    terms = [sentence.text[span.start : span.end] for span in sentence.spans if span.kind == Kind.TERM]
    in_capitals = recase and is_in_capitals("".join(prose + terms))
    is_heading = recase and language == "en" and _is_in_title_case(" ".join(prose + terms), tokenizer)
    is_recased = in_capitals or is_heading
    if not (sentence.spans or is_recased):
        return Shown(sentence.text, [], [], False)

    def readable(text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        return _in_usual_case(text, tokenizer, in_capitals) if is_recased else text

    taken = set(WORD.findall(sentence.text.casefold()))
    text, spans, expected = readable(prose[0]), list[Span](), []
    last_stand_in_end = -1
    for span, after in zip(sentence.spans, map(readable, prose[1:]), strict=True):
        if span.kind == Kind.MARK:
            word, wanted = "", " " if sentence.text[span.start - 1 : span.start].isspace() else ""
            if not text or text[-1].isspace():
                after = after.lstrip() if after[:1].isspace() else after
            elif span.pair is None and text[-1].isascii() and text[-1].isalnum() and after[:1].isalnum():
                after = f" {after}"
        elif span.kind == Kind.TERM:
            word, wanted = readable(sentence.text[span.start : span.end]), span.text
        elif span.text == AMPERSAND:
            word = wanted = "&"
        else:
            is_before_a_plural = language == "en" and text.strip() and _ENGLISH_PLURAL.match(after)
            usual = _FOR_COUNTS if is_before_a_plural or is_a_count(span.text) else _FOR_WORDS
            pool = (_FOR_ONE if span.text == ONE else usual)[attempt]
            word = wanted = next((one for one in pool if one.casefold() not in taken), pool[len(spans) % len(pool)])
            taken.add(word.casefold())
        if span.kind == Kind.KEPT and word != "&" and _OF_A_WORD.match(text[-1:]):
            text += " "  # only a tag stood between them
        elif span.kind == Kind.MARK and last_stand_in_end == len(text) and _OF_A_WORD.match(after[:1]):
            after = f" {after}"
        last_stand_in_end = len(text) + len(word) if span.kind == Kind.KEPT else last_stand_in_end
        spans.append(span._replace(start=len(text), end=len(text) + len(word)))
        expected.append(wanted)
        text += word + after
    return Shown(text[:1].upper()[:1] + text[1:] if is_recased else text, spans, expected, in_capitals)


def is_a_count(placeholder: str) -> bool:
    return bool(_COUNTS.fullmatch(placeholder))


def is_in_capitals(text: str) -> bool:
    """Scripts without capitals do not count, though they may hold an acronym."""
    return text.isupper() and 2 * sum(map(str.isupper, text)) > max(2, sum(map(str.isalpha, text)))


def _is_in_title_case(text: str, tokenizer: Tokenizer) -> bool:
    """As English headings are. A list of names has as many capitals, but there the vocabulary agrees with them."""
    if _LONG_IN_LOWER_CASE.search(text):
        return False
    words = [word for word in regex.findall(r"\w+", text)[1:] if word.istitle() and len(word) > 3]
    costs = [(_cost(word.lower(), tokenizer), _cost(word, tokenizer)) for word in words]
    common = sum(lower[0] == 1 and lower < as_written for lower, as_written in costs)
    return common >= 2 and 2 * common > len(words)


def _in_usual_case(text: str, tokenizer: Tokenizer, in_capitals: bool) -> str:
    """Each word as the vocabulary knows it best. Of forms that it knows equally well, the first is taken."""

    def usual(found: regex.Match[str]) -> str:
        word = found[0]
        if text[found.start() - 1 : found.start()] in ("'", "\u2019") and len(word) <= 2:
            return word.lower()
        if in_capitals:
            forms = [word.lower(), word.capitalize(), word]
        else:
            forms = [word, word.lower()] if word.istitle() else [word]
        return min(forms, key=lambda form: _cost(form, tokenizer))

    return regex.sub(r"\w+", usual, text)


def _cost(word: str, tokenizer: Tokenizer) -> tuple[int, int]:
    """Fewer pieces are better, and of single pieces the commoner, which has the lower id."""
    ids = tokenizer.encode_one(word)
    return len(ids), ids[0] if len(ids) == 1 else 0
