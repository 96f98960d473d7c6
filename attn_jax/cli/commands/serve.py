"""`attn-jax serve`"""

from typing import Annotated, Any

import typer

import attn_jax
from attn_jax.cli.arguments import Checkpoint, Factory, is_setting
from attn_jax.cli.log import never_wait_for_the_log
from attn_jax.cli.models import factory_named, set_up_to_translate
from attn_jax.cli.process import shorten_pythons_pauses
from attn_jax.cli.signals import stop_request


def serve(
    words: Annotated[list[str], typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="One for each direction.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 5000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="ATTN_JAX_API_KEY", help="What clients must send as api_key.")
    ] = None,
    max_characters: Annotated[int, typer.Option(metavar="N", min=1, help="In a request; more get 413.")] = 50_000,
    max_queue: Annotated[int, typer.Option(metavar="N", min=1, help="Open requests a model; more get 429.")] = 256,
    max_file_mb: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Of an upload; more get 413.")] = 10,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="A site or extension that may call it from a browser, or *."),
    ] = None,
    checkpoint: Checkpoint = None,
    factory: Factory = None,
) -> None:
    """Serve translations over HTTP, by LibreTranslate's API, with a page to try them on."""

    def should_stop() -> bool:  # first asked once the server is warm; from then on, a signal lets open requests finish
        shorten_pythons_pauses()
        return stop_request()

    overrides = [word for word in words if is_setting(word)]
    names = [word for word in words if word not in overrides]
    for name in names:
        set_up_to_translate([name], ["runtime.engine=auto", *overrides], factory)
    never_wait_for_the_log()
    limits = {"max_characters": max_characters, "max_queue": max_queue, "max_file_mb": max_file_mb}
    loading = {"checkpoint": checkpoint, "model": factory_named(factory) if factory else None}
    options: dict[str, Any] = {"host": host, "port": port, "api_key": api_key, **limits, **loading}
    attn_jax.serve(names, *overrides, allow_origins=allow_origin or (), should_stop=should_stop, **options)
