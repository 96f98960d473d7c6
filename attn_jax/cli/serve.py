"""`attn-jax serve`"""

import ipaddress
import logging
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Annotated

import typer

from attn_jax.cli.common import Checkpoint, is_setting
from attn_jax.cli.factories import Factory
from attn_jax.cli.opening import open_translator
from attn_jax.cli.process import never_wait_for_the_log, shorten_pythons_pauses
from attn_jax.cli.signals import stop_request
from attn_jax.errors import UserError

if TYPE_CHECKING:
    from attn_jax.serving.app import Service

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 120  # after a signal; a client that never ends its request would hold the server for ever


def serve(
    words: Annotated[list[str], typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="One for each direction.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 5000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="ATTN_JAX_API_KEY", help="What clients must send as api_key.")
    ] = None,
    max_characters: Annotated[int, typer.Option(metavar="N", min=1, help="In a request; more get 413.")] = 50_000,
    max_queue: Annotated[int, typer.Option(metavar="N", min=1, help="Open requests a model; more get 429.")] = 256,
    checkpoint: Checkpoint = None,
    factory: Factory = None,
) -> None:
    """Serve translations over HTTP, by LibreTranslate's API, with a page to try them on."""
    from attn_jax.interop.common import require

    overrides = [word for word in words if is_setting(word)]
    names = list(dict.fromkeys(word for word in words if word not in overrides))
    if not names:
        raise UserError("no model is named. Give a saved model or a run folder, as in attn-jax serve runs/demo.")
    if api_key is not None and not api_key.strip():
        raise UserError("--api-key is empty. Give a key, or leave it out to let everyone in.")
    for module in ("starlette", "uvicorn", "python_multipart"):
        require(module, "attn-jax serve", "'attn-jax[serve]'")
    from attn_jax.serving.app import Service
    from attn_jax.serving.requests import Limits
    from attn_jax.translation.translator import engine_of

    with _listening(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            log.warning("anyone who can reach this machine can use the server. Set --api-key to prevent that.")
        models = {name: open_translator([name], overrides, checkpoint, factory) for name in names}
        service = Service(models, Limits(max_characters, max_queue), api_key and api_key.strip())
        engine_of(models[names[0]]).describe()
        never_wait_for_the_log()
        _run(service, listener, f"http://{f'[{address}]' if ':' in address else address}:{port}")


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise UserError(f"cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.") from None


def _run(service: "Service", listener: socket.socket, url: str) -> None:
    """The server has a thread of its own, and so leaves the signals to us."""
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
            shorten_pythons_pauses()
            stop_request()  # from here on, a signal lets the open requests finish
            service.is_ready = True
            log.info("serving %s at %s", service.directions, url)
            while not (stop_request() or wait([running], timeout=0.05).done):
                pass
            log.info("stopping, once the open requests are answered")
        finally:
            server.should_exit = True
        running.result()
