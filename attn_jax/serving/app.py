"""Defines the routes of the service, as an ASGI application."""

import asyncio
import copy
import functools
import hmac
import logging
import re
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata, resources
from pathlib import PurePath
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from attn_jax.errors import UserError
from attn_jax.serving.admission import MINUTES_KEPT, RETRY_SOON, Capacity, Downloads, run_in_thread
from attn_jax.serving.directions import Direction, Directions
from attn_jax.serving.requests import Fields, Limits, read_fields, read_upload
from attn_jax.serving.sharing import Client, Scheduler
from attn_jax.serving.spec import spec
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.kinds import KINDS, Document, kind_of
from attn_jax.translation.documents.translating import by_source
from attn_jax.translation.translator import Translator

log = logging.getLogger(__name__)

T = TypeVar("T")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
_MOST_VIEWS, _MOST_FILES = 4, 4  # at once
_SHORT_CHARACTERS = 1000  # a request that has more needs a place in the backlog
_BACKLOG = 20  # in requests of the largest size; a file may fill it
_SUFFIXES = [suffix for kind in KINDS.values() for suffix in kind.suffixes]


class Service:
    """The web service. Until `is_ready` is set, it lists its languages and shows its page, but refuses work (503)."""

    def __init__(
        self, models: Mapping[str, Translator], limits: Limits, api_key: str | None = None, origins: Sequence[str] = ()
    ) -> None:
        self.directions, self.is_ready = Directions(models), False
        self._models, self._limits, self._api_key = models, limits, api_key
        self._schedulers = {name: Scheduler(model.engine) for name, model in models.items()}
        self._queues = {name: Capacity(limits.requests) for name in models}
        self._backlog = Capacity(_BACKLOG * limits.characters)
        self._views, self._files = Capacity(_MOST_VIEWS), Capacity(_MOST_FILES)
        self._threads, self._downloads = ThreadPoolExecutor(len(models) * limits.requests, "request"), Downloads()
        self._translator = functools.lru_cache(256)(self._translator_for)
        routes = [
            Route("/", self._page),
            Route("/health", _guarded(self._health)),
            Route("/languages", self._languages, methods=["GET", "POST"]),
            Route("/frontend/settings", self._settings),
            Route("/spec", lambda _: JSONResponse(spec(metadata.version("attn-jax")))),
            Route("/translate", _guarded(self._translate), methods=["POST"]),
            Route("/translate_file", _guarded(self._translate_file), methods=["POST"]),
            Route("/download_file/{name}", _guarded(self._download), name="download"),
            Route("/detect", _guarded(self._detect), methods=["POST"]),
            Route("/attention", _guarded(self._attention), methods=["POST"]),
        ]
        cors = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        middleware = [Middleware(CORSMiddleware, allow_origins=origins, **cors)] if origins else []  # type: ignore[arg-type]
        self.app = Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _as_json})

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
        runtimes = [model.config.runtime for model in self._models.values()]
        return JSONResponse(
            {
                "charLimit": self._limits.characters,
                "frontendTimeout": 500,
                "apiKeys": bool(self._api_key),
                "keyRequired": bool(self._api_key),
                "suggestions": False,
                "filesTranslation": True,
                "supportedFilesFormat": _SUFFIXES,
                "language": self.directions.default(),
                "fileBytesLimit": self._limits.file_bytes,
                "fileMinutesKept": MINUTES_KEPT,
                "attention": all(x.engine != "ctranslate2" and x.precision != "int8" for x in runtimes),
            }
        )

    async def _translate(self, request: Request) -> Response:
        fields = await self._authorized_fields(request)
        if fields.format == "html":
            pages = await asyncio.to_thread(lambda: [Document(text, "html", Job("q")) for text in fields.texts])
            texts = list(dict.fromkeys(text for page in pages for text in page.places))
            direction, detected = self._direction(fields, texts)
            found = await self._translated_units(request, direction, texts)
            translations = await asyncio.to_thread(lambda: [page.text_with(found) for page in pages])
        else:
            direction, detected = self._direction(fields, fields.texts)
            translations = await self._translated(request, direction, fields.texts)

        answers: dict[str, list[Any]] = {"translatedText": translations}
        if detected:
            answers["detectedLanguage"] = [detected] * len(translations)
        if fields.alternatives:  # each number of them would be another search to compile
            answers["alternatives"] = [[]] * len(translations)
        return JSONResponse({key: each[0] if isinstance(fields.q, str) else each for key, each in answers.items()})

    async def _translate_file(self, request: Request) -> Response:
        self._check_warm()
        with self._files.reserve():
            fields, (name, content) = await read_upload(request, self._limits)
            self._check_key(fields)
            if not (kind := kind_of(name, PurePath(name).suffix.lower())):
                raise UserError(f"the file's format is not supported. Send one of {' '.join(_SUFFIXES)}")
            source = self.directions.default()["source"]["code"] if fields.source == "auto" else fields.source
            document = await asyncio.to_thread(Document, content, kind, Job(name, source, fields.target, fields.column))
            if sum(map(len, texts := list(document.places))) > (most := _BACKLOG * self._limits.characters):
                raise HTTPException(413, f"a file may have {most:,} characters to translate. Split it.")
            found = await self._translated_units(request, self._direction(fields, texts)[0], texts)
            result = await asyncio.to_thread(document.bytes_with, found)
        link = request.url_for("download", name=self._downloads.add(result, name, fields.target or ""))
        return JSONResponse({"translatedFileUrl": quote(str(link), safe=":/[]%")})

    async def _download(self, request: Request) -> Response:
        return self._downloads.response(request.path_params["name"])

    async def _detect(self, request: Request) -> Response:
        fields = await self._authorized_fields(request)
        return JSONResponse(self.directions.detect(" ".join(fields.texts)))

    async def _attention(self, request: Request) -> Response:
        fields = await self._authorized_fields(request)
        if not (direction := self._direction(fields, fields.texts)[0]):
            raise UserError("the text is in the target language already, so the model does not read it.")
        text = _tagged(direction, " ".join(fields.texts))
        draw = functools.partial(_attention_view, text=text, cursor=fields.cursor + len(_tagged(direction, "")))
        with self._views.reserve():
            return JSONResponse({"html": await self._run_on_model(request, direction, draw)})

    async def _translated_units(
        self, request: Request, direction: Direction | None, texts: list[str]
    ) -> dict[str, str]:
        if direction and self._translator(direction).config.decode.plain:
            raise UserError("this server runs with decode.plain=true, so it cannot keep markup. Use format=text.")
        return by_source(texts, await self._translated(request, direction, texts, keep_markup=True))

    async def _translated(
        self, request: Request, direction: Direction | None, texts: list[str], **rules: Any
    ) -> list[str]:
        def translate(translator: Translator) -> list[str]:
            # Without the warnings about single lines, which would put users' text in the log.
            ranked = translator.n_best([_tagged(direction, text) for text in texts], 1, first_line=None, **rules)
            return [best.text for [best] in ranked]

        if not direction:
            return texts
        characters = sum(map(len, texts))
        with self._backlog.reserve(characters if characters > _SHORT_CHARACTERS else 0):
            return await self._run_on_model(request, direction, translate)

    async def _run_on_model(self, request: Request, direction: Direction, work: Callable[[Translator], T]) -> T:
        translator: Any = copy.copy(self._translator(direction))
        translator.engine = client = Client(self._schedulers[direction.model])
        with self._queues[direction.model].reserve():
            return await run_in_thread(request, client, self._threads, functools.partial(work, translator))

    async def _authorized_fields(self, request: Request) -> Fields:
        self._check_warm()
        fields = await read_fields(request, self._limits)
        self._check_key(fields)
        return fields

    def _check_key(self, fields: Fields) -> None:
        if self._api_key and not hmac.compare_digest((fields.api_key or "").encode(), self._api_key.encode()):
            raise HTTPException(403, "the API key is missing or wrong. Send it as api_key.")

    def _check_warm(self) -> None:
        if not self.is_ready:
            raise HTTPException(503, "the server is warming up. Try again shortly.", RETRY_SOON)

    def _translator_for(self, direction: Direction) -> Translator:
        model = self._models[direction.model]
        return model.towards(direction.source, direction.target) if direction.is_framed else model

    def _direction(self, fields: Fields, texts: list[str]) -> tuple[Direction | None, dict[str, Any] | None]:
        """Returns the direction that a request asks for and, if its source is auto, the language that was detected."""
        if not fields.target:
            raise UserError(f"the request has no target. This server translates {self.directions}.")
        if fields.source != "auto":
            return self.directions.find(fields.source, fields.target), None
        detected = self.directions.detect(" ".join(texts), fields.target)[0]
        return self.directions.find(detected["language"], fields.target), detected


def _tagged(direction: Direction | None, text: str) -> str:
    return f"{direction.tag} {text}" if direction and direction.tag else text


def _attention_view(translator: Translator, *, text: str, cursor: int) -> str:
    translator.engine.in_jax("attention weights")  # before the pictures import JAX
    from attn_jax.pictures.maps import maps_at

    return maps_at(translator, text, cursor).html()


def _guarded(route: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
    """Wraps a route so that no exception reaches uvicorn, which would log its message, and perhaps a user's text."""

    async def answer(request: Request) -> Response:
        try:
            return await route(request)
        except (HTTPException, UserError, ClientDisconnect) as error:
            return _as_json(request, error)
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("a request failed with %s, at:\n%s", type(error).__name__, frames)
            return JSONResponse({"error": "the server failed; its log says where."}, 500)

    return answer


def _as_json(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    words = re.sub(r"[,.] (?:or|For [^.,]*,) give --format lines[^.]*\.", ".", str(error))  # a client has no flags
    words = words.replace("with --column", "as column")
    return JSONResponse({"error": words}, 400)
