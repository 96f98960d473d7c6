"""Streams pairs from XML: TMX and XLIFF translation memories, and WMT's test sets."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import regex

from attn_jax.corpus.formats import xliff
from attn_jax.corpus.formats.records import record_rows
from attn_jax.corpus.formats.sides import Request, Row
from attn_jax.errors import UserError
from attn_jax.text.archives import File, open_bytes
from attn_jax.text.languages import UNSPACED_LETTERS

Records = Iterator[tuple[int, dict[str, str]]]

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_UNITS = {"tmx": ("tu",), "xliff": xliff.UNITS, "dataset": ("doc",)}
# These hold or stand for the original's markup, not its text.
_PAIRED_CODES, _LONE_CODES = {*xliff.OPENING_CODES, *xliff.CLOSING_CODES}, {"it", "ph", "ut", "x"}
_BREAKING_CODE = re.compile(r"</?(?:br|p|li|div|td|h\d)\b|\\(?:n|line|par|tab)\b|[\n\t]", re.IGNORECASE)
_MAYBE_SPACE = "\0"
_BETWEEN_WORDS = regex.compile(rf"(?V1)(?<=[[\w.,;:!?]--[{UNSPACED_LETTERS}]])\0++(?=[\w--[{UNSPACED_LETTERS}]])")
# Tools write control characters, which XML forbids. They become a character that it allows and no text has.
_FORBIDDEN = re.compile(
    rb"&#(?:[xX]0*(?:1?[0-9A-Fa-f](?<![x0][9aAdD])|[Ff]{3}[EeFf])|0*(?:[0-8]|1[124-9]|2\d|3[01]));|[\x01-\x08\x0b\x0c\x0e-\x1f]"
)
_CONTROL_MARKER = "\ufdd0"


def read_xml(file: File, request: Request) -> Iterator[Row]:
    """Reads TMX, XLIFF or a WMT test set, whichever the root element names."""
    rows = record_rows(_xml_records(file, request), file, request)
    return ((number, None if not texts or _CONTROL_MARKER in "".join(texts) else texts) for number, texts in rows)


def _xml_records(file: File, request: Request) -> Records:
    from lxml import etree

    with open_bytes(file) as stream:
        events = _parse_events(stream)
        try:
            root = next(events)[1]
            if (kind := _name(root)) not in _UNITS:
                raise UserError(f"{file} starts with <{kind}>. Give TMX, XLIFF, a WMT or IWSLT test set, or a table.")
            for event, element in events:
                if event == "end" and _name(element) in _UNITS[kind]:
                    if kind == "dataset":
                        yield from _wmt_records(element, file, request)
                    else:
                        yield from (
                            _tmx_records(element, file) if kind == "tmx" else _xliff_records(element, file, request)
                        )
                    element.clear()
                    while element.getprevious() is not None:  # so that memory stays flat
                        del element.getparent()[0]
        except etree.XMLSyntaxError as error:
            cause = error.msg.replace("\n", "")
            raise UserError(f"{file}: {cause}. Correct the XML, or export it again.") from None
        except UnicodeError:
            raise UserError(f"{file} is not in the encoding of its byte-order mark. Export it again.") from None


def _parse_events(stream: Any) -> Iterator[tuple[str, Any]]:
    """Streams parser events. UTF-16 is turned into UTF-8 first, so that one pattern finds forbidden characters."""
    from lxml import etree

    encoding = json.detect_encoding(stream.peek(4))  # "utf-8" also where the file declares one such as Latin-1
    stream = stream if encoding == "utf-8" else codecs.EncodedFile(stream, "utf-8", encoding)
    safely = {"resolve_entities": False, "load_dtd": False, "no_network": True}
    parser = etree.XMLPullParser(
        ("start", "end"),
        remove_comments=True,
        remove_pis=True,
        encoding=None if encoding == "utf-8" else "utf-8",
        **safely,
    )
    held = b""
    while chunk := stream.read(2**16):
        data = held + chunk
        cut = data.rfind(b"&", -16) if b"&" in data[-16:] else len(data)  # a reference may go on in the next chunk
        parser.feed(_FORBIDDEN.sub(b"&#xFDD0;", data[:cut]))
        yield from parser.read_events()
        held = data[cut:]
    parser.feed(held)
    parser.close()
    yield from parser.read_events()


def _tmx_records(unit: Any, file: File) -> Records:
    texts: dict[str, str] = {}
    for variant in unit.iterfind("{*}tuv"):
        if (segment := variant.find("{*}seg")) is not None:
            texts.setdefault(variant.get(_XML_LANG) or variant.get("lang", ""), _plain_text(segment, file))
    yield unit.sourceline, texts


def _xliff_records(unit: Any, file: File, request: Request) -> Records:
    """Yields a record for each segment or sentence. A target that is not finished counts as empty."""
    stated = {name: value for parent in unit.iterancestors() for name, value in parent.attrib.items()}
    source_lang = stated.get("source-language") or stated.get("srcLang") or "source"
    target_lang = stated.get("target-language") or stated.get("trgLang") or "target"
    target_name = "target" if target_lang == source_lang else target_lang
    is_usable = xliff.is_finished if request.reading_rules > 1 else xliff.is_begun
    for segment, source, seg_source, target in xliff.segments(unit, stated.get("translate")):
        is_translated = target is not None and is_usable(segment, target)
        pairs = [] if source is None else [(source, target)]
        if (originals := xliff.sentences(seg_source)) and (done := xliff.sentences(target)):
            done |= {x.get("id"): None for x in segment.iterfind("{*}seg-defs/{*}seg") if not is_usable(x)}  # Trados's
            pairs = [(mark, done.get(number)) for number, mark in originals.items()]
        for original, translation in pairs:
            text = _plain_text(translation, file) if is_translated and translation is not None else ""
            yield segment.sourceline, {source_lang: _plain_text(original, file), target_name: text}


def _wmt_records(document: Any, file: File, request: Request) -> Records:
    """Yields segments, with the first reference keyed by language and all by translator. Test suites have none."""
    source, references = document.find("src"), document.findall("ref")
    if source is None or (not references and any(side.role == "target" for side in request.sides)):
        return
    segments: dict[str, dict[str, str]] = {}
    for version in (source, *references):
        texts = {segment.get("id"): _plain_text(segment, file) for segment in version.iter("seg")}
        segments.setdefault(version.get("lang", ""), texts)
        if any(side.column for side in request.sides):
            segments.setdefault(version.get("translator", ""), texts)
    if not any(side.language for side in request.sides):
        segments.setdefault("source", segments[source.get("lang", "")])
    for segment in source.iter("seg"):
        yield segment.sourceline, {name: texts.get(segment.get("id"), "") for name, texts in segments.items()}


def _plain_text(element: Any, file: File) -> str:
    """Returns an element's text without inline codes, with a space between words that only a code kept apart."""
    return _BETWEEN_WORDS.sub(" ", _text_with_code_marks(element, file)).replace(_MAYBE_SPACE, "")


def _text_with_code_marks(element: Any, file: File) -> str:
    parts = [element.text or ""]
    for child in element:
        if not isinstance(child.tag, str):
            raise UserError(f"{file}, line {element.sourceline:,}: {child.text} is not loaded. Write its text out.")
        if _name(child) in _LONE_CODES or (_name(child) in _PAIRED_CODES and _BREAKING_CODE.search(child.text or "")):
            parts.append(_MAYBE_SPACE)
        elif _name(child) not in _PAIRED_CODES and not _is_deleted(child):
            parts.append(_text_with_code_marks(child, file))
        parts.append(child.tail or "")
    return "".join(parts)


def _is_deleted(element: Any) -> bool:
    """Returns whether a tracked change has deleted the element."""
    return any(word in element.get("mtype", element.get("type", "")).lower() for word in ("deleted", "-del", ":del"))


def _name(element: Any) -> str:
    return element.tag.rpartition("}")[2].lower()
