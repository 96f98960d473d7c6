"""Finds the spans of a text that no model should change: placeholders, links, tags, emoji and line breaks.

A document's own markup is carried in the text as one private-use character for each tag, code or field. So no pattern
has to find that markup again, and no text of a user's can be mistaken for it.
"""

import enum
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import regex

from attn_jax.text.languages import UNSPACED_LETTERS


class Kind(enum.Enum):
    KEPT = "stands for a word, and is copied"
    TERM = "is in the glossary"
    NUMBER = "is a number or a code that the model changed or left out"
    MARK = "stands between words, as tags and emoji do"
    BREAK = "ends a sentence"
    WRAP = "is a line break within a sentence"


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind
    text: str  # what the translation gets
    pair: int | None = None  # a number that a tag shares with the one that closes it
    opens: bool = False  # whether it is a tag that belongs with the word after it
    expected: str = ""  # in a model's input: the stand-in or term to look for in the output, or the space before a mark
    parts_words: bool = False  # whether it is a mark that the model should see as a space


class Use(enum.IntEnum):
    WORD = 0  # stands for a word, as inline code does
    LONE = 1  # stands between words, as a picture does
    BREAK = 2  # ends a sentence
    OPENS = 3
    CLOSES = 4  # what the character of the same number opened
    WRAP = 5  # is a line break within a sentence


CARRIED = re.compile("([\U00100000-\U0010fffd])")
_FIRST_CARRIED, MAX_CARRIED = 0x100000, (2**16 - 2) // len(Use)

# Every repeat is possessive or bounded, so that no text takes quadratic time.
_ATTRIBUTES = r"""(?:[\s=](?:[^<>"']++|"[^"<]*+"|'[^'<]*+'|"[^"]{0,200}+"|["']){0,200}+)?"""
_BRACES = r"\{(?:[^{}\n]++|" * 3 + r"\{[^{}\n]*+\}" + r")*+\}" * 3
_IN_LINK = rf"""[^\s<>"`{{}}()\[\]\\\p{{Pi}}\p{{Pf}}\u201e\u3000-\u303f\uff00-\uffef\p{{ExtPict}}{UNSPACED_LETTERS}]"""
_LINK_REST = (
    rf"(?:[.,;:!?'*]*+(?:(?![.,;:!?'*]){_IN_LINK}|\({_IN_LINK}*+\)|\[\d*+\]|(?<=[/=])[{UNSPACED_LETTERS}]++))++"
)
_ENDINGS = "com|org|net|edu|gov|info|io|dev|app|ai|eu|de|fr|uk|ch|nl|ru|cn|jp|vn|txt|pdf|csv|json|html|png|jpg|zip|py"
_PRINTF = (
    r"%(?:\d+\$|\(\w+\)|<\w+>)?[-+0#']*+(?:\d++|\*)?(?:\.(?:\d++|\*))?(?:hh|ll|[hlLzjt])?[diouxXeEfFgGaAbcsSprqv@%]"
)
_ENTITY_MARKS = "&(?:lt|gt|lrm|rlm|nbsp);"
_NO_COMPARISON = r"(?!(?<=\w)<\w++\s++(?![\w:-]++=|/?>))"  # as in "if x<y then y>2"
_BLOCKS = "br|hr|p|div|li|ul|ol|dl|dt|dd|h[1-6]|table|thead|tbody|tr|td|th|blockquote|title|head|body|html|section"
# The statements of templates, which must keep their order, and then their expressions, which stand for words. They are
# those of PHP, ERB, Jinja, Liquid, Go, Handlebars, Blade and Angular. None holds another's start, or a script's end.
_IN_PHP, _IN_ERB, _IN_BRACES = r"(?s:(?!<\?).)*?", r"(?s:(?!<%).)*?", r"(?s:(?!\{[{%#]|</s[ct]|```).)*?"
STATEMENT = (
    rf"<\?(?!=|xml|php\s++echo)(?:{_IN_PHP}\?>|php\s{_IN_PHP}\Z)|<%(?!=){_IN_ERB}%>|\{{%{_IN_BRACES}%\}}(?!\}})"
    rf"|\{{#\s{_IN_BRACES}#\}}|\{{\{{-?\s*+(?:[#/^!]|(?:if|else|end|range|with|define|block)\b){_IN_BRACES}\}}\}}"
    r"|(?<![\w@])(?:@php\s(?s:(?!@php).)*?@endphp|@(?:else|end[a-z]++)\b(?! *(?:if|\{))"
    r"|(?:\}\s*+)?@(?:else if|[a-z]++)"
    r"(?:(?=\(| \([$!'\"]| \(.{1,200}\) \{) ?\((?:[^()\n]|\([^()\n]*+\))*+\)(?: \{)?| \{(?=\s)))"
    r"|\r?\n[ \t]*+\}[ \t]*+\r?\n"
)
EXPRESSION = (
    rf"<\?(?!xml){_IN_PHP}\?>|<\?(?:=|php\s){_IN_PHP}\Z|<%{_IN_ERB}%>"
    rf"|\{{\{{\{{{_IN_BRACES}\}}\}}\}}|\{{\{{(?!\{{)%?{_IN_BRACES}\}}\}}|\{{!!(?:(?!\{{!!).)*?!!\}}"
)
SPEAKER = r"\[(?:\p{Lu}[\p{L}.']*+ ?){1,3}\]"
UNNUMBERED = re.compile(r"%(?!\d+\$|[(<{%])[-+#'.*\d]*[A-Za-z@]|\{(?:[:!][^{}]*)?\}")  # arguments fill them in order

