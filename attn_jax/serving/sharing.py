"""Shares one model's engine fairly between requests.

Each request has a thread, in which it runs as it would alone, up to each call of the engine. Those calls meet here.
Short ones are joined into batches, and long ones take turns, a slice at a time.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from attn_jax.config.schema import DecodeConfig
from attn_jax.translation.engines.engine import Ids

_SHORT_TOKENS, _SLICE_TOKENS = 160, 640
# Clients that were just answered ask again within moments, and a batch of the first alone would hold up the rest.
_PAUSE_SECONDS, _MOST_PAUSES = 0.003, 10


class GoneError(Exception):
    """Raised in the thread of a request whose client has disconnected."""


@dataclass(eq=False)
class _Call:
    client: "Client"
    kind: Hashable  # only calls of one kind go together
    run: Callable[..., list[Any]]  # is given a list for each column of `rows`
    rows: list[tuple[Any, ...]]  # each starts with a source's ids
    to_do: deque[int]
    is_short: bool
    results: dict[int, Any] = field(default_factory=dict)
    error: Exception | None = None
    has_ended: threading.Event = field(default_factory=threading.Event)

    def end(self, error: Exception | None = None) -> None:
        self.error = self.error or error
        self.to_do.clear()
        self.has_ended.set()


class Scheduler:
    """Runs calls in lanes. Short or long ones may fill the engine, and a spare lane keeps the others moving."""

    def __init__(self, engine: Any) -> None:
        self.engine, self._lanes = engine, engine.calls_at_once
        self._calls: deque[_Call] = deque()  # that have not ended, in the order of their turns
        self._busy = Counter[bool]()  # lanes, by whether their work is short
        self._changed = threading.Condition()
        for _ in range(self._lanes + 1):
            threading.Thread(target=self._work, name="engine", daemon=True).start()

    def call(
        self, client: "Client", kind: Hashable, run: Callable[..., list[Any]], *columns: Sequence[Any]
    ) -> list[Any]:
        lengths = list(map(len, columns[0]))
        by_length = deque(sorted(range(len(lengths)), key=lengths.__getitem__))
        call = _Call(client, kind, run, list(zip(*columns, strict=True)), by_length, sum(lengths) <= _SHORT_TOKENS)
        with self._changed:
            if client.is_gone:
                raise GoneError
            self._calls.append(call)
            self._changed.notify_all()
        call.has_ended.wait()
        with self._changed:
            self._calls.remove(call)
        if call.error:
            raise call.error
        return [call.results[index] for index in range(len(lengths))]

    def drop(self, client: "Client") -> None:
        with self._changed:
            client.is_gone = True
            for call in self._calls:
                if call.client is client:
                    call.end(GoneError())

    def _work(self) -> None:
        while True:
            with self._changed:
                is_short = self._changed.wait_for(self._next_call).is_short  # type: ignore[union-attr]
                self._busy[is_short] += 1
                batch = self._joined_short_calls() if is_short else self._next_slice()
            self._run(batch)
            with self._changed:
                self._busy[is_short] -= 1
                self._changed.notify_all()

    def _next_call(self) -> _Call | None:
        able = [call for call in self._calls if call.to_do and self._busy[call.is_short] < self._lanes]
        return max(able, key=lambda call: call.is_short, default=None)

    def _waiting(self, *, short: bool) -> list[_Call]:
        return [call for call in self._calls if call.to_do and call.is_short == short]

    def _joined_short_calls(self) -> list[tuple[_Call, int]]:
        """Returns a batch of the waiting short calls. It takes only a fair share, so that the other lanes get some."""
        for _ in range(_MOST_PAUSES):
            before = len(self._calls)
            if not self._changed.wait_for(lambda before=before: len(self._calls) != before, _PAUSE_SECONDS):  # type: ignore[misc]
                break
        waiting, batch, tokens = self._waiting(short=True), list[tuple[_Call, int]](), 0
        share = math.ceil(sum(call.is_short and not call.has_ended.is_set() for call in self._calls) / self._lanes)
        for call in [call for call in waiting if call.kind == waiting[0].kind][:share]:
            if tokens < _SLICE_TOKENS:
                batch += [(call, index) for index in call.to_do]
                tokens += sum(len(row[0]) for row in call.rows)
                call.to_do.clear()
        return batch

    def _next_slice(self) -> list[tuple[_Call, int]]:
        call, batch, tokens = self._waiting(short=False)[0], [], 0
        while call.to_do and tokens < _SLICE_TOKENS:
            batch.append((call, index := call.to_do.popleft()))
            tokens += len(call.rows[index][0])
        self._calls.remove(call)
        self._calls.append(call)
        return batch

    def _run(self, batch: list[tuple[_Call, int]]) -> None:
        calls = list(dict.fromkeys(call for call, _ in batch))
        columns = map(list, zip(*(call.rows[at] for call, at in batch), strict=True))
        try:
            results = calls[0].run(*columns) if batch else []
        except Exception as error:
            for call in calls if len(calls) > 1 else ():  # one request's fault must not fail the others
                self._run([one for one in batch if one[0] is call])
            with self._changed:
                if len(calls) == 1:
                    calls[0].end(error)
            return
        with self._changed:
            for (call, index), result in zip(batch, results, strict=True):
                call.results[index] = result
                if len(call.results) == len(call.rows):
                    call.end()


class Client:
    """Stands for the engine in one request's translator."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._engine, self.is_gone = scheduler, scheduler.engine, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def leave(self) -> None:
        self._scheduler.drop(self)

    def search(
        self, decode: DecodeConfig, n: int, sentences: list[Ids], names: list[str], forced: tuple[int, ...]
    ) -> list[Any]:
        run = partial(self._engine.search, decode, n, forced=forced)
        return self._scheduler.call(self, (decode, n, forced), run, sentences, names)

    def attention(self, decode: DecodeConfig, sources: list[Ids], targets: list[Ids]) -> list[Any]:
        return self._scheduler.call(self, decode, partial(self._engine.attention, decode), sources, targets)
