"""HTML as a few texts to translate, and HTML again from their translations.

Each block's text is one text, in which short stand-ins take the place of inline markup. All else that comes back is
escaped, so a translation holds no markup but the original's.
"""

import html
import re
from html.parser import HTMLParser
from itertools import count
from typing import NamedTuple

_INLINE = {
    *("a", "abbr", "b", "bdi", "bdo", "cite", "data", "del", "dfn", "em", "font", "i", "img", "ins", "mark", "q"),
    *("s", "small", "span", "strike", "strong", "sub", "sup", "time", "u", "wbr"),
}
_COPIED_INLINE = {"code", "kbd", "samp", "var", "math", "svg"}
_COPIED_BLOCKS = {"pre", "script", "style", "textarea"}
_NEVER_CLOSED = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
_SPACES = " \t\n\r\f"


class _Block(NamedTuple):
    before: str  # HTML that is copied
    text: str
    markup: dict[str, str]  # by stand-in


class Document:
    def __init__(self, source: str) -> None:
        plain = html.unescape(source)
        taken = set(re.findall(r"x(\d+)_", plain))
        self._prefix = f"x{next(number for number in count() if str(number) not in taken)}_"
        parser = _Parser(self._prefix)
        parser.feed(source)
        parser.finish()
        self._blocks, self._rest = parser.blocks, "".join(parser.copied)
        self.texts = [block.text for block in self._blocks]

    def with_texts(self, translations: list[str]) -> str:
        parts = []
        for block, translation in zip(self._blocks, translations, strict=True):
            pieces = re.split(rf"(</?{self._prefix}\d+/?>|\{{{self._prefix}\d+\}})", translation)
            parts += [block.before, *(block.markup.get(piece) or html.escape(piece, quote=False) for piece in pieces)]
        return "".join([*parts, self._rest])


class _Parser(HTMLParser):
    def __init__(self, prefix: str) -> None:
        super().__init__(convert_charrefs=True)
        self.blocks: list[_Block] = []
        self.copied: list[str] = []  # since the last block
        self._names = (f"{prefix}{number}" for number in count())
        self._text: list[str] = []
        self._markup: dict[str, str] = {}
        self._open: dict[str, list[tuple[str, int]]] = {}  # by tag: its name, and its place in `_text`
        # An element that is not translated: its tag, how many of those are open, and its HTML so far.
        self._verbatim_tag, self._depth = "", 0
        self._verbatim: list[str] = []

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        raw, given = self.get_starttag_text() or "", dict(attributes)
        opts_out = (given.get("translate") or "").lower() == "no" or "notranslate" in (given.get("class") or "").split()
        is_copied = tag not in _NEVER_CLOSED and (opts_out or tag in _COPIED_INLINE | _COPIED_BLOCKS)
        if self._depth or is_copied:
            self._verbatim_tag = self._verbatim_tag or tag
            self._depth += tag == self._verbatim_tag
            self._verbatim.append(raw)
        elif tag in _INLINE:
            name = next(self._names)
            if tag not in _NEVER_CLOSED:
                self._open.setdefault(tag, []).append((name, len(self._text)))
            self._add(f"<{name}/>", raw)  # until it is closed
        else:
            self._between_blocks(raw)

    def handle_startendtag(self, tag: str, _attributes: list[tuple[str, str | None]]) -> None:
        self._alone(self.get_starttag_text() or "", is_inline=tag in _INLINE)

    def handle_endtag(self, tag: str) -> None:
        if self._depth:
            self._verbatim.append(f"</{tag}>")
            self._depth -= tag == self._verbatim_tag
            if not self._depth:
                self._end_verbatim()
        elif self._open.get(tag):
            name, place = self._open[tag].pop()
            self._text[place], self._markup[f"<{name}>"] = f"<{name}>", self._markup.pop(f"<{name}/>")
            self._add(f"</{name}>", f"</{tag}>")
        else:
            self._alone(f"</{tag}>", is_inline=tag in _INLINE)

    def handle_data(self, data: str) -> None:
        if not self._depth:
            self._text.append(data)
        else:
            self._verbatim.append(data if self.cdata_elem in ("script", "style") else html.escape(data, quote=False))

    def handle_comment(self, data: str) -> None:
        self._alone(f"<!--{data}-->", is_inline=True)

    def handle_decl(self, decl: str) -> None:
        self._alone(f"<!{decl}>", is_inline=False)

    def handle_pi(self, data: str) -> None:
        self._alone(f"<?{data}>", is_inline=False)

    def finish(self) -> None:
        """What `feed` left unread is text. In some Pythons, `close` takes quadratic time over many unclosed tags."""
        self.handle_data(self.rawdata if self.cdata_elem in ("script", "style") else html.unescape(self.rawdata))
        if self._verbatim:
            self._end_verbatim()
        self._end_block()

    def _end_block(self) -> None:
        if any(piece.strip() and piece not in self._markup for piece in self._text):
            whole = "".join(self._text)
            lead, trail = len(whole) - len(whole.lstrip()), len(whole.rstrip())
            text = re.sub(f"[{_SPACES}]+", " ", whole.strip())  # a line break in HTML ends no sentence
            self.blocks.append(_Block("".join([*self.copied, whole[:lead]]), text, self._markup))
            self.copied = [whole[trail:]]
        else:
            self.copied += [self._markup.get(piece, piece) for piece in self._text]
        self._text, self._markup, self._open = [], {}, {}

    def _end_verbatim(self) -> None:
        raw, is_inline = "".join(self._verbatim), self._verbatim_tag in _INLINE | _COPIED_INLINE
        self._verbatim_tag, self._depth, self._verbatim = "", 0, []
        if is_inline:  # in braces, it stands for a word
            self._add(f"{{{next(self._names)}}}", raw)
        else:
            self._between_blocks(raw)

    def _alone(self, raw: str, *, is_inline: bool) -> None:
        if self._depth:
            self._verbatim.append(raw)
        elif is_inline:
            self._add(f"<{next(self._names)}/>", raw)
        else:
            self._between_blocks(raw)

    def _between_blocks(self, raw: str) -> None:
        self._end_block()
        self.copied.append(raw)

    def _add(self, stand_in: str, raw: str) -> None:
        self._text.append(stand_in)
        self._markup[stand_in] = raw