_PATTERNS = {
    Kind.BREAK: [
        STATEMENT,
        r"[\n\r\t\u2028\u2029]",
        r"\.(?: ?\.){3,}+|[-=_\u00b7\u2026]{4,}+",  # leader dots and rules
        r" {3,}+",  # between columns
        rf"(?m:^{SPEAKER}|(?<=^\[[^\[\]\n]{{1,60}}\])) (?=\p{{Lu}})",  # a speaker, or the end of a sound in brackets
        r"\\[nrtN]",  # an escape, as in resource files and subtitles
        r"(?m:^(?:\d[\d:.,]++ ++--> ++\d|WEBVTT\b)[^\n\r]*+)",  # a subtitle's time codes, with their settings
        rf"{_NO_COMPARISON}(?i:</?(?:{_BLOCKS}){_ATTRIBUTES}/?>)",
    ],
    Kind.KEPT: [
        rf"(?i:<(?P<literal>code|kbd|pre|script|style){_ATTRIBUTES}>(?s:(?!<(?P=literal)).)*?</(?P=literal)>)",
        r"``(?:[^`\n]++|`(?!`)){1,50}+``|(?<![\w:])(?::[\w-]++){1,2}:`[^`\n]++`",  # reStructuredText's code
        r"(?<![`\w])`[^`\n]++`(?:(?<!>`)__?)?(?![`\w])",
        r"(?<!\S)--[a-z][\w=-]++",  # a program's option
        r"\[[A-Z]++[\d_][A-Z\d_]*+\]",  # as Weblate's [X17X]
        rf"<(?:[a-z]++://|[\w.+-]++@){_IN_LINK}++>(?!`_)",
        rf"(?<![A-Za-z0-9])(?i:[a-z][a-z0-9]{{1,15}}://|mailto:|www\.){_LINK_REST}",
        rf"(?V1:(?<![[\w.+-]--[{UNSPACED_LETTERS}]])[[\w.+%-]--[{UNSPACED_LETTERS}]]{{1,64}}+@[[\w-]--[{UNSPACED_LETTERS}]]++"
        rf"(?:\.[[\w-]--[{UNSPACED_LETTERS}]]++)++)",
        rf"(?a:(?<![\w.-])(?:[\w-]++\.){{1,20}}(?:(?:{_ENDINGS})\b|[a-z]{{2,6}}(?=/)))(?:(?=[/?:]){_LINK_REST})?",
        rf"(?<![^\s>(\"])(?:[~.]{{0,2}}/[\w.-]++(?=/)|[A-Z]:(?:\\[\w-]++)++)(?:{_LINK_REST})?",  # a path
        r"(?<![\d.])(?:(?:0|[1-9]\d{0,2})\.){3}\d{1,3}(?::\d++)?(?!\d)",  # a host's number
        r"\b\d{4}-\d\d-\d\dT[\d:]{5,8}(?:\.\d++)?(?:Z|[+-][\d:]{4,5})?|\bv\d++(?:\.\d++)++",
        rf"[$#%]?(?!\{{\\){_BRACES}|{EXPRESSION}|<%[^<>]*+>|\[\[[^\[\]\n]++\]\]",
        r"\$t?\([\w.:]++(?:,[^()]*+)?\)|(?<!\w)@(?:\.\w++)?:\(?\w++(?:\.\w++)*+\)?",  # another message, by its key
        rf"%[A-Z_]{{2,}}+%|(?<!\d){_PRINTF}|{_PRINTF}(?![a-z])|%L?\d\d?(?!\d)|(?<!\d)%[-_^]?[A-Za-z]\b",
        r"(?a:(?<!\w)(?:\$[A-Za-z_]\w*+\$?|__\w+__))|(?<![\w&])[@#][^\W\d]\w*+(?:\.\w++)*+|(?<![^\s>]):[a-z_]\w++(?![\w-]*+:)",
        r"(?a:(?<!\w)(?![A-Z][a-z]{0,2}_[a-z]++\b)[A-Za-z][A-Za-z\d]*+(?:_[A-Za-z\d]++)++)",  # file_name, but not Sa_ve
        rf"(?!{_ENTITY_MARKS})&(?!(?:quot|apos|#91|#93|#124);)#?\w{{2,10}};",  # but Moses's, which models learn
    ],
    Kind.MARK: [
        rf"{_NO_COMPARISON}</?(?:[A-Za-z][\w:.-]*+|\d++){_ATTRIBUTES}/?>(?!`_)|<[!?][^<>]*+>",
        r"(?i:\[/?(?:[bius]|url|color|size|quote)(?:=[^\[\]]*+)?\])",
        r"!?\[(?=[^\[\]\n]*+\]\([^\s()]++\))|\]\([^\s()]++\)",  # the two halves of a Markdown link
        r"(?<![`\w])`(?=[^`<\n]++<[^\s<>`]++>`_)| <[^\s<>`]++>`__?",  # and of one in reStructuredText
        _ENTITY_MARKS,
        r"\{\\[^{}]*+\}",  # a subtitle's style
        r"\p{Regional_Indicator}{1,2}|[\u2669-\u266c]",  # flags, over which \X takes quadratic time, and notes
        r"(?=\p{ExtPict}|[#*0-9]\ufe0f?\u20e3)\X|(?<![^\s>]):[a-z_][\w-]*+:",
    ],
}
_SPAN = regex.compile("|".join(f"(?P<{kind.name}>{'|'.join(patterns)})" for kind, patterns in _PATTERNS.items()))
_MAY_HAVE_SPANS = re.compile(
    r"[\n\r\t<{\[\]%$@#&:/\\`_=\xa9\xae\xb7\u2026-\U0010ffff]|\w\.\w|\. ?\.|--|   |WEBVTT"
)  # is faster
_CARRIED_KINDS = {Use.WORD: Kind.KEPT, Use.BREAK: Kind.BREAK, Use.WRAP: Kind.WRAP}
_TAG_NAME = re.compile(r"[<\[](/?)([\w:.-]+)")
_INLINE_TAGS = {"a", "b", "i", "u", "s", "g", "em", "strong", "span", "font", "sub", "sup", "mark", "img", "wbr", "v"}
AMPERSAND = "&amp;"
_GLUE = re.compile(r"[A-Za-z0-9_]*")
_BEFORE_A_WORD, _AFTER_A_WORD = regex.compile(r"\p{L}{2}"), regex.compile(r"(?<=\p{L}{2}[.!?]?)")
_STYLED_PLACEHOLDER = re.compile("\\{\\{[\\w .\U00100000-\U0010fffd]{1,60}\\}\\}")  # its name may be bold
_JOINT = re.compile(r"[\w/:.=?&#@+*|-]{0,200}", re.ASCII)


