"""How much work the server takes on, and how it drops that of a client that has gone."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from attn_jax.serving.sharing import Client

T = TypeVar("T")
SOON = {"Retry-After": "1"}


class Room:
    """For so many requests, characters or bytes at once. What does not fit is refused, and never waits."""

    def __init__(self, size: int) -> None:
        self._free = size

    def take(self, amount: int) -> None:
        if amount > self._free:
            raise HTTPException(429, "the server is busy. Try again shortly.", SOON)
        self._free -= amount

    def give_back(self, amount: int) -> None:
        self._free += amount

    @contextmanager
    def taken(self, amount: int = 1) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)


async def while_wanted(request: Request, client: Client, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Does `work` in a thread, unless the request's connection closes first. Its body must have been read."""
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
