"""A server in this process, whose work a test can hold up."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import pytest
import requests

import attn_jax
from tests.helpers import free_port, wait_until


@contextmanager
def running(model, port=None, **options):
    port, stop = port or free_port(), threading.Event()
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert not server.done(), server.result()
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health").ok

    with ThreadPoolExecutor(1) as thread:
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(attn_jax.Translator, "warm_up", lambda _: None)  # which compiles far more than is used
                server = thread.submit(attn_jax.serve, model, port=port, should_stop=stop.is_set, **options)
                wait_until(is_ready, pause=0.05)
            yield url
        finally:
            stop.set()


class Gate:
    """Holds up each call of a function whose arguments have the word "held", until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self.held, self._opened, function = [], [], threading.Event(), getattr(owner, name)

        def gated(first, content, *arguments, **options):
            self.calls.append(content)
            if "held" in str(content):
                self.held.append(content)
                assert self._opened.wait(120)
            return function(first, content, *arguments, **options)

        monkeypatch.setattr(owner, name, gated)

    def open(self):
        self._opened.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()


@contextmanager
def stalled_uploads(url, count):
    """Opens uploads that send nothing, and yields their sockets once the server waits for each one's body."""
    head = b"POST /translate_file HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\nExpect: 100-continue\r\n\r\n"
    with ExitStack() as stack:
        address = "127.0.0.1", urlsplit(url).port
        connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(count)]
        for connection in connections:
            connection.sendall(head)
            assert b"100 Continue" in connection.recv(100)
        yield connections
