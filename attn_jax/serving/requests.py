"""Reads and checks the fields of a request, within the server's limits."""

import asyncio
import codecs
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import parse_qsl

import pydantic
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from attn_jax.errors import UserError
from attn_jax.serving.admission import Arrivals

MOST_TEXTS = 1000
_MAX_BYTES_PER_CHARACTER, _OTHER_BYTES = 12, 2**16  # an emoji, escaped for JSON or for a form
_SECONDS_TO_SEND = 120
_JSON_OBJECT = pydantic.TypeAdapter(dict[str, Any])
_EXPECTED = {"q": "a text or a list of texts", "format": "text or html", "alternatives": "a number from 0"}
_EXPECTED["encoding"] = "the name of one, such as cp1252 or utf-16"
# Python has other codecs too, which no file is saved in. Punycode takes quadratic time.
_FILE_ENCODING = re.compile(r"utf-(8|16|32)|ascii|cp\d|iso\d|mac-|koi8|shift_jis|euc_|gb|big5|tis-")

Code = Annotated[str, pydantic.Field(min_length=1, max_length=35)]


class Limits(NamedTuple):
    characters: int  # in all the texts of one request
    requests: int  # that one model has not answered yet
    file_bytes: int


class Fields(pydantic.BaseModel):
    q: str | list[str]
    source: Code = "auto"
    target: Code | None = None
    format: Literal["text", "html"] | None = None
    alternatives: pydantic.NonNegativeInt | None = None
    api_key: str | None = None
    column: str | None = None  # of a table that is uploaded
    encoding: Code | None = None  # of a file that does not state its own
    progress_id: Code | None = None  # under which a file's progress can be asked for
    cursor: pydantic.NonNegativeInt = 0  # in the text whose attention is asked for

    @pydantic.field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            if _FILE_ENCODING.match(codecs.lookup(name).name):
                return name
        except LookupError:
            pass
        raise ValueError

    @property
    def texts(self) -> list[str]:
        return [self.q] if isinstance(self.q, str) else self.q


class Upload(NamedTuple):
    name: str
    content: bytes


async def read_fields(request: Request, limits: Limits) -> Fields:
    """Reads the fields from JSON, a form or the query string."""
    too_large = HTTPException(
        413, f"a request may have {limits.characters:,} characters, in {MOST_TEXTS:,} texts. Send it in parts."
    )
    chunks = _chunks(request, _MAX_BYTES_PER_CHARACTER * limits.characters + _OTHER_BYTES, too_large)
    fields = _validate(await _values(request, b"".join([chunk async for chunk in chunks])))
    if len(fields.texts) > MOST_TEXTS or sum(map(len, fields.texts)) > limits.characters:
        raise too_large
    return fields


async def read_upload(request: Request, limits: Limits, arrivals: Arrivals) -> tuple[Fields, Upload]:
    too_large = HTTPException(413, f"a file may have {limits.file_bytes / 2**20:g} MiB. Split it.")
    values = await _values(request, await arrivals.read(_chunks(request, limits.file_bytes + _OTHER_BYTES, too_large)))
    if not isinstance(upload := values.get("file"), Upload):
        raise UserError("the request has no file. Send a multipart form with file, source and target.")
    if len(upload.content) > limits.file_bytes:
        raise too_large
    return _validate(values | {"q": [], "format": None}), upload


async def _chunks(request: Request, most_bytes: int, too_large: HTTPException) -> AsyncIterator[bytes]:
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    stream, deadline = request.stream(), asyncio.get_running_loop().time() + _SECONDS_TO_SEND
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(stream, None)
        except TimeoutError:
            late = f"the request did not arrive within {_SECONDS_TO_SEND} seconds. Send it again."
            raise HTTPException(408, late) from None
        if chunk is None:
            return
        if (most_bytes := most_bytes - len(chunk)) < 0:
            raise too_large
        yield chunk


async def _values(request: Request, body: bytes) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8).lstrip()  # as a file that is sent with curl may begin
    kind = request.headers.get("content-type", "").lower()
    try:
        values = _url_encoded(request.scope["query_string"])
        if kind.startswith("multipart/"):
            return values | _from_pairs(await _multipart(request, body))
        # curl calls whatever it sends a form, unless it is told otherwise.
        if body.startswith((b"{", b"[")) or (body and "json" in kind):
            return values | _JSON_OBJECT.validate_json(body)
        return values | _url_encoded(body)
    except ValueError:
        raise UserError("the request should be a form or a JSON object, in UTF-8, with q, source and target.") from None


def _url_encoded(content: bytes) -> dict[str, Any]:
    return _from_pairs(parse_qsl(content.decode(), keep_blank_values=True, errors="strict"))


async def _multipart(request: Request, body: bytes) -> list[tuple[str, Any]]:
    async def replay() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async with Request(request.scope, replay).form(
        max_files=1, max_fields=2 * MOST_TEXTS, max_part_size=len(body)
    ) as form:
        return [
            (name, Upload(value.filename or "", await value.read()) if isinstance(value, UploadFile) else value)
            for name, value in form.multi_items()
        ]


def _from_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    texts = [value for name, value in pairs if name in ("q", "q[]")]
    return dict(pairs) | ({"q": texts} if len(texts) > 1 or "q[]" in dict(pairs) else {})


def _validate(values: dict[str, Any]) -> Fields:
    """Validates the fields. An empty field counts as a missing one."""
    try:
        return Fields.model_validate({name: x for name, x in values.items() if name == "q" or x not in ("", None)})
    except pydantic.ValidationError as failure:
        error = failure.errors()[0]
    name = str(error["loc"][0])
    if error["type"] == "missing":
        raise UserError(f"the request has no {name}. Send q, source and target.")
    raise UserError(f"{name} should be {_EXPECTED.get(name, 'a short text')}.")
