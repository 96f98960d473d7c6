"""Starts the service on a port, and stops it."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

from attn_jax.errors import UserError, require
from attn_jax.files.paths import Name
from attn_jax.translation.loading import load

if TYPE_CHECKING:
    from attn_jax.serving.app import Service

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 120  # after a signal; a client that never ends its request would hold the server for ever


def serve(
    paths: Name | Sequence[Name],
    *overrides: str,
    host: str = "127.0.0.1",
    port: int = 5000,
    api_key: str | None = None,
    max_characters: int = 50_000,
    max_queue: int = 256,
    max_file_mb: int = 10,
    allow_origins: Sequence[str] = (),
    should_stop: Callable[[], bool] = lambda: False,
    **options: Any,
) -> None:
    """Runs the server of `attn-jax serve`, until an interrupt or until `should_stop` returns true.

    `paths` names the models, no two of the same direction. `overrides` and `options` are those of `load`.
    """
    if not (names := [str(paths)] if isinstance(paths, str | os.PathLike) else list(dict.fromkeys(map(str, paths)))):
        raise UserError("no model is named. Give a saved model or a run folder, as in attn-jax serve runs/demo.")
    if api_key is not None and not api_key.strip():
        raise UserError("--api-key is empty. Give a key, or leave it out to let everyone in.")
    for module in ("starlette", "uvicorn", "python_multipart"):
        require(module, "attn-jax serve", "serve")
    from attn_jax.serving.app import Service
    from attn_jax.serving.requests import Limits

    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            log.warning("anyone who can reach this machine can use the server. Set --api-key to prevent that.")
        models = {name: load(name, "runtime.engine=auto", *overrides, **options) for name in names}
        limits, origins = Limits(max_characters, max_queue, max_file_mb * 2**20), [x.rstrip("/") for x in allow_origins]
        service = Service(models, limits, api_key and api_key.strip(), origins)
        log.info("%s", models[names[0]].runtime)
        _run(service, listener, f"http://{f'[{address}]' if ':' in address else address}:{port}", should_stop)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise UserError(f"cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.") from None


def _run(service: "Service", listener: socket.socket, url: str, should_stop: Callable[[], bool]) -> None:
    """Runs the server in a thread of its own, so that uvicorn leaves the signals to the caller."""
    import uvicorn

    options = uvicorn.Config(
        service.app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=_SECONDS_TO_FINISH
    )
    server = uvicorn.Server(options)
    with ThreadPoolExecutor(1, "server") as thread:
        running = thread.submit(server.run, [listener])
        try:
            log.info("warming up, at %s", url)
            service.warm_up()
            service.is_ready = not should_stop()
            log.info("serving %s at %s", service.directions, url)
            while not (should_stop() or wait([running], timeout=0.05).done):
                pass
            log.info("stopping, once the open requests are answered")
        finally:
            server.should_exit = True
        running.result()
