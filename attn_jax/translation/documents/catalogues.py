"""Catalogues of messages in JSON and YAML. Strings are replaced where they stand, so keys, order and comments stay."""

import json
import re
from collections.abc import Container, Iterator
from typing import Any

import yaml

from attn_jax.errors import UserError
from attn_jax.translation.documents import messages
from attn_jax.translation.documents.job import Edit, Job, edited, newline_of

_JSON_TOKEN = re.compile(r"""("(?:[^"\\]++|\\.)*+"?)(\s*+:)?|[\[\]{}]""")
_FOR_PROGRAMS = ("@", "$schema")  # keys, as in Flutter's .arb
_IDENTIFIER = re.compile(r"[:@#][\w.:-]+|[\w./-]*(?:\w[_/]\w|[a-z][A-Z])[\w./-]*|[a-z]{2}-[A-Z]{2}", re.ASCII)
_OPENING = (
    yaml.BlockMappingStartToken,
    yaml.BlockSequenceStartToken,
    yaml.FlowMappingStartToken,
    yaml.FlowSequenceStartToken,
)
_CLOSING = (yaml.BlockEndToken, yaml.FlowMappingEndToken, yaml.FlowSequenceEndToken)


def rewritten_json(source: str, job: Job) -> str:
    strings, keys = [], [""]
    for token in _JSON_TOKEN.finditer(source):
        if token[2]:
            keys[-1] = token[1][1:]
        elif token[1] and not any(key.startswith(_FOR_PROGRAMS) for key in keys):
            strings.append((token, keys[-1].removesuffix('"')))
        elif not token[1]:
            keys = [*keys, ""] if token[0] in "[{" else keys[:-1] or [""]
            job.check_depth(len(keys), token.start())
    try:
        json.loads(source, parse_int=str)
    except json.JSONDecodeError as error:
        raise job.refusal(
            error.pos, f"not JSON: {error.msg.removesuffix(' at')}. Correct it, or give --format lines."
        ) from None

    edits, escapes_all = [], source.isascii() and "\\u" in source
    for token, key in strings:
        text = json.loads(token[1])
        if (translation := _translated(text, key, job, token.start())) != text:
            edits.append(Edit(*token.span(1), json.dumps(translation, ensure_ascii=escapes_all)))
    return edited(source, edits)


def rewritten_yaml(source: str, job: Job) -> str:
    try:
        return edited(source, list(_yaml_edits(source, job, 0, None)))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        offset, problem = (
            mark.index if mark else getattr(error, "position", 0),
            getattr(error, "problem", "a control character"),
        )
        raise job.refusal(offset, f"not YAML: {problem}. Correct it, or give --format lines.") from None


def front_matter_edits(source: str, job: Job, offset: int, keys: Container[str]) -> list[Edit]:
    """Of the values under `keys`. Front matter that is not YAML is left alone."""
    try:
        return list(_yaml_edits(source, job, offset, keys))
    except (yaml.YAMLError, UserError):
        return []


def _translated(text: str, key: str, job: Job, offset: int) -> str:
    is_prose = not _IDENTIFIER.fullmatch(text[:200]) and not re.search("[\ud800-\udfff]", text)
    return (
        messages.translated(text, job.place(offset), job, is_singular=key.rpartition("_")[2] == "one")
        if is_prose
        else text
    )


def _yaml_edits(source: str, job: Job, offset: int, keys: Container[str] | None) -> Iterator[Edit]:
    """Nothing is built from the file, so its tags run no code and its aliases take no room."""
    depth, key, before = 0, "", None
    token: Any
    for token in yaml.scan(source, yaml.SafeLoader):
        depth += isinstance(token, _OPENING) - isinstance(token, _CLOSING)
        start, end = token.start_mark.index, token.end_mark.index
        job.check_depth(depth, offset + start)
        if isinstance(token, yaml.ScalarToken) and isinstance(before, yaml.KeyToken):
            key = token.value
        elif isinstance(token, yaml.ScalarToken) and not isinstance(before, yaml.TagToken):
            is_wanted = (keys is None or key in keys) and (not token.plain or _is_a_string(token.value))
            if is_wanted and (translation := _translated(token.value, key, job, offset + start)) != token.value:
                raw = source[start:end]
                yield Edit(offset + start, offset + start + len(raw.rstrip()), _scalar(translation, raw, token.style))
        before = before if isinstance(token, yaml.AnchorToken) else token
    for _ in yaml.parse(source, yaml.SafeLoader):  # the tokens may be sound, and their order not
        pass


def _is_a_string(plain: str) -> bool:
    return yaml.resolver.Resolver().resolve(yaml.ScalarNode, plain, (True, False)).endswith(":str")


def _scalar(text: str, raw: str, style: str | None) -> str:
    """In the style that it had, if that can hold it."""
    newline, after = newline_of(raw), raw[len(raw.rstrip()) :]
    if style in ("|", ">"):
        header, *lines = raw.splitlines()
        indent = next(line[: -len(line.lstrip())] for line in lines if line.strip())
        body = text.rstrip("\n") if style == "|" else re.sub(r"\n+", r"\g<0>\n", text.rstrip("\n"))
        same = newline.join([header, *(line and indent + line for line in body.split("\n"))])
    else:
        same = "'" + text.replace("'", "''") + "'" if style == "'" else text
    try:
        # A plain one is tried in a list in brackets, where the fewest characters are allowed.
        probe = f"- {same}{after}" if style else f"[{same}]"
        is_same = style != '"' and [
            x.value for x in yaml.parse(probe, yaml.SafeLoader) if isinstance(x, yaml.ScalarEvent)
        ] == [text]
    except yaml.YAMLError:
        is_same = False
    if is_same and (style or _is_a_string(text)):
        return same
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=2**30).rstrip()
