"""The routes of the service, as an ASGI application."""

import asyncio
import hmac
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from itertools import islice
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from attn_jax.errors import UserError
from attn_jax.serving.batching import Batcher, QueueFullError
from attn_jax.serving.directions import Direction, Directions
from attn_jax.serving.requests import Fields, Limits, read_fields
from attn_jax.translation.documents.html import Document
from attn_jax.translation.translator import Translator

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
_SOON = {"Retry-After": "1"}
_MOST_VIEWS_AT_ONCE = 4


class Service:
    """Until `is_ready` is set, it lists its languages and shows its page, but answers all else with 503."""

    def __init__(self, models: Mapping[str, Translator], limits: Limits, api_key: str | None = None) -> None:
        self.directions, self.is_ready = Directions(models), False
        self._models, self._limits, self._api_key = models, limits, api_key
        self._batchers = {
            name: Batcher(partial(_quietly, model), limits.requests, model.engine.calls_at_once)
            for name, model in models.items()
        }
        self._views, self._view_thread = asyncio.Semaphore(_MOST_VIEWS_AT_ONCE), ThreadPoolExecutor(1, "attention")
        routes = [
            Route("/", self._page),
            Route("/health", self._health),
            Route("/languages", self._languages, methods=["GET", "POST"]),
            Route("/frontend/settings", self._settings),
            Route("/translate", self._translate, methods=["POST"]),
            Route("/detect", self._detect, methods=["POST"]),
            Route("/attention", self._attention, methods=["POST"]),
        ]
        errors = (HTTPException, UserError, QueueFullError, ClientDisconnect, Exception)
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _as_json))

    def warm_up(self) -> None:
        for name in self._models:
            self._translator(self.directions.first_of(name)).warm_up()
        self.directions.detect("The identifier takes seconds to load.")

    async def _page(self, _: Request) -> Response:
        page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    async def _health(self, _: Request) -> Response:
        self._check_warm()
        return JSONResponse({"status": "ok"})

    async def _languages(self, _: Request) -> Response:
        return JSONResponse(self.directions.listed())

    async def _settings(self, _: Request) -> Response:
        has_attention = all(
            model.config.runtime.engine != "ctranslate2" and model.config.runtime.precision != "int8"
            for model in self._models.values()
        )
        return JSONResponse(
            {"charLimit": self._limits.characters, "keyRequired": bool(self._api_key), "attention": has_attention}
        )

    async def _translate(self, request: Request) -> Response:
        fields = await self._admitted(request)
        direction, detected = self._direction(fields)
        if fields.format == "html":
            translations = await self._translate_html(direction, fields.texts)
        else:
            translations = await self._translate_texts(direction, fields.texts)

        answers: dict[str, list[Any]] = {"translatedText": translations}
        if detected:
            answers["detectedLanguage"] = [detected] * len(translations)
        if fields.alternatives:  # each number of them would be another search to compile
            answers["alternatives"] = [[]] * len(translations)
        return JSONResponse({key: each[0] if isinstance(fields.q, str) else each for key, each in answers.items()})

    async def _translate_texts(self, direction: Direction, texts: list[str]) -> list[str]:
        found = await self._batchers[direction.model](
            [f"{direction.tag} {text}" for text in texts], *_languages(direction)
        )
        return list(map(_spaced_like, texts, found))

    async def _translate_html(self, direction: Direction, texts: list[str]) -> list[str]:
        decode = self._translator(direction).config.decode
        if decode.plain or not decode.keep_markup:
            setting = "decode.plain=true" if decode.plain else "decode.keep_markup=false"
            raise UserError(f"this server runs with {setting}, so it cannot keep tags. Use format=text.")
        documents = list(map(Document, texts))
        found = iter(await self._translate_texts(direction, [text for one in documents for text in one.texts]))
        return [one.with_texts(list(islice(found, len(one.texts)))) for one in documents]

    async def _detect(self, request: Request) -> Response:
        fields = await self._admitted(request)
        return JSONResponse(self.directions.detect(" ".join(fields.texts)))

    async def _attention(self, request: Request) -> Response:
        fields = await self._admitted(request)
        direction, _ = self._direction(fields)
        if self._views.locked():
            raise QueueFullError
        async with self._views:  # in a thread of its own, since it may compile
            draw = partial(_attention_view, self._translator(direction), " ".join([direction.tag, *fields.texts]))
            return JSONResponse({"html": await asyncio.get_running_loop().run_in_executor(self._view_thread, draw)})

    async def _admitted(self, request: Request) -> Fields:
        self._check_warm()
        fields = await read_fields(request, self._limits)
        if self._api_key and not hmac.compare_digest((fields.api_key or "").encode(), self._api_key.encode()):
            raise HTTPException(403, "the API key is missing or wrong. Send it as api_key.")
        return fields

    def _translator(self, direction: Direction) -> Translator:
        return self._models[direction.model].towards(*_languages(direction))

    def _check_warm(self) -> None:
        if not self.is_ready:
            raise HTTPException(503, "the server is warming up. Try again shortly.", _SOON)

    def _direction(self, fields: Fields) -> tuple[Direction, dict[str, Any] | None]:
        """With the language that was detected, if the request left that to us."""
        if not fields.target:
            raise UserError(f"the request has no target. This server translates {self.directions}.")
        if fields.source != "auto":
            return self.directions.find(fields.source, fields.target), None
        detected = self.directions.detect(" ".join(fields.texts), fields.target)[0]
        return self.directions.find(detected["language"], fields.target), detected


def _languages(direction: Direction) -> tuple[str, ...]:
    return (direction.source, direction.target) if direction.is_framed else ()


def _quietly(translator: Translator, texts: list[str], *languages: str) -> list[str]:
    """Without the warnings about single lines, which would put users' text in the log."""
    return [best.text for [best] in translator.towards(*languages).n_best(texts, 1, first_line=None)]


def _spaced_like(source: str, translation: str) -> str:
    """Clients send pieces of a page, and join what they get back."""
    if not source.strip():
        return source
    return source[: len(source) - len(source.lstrip())] + translation + source[len(source.rstrip()) :]


def _attention_view(translator: Translator, source: str) -> str:
    translator.engine.in_jax("attention weights")  # before the pictures import JAX
    from attn_jax.pictures.maps import attention_maps

    return attention_maps(translator, source.strip(), _quietly(translator, [source])[0] or None).html()


def _as_json(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, QueueFullError):
        return JSONResponse({"error": "too many requests are waiting. Try again shortly."}, 429, _SOON)
    if isinstance(error, UserError | ClientDisconnect):
        return JSONResponse({"error": str(error)}, 400)
    return JSONResponse({"error": "the server failed; its log says why."}, 500)
