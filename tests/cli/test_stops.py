"""Signals, as terminals, pipes and schedulers really send them."""

import os
import random
import signal
import time

import pytest

from tests.helpers import ENDLESS, ended, finish, has_trained, process, read_metrics, steps_in, wait_until

SAVING_SLOWLY = """
import time
from orbax.checkpoint import Checkpointer
def slowly(self, folder, save=Checkpointer.save, **options):
    time.sleep({seconds} * ("params" in str(folder)))
    save(self, folder, **options)
Checkpointer.save = slowly
"""


def send(child, signals, pause=0.005):
    for number in signals:
        child.send_signal(number)
        time.sleep(pause)


def has_saved_its_last_step(run):
    return steps_in(run / "checkpoints") == [max(read_metrics(run, "loss"))]


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_log(command, run):
    with process(*command, *ENDLESS) as child:
        wait_until(lambda: has_trained(run), child)
        child.stderr.close()
        child.send_signal(signal.SIGINT)
        assert (child.wait(100), has_saved_its_last_step(run)) == (130, True)


@pytest.mark.slow
def test_a_log_that_nobody_reads_holds_up_nothing_and_repeated_signals_still_save(command, run):
    small_pipe = "import fcntl; fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 4096)"
    with process(*command, *ENDLESS, before=small_pipe + SAVING_SLOWLY.format(seconds=1)) as child:
        wait_until(lambda: has_trained(run) and (run / "metrics.jsonl").read_text().count("\n") > 100, child)
        send(child, [signal.SIGHUP, signal.SIGTERM, signal.SIGTERM, signal.SIGINT], pause=0.1)
        assert child.wait(100) in (129, 143)  # signals may overtake each other
        assert has_saved_its_last_step(run)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_save(command, run):
    with process(*command, *ENDLESS, before=SAVING_SLOWLY.format(seconds=1000)) as child:
        wait_until(lambda: has_trained(run), child)
        child.send_signal(signal.SIGINT)
        wait_until(lambda: list(run.glob("checkpoints/.*.partial")), child)
        time.sleep(0.5)
        child.send_signal(signal.SIGINT)
        status, log = ended(child, seconds=30)
    assert (status, "Traceback" in log, list((run / "checkpoints").iterdir())) == (130, False, [])


@pytest.mark.slow
def test_under_nohup_a_hang_up_does_nothing(command, run):
    with process(*command, before="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)") as child:
        wait_until(lambda: has_trained(run), child)
        child.send_signal(signal.SIGHUP)
        assert ended(child)[0] == 0


@pytest.mark.parametrize("line", ["training a tokenizer", pytest.param("compiling the update", marks=pytest.mark.slow)])
def test_ctrl_c_before_the_first_update_ends_quietly(tmp_path, line):
    environment = {"ATTN_JAX_CACHE": str(tmp_path / "cache"), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with process("train", "demo", "--run", tmp_path / "run", env=environment) as child:
        assert any(line in found for found in child.stderr)
        time.sleep(0.02 if "tokenizer" in line else 3)
        child.send_signal(signal.SIGINT)
        status, log = ended(child, seconds=30)
    assert (status, "Traceback" in log, list(tmp_path.rglob("*.partial"))) == (130, False, [])


STOPS = [
    [signal.SIGINT],
    [signal.SIGINT, signal.SIGINT],  # from the terminal, and passed on by a launcher
    [signal.SIGTERM],
    [signal.SIGCONT, signal.SIGTERM, signal.SIGTERM],  # Slurm's
    [signal.SIGHUP],
    [signal.SIGKILL],
]
# The process is stopped at a random time after a file of one of these kinds has appeared.
STARTING = [("ready", 0.5), ("ready", 5), ("run/run.json", 0.3)]
TRAINING = [("run/checkpoints/.*.partial", 0.3), ("run/checkpoints/*/step.json", 0.5)]
ENDING = [("run/checkpoints/400/step.json", 0.05), ("run/.model.*.partial", 0.002)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0])
def test_every_kind_of_stop_at_random_moments_loses_nothing(command, run, tmp_path, seed):
    rng, command = random.Random(seed), (*command, "train.steps=400", "train.valid_every=40", "train.average_every=10")
    command += ("train.checkpoint_every=20",)
    assert finish(*command, "--run", tmp_path / "unbroken")[0] == 0
    trials = [(stop, rng.choice(moments)) for moments in (STARTING, TRAINING) for stop in rng.sample(STOPS, len(STOPS))]
    trials += zip(rng.sample(STOPS, len(ENDING)), ENDING, strict=True)
    says_ready = f"import attn_jax.cli; open({str(tmp_path / 'ready')!r}, 'w').close()"

    for stop, (pattern, within_seconds) in trials:
        if pattern.startswith("run/checkpoints") and 400 in steps_in(run / "checkpoints"):
            continue

        def files(pattern=pattern):
            try:
                return {(path, path.stat().st_mtime_ns) for path in tmp_path.glob(pattern)}
            except FileNotFoundError:  # it came and went
                return {None}

        before = files()
        with process(*command, before=says_ready, env={"ATTN_JAX_CACHE": str(tmp_path / "cache")}) as child:
            wait_until(lambda before=before, child=child: files() - before or child.poll() is not None)
            time.sleep(0.1 * (pattern == "ready") + rng.uniform(0, within_seconds))
            reached = max(read_metrics(run, "loss"), default=0) if "checkpoints" in pattern else 0
            send(child, stop, pause=rng.uniform(0.002, 0.012))
            status, log = ended(child, seconds=100)
        assert "Traceback" not in log, log
        assert status in (0, 128 + stop[-1], -stop[-1]), log
        assert stop == [signal.SIGKILL] or max(steps_in(run / "checkpoints"), default=0) >= reached, (stop, log)

    assert finish(*command)[0] == 0
    assert (run / "model/weights.npz").read_bytes() == (tmp_path / "unbroken/model/weights.npz").read_bytes()
    assert read_metrics(run, "valid_loss") == read_metrics(tmp_path / "unbroken", "valid_loss")
    assert not [name for _, folders, files in os.walk(run) for name in folders + files if name.endswith(".partial")]
