"""Limits the work that the server takes on and the files that it holds, and drops the work of clients that left."""

import asyncio
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from attn_jax.serving.sharing import Client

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
            raise HTTPException(429, "the server is busy. Try again shortly.", RETRY_SOON)
        self._free -= amount
        try:
            yield
        finally:
            self._free += amount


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


async def run_in_thread(request: Request, client: Client, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Runs `work` in a thread, unless the client disconnects first. The request's body must have been read."""
    result, hang_up = asyncio.wrap_future(threads.submit(work)), asyncio.ensure_future(request.receive())
    try:
        either: list[asyncio.Future[Any]] = [result, hang_up]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        hang_up.cancel()
        client.leave()
