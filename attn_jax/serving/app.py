"""Defines the routes of the service, as an ASGI application."""

import asyncio
import copy
import functools
import hmac
import logging
import re
import secrets
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata, resources
from pathlib import PurePath
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from attn_jax.errors import UserError
from attn_jax.serving.admission import MINUTES_KEPT, RETRY_SOON, Arrivals, Capacity, Downloads, run_in_thread
from attn_jax.serving.directions import Direction, Directions
from attn_jax.serving.requests import Fields, Limits, read_fields, read_upload
from attn_jax.serving.sharing import Client, Scheduler
from attn_jax.serving.spec import spec
from attn_jax.serving.uploads import SUFFIXES, FileTask
from attn_jax.translation.documents.document import Document
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.translating import by_source
from attn_jax.translation.translator import Translator

log = logging.getLogger(__name__)

T = TypeVar("T")
_PAGE_POLICY = (  # the attention view, whose script is inline, inherits it
    "default-src 'none'; script-src 'self' 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript"}
_MOST_VIEWS, _MOST_FILES = 4, 4  # at once
_ARRIVING_FILES = 8  # of the largest size
_SHORT_CHARACTERS = 1000  # a request that has more needs a place in the backlog
_BACKLOG = 20  # in requests of the largest size; a file may have as many characters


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
        self._arrivals, self._downloads = Arrivals(_ARRIVING_FILES * limits.file_bytes), Downloads()
        self._tasks: dict[FileTask, str | None] = {}  # each with the id under which its progress is asked for
        self._threads = ThreadPoolExecutor(len(models) * limits.requests + _MOST_FILES, "request")
        self._start_id = secrets.token_hex(8)  # by which an open page notices a restart
        self._translator = functools.lru_cache(256)(self._translator_for)
        routes = [
            Route("/", self._page),
            Route("/page/{name}", self._page),
            Route("/health", _guarded(self._health)),
            Route("/languages", self._languages, methods=["GET", "POST"]),
            Route("/frontend/settings", self._settings),
            Route("/spec", lambda _: JSONResponse(spec(metadata.version("attn-jax")))),
            Route("/translate", _guarded(self._translate), methods=["POST"]),
            Route("/translate_file", _guarded(self._translate_file), methods=["POST"]),
            Route("/progress/{id}", self._progress),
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

    async def _page(self, request: Request) -> Response:
        files = {file.name: file for file in resources.files(__package__).joinpath("page").iterdir()}
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise HTTPException(404)
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
        return Response(files[name].read_bytes(), headers=headers, media_type=_MEDIA_TYPES.get(PurePath(name).suffix))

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
                "supportedFilesFormat": SUFFIXES,
                "language": self.directions.default(),
                "startId": self._start_id,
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
            self._check_keeps_markup(direction)
            found = by_source(texts, await self._translated(request, direction, texts, keep_markup=True))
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
        fields, upload = await read_upload(request, self._limits, self._arrivals)
        self._check_key(fields)
        target, task = self._target(fields), FileTask(upload, fields, _BACKLOG * self._limits.characters)
        with self._files.reserve():
            self._tasks[task] = fields.progress_id
            try:
                result = await self._translated_file(request, fields, task)
            finally:
                del self._tasks[task]
        link = request.url_for("download", name=self._downloads.add(result, upload.name, target))
        return JSONResponse({"translatedFileUrl": quote(str(link), safe=":/[]%"), **task.report()})

    async def _translated_file(self, request: Request, fields: Fields, task: FileTask) -> bytes:
        source = self.directions.default()["source"]["code"] if fields.source == "auto" else fields.source
        document = await run_in_thread(request, self._threads, lambda: task.read(source), task.stop)
        direction, detected = self._direction(fields, list(document.places))
        if detected and detected["language"] != source:  # plural forms depend on the language that the file is read in
            with suppress(UserError):  # a table need not have a column that is named after that language
                read = functools.partial(task.read, detected["language"])
                document = await run_in_thread(request, self._threads, read, task.stop)
        if not direction:
            return await run_in_thread(request, self._threads, lambda: task.translate(document, None), task.stop)
        self._check_keeps_markup(direction)
        translator, client = self._shared(direction)

        def stop() -> None:
            task.stop()
            client.leave()

        n_best = functools.partial(_n_best, translator, direction)
        return await run_in_thread(request, self._threads, lambda: task.translate(document, n_best), stop)

    async def _progress(self, request: Request) -> Response:
        found = (task.progress for task, name in self._tasks.items() if name == request.path_params["id"])
        return JSONResponse(next(found, {}), headers={"Cache-Control": "no-store"})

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

    async def _translated(
        self, request: Request, direction: Direction | None, texts: list[str], **rules: Any
    ) -> list[str]:
        if not direction:
            return texts
        # Without the warnings about single lines, which would put users' text in the log.
        translate = functools.partial(_n_best, direction=direction, texts=texts, first_line=None, **rules)
        characters = sum(map(len, texts))
        with self._backlog.reserve(characters if characters > _SHORT_CHARACTERS else 0):
            return [best.text for [best] in await self._run_on_model(request, direction, translate)]

    async def _run_on_model(self, request: Request, direction: Direction, work: Callable[[Translator], T]) -> T:
        translator, client = self._shared(direction)
        with self._queues[direction.model].reserve():
            return await run_in_thread(request, self._threads, functools.partial(work, translator), client.leave)

    def _shared(self, direction: Direction) -> tuple[Translator, Client]:
        """Returns a translator for one request, and the client through which it shares the engine."""
        translator: Any = copy.copy(self._translator(direction))
        translator.engine = Client(self._schedulers[direction.model])
        return translator, translator.engine

    async def _authorized_fields(self, request: Request) -> Fields:
        self._check_warm()
        fields = await read_fields(request, self._limits)
        self._check_key(fields)
        return fields

    def _check_key(self, fields: Fields) -> None:
        key = (fields.api_key or "").strip()  # a pasted one often brings a space along
        if self._api_key and not hmac.compare_digest(key.encode(), self._api_key.encode()):
            raise HTTPException(403, "the API key is missing or wrong. Send it as api_key.")

    def _check_keeps_markup(self, direction: Direction | None) -> None:
        if direction and self._translator(direction).config.decode.plain:
            raise UserError("this server runs with decode.plain=true, so it cannot keep markup. Use format=text.")

    def _check_warm(self) -> None:
        if not self.is_ready:
            raise HTTPException(503, "the server is warming up. Try again shortly.", RETRY_SOON)

    def _translator_for(self, direction: Direction) -> Translator:
        model = self._models[direction.model]
        return model.towards(direction.source, direction.target) if direction.is_framed else model

    def _direction(self, fields: Fields, texts: list[str]) -> tuple[Direction | None, dict[str, Any] | None]:
        """Returns the direction that a request asks for and, if its source is auto, the language that was detected."""
        target = self._target(fields)
        if fields.source != "auto":
            return self.directions.find(fields.source, target), None
        detected = self.directions.detect(" ".join(texts), target)[0]
        return self.directions.find(detected["language"], target), detected

    def _target(self, fields: Fields) -> str:
        if not fields.target:
            raise UserError(f"the request has no target. This server translates {self.directions}.")
        return fields.target


def _n_best(translator: Translator, direction: Direction, texts: list[str], **options: Any) -> list[Any]:
    return translator.n_best([_tagged(direction, text) for text in texts], 1, **options)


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
    words = re.sub(r"with --(column|encoding)\b", r"as \1", words).replace("Give --target-lang", "Choose the target")
    return JSONResponse({"error": words}, 400)
