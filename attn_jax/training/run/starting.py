"""From the settled settings to the first update: prepare the data, claim the folder, and restore the state.

What is quick to check is checked first, and the hosts make sure at each stage that they agree.
"""

import dataclasses
import importlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from attn_jax.batches.plain_text import PlainText
from attn_jax.batches.stream import Stream
from attn_jax.batches.token_store import TokenPairs
from attn_jax.batches.training_data import TrainingData, check_settings, own_tokenizer, prepare_either
from attn_jax.config.loading import as_flat_dict, sources_of, switch_off, with_values
from attn_jax.config.schema import Config
from attn_jax.core.model.inspection import param_shapes
from attn_jax.core.model.stacks import unstacked
from attn_jax.core.seq2seq import Seq2Seq
from attn_jax.core.update.step import TrainState, initial_state
from attn_jax.corpus.holding_out import Past, set_names
from attn_jax.corpus.index import Pair, read_pairs
from attn_jax.corpus.origins import with_absolute_paths
from attn_jax.corpus.own_settings import task_of
from attn_jax.devices.choice import choose_runtime
from attn_jax.devices.cudnn_check import with_trusted_attention
from attn_jax.devices.hosts import Hosts
from attn_jax.devices.runtime import Runtime, TrainingStep
from attn_jax.errors import DamagedError, TemporaryError, UserError
from attn_jax.files.paths import exists
from attn_jax.storage.checkpoints import Bookmark, check_can_save, read_latest, rewind, set_aside, write_bookmark
from attn_jax.storage.model_files import TRAINED_ON
from attn_jax.storage.run_folder import RunFolder, RunRecord, whole_steps
from attn_jax.storage.saved_model import make_seq2seq
from attn_jax.storage.trained_on import count_trained_on, own_past, write_trained_on
from attn_jax.storage.weights import RunWeights, read_frozen, write_frozen
from attn_jax.training.compiled import built_on, for_devices, for_training, make_update, state_shapes
from attn_jax.training.plan import fitting
from attn_jax.training.plan.few_pairs import suited_to_few_pairs
from attn_jax.training.plan.first_weights import first_weights
from attn_jax.training.plan.parents import Parent
from attn_jax.training.plan.settings import Settled, check_it_is_trained_as_asked, check_same_data
from attn_jax.training.plan.sizing import arranged, lowered_step, micro_batches_to_start
from attn_jax.training.plan.text_settings import with_what_the_text_shows
from attn_jax.training.run.agreement import check_same_folder, check_same_settings, versions
from attn_jax.training.run.validation import Sets, Validator, measure_of

log = logging.getLogger(__name__)


class Job(NamedTuple):
    config: Config
    run: RunFolder
    hosts: Hosts
    runtime: Runtime
    seq2seq: Seq2Seq  # without weights, which are in the state
    update: TrainingStep
    stream: Stream
    micro_batches: int
    validator: Validator | None
    resumed: bool
    most_steps: float  # beside a budget


