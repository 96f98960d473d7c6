"""Joins the requests that are waiting for one model into one call of it."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_BATCH_CHARACTERS = 20_000  # further requests wait for the next call
# Clients that were just answered ask again within moments, and a call for the first alone would hold up the rest.
_PAUSE_SECONDS, _MOST_PAUSES = 0.002, 10


class QueueFullError(Exception):
    pass


class _Request(NamedTuple):
    texts: list[str]
    answer: asyncio.Future[list[str]]


class Batcher:
    """Requests are served in the order that they came, in one thread. All else happens in the event loop."""

    def __init__(self, translate: Callable[[list[str]], list[str]], most_requests: int) -> None:
        self._translate, self._most_requests = translate, most_requests
        self._waiting: deque[_Request] = deque()
        self._unanswered = 0
        self._thread = ThreadPoolExecutor(1, "translate")
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, texts: list[str]) -> list[str]:
        if self._unanswered >= self._most_requests:
            raise QueueFullError
        request = _Request(texts, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self._unanswered += 1
        try:
            return await request.answer
        finally:
            self._unanswered -= 1

    async def _work(self) -> None:
        while self._waiting:
            await self._while_more_come()
            batch, characters = [], 0
            while self._waiting and characters < _BATCH_CHARACTERS:
                batch.append(self._waiting.popleft())
                characters += sum(map(len, batch[-1].texts))
            await self._answer(batch)

    async def _while_more_come(self) -> None:
        for _ in range(_MOST_PAUSES):
            before = len(self._waiting)
            await asyncio.sleep(_PAUSE_SECONDS)
            if len(self._waiting) == before:
                return

    async def _answer(self, batch: list[_Request]) -> None:
        texts = [text for request in batch for text in request.texts]
        try:
            found = iter(await asyncio.get_running_loop().run_in_executor(self._thread, self._translate, texts))
        except Exception as error:
            if len(batch) > 1:  # one request's fault must not fail the others
                for request in batch:
                    await self._answer([request])
            elif not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return
        for request in batch:
            own = [next(found) for _ in request.texts]
            if not request.answer.done():  # or it was cancelled
                request.answer.set_result(own)
