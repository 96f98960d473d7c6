"""Joins the requests that are waiting for one model into one call of it."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

_BATCH_CHARACTERS = 20_000  # further requests wait for the next call
# Clients that were just answered ask again within moments, and a call for the first alone would hold up the rest.
_PAUSE_SECONDS, _MOST_PAUSES = 0.002, 10


class QueueFullError(Exception):
    pass


class _Request(NamedTuple):
    texts: list[str]
    answer: asyncio.Future[list[str]]
    how: tuple[Any, ...]  # further arguments, such as languages. Only requests with the same go together.


class Batcher:
    """Requests are taken in the order that they came, by up to `threads` calls at once. All else happens in the
    event loop."""

    def __init__(self, translate: Callable[..., list[str]], most_requests: int, threads: int = 1) -> None:
        self._translate, self._most_requests, self._most_workers = translate, most_requests, threads
        self._waiting: deque[_Request] = deque()
        self._unanswered = 0
        self._threads = ThreadPoolExecutor(threads, "translate")
        self._workers: list[asyncio.Task[None]] = []

    async def __call__(self, texts: list[str], *how: Any) -> list[str]:
        if self._unanswered >= self._most_requests:
            raise QueueFullError
        request = _Request(texts, asyncio.get_running_loop().create_future(), how)
        self._waiting.append(request)
        self._workers = [worker for worker in self._workers if not worker.done()]
        if len(self._workers) < self._most_workers:
            self._workers.append(asyncio.create_task(self._work()))
        self._unanswered += 1
        try:
            return await request.answer
        finally:
            self._unanswered -= 1

    async def _work(self) -> None:
        while self._waiting:
            await self._while_more_come()
            if batch := self._next_batch():
                await self._answer(batch)

    def _next_batch(self) -> list[_Request]:
        """At most a fair share of the open requests, so that the other threads get some."""
        batch: list[_Request] = []
        others: list[_Request] = []
        share, characters = max(1, math.ceil(self._unanswered / self._most_workers)), 0
        while self._waiting and len(batch) < share and characters < _BATCH_CHARACTERS:
            request = self._waiting.popleft()
            if batch and request.how != batch[0].how:
                others.append(request)
                continue
            batch.append(request)
            characters += sum(map(len, request.texts))
        self._waiting.extendleft(reversed(others))
        return batch

    async def _while_more_come(self) -> None:
        for _ in range(_MOST_PAUSES):
            before = len(self._waiting)
            await asyncio.sleep(_PAUSE_SECONDS)
            if len(self._waiting) == before:
                return

    async def _answer(self, batch: list[_Request]) -> None:
        texts = [text for request in batch for text in request.texts]
        try:
            call = partial(self._translate, texts, *batch[0].how)
            found = iter(await asyncio.get_running_loop().run_in_executor(self._threads, call))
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