@contextmanager
def started(
    settled: Settled, run: RunFolder, hosts: Hosts, devices: Sequence[Any] | None
) -> Iterator[tuple[Job, TrainState, Bookmark]]:
    """Holds the run folder, with the settings and the tokenizer written to it."""
    check_settings(settled.config)
    runtime = choose_runtime(settled.config.runtime, settled.config.model, devices, train=True)
    runtime = dataclasses.replace(runtime, hosts=hosts.count)
    if settled.own.loss and runtime.precision == "bfloat16_products":  # `make_update` leaves a user's loss as it is
        runtime = dataclasses.replace(runtime, precision="float32")
    log.info("%s", runtime)
    check_same_settings(settled.config, runtime, hosts)

    data, fingerprints = hosts.together(lambda: _prepare(settled, run))
    hosts.check_same(fingerprints, "Give every host the same files.")
    data.log_report()
    settled = settled._replace(config=data.config)
    if fitting.wants_fit(settled.config, settled.parent) and not settled.earlier:
        own_facts = fitting.facts_of(data, runtime, settled.most_steps)
        facts = fitting.Facts(*hosts.gather(own_facts)[0])  # the leader's speed decides
        settled = settled._replace(config=fitting.fitted(settled.config, facts))

    with ExitStack() as stack:
        hosts.by_leader(lambda: stack.enter_context(run.claim()))
        check_same_folder(run, hosts)
        held_out = hosts.together(lambda: _held_out(data, run, settled))
        job = _job(settled, data, _validation_sets(data, held_out, settled.config), run, hosts, runtime)

        with _compiling_meanwhile(job, settled):
            state, mark = hosts.together(lambda: _first_state(job, settled))
        found = {"tokenizer": data.tokenizer.fingerprint, "checkpoint": mark.step, "resuming": job.resumed}
        hosts.check_same(found, "Give every host the same run folder.")
        if settled.earlier:
            check_it_is_trained_as_asked(run, settled.earlier, job.config, mark)
        if not mark.is_over(job.config.train):
            job = _with_micro_batches(job, state)
        plans = {"micro-batches": job.micro_batches, "sharding": job.runtime.shards_state}
        hosts.check_same(plans, "Give every host the same hardware.")
        if settled.earlier:
            mark = _with_present_best(job, mark, settled.earlier)
        hosts.by_leader(lambda: _record(job, settled, data, fingerprints, held_out, mark.step))
        if state.frozen and not job.resumed:
            hosts.by_leader(lambda: write_frozen(run, unstacked(jax.device_get(state.frozen))))
        settled = settled._replace(parent=None)  # whose weights would stay in memory for the whole run
        yield job, state, mark


def _prepare(settled: Settled, run: RunFolder) -> tuple[TrainingData | PlainText, dict[str, Any]]:
    """Returns the data, and fingerprints of what the settings' paths point to."""
    config, parent, earlier = settled.config, settled.parent, settled.earlier
    own = own_tokenizer(config)
    if earlier:
        data = prepare_either(config, run.read_tokenizer(), own_past(run), is_resumed=True)
    elif parent:
        data = prepare_either(config, parent.seq2seq.tokenizer, parent.past)
    else:
        data = prepare_either(config, own)
    if parent and isinstance(data, TrainingData):
        _check_unseen_by_the_parent(data, parent)
        data = data._replace(config=suited_to_few_pairs(data))
    if isinstance(data, TrainingData) and not (data.text.valid or data.text.held_out):
        unseen = " that the parent has not trained on" if parent else ""
        obstacle = f"needs a validation set, and there are too few pairs{unseen} to hold one out. Give data.valid"
        data = data._replace(config=switch_off(data.config, "train.patience", None, obstacle))
    fingerprints = data.fingerprints | {"tokenizer.model": own.fingerprint if own else None}
    if earlier:
        check_same_data(run, earlier, fingerprints)
    return data, fingerprints


def _held_out(data: TrainingData | PlainText, run: RunFolder, settled: Settled) -> dict[str, list[Pair]]:
    if run.has_checkpoint and not settled.earlier:
        raise TemporaryError(f"another process has trained in {run.path} meanwhile. Run the same command to go on.")
    if isinstance(data, PlainText) or not (text := data.text).held_out:
        return {}
    if settled.earlier:
        stored = {split: run.read_held_out(split) for split in text.held_out}
        if all(stored.values()):
            return stored
    return text.held_out_pairs()


def _validation_sets(
    data: TrainingData | PlainText, held_out: dict[str, list[Pair]], config: Config
) -> Sets | TokenPairs:
    if isinstance(data, PlainText):
        return pairs if len((pairs := data.validation_pairs(config)).source.lengths) else {}
    text = data.text
    sets: Sets = {task: held_out[name] for name, task in set_names("valid", text.config).items() if name in held_out}
    for corpus in text.valid:
        sets.setdefault(task_of(corpus.spec, text.config), []).extend(read_pairs([corpus]))
    if sets and (others := [task.name for task in text.config.tasks or () if task not in sets]):
        log.warning("there is no validation of %s. Add a corpus for each to data.valid.", ", ".join(others))
    return sets


