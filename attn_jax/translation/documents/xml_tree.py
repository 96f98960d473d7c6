"""An XML tree whose elements know their offsets in the text, so that parts can be replaced and the rest kept."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from attn_jax.errors import UserError
from attn_jax.translation.documents.job import Job

_START_TAG = re.compile(r"""<(?:[^>"']++|"[^"]*+"|'[^']*+')*+>""")
_ATTRIBUTE = re.compile(r"""\s([^\s=]++)\s*+=\s*+("[^"]*+"|'[^']*+')""")
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(eq=False, slots=True)
class Element:
    """It holds little but offsets, since a file may have a million."""

    source: str
    tag: str  # with its prefix
    start: int
    inner_start: int
    inner_end: int = 0
    end: int = 0
    children: list["Element"] = ()  # type: ignore[assignment]  # a list once it has any
    text: str = ""  # before its first child
    tail: str = ""  # after its end

    def __iter__(self) -> Iterator["Element"]:
        return iter(self.children)

    @property
    def attrib(self) -> dict[str, str]:
        return {x[1]: html.unescape(x[2][1:-1]) for x in _ATTRIBUTE.finditer(self.source, self.start, self.inner_start)}

    @property
    def name(self) -> str:
        return self.tag.rpartition(":")[2]

    @property
    def prefix(self) -> str:
        return self.tag.removesuffix(self.name)

    def child(self, name: str) -> "Element | None":
        return next((child for child in self.children if child.name == name), None)

    def outermost(self, *names: str) -> Iterator["Element"]:
        """Yields the descendants with these names, without looking inside them."""
        for child in self.children:
            yield from [child] if child.name in names else child.outermost(*names)

    def all_text(self) -> str:
        return self.text + "".join(child.all_text() + child.tail for child in self.children)

    @property
    def raw(self) -> str:
        return self.source[self.start : self.end]

    def start_tag(self, **changes: str) -> str:
        """Returns its start tag with these attributes set. The tag is never self-closing."""
        tag = self.source[self.start : self.inner_start].removesuffix(">").removesuffix("/")
        for name, value in changes.items():
            old = next((found for found in _ATTRIBUTE.finditer(tag) if found[1] == name), None)
            before, after = (tag[: old.start(2)], tag[old.end() :]) if old else (f"{tag} {name}=", "")
            tag = before + quoteattr(value) + after
        return tag + ">"


def escaped(text: str) -> str:
    return escape(_FORBIDDEN.sub("", text), {"\r": "&#13;"})


def check_attributes(source: str, job: Job) -> None:
    """A parser holds all of a tag's attributes at once."""
    if re.search(r"<(?:[^<=]*+=){10000}", source):
        raise UserError(f"{job.name} has a tag with over 10,000 attributes. Check that it is a real document.")


def parsed(source: str, job: Job) -> Element:
    """Parses `source` and returns its root element."""
    check_attributes(source, job)
    content, parser = source.encode(), expat.ParserCreate("utf-8")
    stack, at_byte, at = [Element(source, "", 0, 0)], 0, 0

    def here() -> int:
        nonlocal at_byte, at
        at_byte, at = parser.CurrentByteIndex, at + len(content[at_byte : parser.CurrentByteIndex].decode())
        return at

    def start(tag: str, _attributes: object) -> None:
        element = Element(source, tag, here(), _START_TAG.match(source, at).end())  # type: ignore[union-attr]
        stack[-1].children = stack[-1].children or []
        stack[-1].children.append(element)
        stack.append(element)
        job.check_depth(len(stack), at)

    def end(_tag: str) -> None:
        element = stack.pop()
        if source[element.inner_start - 2] == "/":
            element.inner_end = element.end = element.inner_start
        else:
            element.inner_end, element.end = here(), source.index(">", at) + 1

    def text(data: str) -> None:
        if stack[-1].children:
            stack[-1].children[-1].tail += data
        else:
            stack[-1].text += data

    def entity(name: str, *_: object) -> None:
        raise job.refusal(at, f"the entity {name} is not loaded. Write its text out.")

    parser.buffer_text, parser.buffer_size = True, 2**20
    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, text
    parser.EntityDeclHandler = parser.SkippedEntityHandler = entity
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        offset = len(content[: max(0, parser.ErrorByteIndex)].decode(errors="ignore"))
        raise job.refusal(
            offset, f"not XML: {expat.ErrorString(error.code)}. Correct it, or export it again."
        ) from None
    return stack[0].children[0]
