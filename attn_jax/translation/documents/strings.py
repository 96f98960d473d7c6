"""Finds the strings in JSON, YAML and TOML, each with its keys and its place, and writes others in the same style."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import regex
import yaml

from attn_jax.translation.documents.job import Job, newline_of

_JSON_TOKEN = re.compile(r"""("(?:[^"\\]++|\\.)*+"?)(\s*+:)?|[\[\]{}]""")
_JSON_COMMENT = regex.compile(r""""(?:[^"\\]++|\\.)*+"?(*SKIP)(*FAIL)|//[^\r\n]*+|/\*(?s:.*?)(?:\*/|\Z)""")
_RUBY_SYMBOLS = re.compile(r"(?m)(?<=: )\[ *:\w+(?:, *:\w+)* *\](?=\s*$)")  # which Ruby reads, and PyYAML does not
_TOML_STRING = re.compile(r"""(?ms)^[ \t]*+([\w-]++) *= *("{3}.*?"{3}|'{3}.*?'{3}|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')""")
_ANCHOR_AND_TAG = re.compile(r"(?:[&!]\S*+\s++)*+")


class String(NamedTuple):
    keys: tuple[str, ...]  # an item of a list has its number
    text: str
    key_start: int
    start: int
    end: int
    write: Callable[[str], str]
    is_in_brackets: bool = True  # so a comma follows it


def in_json(source: str, job: Job) -> list[String]:
    source = _JSON_COMMENT.sub(lambda comment: " " * len(comment[0]), source)  # Chrome and VS Code allow them
    tokens, keys, key_start = [], list[Any](), 0
    for token in _JSON_TOKEN.finditer(source):
        if token[2]:
            keys[-1:], key_start = [token[1][1:-1]], token.start()
            continue
        if token[0] not in "]}" and keys and isinstance(keys[-1], int):
            keys[-1] += 1
        if token[1]:
            tokens.append((tuple(map(str, keys)), key_start, *token.span(1)))
        else:
            keys = [*keys, 0 if token[0] == "[" else ""] if token[0] in "[{" else keys[:-1]
            job.check_depth(len(keys), token.start())
    try:
        json.loads(source, parse_int=str)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise job.refusal(error.pos, f"not JSON: {problem}. Correct it, or give --format lines.") from None
    write = partial(json.dumps, ensure_ascii=source.isascii() and "\\u" in source)
    return [String(keys, json.loads(source[start:end]), at, start, end, write) for keys, at, start, end in tokens]


def in_toml(source: str, job: Job) -> Iterator[String]:
    """Yields the strings that stand alone after a key, without their tables' names."""
    source = re.sub(r"\r(?!\n)", "\n", source)
    try:
        tomllib.loads(source)
        for found in _TOML_STRING.finditer(source):
            text, write = tomllib.loads(found[0])[found[1]], partial(json.dumps, ensure_ascii=False)
            yield String((found[1],), text, found.start(1), *found.span(2), write)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise job.refusal(0, f"not TOML: {error}. Correct it.") from None


def in_yaml(source: str, job: Job) -> Iterator[String]:
    """Nothing is built, so tags run no code and aliases take no room."""
    levels: list[list[Any]] = []  # each open collection's first event, its last key, and the number of its nodes
    events: Iterator[Any] = yaml.parse(_RUBY_SYMBOLS.sub(lambda x: x[0].replace(":", "_"), source), yaml.SafeLoader)
    try:
        for event in events:
            start, end, is_a_key = event.start_mark.index, event.end_mark.index, False
            if isinstance(event, yaml.NodeEvent) and levels:
                opening, _, count = level = levels[-1]
                is_a_key = isinstance(opening, yaml.MappingStartEvent) and count % 2 == 0
                if is_a_key or isinstance(opening, yaml.SequenceStartEvent):
                    level[1] = getattr(event, "value", "") if is_a_key else str(count), start
                level[2] += 1
            if isinstance(event, yaml.CollectionStartEvent):
                levels.append([event, ("", start), 0])
                job.check_depth(len(levels), start)
            elif isinstance(event, yaml.CollectionEndEvent):
                levels.pop()
            elif isinstance(event, yaml.ScalarEvent) and not is_a_key and _has_a_string(event):
                start = _ANCHOR_AND_TAG.match(source, start, end).end()  # type: ignore[union-attr]
                raw, keys = source[start:end], tuple(key for _, (key, _), _ in levels)
                key_start, is_flow = (levels[-1][1][1], levels[-1][0].flow_style) if levels else (start, False)
                write = partial(_scalar, raw=raw, style=event.style)
                yield String(keys, event.value, key_start, start, start + len(raw.rstrip()), write, is_flow)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        offset = mark.index if mark else getattr(error, "position", 0)
        problem = getattr(error, "problem", "a control character")
        raise job.refusal(offset, f"not YAML: {problem}. Correct it, or give --format lines.") from None


def _has_a_string(event: Any) -> bool:
    return event.tag in (None, "!") and bool(event.style or _is_a_string(event.value))


def _is_a_string(plain: str) -> bool:
    return yaml.resolver.Resolver().resolve(yaml.ScalarNode, plain, (True, False)).endswith(":str")


def _scalar(text: str, raw: str, style: str | None) -> str:
    """Writes `text` as a YAML scalar in the style of `raw` if that style can hold it, and else in double quotes."""
    newline, after = newline_of(raw), raw[len(raw.rstrip()) :]
    if style in ("|", ">"):
        header, *lines = raw.splitlines()
        indent = next(line[: -len(line.lstrip())] for line in lines if line.strip())
        body = text.rstrip("\n") if style == "|" else re.sub(r"\n+", r"\g<0>\n", text.rstrip("\n"))
        same = newline.join([header, *(line and indent + line for line in body.split("\n"))])
    else:
        same = "'" + text.replace("'", "''") + "'" if style == "'" else text
    # A plain one is tried in a list in brackets, where the fewest characters are allowed.
    probe = f"- {same}{after}" if style else f"[{same}]"
    with suppress(yaml.YAMLError):
        events = yaml.parse(probe, yaml.SafeLoader) if style != '"' else []
        if [x.value for x in events if isinstance(x, yaml.ScalarEvent)] == [text] and (style or _is_a_string(text)):
            return same
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=2**30).rstrip()