def _check_unseen_by_the_parent(data: TrainingData, parent: Parent) -> None:
    for corpus in data.text.valid + data.text.test if data.config.data.drop_overlap else []:
        count, total, is_spoilt = count_trained_on(corpus.index["keys"][:, 0], parent.past.trained_on)
        if is_spoilt:
            raise UserError(
                f"{data.config.train.init_from} trained on {count:,} of the {total:,} sources in {corpus.name}. "
                "Give a set that it has not seen, or none. To go on anyway, set data.drop_overlap=false."
            )


def _job(
    settled: Settled,
    data: TrainingData | PlainText,
    valid: Sets | TokenPairs,
    run: RunFolder,
    hosts: Hosts,
    runtime: Runtime,
) -> Job:
    earlier, parent = settled.earlier, settled.parent.seq2seq.config if settled.parent else None
    config, vocab_size, stream = settled.config, data.tokenizer.vocab_size, data.stream(settled.config)
    if isinstance(data, TrainingData):
        config = with_what_the_text_shows(config, data, parent, is_resumed=earlier is not None)
        if config.train.row_length is None:  # stored, as a later release may choose otherwise
            config = with_values(config, {"train.row_length": [list(shape[1:]) for shape in stream.shapes]})
    if (config.model.start_id or 0) >= vocab_size:
        raise UserError(f"model.start_id={config.model.start_id} is not among the {vocab_size:,} ids. Set it to null.")
    runtime = with_trusted_attention(runtime, config, stream.shapes, hosts)
    model = settled.factory(config.model, vocab_size)
    runtime = arranged(runtime, model, config, settled.own)
    model = for_training(model, config, runtime)
    seq2seq = make_seq2seq(config, data.tokenizer, model, None)
    return Job(
        config=config,
        run=run,
        hosts=hosts,
        runtime=runtime,
        seq2seq=seq2seq,
        update=make_update(model, config, runtime, settled.own.loss, settled.own.optimizer),
        stream=stream,
        micro_batches=config.train.micro_batches or 1,
        validator=Validator(valid, config, seq2seq, runtime, hosts, settled.own.metric) if valid else None,
        resumed=earlier is not None,
        most_steps=settled.most_steps,
    )


@contextmanager
def _compiling_meanwhile(job: Job, settled: Settled) -> Iterator[None]:
    """Compiles a new run's step beside the block, and beside two slow imports. An accelerator is left out, as it needs
    its memory to compile. A failure shows when the step is next asked for."""
    with ThreadPoolExecutor(1, "compiling") as thread:
        if job.runtime.on_cpu and job.hosts.count == 1 and not job.resumed:
            state = state_shapes(job.seq2seq.model, job.config, job.runtime, settled.own.optimizer)
            thread.submit(lowered_step(job.update, state, job.stream.shapes[0], job.micro_batches).compile)
        yield
        for name in ("orbax.checkpoint", "tensorboardX"):
            importlib.import_module(name)


def _first_state(job: Job, settled: Settled) -> tuple[TrainState, Bookmark]:
    model, shapes = job.seq2seq.model, param_shapes(job.seq2seq.model)
    first = partial(initial_state, model, job.config, optimizer=settled.own.optimizer)
    if job.resumed:
        frozen, others = read_frozen(job.run, shapes) if job.config.train.has_frozen_weights else (None, set())
        like = jax.eval_shape(partial(first, new=others), shapes)
        mark, trees = read_latest(job.run, like.trees())
        state = like._replace(step=np.int32(mark.step), skipped=np.int32(mark.skipped), frozen=frozen, **trees)
        state = job.runtime.store(for_devices(state, job.runtime))
        log.info("resuming %s from step %s", job.run.path, f"{mark.step:,}")
    elif settled.parent:  # which is validated as step 0, so that the best is never worse than the start
        params, new = first_weights(settled.parent.seq2seq, model, job.seq2seq.tokenizer, job.config)
        state = built_on(job.runtime, partial(first, new=new), params)
        mark = Bookmark(awaits_validation=job.validator is not None)
    else:
        state, mark = built_on(job.runtime, first), Bookmark()
    size, trained = (sum(array.size for array in jax.tree.leaves(tree)) for tree in (shapes, state.params))
    part = f"; {trained:,} are trained" if state.frozen else ""
    log.info("%s parameters, with a vocabulary of %s%s", f"{size:,}", f"{model.vocab_size:,}", part)
    return state, mark


