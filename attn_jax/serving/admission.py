"""Limits the work that the server takes on and the files that it holds, and drops the work of clients that left."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

T = TypeVar("T")
RETRY_SOON = {"Retry-After": "1"}
MINUTES_KEPT = 30
_MAX_DOWNLOAD_BYTES = 2**29


class Capacity:
    """A limit on the requests, characters or bytes held at once. What does not fit is refused, and never waits."""

    def __init__(self, size: int) -> None:
        self._free = size

    @contextmanager
    def reserve(self, amount: int = 1) -> Iterator[None]:
        if amount > self._free:
            raise _busy()
        self._free -= amount
        try:
            yield
        finally:
            self._free += amount


class Arrivals:
    """A limit on the bytes of uploads that are still arriving, and whose key may come last.

    When it is reached, the oldest upload gives way. So a client that stalls, with a key or without, keeps nobody out.
    """

    def __init__(self, size: int) -> None:
        self._free, self._bodies = size, dict[object, bytearray]()

    async def read(self, chunks: AsyncIterable[bytes]) -> bytes:
        self._bodies[own := object()] = body = bytearray()
        try:
            async for chunk in chunks:
                while own in self._bodies and len(chunk) > self._free:
                    self._forget(next(key for key, held in self._bodies.items() if held or key is own))
                if own not in self._bodies:
                    raise _busy()
                body += chunk
                self._free -= len(chunk)
            return bytes(body)
        finally:
            self._forget(own)

    def _forget(self, key: object) -> None:
        body = self._bodies.pop(key, bytearray())
        self._free += len(body)
        body.clear()


class Downloads:
    """Holds translated files in memory for a while."""

    def __init__(self, seconds_kept: float = 60 * MINUTES_KEPT) -> None:
        self._files: dict[str, bytes] = {}
        self._capacity, self._seconds_kept = Capacity(_MAX_DOWNLOAD_BYTES), seconds_kept

    def add(self, content: bytes, uploaded_as: str, language: str) -> str:
        """Stores a file and returns its name, which starts with 128 random bits."""
        path, held = PurePath(uploaded_as), ExitStack()
        name = f"{secrets.token_hex(16)}." + re.sub(r"[^\w.-]", "_", f"{path.stem[:80]}.{language}{path.suffix}")
        held.enter_context(self._capacity.reserve(len(content)))
        self._files[name] = content
        held.callback(self._files.pop, name)
        asyncio.get_running_loop().call_later(self._seconds_kept, held.close)
        return name

    def response(self, name: str) -> Response:
        """Returns a file as an attachment, so that no uploaded page runs as one of this server's."""
        if name not in self._files:
            raise HTTPException(404, f"there is no such file. Each is deleted after {MINUTES_KEPT} minutes.")
        saved_as = quote(name.partition(".")[2])
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{saved_as}", "Cache-Control": "no-store"}
        headers["X-Content-Type-Options"] = "nosniff"
        return Response(self._files[name], headers=headers, media_type="application/octet-stream")


async def run_in_thread(
    request: Request, threads: ThreadPoolExecutor, work: Callable[[], T], stop: Callable[[], None]
) -> T:
    """Runs `work` in a thread, and calls `stop` if the client disconnects. The request's body must have been read.

    It returns only once the thread has ended, so that the caller's place stays reserved for as long as it is in use.
    """
    result, hang_up = asyncio.wrap_future(threads.submit(work)), asyncio.ensure_future(request.receive())
    try:
        either: list[asyncio.Future[Any]] = [result, hang_up]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if result.done():
            return result.result()
        stop()
        await asyncio.gather(result, return_exceptions=True)
        raise ClientDisconnect
    finally:
        hang_up.cancel()
        if result.cancel():  # the server is stopping, and has given up on its open requests
            stop()


def _busy() -> HTTPException:
    return HTTPException(429, "the server is busy. Try again shortly.", RETRY_SOON)
