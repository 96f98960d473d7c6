"""`attn-jax train`"""

import logging
import time
from contextlib import ExitStack
from typing import Annotated

import typer

import attn_jax
from attn_jax.cli.arguments import ConfigName, Factory, Overrides
from attn_jax.cli.commands.evaluate import print_evaluation
from attn_jax.cli.log import never_silent, never_wait_for_the_log
from attn_jax.cli.models import factory_named, loss_named
from attn_jax.cli.process import before_the_first_update, set_up_jax, split_the_cpu_to_train
from attn_jax.cli.signals import stop_request
from attn_jax.errors import TRY_AGAIN, only_reporting

log = logging.getLogger(__name__)


def train(
    config: ConfigName,
    overrides: Overrides = None,
    run: Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/CONFIG.")] = None,
    factory: Factory = None,
    loss: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your own loss.")] = None,
) -> None:
    """Train a model. The same command again resumes it."""
    began = time.monotonic()
    settings = attn_jax.load_config(config, *overrides or [])
    never_wait_for_the_log()
    set_up_jax(settings.data.cache_dir)
    split_the_cpu_to_train(settings)
    with never_silent(), ExitStack() as stack:
        from attn_jax.cli.watchdog import watching_the_others
        from attn_jax.devices.cluster import join_cluster
        from attn_jax.devices.hosts import Hosts
        from attn_jax.evaluation.evaluate import final_test
        from attn_jax.training.plan.default_folder import folder_for_a_preset
        from attn_jax.training.plan.own_parts import OwnParts
        from attn_jax.training.run import loop

        folder, minutes = run or str(folder_for_a_preset(config)), settings.cluster.timeout_minutes
        has_others = join_cluster(settings.cluster)
        note_progress = stack.enter_context(watching_the_others(minutes)) if has_others else lambda: None

        def test() -> None:
            with only_reporting("printing the test's scores"):
                if not stop_request.signal and (tested := final_test(folder, make)):
                    print_evaluation(folder, *tested, examples=4)

        def before_each_update() -> None:
            before_the_first_update()
            note_progress()

        make = factory_named(factory)  # after joining, as its module may start JAX's back end
        finished = loop.train(
            settings,
            folder,
            should_stop=stop_request,
            on_progress=before_each_update,
            factory=make,
            own=OwnParts(loss_named(loss)),
            began=began,
        )
        if finished:
            stop_request.release()
            Hosts().by_leader(test)
    if not finished:
        log.info("saved a checkpoint in %s; run the same command to go on", folder)
        raise typer.Exit(128 + stop_request.signal if stop_request.signal else TRY_AGAIN)
