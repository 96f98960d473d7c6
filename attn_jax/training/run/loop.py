"""A whole run: start or resume, update, save, validate, and end with a model."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from attn_jax.batches.stream import Cursor, Share, prefetch
from attn_jax.config.loading import with_values
from attn_jax.config.schema import Config
from attn_jax.core.batch import Batch
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.stacks import unstacked
from attn_jax.core.model.transformer import ModelFactory, Transformer
from attn_jax.core.update.step import Metrics, TrainState
from attn_jax.devices.accelerators import check_training_devices
from attn_jax.devices.hosts import Hosts
from attn_jax.errors import explaining_lack_of_memory, only_reporting
from attn_jax.files.paths import Name, as_path
from attn_jax.interop.model_card import facts_of
from attn_jax.progress import Progress
from attn_jax.storage.checkpoints import Bookmark
from attn_jax.storage.history import History, MetricsLog, OnRecord
from attn_jax.storage.run_folder import RunFolder
from attn_jax.storage.saved_model import write_model
from attn_jax.storage.weights import RunWeights
from attn_jax.training.compiled import with_planned_schedule
from attn_jax.training.plan.budget import Planner
from attn_jax.training.plan.own_parts import NONE_OF_THEM, OwnParts
from attn_jax.training.plan.settings import settle
from attn_jax.training.run.divergence import Health, logged_losses
from attn_jax.training.run.meter import Meter, Profiler
from attn_jax.training.run.saving import Saver
from attn_jax.training.run.starting import Job, started

log = logging.getLogger(__name__)

_LESS_MEMORY = "Set runtime.remat=true, or raise train.micro_batches (or lower train.batch_tokens in a new run)."


def train(
    config: Config,
    folder: Name,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    on_progress: Callable[[], None] = lambda: None,
    around_validation: Callable[[], None] = lambda: None,
    devices: Sequence[Any] | None = None,
    factory: ModelFactory = Transformer,
    own: OwnParts = NONE_OF_THEM,
    on_record: OnRecord | None = None,
    began: float | None = None,
) -> bool:
    """Trains in `folder`, from its latest checkpoint if it has one, and says whether the run reached its end.

    `should_stop` is asked after each update; once it says so, the run saves a checkpoint and returns False.
    `on_progress` is called before each update, `around_validation` before and after each validation, and `on_record`
    with each line of the metrics. `train.minutes` counts from `began`, by `time.monotonic`, or else from now.
    """
    began = began or time.monotonic()
    deadline = time.monotonic() + 60 * (config.train.max_minutes or math.inf)
    check_training_devices(devices)
    run, hosts = RunFolder(as_path(folder)), Hosts()
    hosts.by_leader(run.check_usable)
    start = started(hosts.together(lambda: settle(config, run, factory, own)), run, hosts, devices)
    with explaining_lack_of_memory(_LESS_MEMORY), start as (job, state, mark):
        if mark.is_over(job.config.train) and not mark.awaits_validation:
            log.warning("%s had reached its end already, so nothing is trained", job.run.path)
        with ExitStack() as stack:
            loop = _Loop(job, state, mark, stack, on_record, around_validation, began)
            mark = loop.run(lambda: should_stop() or time.monotonic() > deadline, on_progress)

        settings = loop.settings  # which a budget may have changed
        finished, health = mark.is_over(settings), loop.stop.health
        ends_ruined = finished and health.failures and health.is_ruined
        keeps_sound_weights = settings.final_weights == "best" and health.was_sound_at(mark.best_step)
        if health.has_diverged or (ends_ruined and not keeps_sound_weights):
            hosts.by_leader(lambda: health.go_back(run))
            raise health.error(run, mark.step)
        if mark.step < settings.last_step:
            why = f"{mark.stale} validations without a new best" if finished else "asked to, or out of time"
            log.info("stopped at step %s: %s", f"{mark.step:,}", why)
        if finished:
            job.hosts.by_leader(lambda: _write_model(loop.job, mark.step))
            if settings.init_from and job.validator and hosts.is_leader:
                with only_reporting("comparing the fine-tune with its parent"):
                    job.validator.log_the_gain(History.read(run.path), mark)
        return finished


class _Stop:
    """Decides whether to stop before the end. Hosts go by the updates' metrics alone, so all stop at one step."""

    def __init__(self, health: Health, *, is_alone: bool) -> None:
        self.health = health
        self.is_wanted = False  # by this host, which votes for it with its next update
        self._is_alone, self._has_votes = is_alone, False

    def note(self, step: int, metrics: Metrics) -> None:
        loss = float(metrics.loss.nll) / max(1, int(metrics.loss.tokens))
        self.health.note(step, loss if metrics.is_finite else math.nan)
        self._has_votes |= bool(metrics.stop_votes)

    @property
    def is_due(self) -> bool:
        return self.health.has_diverged or (self.is_wanted if self._is_alone else self._has_votes)