def _with_micro_batches(job: Job, state: TrainState) -> Job:
    count = job.config.train.micro_batches
    if count is None:
        log.info("compiling the update")
        count = micro_batches_to_start(job.update, state, job.stream.shapes)
    if count > 1:
        log.info("each device does its share of an update in %d micro-batches", count)
    return job._replace(micro_batches=count)


def _with_present_best(job: Job, mark: Bookmark, earlier: RunRecord) -> Bookmark:
    """If the best checkpoint is lost, or was scored in another way than this start scores, the others compete anew."""
    weights = RunWeights(job.run, param_shapes(job.seq2seq.model))
    job.hosts.by_leader(lambda: _set_aside_damage(job, weights, mark))
    if job.validator is None or mark.best_step is None:
        return mark
    steps = job.hosts.gather([step for step in whole_steps(job.run.checkpoints) if step <= mark.step])[0]
    measure = job.validator.measure
    if mark.best_step not in steps:
        log.warning("the best checkpoint, of step %s, is lost; the next best takes its place", f"{mark.best_step:,}")
    elif (mark.measure or measure_of(earlier.config)) != measure:
        log.info("validation now goes by %s, so the checkpoints are scored again", measure)
    else:
        return mark._replace(measure=measure)

    scores = {}
    for step in steps:
        try:
            scores[step] = job.validator.score(job.hosts.together(partial(weights.of_checkpoint, step)))
        except TemporaryError:
            raise
        except UserError as error:
            log.warning("%s", error)
    best = max(scores, key=lambda step: (scores[step], step))
    since_best = (mark.step - best) // job.config.train.valid_every
    stale = mark.stale if best == mark.best_step else min(mark.stale, since_best)
    mark = mark._replace(best_step=best, best_score=scores[best], score=scores[mark.step], measure=measure, stale=stale)
    job.hosts.by_leader(lambda: write_bookmark(job.run, mark))
    return mark


def _set_aside_damage(job: Job, weights: RunWeights, mark: Bookmark) -> None:
    """Reads all that the final model might be made of, so that damage shows now and not at the end."""
    run, needed = job.run, []
    if mark.best_step != mark.step and mark.best_step in whole_steps(run.checkpoints):
        needed.append((run.checkpoints, weights.of_checkpoint, mark.best_step or 0))
    if job.config.train.final_weights == "average":
        needed += [(run.snapshots, weights.of_snapshot, step) for step in whole_steps(run.snapshots)]
    for folder, read, step in needed:
        try:
            read(step)
        except DamagedError as error:
            log.warning("%s", error)
            set_aside(folder / str(step))


def _record(
    job: Job,
    settled: Settled,
    data: TrainingData | PlainText,
    fingerprints: dict[str, Any],
    held_out: dict[str, list[Pair]],
    step: int,
) -> None:
    run, now = job.run, datetime.now(UTC).isoformat(timespec="seconds")
    earlier, parent = settled.earlier, settled.parent
    starts = [{"time": now, "step": step, "runtime": str(job.runtime), "versions": versions()}]
    if earlier:
        old, new = as_flat_dict(earlier.config), as_flat_dict(job.config)
        before = {key: old[key] for key in new if key.startswith("train.") and old[key] != new[key]}
        starts = [*earlier.starts, starts[0] | {"changed_from": before}]
        rewind(run, step)
    else:
        run.clear(but=data.files + ([Path(job.config.tokenizer.model)] if job.config.tokenizer.model else []))
    record = RunRecord(
        config=dataclasses.replace(job.config, data=with_absolute_paths(job.config.data)),
        sources=sources_of(job.config),
        tokenizer=data.tokenizer.fingerprint,
        fingerprints=fingerprints,
        starts=starts,
        asked=settled.asked,
        parent=earlier.parent if earlier else parent and parent.identity,
    )
    run.write(record)
    if not exists(run.path / TRAINED_ON):
        keys = (parent.past if parent else Past()).trained_on
        write_trained_on(
            run.path, np.union1d(data.text.source_keys(), keys) if isinstance(data, TrainingData) else keys
        )
    run.write_tokenizer(data.tokenizer)
    run.write_held_out(held_out, job.config.data)
    check_can_save(run)
