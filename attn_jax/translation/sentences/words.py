"""Defines a word, and builds a model's input from a sentence: recased, without tags, and with stand-ins."""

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
KNOWN_COUNT = regex.compile(r"\{ count=(\d+) \}")  # a placeholder that is shown as this number
ATTEMPTS = len(_FOR_WORDS)
_COUNTS = regex.compile(
    r"\d+|%[^A-Za-z]*(?:\(\w+\))?[^A-Za-z]*l*[dfiu]|\{\w*:[^{}]*[df]\}|.*[{(]\s*(?:n|num|number|\w*[cC]ount(?:er)?)\s*[})].*"
)
_ENGLISH_PLURAL = regex.compile(r" (?!does)[a-z]{2,}[^\Wsui]s\b")
_WORD_CHARACTER = regex.compile(rf"(?V1)[\w--[{UNSPACED_LETTERS}]]")
_LONG_IN_LOWER_CASE = regex.compile(r"(?<![\w-])\p{Ll}{5}")


class ModelInput(NamedTuple):
    """A sentence as the model sees it: without its marks, and with a stand-in for each span that is kept."""

    text: str
    spans: list[Span]  # where they are in `text`, in which marks take no room
    in_capitals: bool
    wraps: tuple[Span, ...] = ()


def model_input(sentence: Sentence, tokenizer: Tokenizer, language: str, recase: bool, attempt: int = 0) -> ModelInput:
    prose = [sentence.text[start:end] for start, end in stretches_between(sentence.spans, len(sentence.text))]
    terms = [sentence.text[span.start : span.end] for span in sentence.spans if span.kind == Kind.TERM]
    in_capitals = recase and is_in_capitals("".join(prose + terms))
    is_heading = recase and language == "en" and _is_in_title_case(" ".join(prose + terms), tokenizer)
    is_recased = in_capitals or is_heading
    if not (sentence.spans or is_recased):
        return ModelInput(sentence.text, [], False)

    def readable(text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        return _truecase(text, tokenizer, in_capitals) if is_recased else text

    taken = set(WORD.findall(sentence.text.casefold()))
    text, spans, wraps = readable(prose[0]), list[Span](), list[Span]()
    last_stand_in_end = -1
    for span, after in zip(sentence.spans, map(readable, prose[1:]), strict=True):
        if span.kind == Kind.WRAP:
            wraps.append(span._replace(start=len(text)))
            text += " " * (text[-1:] != " ") + after.lstrip()
            continue
        if span.kind == Kind.MARK:
            word, wanted = "", " " if sentence.text[span.start - 1 : span.start].isspace() else ""
            if not text or text[-1].isspace():
                after = after.lstrip()
            elif span.parts_words:
                after = f" {after}"
        elif span.kind == Kind.TERM:
            word, wanted = readable(sentence.text[span.start : span.end]), span.text
        elif span.text == AMPERSAND:
            word = wanted = "&"
        else:
            is_before_a_plural = language == "en" and text.strip() and _ENGLISH_PLURAL.match(after)
            usual = _FOR_COUNTS if is_before_a_plural or is_a_count(span.text) else _FOR_WORDS
            pool = (known[1],) if (known := KNOWN_COUNT.match(span.text)) and attempt < 2 else usual[attempt]
            word = wanted = next((one for one in pool if one.casefold() not in taken), pool[len(spans) % len(pool)])
            taken.add(word.casefold())
        if span.kind == Kind.KEPT and word != "&" and _WORD_CHARACTER.match(text[-1:]):
            text += " "  # only a tag stood between them
        elif span.kind == Kind.MARK and last_stand_in_end == len(text) and _WORD_CHARACTER.match(after[:1]):
            after = f" {after}"
        last_stand_in_end = len(text) + len(word) if span.kind == Kind.KEPT else last_stand_in_end
        spans.append(span._replace(start=len(text), end=len(text) + len(word), expected=wanted))
        text += word + after
    return ModelInput(text[:1].upper()[:1] + text[1:] if is_recased else text, spans, in_capitals, tuple(wraps))


def is_a_count(placeholder: str) -> bool:
    return bool(_COUNTS.fullmatch(placeholder))


def is_a_common_word(word: str, tokenizer: Tokenizer) -> bool:
    return len(word) > 2 and word.isalpha() and cost(word.lower(), tokenizer)[0] == 1


def is_in_capitals(text: str) -> bool:
    """Returns whether `text` is all upper case. An acronym in a script that has no capitals does not count."""
    return text.isupper() and 2 * sum(map(str.isupper, text)) > max(2, sum(map(str.isalpha, text)))


def _is_in_title_case(text: str, tokenizer: Tokenizer) -> bool:
    """Returns whether `text` is cased like an English heading. In a list of names, the vocabulary prefers capitals."""
    if _LONG_IN_LOWER_CASE.search(text):
        return False
    words = [word for word in regex.findall(r"\w+", text)[1:] if word.istitle() and len(word) > 3]
    costs = [(cost(word.lower(), tokenizer), cost(word, tokenizer)) for word in words]
    common = sum(lower[0] == 1 and lower < as_written for lower, as_written in costs)
    return common >= 2 and 2 * common > len(words)


def _truecase(text: str, tokenizer: Tokenizer, in_capitals: bool) -> str:
    """Gives each word the case that the vocabulary knows best. Of equally good forms, the first is taken."""

    def usual(found: regex.Match[str]) -> str:
        word = found[0]
        if text[found.start() - 1 : found.start()] in ("'", "\u2019") and len(word) <= 2:
            return word.lower()
        if in_capitals:
            forms = [word.lower(), word.capitalize(), word]
        else:
            forms = [word, word.lower()] if word.istitle() else [word]
        return min(forms, key=lambda form: cost(form, tokenizer))

    return regex.sub(r"\w+", usual, text)


def cost(word: str, tokenizer: Tokenizer) -> tuple[int, int]:
    """Returns a sort key that prefers fewer pieces and, of single pieces, the commoner one, which has the lower id."""
    ids = tokenizer.encode_one(word)
    return len(ids), ids[0] if len(ids) == 1 else 0
