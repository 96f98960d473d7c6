"""Real processes that are killed, stopped, starved and poisoned."""

import random
import shutil
import signal
import time
from contextlib import ExitStack

import jax
import numpy as np
import pytest

import attn_jax
from tests.helpers import (
    ENDLESS,
    assert_same_run,
    ended,
    finish,
    has_trained,
    process,
    read_metrics,
    steps_in,
    wait_until,
)


def kill_again_and_again(command, run, cache, moments, rng):
    """Each moment is a pattern of files, soon after whose appearance the process is killed. Then it may finish."""
    for pattern, within_seconds in moments:
        folder, environment = cache if pattern.startswith("t") else run, {"ATTN_JAX_CACHE": str(cache)}
        before = {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern)}

        def has_appeared(pattern=pattern, folder=folder, before=before):
            try:
                return {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern)} - before
            except FileNotFoundError:  # it came and went
                return True

        with process(*command, env=environment) as child:
            wait_until(has_appeared, child)
            time.sleep(rng.uniform(0, within_seconds))
            child.kill()
            assert ended(child)[0] == -signal.SIGKILL
    status, log = finish(*command, env={"ATTN_JAX_CACHE": str(cache)})
    assert status == 0, log


PREPARING = [("tokenizers/.*.partial", 0.002), ("tokens/.*.partial", 0.002)]


def test_a_run_that_is_killed_while_preparing_and_saving_ends_as_an_unbroken_one(command, run, finished_run, tmp_path):
    moments = [*PREPARING, ("checkpoints/.10.*.partial", 0.05)]
    kill_again_and_again(command, run, tmp_path / "cache", moments, random.Random(0))
    assert_same_run(run, finished_run)


@pytest.mark.slow
def test_so_does_one_that_is_killed_twenty_times(command, run, tmp_path):
    command, rng = (*command, "train.steps=400", "train.valid_every=50", "train.checkpoint_every=10"), random.Random(1)
    assert finish(*command, "--run", tmp_path / "unbroken")[0] == 0
    kinds = [
        ("run.json", 3),
        ("checkpoints/.*.partial", 0.3),
        ("snapshots/.*.partial", 0.3),
        ("checkpoints/*/step.json", 0.5),
    ]
    moments = [*PREPARING, *rng.choices(kinds, k=17), (".model.*.partial", 0.002)]
    kill_again_and_again(command, run, tmp_path / "cache", moments, rng)
    assert_same_run(run, tmp_path / "unbroken")


def test_a_second_trainer_is_refused_and_sigterm_saves_the_step_it_is_at(cli, command, run):
    with process(*command, *ENDLESS) as child:
        wait_until(lambda: has_trained(run), child)
        status, _, log = cli(*command, *ENDLESS)
        assert (status, "another process is training" in log) == (2, True)
        child.terminate()
        status, log = ended(child)
    assert (status, log.endswith("run the same command to go on\n")) == (143, True)
    assert steps_in(run / "checkpoints") == [max(read_metrics(run, "loss"))]


@pytest.mark.slow
def test_a_time_limit_saves_and_asks_for_another_go(command, run):
    status, log = finish(*command, *ENDLESS, "train.max_minutes=0.001")
    assert (status, log.endswith("run the same command to go on\n"), steps_in(run / "checkpoints")) == (75, True, [1])


def test_a_full_disk_keeps_the_last_checkpoint(cli, command, run, finished_run):
    shutil.copytree(finished_run, run)
    small_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    status, log = finish(*command, "train.steps=25", before=small_files, env={"JAX_COMPILATION_CACHE_MAX_SIZE": "-1"})
    assert (status, "Traceback" in log) == (2, False), log
    assert "The disk may be full; earlier checkpoints are kept" in log.splitlines()[-1]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == sorted(
        map(str, steps_in(finished_run / "checkpoints"))
    )
    status, _, log = cli(*command, "train.steps=25")
    assert (status, "from step 20" in log) == (0, True)


def truncate(content):
    return content[: len(content) // 2]


def flip_a_bit(content):
    return content[: (at := len(content) // 2)] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("files", "damage"), [("params/**/d/*", truncate), ("optimizer/**/d/*", flip_a_bit), ("step.json", truncate)]
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(cli, command, run, finished_run, files, damage):
    shutil.rmtree(shutil.copytree(finished_run, run) / "model")
    largest = max((run / "checkpoints/20").glob(files), key=lambda path: path.stat().st_size)
    largest.write_bytes(damage(largest.read_bytes()))
    status, _, log = cli(*command)
    assert (status, "checkpoints/20 is damaged" in log, "from step 15" in log) == (0, True, True)
    assert (run / "checkpoints/20.damaged").exists()
    assert_same_run(run, finished_run)


def test_with_every_checkpoint_damaged_nothing_is_touched(cli, command, run, finished_run):
    for manifest in shutil.copytree(finished_run, run).glob("checkpoints/*/step.json"):
        manifest.write_text("")
    status, _, log = cli(*command)
    assert (status, "no earlier checkpoint can stand in" in log) == (2, True)
    assert steps_in(run / "checkpoints") == steps_in(finished_run / "checkpoints")


POISON = """
from attn_jax.training.run import loop
def poisoned(*arguments, batches=loop._device_batches):
    for step, (batch, cursor) in enumerate(batches(*arguments), 1):
        yield batch._replace(source=batch.source + 10**6 * (step == 3 or step > 6)), cursor  # such ids embed as NaN
loop._device_batches = poisoned
"""


def test_steps_that_are_not_finite_are_skipped_until_there_are_too_many(command, run):
    status, log = finish(*command, "train.max_skipped=4", "train.valid_every=100", before=POISON)
    assert status == 2
    assert "step 3 was skipped" in log
    assert "not finite, up to step 10" in log.splitlines()[-1]
    assert "NaN" not in (run / "metrics.jsonl").read_text()
    assert [read_metrics(run, "skipped")[step] for step in (2, 4, 6, 10)] == [0, 1, 1, 5]
    assert steps_in(run / "checkpoints") == [5]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(attn_jax.load(run, checkpoint="last").params))


def test_weights_that_overflow_are_never_written(cli, command, run):
    status, _, log = cli(*command, "train.learning_rate=1e300", "train.steps=1", "data.valid=null")
    assert (status, "weights are not finite" in log, list(run.glob("*/*/step.json"))) == (2, True, [])


@pytest.mark.slow
def test_a_lack_of_memory_names_the_setting(command):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))"
    huge = "train.batch_tokens=4000000", "model.d_ff=65536", "train.micro_batches=1"  # one array is far past the limit
    status, log = finish(*command, *huge, devices=1, before=limit)
    assert (status, "Traceback" in log) == (2, False)
    assert "ran out of memory. Set runtime.remat=true, or raise train.micro_batches" in log


def test_commands_that_start_together_prepare_the_data_once(tiny_words, tmp_path):
    with ExitStack() as stack:
        environment = {"ATTN_JAX_CACHE": str(tmp_path)}
        children = [stack.enter_context(process("prepare", "base", *tiny_words, env=environment)) for _ in range(3)]
        statuses, logs = zip(*map(ended, children), strict=True)
    assert (statuses, "".join(logs).count("training a tokenizer")) == ((0, 0, 0), 1)
    assert len(list(tmp_path.glob("tokens/*/store.json"))) == 1