def encode_markup(use: Use, number: int) -> str:
    return chr(_FIRST_CARRIED + number * len(Use) + use)


def _decode_markup(character: str) -> tuple[Use, int]:
    number, use = divmod(ord(character) - _FIRST_CARRIED, len(Use))
    return Use(use), number


def without_markup(text: str) -> str:
    """Returns `text` as people should read it, without the characters that carry markup."""
    shown = {Use.WORD: "\u2026", Use.BREAK: " ", Use.WRAP: " "}
    return CARRIED.sub(lambda found: shown.get(_decode_markup(found[0])[0], ""), text)


def protected_texts(text: str) -> list[str]:
    """Returns each placeholder, link, tag and emoji in `text`, as it is written."""
    return [span.text for span in _match_spans(text) if span.text.strip(" .\n\r\t\u2028\u2029\u2026\u00b7-=")]


def line_breaks(text: str) -> list[Span]:
    return [Span(*found.span(), Kind.BREAK, found[0]) for found in re.finditer("[\n\r\u2028\u2029]", text)]


def find_spans(text: str) -> list[Span]:
    """Returns the spans of `text` in order. They do not overlap."""
    spans = _pair_tags(list(_match_spans(text)), text)
    if styled := [Span(*x.span(), Kind.KEPT, x[0]) for x in _STYLED_PLACEHOLDER.finditer(text) if CARRIED.search(x[0])]:
        spans = overlaid(spans, styled)
    return _join_adjacent_text(spans, text)


def overlaid(spans: list[Span], others: list[Span]) -> list[Span]:
    """Returns both lists of spans as one, in order, without those of the first that lie within one of the second."""
    starts = [span.start for span in spans]
    covered = {at for x in others for at in range(bisect_left(starts, x.start), bisect_left(starts, x.end))}
    return sorted([*(x for at, x in enumerate(spans) if at not in covered), *others], key=lambda span: span.start)