class _Loop:
    def __init__(
        self,
        job: Job,
        state: TrainState,
        mark: Bookmark,
        stack: ExitStack,
        on_record: OnRecord | None,
        around_validation: Callable[[], None],
        began: float,
    ) -> None:
        self.job, self.state, self.mark, self.settings = job, state, mark, job.config.train
        run, settings, is_leader = job.run, self.settings, job.hosts.is_leader
        self.around_validation, self.began = around_validation, began
        self.planner = Planner(job.config, mark.step, job.most_steps) if settings.steps is None else None
        model, earlier = job.seq2seq.model, job.hosts.gather(logged_losses(run, mark.step) if is_leader else [])[0]
        self.stop = _Stop(Health(model.vocab_size, settings.max_skipped, earlier), is_alone=job.hosts.count == 1)
        self.log = stack.enter_context(
            MetricsLog(
                run, mark.step, repeats_validation=mark.awaits_validation, is_leader=is_leader, on_record=on_record
            )
        )
        self.saver = stack.enter_context(
            Saver(run, job.hosts, keep_snapshots=settings.average_last, saved_step=mark.step if job.resumed else None)
        )
        self.progress = progress = stack.enter_context(Progress("step", settings.steps, mark.step, shown=is_leader))
        self.profiler = stack.enter_context(Profiler(settings.profile, self.log.tensorboard))
        self.batches = stack.enter_context(closing(prefetch(_device_batches(job, Cursor(*mark.cursor)))))
        self.meter = Meter(self.log, progress, settings.log_every, model, job.runtime, on_read=self.stop.note)

    def run(self, should_stop: Callable[[], bool], on_progress: Callable[[], None]) -> Bookmark:
        try:
            if self.mark.awaits_validation:
                with self._paused():
                    self._validate()
            while not (self.stop.is_due or self.mark.is_over(self.settings)):
                on_progress()
                self.job.run.check_claim()
                self._update()
                self.stop.is_wanted = self.stop.is_wanted or should_stop() or self.saver.failure is not None
                is_regular_stop = self._is_snapshot_due() or self._is_checkpoint_due() or self.mark.awaits_validation
                if is_regular_stop or self.stop.is_due:
                    with self._paused():
                        self._save_and_validate()
                self._keep_to_the_budget()
        except Exception:
            self._save_what_is_left()
            raise
        return self.mark

    @contextmanager
    def _paused(self) -> Iterator[None]:
        notify = self.around_validation if self.mark.awaits_validation else lambda: None
        with self.meter.paused():
            notify()
            yield
            notify()

    def _update(self) -> None:
        job, step = self.job, self.mark.step + 1
        self.profiler.before(step, self.state)
        batch, cursor = next(self.batches)
        self.state, metrics = job.update(self.state, batch, self.stop.is_wanted)
        is_validated = job.validator is not None and (
            step % self.settings.valid_every == 0 or step == self.settings.steps
        )
        self.mark = self.mark._replace(step=step, cursor=cursor, score=None, awaits_validation=is_validated)
        self.meter.add(step, cursor.epoch, metrics)

    def _keep_to_the_budget(self) -> None:
        job, step = self.job, self.mark.step
        if self.planner is None or self.stop.is_due or not self.planner.is_due(self.settings, step):
            return
        own = self.planner.amendments(self.settings, step, time.monotonic() - self.began)
        if not (plan := job.hosts.gather(own)[0]):  # the leader's clock decides
            return
        job.hosts.by_leader(lambda: job.run.change_settings(plan))
        config = with_values(job.config, plan)
        if self.settings.steps is None:  # the progress lines show each later plan
            steps, minutes = f"{config.train.steps:,}", config.train.minutes
            log.info("planning %s updates for train.minutes=%g; the number will follow the speed", steps, minutes)
        self.job = job._replace(config=config, update=with_planned_schedule(config.train, job.update))
        self.settings, self.progress.total = config.train, config.train.steps

    def _is_snapshot_due(self) -> bool:
        every = self.settings.average_every or self.settings.checkpoint_every
        return self.mark.step % every == 0 or self.mark.step == self.settings.steps

    def _is_checkpoint_due(self) -> bool:
        # While updates fail, the older checkpoints may be the last that can be trained on.
        is_regular = self.mark.step % self.settings.checkpoint_every == 0 and not self.stop.health.failures
        return is_regular or self.mark.step == self.settings.steps

    def _save_and_validate(self) -> None:
        """Saves first, as a validation may take longer than the process has left."""
        if self.stop.health.has_diverged:
            return
        if self._is_snapshot_due():
            self.saver.snapshot(self.mark.step, self.state.trained_weights)
        if self._is_checkpoint_due() or self.stop.is_due:
            self._checkpoint()
        if self.mark.awaits_validation:
            self._validate()

    def _validate(self) -> None:
        if self.job.validator:
            since = time.monotonic()
            self.mark = self.job.validator(unstacked(self.state._replace(optimizer=None)).weights, self.mark, self.log)
            if self.planner:
                self.planner.note_validation(time.monotonic() - since)
        self.mark = mark = self.mark._replace(awaits_validation=False)
        is_over = mark.is_over(self.settings)
        if is_over and not self._is_snapshot_due():
            self.saver.snapshot(mark.step, self.state.trained_weights)
        if is_over or mark.step in (mark.best_step, self.saver.saved_step):
            self._checkpoint()

    def _checkpoint(self) -> None:
        if self.stop.health.is_ruined and not self.mark.is_over(self.settings):  # it would push out a sound one
            return
        self.saver.checkpoint(self.state.trees(), self.mark._replace(skipped=int(self.state.skipped)))
        self.log.publish()

    def _save_what_is_left(self) -> None:
        """Tries to save after an error. Hosts save only together, and an update that failed has used up the state."""
        if self.job.hosts.count == 1 and self.mark.step > (self.saver.saved_step or 0):
            with suppress(Exception):
                self._checkpoint()


def _device_batches(job: Job, start: Cursor) -> Iterator[tuple[Batch, Cursor]]:
    share = Share(job.hosts.index, job.hosts.count, parts=len(job.runtime.devices) * job.micro_batches)
    for batch, cursor in job.stream.from_cursor(start, share):
        yield job.runtime.place(batch, job.micro_batches), cursor


def _write_model(job: Job, step: int) -> None:
    params, origin = RunWeights(job.run, param_shapes(job.seq2seq.model)).choose(job.config.train.final_weights)
    job.run.check_claim()
    card = None
    with only_reporting("reading the facts for a model card"):
        card = facts_of(str(job.run.path), origin)
    write_model(job.run.model, job.seq2seq.replace(params=params, origin=origin), step=step, card=card)
    log.info("saved %s as %s", origin, job.run.model)
