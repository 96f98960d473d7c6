"""The parser of Markdown: CommonMark, with what GitHub, MkDocs, Hugo, Jekyll and Docusaurus add to it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import regex
from markdown_it import MarkdownIt
from markdown_it.common.utils import normalizeReference
from mdit_py_plugins import amsmath, dollarmath, footnote

from attn_jax.translation.documents.job import DEEPEST, Job
from attn_jax.translation.documents.templates import MASK

_ATTRIBUTES = r"\{:?\s*+(?:[#.][\w-]|[\w-]++=)[^{}]*+\}"
# A line that belongs to no paragraph. People read its title.
_MARKER = regex.compile(
    r"(?P<defines>:[ \t]++)|(?:"
    r'(?P<indents>!!!|\?\?\?\+?|===[!+]*+(?= +"))[\w -]*+(?:"(?P<title>.*)"|.*)'  # an admonition or a tab
    r"|:{3,}+ ?(?:[\w.-]++|\{[^{}]*+\})?(?:\[(?P<title>.*)\]| (?P<title>[^={}]+)|.*)"  # a container
    r"|/{3,}+ ?[\w-]*+(?:(?<!html) *+\| *+(?P<title>[^#.<>^].*)|.*)"  # a block
    r"|\[![\w |-]++\][+-]?(?: +(?P<title>.+))?"  # a callout
    r"|\*\[[^\]]++\]: *(?P<title>.*)|(?i:\[\[?_?toc_?\]\]?)|-+8<-+.*"  # an abbreviation, the contents, and a snippet
    rf"|(?:(?:{_ATTRIBUTES}|\{{:[^{{}}]*+\}}|{MASK.pattern}|<\w++[^<>]* markdown\b[^<>]*+>)\s*)++"
    r"|:(?:class|name|label|width|height|scale|align|open|sync):.*)$"  # a container's option
)
# What stands within a paragraph, by its type of token. \(sic\) is no formula.
_INLINE = regex.compile(
    r"(?P<word>\{\ue000++\}|\+\+[\w\"]\S{0,60}?\+\+|(?<![\w&])#\d++\b|(?<=[ (])[?!]\d++\b"
    r"|\\[(\[](?!(?=[^\\]*?\p{L}{3})[^\\^_=+<>{]*+\\[)\]])(?s:(?!\\[(\[]).)*?\\[)\]])"
    rf"|(?P<apart>\{{\ue001++\}}|(?:^\[[ xX]\]|(?<=\n *)\d++[.)])(?= )|(?<=\s){_ATTRIBUTES}$)"
    rf"|(?P<attributes>{_ATTRIBUTES})|(?P<lone>\{{\^[^\s{{}}]++\}}|(?<![\w:]):[a-z_][\w-]*+:)"
    r"|(?P<mark_open>(?<![\w=^])(?:==|\^\^)(?=[^\s=^]))|(?P<mark_close>(?<=[^\s=^])(?:==|\^\^)(?![\w=^]))"
)
_LABEL = re.compile(r"\]\[([^\[\]]+)\]")
_FOOTNOTE = re.compile(r"\[\^([^\s\[\]{}]+)\]")
_TEXT_AND_LABEL = re.compile(r"\[([^\[\]]+)\](\s+)\[([^\[\]]+)\]")


@functools.cache
def _parser(level: str) -> MarkdownIt:
    """Returns the parser of "blocks" or of "inline" text. Inline tokens lack offsets, so some rules record theirs."""
    made = MarkdownIt("commonmark", {"maxNesting": DEEPEST if level == "blocks" else 20, "inline_definitions": True})
    made.enable(["table", "strikethrough"]).disable(["inline", "text_join"] if level == "blocks" else [])
    made.use(footnote.footnote_plugin, inline=False, move_to_end=False)
    made.use(dollarmath.dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)
    made.use(amsmath.amsmath_plugin)
    made.block.ruler.after("fence", "marker", _marker, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    made.inline.ruler.after("text", "dialect", _inline)
    made.inline.add_terminator_char("?")  # or the rule for text would run past it
    for name, rule in zip(made.inline.ruler.get_active_rules(), made.inline.ruler.getRules(""), strict=True):
        if name in ("link", "image", "backticks", "autolink", "math_inline", "dialect"):
            made.inline.ruler.at(name, functools.partial(_record_end, rule))
    return made


def parse_blocks(source: str, job: Job) -> tuple[list[Any], dict[str, Any]]:
    """Returns the tokens and the link definitions. `[text][label]` is a link, even if another file defines it."""
    known: dict[str, Any] = {"references": {}, "job": job}
    tokens = _parser("blocks").parse(source, known)
    for label in _LABEL.findall(source):
        known["references"].setdefault(normalizeReference(label), {"href": label, "title": ""})
    return tokens, known


def parse_inline(text: str, known: dict[str, Any]) -> list[Any]:
    """In MkDocs, a space may stand between a link's text and its label. It is moved into the label.

    A footnote's number gets braces, so that it is not taken for a label. The text keeps its length.
    """

    def joined(found: re.Match[str]) -> str:
        is_one_link = [normalizeReference(x) in known["references"] for x in found.group(1, 3)] == [False, True]
        return f"[{found[1]}][{found[2]}{found[3]}]" if is_one_link else found[0]

    text = _TEXT_AND_LABEL.sub(joined, _FOOTNOTE.sub(r"{^\1}", re.sub("\r\n?", "\n", text)))
    return _parser("inline").inline.parse(text, _parser("inline"), known, [])


def _marker(state: Any, line: int, end: int, silent: bool) -> bool:
    state.env["job"].check_size(len(state.tokens), 400_000, "parts")  # this rule is tried for each block and row
    text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].rstrip()
    if state.is_code_block(line) or not (found := _MARKER.match(text)):
        return False
    if silent:
        return True
    state.push("marker", "", 0).content = text[: found.start("title")] if found["title"] else found[0]
    title = state.push("inline", "", 0)
    title.content, title.map, state.line = (found["title"] or "").strip(), [line, line + 1], line + 1
    if found["indents"] or found["defines"]:
        _indented(state, line, end, len(found["defines"] or ""))
    return True


def _indented(state: Any, line: int, end: int, marker_width: int) -> None:
    """Parses the blocks that are indented under a marker. A definition's first one is on the marker's own line."""
    outer = state.blkIndent, state.lineMax, state.tShift[line], state.sCount[line]
    indent = state.sCount[line] + min(marker_width or 4, 4)
    last = next((at for at in range(line + 1, end) if not state.isEmpty(at) and state.sCount[at] < indent), end)
    state.blkIndent, state.lineMax, state.tShift[line], state.sCount[line] = (
        indent,
        last,
        outer[2] + marker_width,
        indent,
    )
    state.push("indented_open", "", 1)
    state.md.block.tokenize(state, line + (not marker_width), last)
    state.push("indented_close", "", -1)
    (state.blkIndent, state.lineMax, state.tShift[line], state.sCount[line]), state.line = outer, last


def _inline(state: Any, silent: bool) -> bool:
    if not (found := _INLINE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push(found.lastgroup, "", 0)
        token.content = token.markup = found[0]
    state.pos = found.end()
    return True


def _record_end(rule: Callable[..., bool], state: Any, silent: bool) -> bool:
    before, matches = len(state.tokens), rule(state, silent)
    if len(state.tokens) > before:
        state.tokens[-1].meta["end"] = state.pos
    return matches
