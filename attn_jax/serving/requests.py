"""From the bytes of a request to its checked fields, within limits."""

import codecs
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import Request

from attn_jax.errors import UserError

MOST_TEXTS = 1000
_MOST_BYTES_OF_A_CHARACTER, _OTHER_BYTES = 12, 2**16  # an emoji, escaped for JSON or for a form
_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")
_EXPECTED = {"q": "a text or a list of texts", "format": "text or html", "alternatives": "a number from 0"}

Code = Annotated[str, pydantic.Field(min_length=1, max_length=35)]


class Limits(NamedTuple):
    characters: int  # in all the texts of one request
    requests: int  # that one model has not answered yet


class Fields(pydantic.BaseModel):
    q: str | list[str]
    source: Code = "auto"
    target: Code | None = None
    format: Literal["text", "html"] | None = None
    alternatives: pydantic.NonNegativeInt | None = None
    api_key: str | None = None

    @property
    def texts(self) -> list[str]:
        return [self.q] if isinstance(self.q, str) else self.q


async def read_fields(request: Request, limits: Limits) -> Fields:
    """From JSON or from a form."""
    too_large = HTTPException(
        413, f"a request may have {limits.characters:,} characters, in {MOST_TEXTS:,} texts. Send it in parts."
    )
    most_bytes, body = _MOST_BYTES_OF_A_CHARACTER * limits.characters + _OTHER_BYTES, bytearray()
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise too_large

    body = body.removeprefix(codecs.BOM_UTF8).lstrip()  # as a file that is sent with curl may begin
    try:
        # curl calls whatever it sends a form, unless it is told otherwise.
        if request.headers.get("content-type", "").lower().startswith(_FORMS) and not body.startswith(b"{"):
            fields = Fields.model_validate(await _form(request, bytes(body)))
        else:
            fields = Fields.model_validate_json(body)
    except pydantic.ValidationError as failure:
        raise UserError(_complaint(failure.errors()[0])) from None
    if len(fields.texts) > MOST_TEXTS or sum(map(len, fields.texts)) > limits.characters:
        raise too_large
    return fields


async def _form(request: Request, body: bytes) -> dict[str, Any]:
    async def replay() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    options = {"max_files": 0, "max_fields": 2 * MOST_TEXTS, "max_part_size": len(body)}
    form = await Request(request.scope, replay).form(**options)
    texts = form.getlist("q")
    return dict(request.query_params) | dict(form) | ({"q": texts} if len(texts) > 1 else {})


def _complaint(error: Any) -> str:
    if not error["loc"]:
        return "the request should be a form, or a JSON object in UTF-8, with q, source and target."
    name = error["loc"][0]
    if error["type"] == "missing":
        return f"the request has no {name}. Send q, source and target."
    return f"{name} should be {_EXPECTED.get(name, 'a short text')}."
