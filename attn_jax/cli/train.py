"""`attn-jax train`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from attn_jax.cli.common import Overrides
from attn_jax.cli.evaluate import evaluate
from attn_jax.cli.process import StopRequest, set_up_jax

log = logging.getLogger(__name__)


def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset such as demo or multi30k.")],
    overrides: Overrides = None,
    run: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/CONFIG.")] = None,
) -> None:
    """Train a model. The same command again resumes it."""
    from attn_jax.config.loading import load_config

    settings = load_config(config, overrides or [])
    folder = (run or Path("runs") / Path(config).stem).expanduser()

    set_up_jax()
    from attn_jax.training import loop

    stop = StopRequest()
    try:
        finished = loop.train(settings, folder, should_stop=stop)
    finally:
        stop.release()
    if not finished:
        log.info("saved a checkpoint in %s; run the same command to go on", folder)
        raise typer.Exit(128 + stop.signal)
    if settings.train.test_at_end and settings.data.test:
        evaluate(folder, examples=4)
