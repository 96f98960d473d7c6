"""Translates message catalogues in JSON and YAML. Strings are replaced in place, so keys, order and comments stay."""

import json
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

import yaml

from attn_jax.core.arguments import SURROGATE
from attn_jax.translation.documents import messages
from attn_jax.translation.documents.job import Edit, Job, edited, newline_of

_JSON_TOKEN = re.compile(r"""("(?:[^"\\]++|\\.)*+"?)(\s*+:)?|[\[\]{}]""")
_METADATA_KEYS = ("@", "$schema")  # keys, as in Flutter's .arb
_IDENTIFIER = re.compile(r"[:@#][\w.:-]+|[\w./-]*(?:\w[_/]\w|[a-z][A-Z])[\w./-]*|[a-z]{2}-[A-Z]{2}", re.ASCII)
_OPENING, _CLOSING = ("<block mapping start>", "<block sequence start>", "{", "["), ("<block end>", "}", "]")


def rewritten_json(source: str, job: Job) -> str:
    strings, keys = [], [""]
    for token in _JSON_TOKEN.finditer(source):
        if token[2]:
            keys[-1] = token[1][1:]
        elif token[1] and not any(key.startswith(_METADATA_KEYS) for key in keys):
            strings.append((token, keys[-1].removesuffix('"')))
        elif not token[1]:
            keys = [*keys, ""] if token[0] in "[{" else keys[:-1] or [""]
            job.check_depth(len(keys), token.start())
    try:
        json.loads(source, parse_int=str)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise job.refusal(error.pos, f"not JSON: {problem}. Correct it, or give --format lines.") from None

    edits, escapes_all = [], source.isascii() and "\\u" in source
    for token, key in strings:
        text = json.loads(token[1])
        if (translation := _translated(text, key, job, token.start())) != text:
            edits.append(Edit(*token.span(1), json.dumps(translation, ensure_ascii=escapes_all)))
    return edited(source, edits)


def rewritten_yaml(source: str, job: Job) -> str:
    try:
        return edited(source, list(yaml_edits(source, job)))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        offset = mark.index if mark else getattr(error, "position", 0)
        problem = getattr(error, "problem", "a control character")
        raise job.refusal(offset, f"not YAML: {problem}. Correct it, or give --format lines.") from None


def _translated(text: str, key: str, job: Job, offset: int) -> str:
    if _IDENTIFIER.fullmatch(text[:200]) or SURROGATE.search(text):
        return text
    return messages.translated(text, job.place(offset), job, is_singular=key.rpartition("_")[2] == "one")


def yaml_edits(source: str, job: Job, offset: int = 0, keys: Container[str] | None = None) -> Iterator[Edit]:
    """Translates the strings, or those under `keys`. Nothing is built, so tags run no code and aliases take no room."""
    depth, key, before = 0, "", None
    token: Any
    for token in yaml.scan(source, yaml.SafeLoader):
        depth += (token.id in _OPENING) - (token.id in _CLOSING)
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
