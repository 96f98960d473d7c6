"""`attn-jax train`"""

import logging
import time
from pathlib import Path
from typing import Annotated

import typer

from attn_jax.cli.cluster import joined
from attn_jax.cli.common import ConfigName, Overrides
from attn_jax.cli.evaluate import evaluate
from attn_jax.cli.factories import Factory, factory_named
from attn_jax.cli.process import (
    never_silent,
    never_wait_for_the_log,
    set_up_jax,
    shorten_pythons_pauses,
    split_the_cpu_to_train,
)
from attn_jax.cli.signals import stop_request
from attn_jax.errors import TRY_AGAIN, only_reporting
from attn_jax.files import as_path

log = logging.getLogger(__name__)


def train(
    config: ConfigName,
    overrides: Overrides = None,
    run: Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/CONFIG.")] = None,
    factory: Factory = None,
) -> None:
    """Train a model. The same command again resumes it."""
    began = time.monotonic()
    from attn_jax.config.loading import load_config

    settings, folder = load_config(config, *overrides or []), run or f"runs/{Path(config).stem}"
    never_wait_for_the_log()
    set_up_jax(settings.data.cache_dir)
    split_the_cpu_to_train(settings)
    with never_silent(), joined(settings.cluster) as on_progress:
        from attn_jax.devices.hosts import Hosts
        from attn_jax.training import loop

        def before_each_update() -> None:
            shorten_pythons_pauses()
            on_progress()

        make = factory_named(factory)  # after joining, as its module may start JAX's back end
        finished = loop.train(
            settings, folder, should_stop=stop_request, on_progress=before_each_update, factory=make, began=began
        )
        if finished:
            stop_request.release()
            Hosts().by_leader(lambda: _test_if_asked_to(folder, factory))
    if not finished:
        log.info("saved a checkpoint in %s; run the same command to go on", folder)
        raise typer.Exit(128 + stop_request.signal if stop_request.signal else TRY_AGAIN)


def _test_if_asked_to(folder: str, factory: str | None) -> None:
    from attn_jax.evaluation.evaluate import set_for_the_end
    from attn_jax.storage.run_folder import RunFolder

    with only_reporting("the test at the end, which `attn-jax eval` repeats,"):
        if not stop_request.signal and set_for_the_end(RunFolder(as_path(folder))):
            evaluate(folder, examples=4, factory=factory)
