"""`attn-jax train`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from attn_jax.cli.cluster import TRY_AGAIN, joined
from attn_jax.cli.common import ConfigName, Overrides
from attn_jax.cli.evaluate import evaluate
from attn_jax.cli.process import StopRequest, set_up_jax

log = logging.getLogger(__name__)


def train(
    config: ConfigName,
    overrides: Overrides = None,
    run: Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/CONFIG.")] = None,
) -> None:
    """Train a model. The same command again resumes it."""
    from attn_jax.config.loading import load_config

    settings, folder = load_config(config, *overrides or []), run or f"runs/{Path(config).stem}"
    set_up_jax(settings.data.cache_dir)
    with joined(settings.cluster) as on_progress:
        from attn_jax.files import as_path
        from attn_jax.hosts import Hosts
        from attn_jax.storage.run_folder import RunFolder
        from attn_jax.training import loop

        stop = StopRequest()
        try:
            finished = loop.train(settings, folder, should_stop=stop, on_progress=on_progress)
        finally:
            stop.release()
        if finished and settings.train.test_at_end:
            run_folder = RunFolder(as_path(folder))
            if settings.data.test or run_folder.read_held_out("test", run_folder.read().config.data):
                Hosts().by_leader(lambda: evaluate(folder, examples=4))
    if not finished:
        log.info("saved a checkpoint in %s; run the same command to go on", folder)
        raise typer.Exit(128 + stop.signal if stop.signal else TRY_AGAIN)
