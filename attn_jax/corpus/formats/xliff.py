"""The reader of XLIFF 1.2 and 2, both for corpora and for files that are translated.

It takes any element that has a `tag` and an `attrib`, and iterates over its children: lxml's, in which a corpus is
streamed, or a document's, which know their offsets in the text.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

UNITS = ("trans-unit", "unit")
OPENING_CODES, CLOSING_CODES = ("bpt", "bx", "sc"), ("ept", "ex", "ec")  # these stand for the original's markup
# The states of a target that nobody has confirmed: XLIFF's own, then those of Trados, memoQ and Phrase.
_UNFINISHED = {
    "state": re.compile("new|initial|(x-)?needs-.*"),
    "conf": re.compile("Draft|Rejected.*"),
    "status": re.compile("NotStarted|PartiallyEdited|PreTranslated|MachineTranslated|Rejected"),
    "confirmed": re.compile("0|false"),
}
_SUGGESTED = re.compile(".*-suggestion|leveraged-mt|fuzzy-match|rejected-.*")


class Segment(NamedTuple):
    element: Any  # a <trans-unit> in version 1, and a <segment> in version 2
    source: Any  # None if the segment has no such child, as are the next two
    seg_source: Any  # the source, as a tool has cut it into sentences
    target: Any


def segments(unit: Any, inherited_translate: str | None) -> Iterator[Segment]:
    """Yields the segments of a unit, unless its `translate`, or else the one that it inherits, is "no"."""
    if unit.attrib.get("translate", inherited_translate) != "no":
        for element in [child for child in unit if _name(child) == "segment"] or [unit]:
            children = {_name(child): child for child in reversed(list(element))}  # the first of a name wins
            yield Segment(element, children.get("source"), children.get("seg-source"), children.get("target"))


def sentences(element: Any) -> dict[str, Any]:
    """Returns the marks of the sentences in a <seg-source> or a <target>, by their ids."""
    marks = {}
    for child in () if element is None else element:
        if _name(child) == "mrk" and child.attrib.get("mtype") == "seg":
            marks[child.attrib.get("mid")] = child
        marks |= sentences(child)
    return marks


def is_finished(*elements: Any) -> bool:
    """Returns whether the attributes of a segment and its target show no draft, suggestion or pending review."""
    stated = {name.rpartition("}")[2]: value for element in elements for name, value in element.attrib.items()}
    if any(pattern.fullmatch(stated.get(name, "")) for name, pattern in _UNFINISHED.items()):
        return False
    if "state" not in stated:  # a qualifier says where the text came from, and stays after a person has accepted it
        return not _SUGGESTED.fullmatch(stated.get("state-qualifier", ""))
    return stated["state"] != "translated" or ":needs-" not in stated.get("subState", "")


def is_begun(*elements: Any) -> bool:
    """Returns whether the state of a target, or else of its segment, shows at least a draft."""
    states = [element.attrib["state"] for element in elements if "state" in element.attrib]
    return not states or states[-1] not in ("new", "needs-translation", "initial")


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2].rpartition(":")[2]  # lxml's tag of an entity is a function
