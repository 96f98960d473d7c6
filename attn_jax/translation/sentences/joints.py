"""Decides what a line break or a tag between letters does: it may end a text, part two words, or lie within one."""

from itertools import groupby, pairwise

import regex

from attn_jax.text.languages import UNSPACED_LETTERS, display_width, runs_on
from attn_jax.text.tokenizer import Tokenizer
from attn_jax.translation.sentences.spans import Kind, Span, masked, overlaid
from attn_jax.translation.sentences.words import cost, is_a_common_word

_LINE = regex.compile(r"(?<![^\r\n])(?P<indent>(?:[ \t>]|# |// )*+)(?P<words>[^\r\n]*\S)")
_ONE_BREAK = regex.compile(r"[ \t]*+(?:\r\n?|\n)[ \t>#/]*+")
_STARTS_AN_ITEM = regex.compile(r"[^\w\"'(\p{Pi}\0]|(?:\d{1,3}|\w|[ivx]{2,4})[.)] ")
_IS_UNFINISHED = regex.compile(r"(?:\.| (?:the|a|an|of|to|and|or|not|never|with|by|for|from))$")  # or ends in "Mr."
_ENDS_A_SENTENCE = regex.compile(r"\p{STerm}\W*$")
_NARROWEST, _WIDEST = 50, 100  # the columns at which text is wrapped

_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}--[{UNSPACED_LETTERS}]]"
_IS_SHORT = regex.compile(rf"(?V1)(?!.*\p{{L}}{{3}})[^\s{UNSPACED_LETTERS}]{{1,8}}")
_WITH_A_SCRIPT = regex.compile(rf"(?V1)(?<!{_LETTER})({_LETTER}++)([.,;:]?)\x02[{_LETTER}\x02]*+")
_JOINT = regex.compile(rf"(?V1)(?<!{_LETTER})({_LETTER}++)([,;:]?)(\x01++)(?=({_LETTER}++))")


def with_wraps(spans: list[Span], text: str, language: str) -> list[Span]:
    """Turns the line breaks that a sentence runs over into wraps. Those of a list or an address stay breaks."""
    if "\n" not in text and "\r" not in text:
        return spans
    outline = masked(text, ((x.start, x.end, "\0") for x in spans if x.kind != Kind.BREAK))

    def wraps(lines: tuple[regex.Match[str], regex.Match[str]]) -> bool:
        line, following = lines
        before, after = line["words"], following["words"]
        is_next = _ONE_BREAK.fullmatch(outline, line.end(), following.start("words"))
        if not is_next or line["indent"].split() != following["indent"].split() or _STARTS_AN_ITEM.match(after):
            return False
        width, with_next_word = display_width(line[0]), display_width(line[0] + after.split()[0])
        is_full = width <= _WIDEST and with_next_word >= max(_NARROWEST, display_width(following[0]) - 5)
        seems_cut = is_full or _IS_UNFINISHED.search(before) or (after[0].islower() and before[-1] != ":")
        return bool(seems_cut) and runs_on(before.replace("\0", "X"), after.replace("\0", "X"), language)

    found = []
    for pairs in (list(run) for is_wrapped, run in groupby(pairwise(_LINE.finditer(outline)), wraps) if is_wrapped):
        lines = [pairs[0][0]["words"], *(following["words"] for _, following in pairs)]
        if any(map(_ENDS_A_SENTENCE.search, lines)) or (lines[0][0].isupper() and all(" " in x for x in lines[:2])):
            found += [(line.end(), following.start("words")) for line, following in pairs]
    return overlaid(spans, [Span(start, end, Kind.WRAP, text[start:end]) for start, end in found])


def with_joints(spans: list[Span], text: str, tokenizer: Tokenizer) -> list[Span]:
    """Decides, for the tags between two letters, whether the letters are of one word."""
    if not any(span.kind == Kind.MARK for span in spans):
        return spans
    spans = _with_scripts(spans, text)
    outline = masked(text, ((x.start, x.end, "\x01" if x.kind == Kind.MARK else " ") for x in spans))
    index_at = {span.start: index for index, span in enumerate(spans)} | {len(text): len(spans)}
    for joint in _JOINT.finditer(outline):
        left, punctuation, _, right = joint.groups()
        first = last = index_at.get(joint.start(3), len(spans))
        while last < len(spans) and spans[last].end < joint.end():
            last += 1
        if last == len(spans) or cost(left + right, tokenizer)[0] < sum(cost(x, tokenizer)[0] for x in (left, right)):
            continue
        sides = {span.opens for span in spans[first : last + 1] if span.pair is not None}
        are_two_items = len(sides) == 2 and right[0].isupper() and not left.isupper()
        if punctuation or not sides:
            spans[last] = spans[last]._replace(parts_words=True)
        elif are_two_items or (is_a_common_word(left, tokenizer) and is_a_common_word(right, tokenizer)):
            spans[first : last + 1] = [x._replace(kind=Kind.BREAK, pair=None) for x in spans[first : last + 1]]
    return spans


def _with_scripts(spans: list[Span], text: str) -> list[Span]:
    """Makes one span of a formula, such as H<sub>2</sub>O, and one mark of a footnote's number with its tags."""
    pairs = [(a, b) for a, b in pairwise(spans) if a.pair is not None and a.pair == b.pair]
    scripts = [(a.start, b.end, "\x02") for a, b in pairs if _IS_SHORT.fullmatch(text, a.end, b.start)]
    outline = masked(masked(text, ((x.start, x.end, " ") for x in spans)), scripts)
    shown, found = masked(text, ((x.start, x.end, "\0") for x in spans)), []
    for word in _WITH_A_SCRIPT.finditer(outline) if scripts else ():
        letters = shown[word.start() : word.end()].replace("\0", "")
        if not word[2] and (regex.fullmatch(r".*\d|\p{Ll}", word[1]) or not regex.search(r"\p{Ll}{2}", letters)):
            found.append(Span(*word.span(), Kind.KEPT, text[word.start() : word.end()]))
        elif not any(map(str.isalpha, letters[len(word[1]) :])):
            found.append(Span(word.end(2), word.end(), Kind.MARK, text[word.end(2) : word.end()]))
    return overlaid(spans, found)
