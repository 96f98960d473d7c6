"""Communication between the processes of one run, outside the compiled step."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import jax

from attn_jax.errors import TemporaryError, UserError, explained

T = TypeVar("T")


class Hosts:
    """The hosts of a run. Every host must make the same calls in the same order. With one host, they cost nothing.

    Messages go through `jax.distributed`'s store rather than through collectives, which time out and occupy devices.
    """

    def __init__(self) -> None:
        self.index, self.count = jax.process_index(), jax.process_count()
        self.is_leader = self.index == 0  # the one that writes

    def gather(self, value: T, topic: str = "main") -> list[T]:
        """Returns every host's `value`, sent as JSON, with no timeout. Each thread needs its own `topic`."""
        if self.count == 1:
            return [value]
        store, turn = _store(), _turns[topic]
        _turns[topic] += 1
        store.key_value_set(f"attn_jax/{topic}/{turn}/{self.index}", json.dumps(value))
        values = [json.loads(_wait_for(store, f"attn_jax/{topic}/{turn}/{host}")) for host in range(self.count)]
        if turn:  # whoever has reached this turn has read the last
            store.key_value_delete(f"attn_jax/{topic}/{turn - 1}/{self.index}")
        return values

    def together(self, work: Callable[[], T], topic: str = "main") -> T:
        """Returns once every host has done its `work`. If it fails on one, it fails on all."""
        if self.count == 1:
            return work()
        problem = None
        try:
            result = work()
        except (UserError, OSError) as error:
            named = explained(error)
            problem = (isinstance(named, TemporaryError), f"host {self.index}: {named}")
        problems = [found for found in self.gather(problem, topic) if found]
        if problems:
            may_pass, message = min(problems)  # a lasting one comes first, as trying again would not help
            raise TemporaryError(message) if may_pass else UserError(message)
        return result

    def by_leader(self, work: Callable[[], object], topic: str = "main") -> None:
        self.together(lambda: self.is_leader and work(), topic)

    def check_same(self, facts: Mapping[str, Any], remedy: str) -> None:
        first, *others = self.gather(dict(facts))
        for host, theirs in enumerate(others, 1):
            if key := next((key for key in first if theirs.get(key) != first[key]), None):
                raise UserError(f"hosts 0 and {host} differ in {key}: {first[key]} and {theirs.get(key)}. {remedy}")


def propose_verdict(status: int, message: str) -> None:
    """Publishes why the run must end. The first host to do so decides for all."""
    with suppress(jax.errors.JaxRuntimeError):
        _store().key_value_set(_VERDICT, json.dumps([status, message]))


def read_verdict() -> tuple[int, str] | None:
    try:
        status, message = json.loads(_store().key_value_try_get(_VERDICT))
    except jax.errors.JaxRuntimeError:  # there is none, or no store any more
        return None
    return status, message


def _store() -> Any:
    """Returns the key-value store of `jax.distributed`, which has no public name."""
    return jax._src.distributed.global_state.client


_VERDICT = "attn_jax/verdict"
_turns: Counter[str] = Counter()  # the store outlives a run, so keys must not repeat within a process


def _wait_for(store: Any, key: str) -> str:
    while True:
        try:  # in short waits, between which Python sees Ctrl-C
            return store.blocking_key_value_get(key, 3000)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
