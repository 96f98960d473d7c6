"""The scheduler, around an engine that runs only when the test lets it."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from attn_jax.errors import UserError
from attn_jax.serving.sharing import Client, GoneError, Scheduler


class Gated:
    calls_at_once = 1

    def __init__(self):
        self.started, self.threads, self.scheduler = queue.Queue(), ThreadPoolExecutor(8), Scheduler(self)

    def search(self, decode, n, sentences, names, forced):
        self.started.put((set(names), gate := threading.Event()))
        assert gate.wait(60)
        if "bad" in names:
            raise UserError("bad")
        return [ids[::-1] for ids in sentences]

    def ask(self, name, sentences):
        """Returns once the call waits."""
        client, before = Client(self.scheduler), set(self.scheduler._calls)
        future = self.threads.submit(client.search, None, 1, sentences, [name] * len(sentences), ())
        while not set(self.scheduler._calls) - before:
            time.sleep(0.001)
        return client, future

    def next_batch(self):
        return self.started.get(timeout=60)

    def let_one_through(self):
        names, gate = self.next_batch()
        gate.set()
        return names


LONG = [[number] * 319 + [0] for number in range(4)]  # two slices


def test_short_calls_that_wait_share_a_batch_and_one_fault_fails_one():
    engine = Gated()
    engine.ask("a", [[1]])
    _, gate = engine.next_batch()
    futures = [engine.ask(name, [[1, 2], [3]])[1] for name in ("b", "bad", "c")]
    gate.set()
    assert [engine.let_one_through() for _ in range(4)] == [{"b", "bad", "c"}, {"b"}, {"bad"}, {"c"}]
    assert futures[0].result() == futures[2].result() == [[2, 1], [3]]
    assert isinstance(futures[1].exception(), UserError)


def test_a_short_call_passes_long_ones_and_those_take_turns():
    engine = Gated()
    _, first = engine.ask("first", LONG)
    _, gate = engine.next_batch()
    engine.ask("second", LONG)
    _, short = engine.ask("short", [[1, 2]])
    assert (engine.let_one_through(), short.result()) == ({"short"}, [[2, 1]])
    gate.set()
    assert [engine.let_one_through() for _ in range(3)] == [{"first"}, {"second"}, {"second"}]
    assert first.result() == [ids[::-1] for ids in LONG]


def test_the_work_of_a_client_that_has_gone_is_never_started():
    engine = Gated()
    client, future = engine.ask("gone", LONG)
    _, gate = engine.next_batch()
    engine.ask("live", LONG)
    client.leave()
    with pytest.raises(GoneError):
        future.result()
    gate.set()
    assert [engine.let_one_through() for _ in range(2)] == [{"live"}, {"live"}]