def masked(text: str, masks: Iterable[tuple[int, int, str]]) -> str:
    """Returns `text` at the same length, with each range overwritten by a mask, whose last character repeats."""
    parts, done = [], 0
    for start, end, mask in masks:
        parts += [text[done:start], mask.ljust(end - start, mask[-1])[: end - start]]
        done = end
    return "".join([*parts, text[done:]])


def without_spans(text: str) -> str:
    """Returns `text` with spaces in place of its spans."""
    return masked(text, ((span.start, span.end, " ") for span in _match_spans(text)))


def stretches_between(spans: Sequence[Span | tuple[int, int]], length: int) -> list[tuple[int, int]]:
    """Returns the start and end of the text before each span, and of the text after the last."""
    edges = [0, *(edge for span in spans for edge in span[:2]), length]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _match_spans(text: str) -> Iterator[Span]:
    """Yields each carried character and each match of a pattern. No match reaches across a carried character."""
    if not _MAY_HAVE_SPANS.search(text):
        return
    start = 0
    for carried in [*CARRIED.finditer(text), None]:
        for found in _SPAN.finditer(text[start : carried and carried.start()]):
            yield Span(start + found.start(), start + found.end(), Kind[str(found.lastgroup)], found[0])
        if carried:
            yield Span(*carried.span(), _CARRIED_KINDS.get(_decode_markup(carried[0])[0], Kind.MARK), carried[0])
            start = carried.end()


def _parse_tag(mark: str) -> tuple[str, bool] | None:
    """Returns a tag's name and whether it is a closing tag, or None for a mark that cannot have a partner."""
    if CARRIED.match(mark):
        use, number = _decode_markup(mark)
        return None if use == Use.LONE else (f" {number}", use == Use.CLOSES)
    if mark in ("[", "![") or mark.startswith("]("):
        return "[", mark.startswith("]")
    if mark == "`" or mark.startswith(" <"):
        return "`", mark != "`"
    tag = _TAG_NAME.match(mark)
    return (tag[2].lower(), bool(tag[1])) if tag and not mark.endswith("/>") else None


def _placeholders_as_tags(spans: list[Span], text: str) -> dict[Span, tuple[str, bool]]:
    """Finds the placeholders that may enclose words, as in `{link}here{/link}`: they touch a word on one side only."""
    found, may_move = {}, len(UNNUMBERED.findall(text)) <= 2
    for span in (x for x in spans if x.kind == Kind.KEPT and x.text[0] in "{%$"):
        opens = _BEFORE_A_WORD.match(text, span.end) and not text[span.start - 1 : span.start].isalnum()
        closes = _AFTER_A_WORD.match(text, span.start) and not text[span.end : span.end + 1].isalnum()
        if (opens or closes) and (may_move or not UNNUMBERED.match(span.text)):
            found[span] = "{", not opens
    return found


def _pair_tags(spans: list[Span], text: str) -> list[Span]:
    """Pairs tags so that none cross. An unknown tag that nothing closes, as in `ssh <host>`, counts as a word."""
    unclosed: list[tuple[str, int]] = []
    open_count, placeholders = Counter[str](), _placeholders_as_tags(spans, text) if spans else {}
    for index, span in enumerate(spans):
        if not (tag := _parse_tag(span.text) if span.kind == Kind.MARK else placeholders.get(span)):
            opens = text[span.end : span.end + 1].isalnum() and not text[span.start - 1 : span.start].strip()
            spans[index] = span._replace(opens=opens)
            continue
        name, closes = tag
        if not closes:
            spans[index] = span._replace(opens=True)
            unclosed.append((name, index))
            open_count[name] += 1
        while closes and open_count[name]:
            last, opening = unclosed.pop()
            open_count[last] -= 1
            if last == name:
                for at in (opening, index):
                    spans[at] = spans[at]._replace(kind=Kind.MARK, pair=index)
                break
    for name, index in unclosed:
        if name not in _INLINE_TAGS and "=" not in spans[index].text and spans[index].text.startswith("<"):
            spans[index] = spans[index]._replace(kind=Kind.KEPT)
    return spans


def _join_adjacent_text(spans: list[Span], text: str) -> list[Span]:
    """Widens placeholders over the text that touches them, so that `{width}px` and `%d:%02d` are one word each."""
    merged: list[Span] = []
    for index, span in enumerate(spans):
        if span.kind == Kind.KEPT and span.text != AMPERSAND:
            before, after = merged[-1].end if merged else 0, spans[index + 1].start if index + 1 < len(spans) else None
            start = span.start - _GLUE.match(text[before : span.start][::-1]).end()  # type: ignore[union-attr]
            end = span.end + _GLUE.match(text[span.end : after]).end()  # type: ignore[union-attr]
            if merged and merged[-1].kind == Kind.KEPT and _JOINT.fullmatch(text, before, start):
                start = merged.pop().start
            span = span._replace(start=start, end=end)
        merged.append(span)
    return [span._replace(text=text[span.start : span.end]) for span in merged]
