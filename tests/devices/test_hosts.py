"""Two real processes on loopback, and how Slurm's tasks choose their GPUs."""

import signal
from contextlib import ExitStack, contextmanager

import pytest

import attn_jax
from attn_jax.config.schema import ClusterConfig
from attn_jax.devices.cluster import how_to_join
from attn_jax.errors import UserError
from tests.devices.test_order import REORDERED
from tests.helpers import ENDLESS, ended, free_port, has_trained, process, read_metrics, steps_in, wait_until


@pytest.fixture
def two_hosts(tiny_words, tmp_path):
    @contextmanager
    def start(*words, second=(), before=""):
        cluster = f"cluster.coordinator=127.0.0.1:{free_port()}", "cluster.hosts=2"
        command = "train", "base", *tiny_words, *cluster, *words, "--run", tmp_path / "run"
        options = {"devices": 2, "before": before, "env": {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}}
        with ExitStack() as stack:
            yield [
                stack.enter_context(process(*command, "cluster.index=0", **options)),
                stack.enter_context(process(*command, "cluster.index=1", *second, **options)),
            ]

    return start


STOP_HOST_1_AT_STEP_6 = """
import itertools, os, signal, sys
from attn_jax.cli.signals import StopRequest
def ask(self, steps=itertools.count(1), ask=StopRequest.__call__):
    if next(steps) == 6 and "cluster.index=1" in sys.argv:
        os.kill(os.getpid(), signal.SIGTERM)
        while not ask(self):
            pass
    return ask(self)
StopRequest.__call__ = ask
"""


@pytest.mark.slow
def test_two_hosts_stop_together_resume_and_get_the_losses_of_one(two_hosts, finished_run, tmp_path):
    run = tmp_path / "run"
    with two_hosts(before=STOP_HOST_1_AT_STEP_6) as hosts:
        statuses, logs = zip(*map(ended, hosts), strict=True)
    assert statuses == (75, 143), logs
    assert steps_in(run / "checkpoints") == [5, 8]

    with two_hosts("train.test_at_end=true") as hosts:
        statuses, logs = zip(*map(ended, hosts), strict=True)
    assert statuses == (0, 0), logs
    assert ["step 20/20" in log for log in logs] == [True, False]
    assert "warning" not in "".join(logs)
    assert not (tmp_path / "compiled").exists()  # host 0 alone would load from it, and deadlock with the other
    for name in ("loss", "tokens", "valid_loss", "valid_bleu"):
        assert read_metrics(run, name) == pytest.approx(read_metrics(finished_run, name), rel=2e-3)
    assert attn_jax.load(run).origin == attn_jax.load(finished_run).origin


@pytest.mark.slow
def test_two_hosts_that_shard_their_state_do_the_same(two_hosts, finished_run, tmp_path):
    for before, expected in ((STOP_HOST_1_AT_STEP_6, (75, 143)), ("", (0, 0))):
        with two_hosts("runtime.shard_state=true", before=before) as hosts:
            statuses, logs = zip(*map(ended, hosts), strict=True)
        assert statuses == expected, "\n".join(logs)
    for name in ("loss", "tokens", "valid_loss"):
        assert read_metrics(tmp_path / "run", name) == pytest.approx(read_metrics(finished_run, name), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shards", ["false", "true"])
def test_so_do_two_whose_devices_are_ordered_as_a_tpus_are(two_hosts, finished_run, tmp_path, shards):
    with two_hosts(f"runtime.shard_state={shards}", before=REORDERED) as hosts:
        statuses, logs = zip(*map(ended, hosts), strict=True)
    assert statuses == (0, 0), "\n".join(logs)
    for name in ("loss", "tokens", "valid_loss"):
        assert read_metrics(tmp_path / "run", name) == pytest.approx(read_metrics(finished_run, name), rel=2e-3)


CLOCKS_THAT_DISAGREE = """
import importlib, sys, types
from attn_jax.training.run import loop
clock, update = types.SimpleNamespace(now=1.0), loop._Loop._update
def timed(self):
    clock.now += 1.5 if "cluster.index=0" in sys.argv else 4
    update(self)
loop._Loop._update, loop.time = timed, types.SimpleNamespace(monotonic=lambda: clock.now)
importlib.import_module("attn_jax.cli.commands.train").time = loop.time
"""


@pytest.mark.slow
def test_under_a_budget_both_hosts_follow_the_plan_of_the_first(two_hosts, tmp_path):
    with two_hosts("train.minutes=0.6", "train.steps=100", before=CLOCKS_THAT_DISAGREE) as hosts:
        statuses, logs = zip(*map(ended, hosts), strict=True)
    assert statuses == (0, 0), logs
    assert steps_in(tmp_path / "run/checkpoints")[-1] == 24


IMPATIENT = "from attn_jax.training.run import agreement; agreement._SHARED_DISK_SECONDS = 1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("model.d_ff=8", "hosts 0 and 1 differ in model.d_ff: 32 and 8"),
        ("data.train=[{corpus}/train,{corpus}/valid]", "hosts 0 and 1 differ in data.train"),
        ("data.train=absent", "host 1: data.train: there is no file"),
        ("--run {tmp}/own", "own is not host 0's run folder"),
    ],
)
def test_hosts_that_disagree_all_say_so(two_hosts, corpus, tmp_path, second, message):
    with two_hosts(second=second.format(corpus=corpus, tmp=tmp_path).split(), before=IMPATIENT) as hosts:
        for status, log in map(ended, hosts):
            assert (status, message in log, "Traceback" in log) == (2, True, False), log


FULL_DISK = """
import errno
from orbax.checkpoint import Checkpointer
def save(self, folder, real=Checkpointer.save, **options):
    if "params" in str(folder):
        raise OSError(errno.ENOSPC, "No space left on device")
    real(self, folder, **options)
Checkpointer.save = save
"""
ERROR_ON_ONE_HOST = """
import itertools, sys
from attn_jax import UserError
from attn_jax.cli.signals import StopRequest
def ask(self, steps=itertools.count(1)):
    if next(steps) == 7 and "cluster.index={host}" in sys.argv:
        raise UserError("No space left on device")
StopRequest.__call__ = ask
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", [FULL_DISK, *(ERROR_ON_ONE_HOST.format(host=x) for x in (0, 1))], ids=["save", 0, 1])
def test_a_lasting_failure_on_one_host_gives_all_the_same_status(two_hosts, fault):
    with two_hosts(*ENDLESS, "train.checkpoint_every=50", before=fault) as hosts:
        for status, log in map(ended, hosts):
            assert (status, "No space left" in log, "Traceback" in log) == (2, True, False), log


A_BIT_FLIPS_ON_HOST_1 = """
import itertools, sys
from attn_jax.training.run import saving
def checksum(tree, real=saving.checksum, calls=itertools.count()):
    return real(tree) + (next(calls) > 3 and "cluster.index=1" in sys.argv)
saving.checksum = checksum
"""


@pytest.mark.slow
def test_hosts_whose_weights_differ_save_nothing_and_ask_for_another_go(two_hosts, tmp_path):
    with two_hosts(before=A_BIT_FLIPS_ON_HOST_1) as hosts:
        for status, log in map(ended, hosts):
            assert (status, "no longer identical" in log) == (75, True), log
    assert steps_in(tmp_path / "run/checkpoints") == [5]


SLOW_HOST_0 = """
import sys, time
from attn_jax.batches import training_data as preparation
def slowly(*arguments, select=preparation.select):
    time.sleep(70 * ("cluster.index=0" in sys.argv))
    return select(*arguments)
preparation.select = slowly
"""


@pytest.mark.slow
def test_no_host_times_out_while_another_prepares(two_hosts):
    with two_hosts("cluster.timeout_minutes=0.7", "train.steps=2", "data.valid=null", before=SLOW_HOST_0) as hosts:
        statuses, logs = zip(*map(ended, hosts), strict=True)
    assert statuses == (0, 0), logs


HANG_HOST_1 = """
import itertools, sys, time
from attn_jax.devices import cluster
from attn_jax.cli.signals import StopRequest
def ask(self, steps=itertools.count(1)):
    time.sleep(1000 * (next(steps) == 7 and "cluster.index=1" in sys.argv))
StopRequest.__call__ = ask
"""


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "fate"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP), (1, None)])
def test_a_host_that_dies_freezes_or_hangs_ends_the_other(two_hosts, tmp_path, victim, fate):
    with two_hosts(*ENDLESS, "cluster.timeout_minutes=0.7", before="" if fate else HANG_HOST_1) as hosts:
        wait_until(lambda: has_trained(tmp_path / "run"), hosts[0])
        if fate:
            hosts[victim].send_signal(fate)
        status, log = ended(hosts[1 - victim], seconds=100)
    assert (status != 0, "Traceback" in log) == (True, False), log
    assert fate or (status, "a host may hang" in log) == (75, True)


SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NTASKS": "8", "SLURM_PROCID": "1"}


@pytest.mark.parametrize(
    ("tasks", "task", "variables", "gpus"),
    [
        ("1(x2)", 0, "SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=0,1,2,3", [0, 1, 2, 3]),
        ("1(x2)", 0, "SLURM_GPUS_ON_NODE=8", list(range(8))),
        ("1,1", 0, "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b", [0, 1]),
        ("4(x2)", 3, "SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=4,5,6,7", [3]),
        ("2(x4)", 1, "SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=0,1,2,3", [2, 3]),
        ("4(x2)", 3, "SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=3", [0]),
        ("4(x2)", 3, "SLURM_GPUS_ON_NODE=1 SLURM_GPUS_PER_TASK=1 CUDA_VISIBLE_DEVICES=0", [0]),
        ("2(x4)", 1, "SLURM_GPUS_ON_NODE=2 SLURM_TRES_PER_TASK=gres/gpu=2 CUDA_VISIBLE_DEVICES=0,1", [0, 1]),
        ("4(x2)", 2, "SLURM_GPUS_ON_NODE=4 SLURM_GPUS_PER_TASK=1 CUDA_VISIBLE_DEVICES=0,1,2,3", [2]),
        ("4(x2)", 3, "SLURM_GPUS_ON_NODE=4 SLURM_GPUS_PER_TASK=a100:1 CUDA_VISIBLE_DEVICES=2,3", [1]),
        ("2(x2)", 1, "SLURM_TRES_PER_TASK=cpu:8,gres:gpu:2 CUDA_VISIBLE_DEVICES=0,1,2,3", [2, 3]),
        ("1(x2)", 0, "SLURM_TRES_PER_TASK=cpu:2 CUDA_VISIBLE_DEVICES=0,1,2,3", [0, 1, 2, 3]),
    ],
)
def test_slurm_tasks_use_every_gpu_between_them(tasks, task, variables, gpus):
    environment = SRUN | {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(task)}
    environment |= dict(word.split("=", 1) for word in variables.split())
    assert how_to_join(ClusterConfig(coordinator="slurm"), environment)["local_device_ids"] == gpus


def test_slurm_is_joined_only_when_asked_and_only_if_it_can_work():
    task = SRUN | {"SLURM_LOCALID": "0", "SLURM_GPUS_ON_NODE": "4"}
    assert how_to_join(ClusterConfig(), task | {"SLURM_STEP_NUM_TASKS": "1"}) is None
    assert how_to_join(ClusterConfig(coordinator="alone"), task) is None
    for coordinator, environment, message in (
        (None, task, "Slurm has 8 tasks here"),
        ("slurm", {}, "Start the command with srun"),
        ("slurm", task | {"SLURM_STEP_TASKS_PER_NODE": "3(x2)"}, "3 tasks cannot share a node's 4 GPUs"),
        ("slurm", task | {"SLURM_STEP_TASKS_PER_NODE": "4,2(x2)"}, "the same number on each"),
    ):
        with pytest.raises(UserError, match=message):
            how_to_join(ClusterConfig(coordinator=coordinator), environment)


def test_open_mpi_numbers_the_hosts_and_they_share_a_nodes_gpus():
    sizes = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
    task = {f"OMPI_COMM_WORLD_{name}": value for name, value in sizes.items()} | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    found = how_to_join(ClusterConfig(coordinator="first:8476"), task)
    assert (found["num_processes"], found["process_id"], found["local_device_ids"]) == (4, 3, [2, 3])
    for coordinator, environment, message in (
        (None, task, "mpirun has started 4"),
        ("mpi", {}, "Start the command with mpirun"),
        ("first:8476", {}, "Set all three"),
    ):
        with pytest.raises(UserError, match=message):
            how_to_join(ClusterConfig(coordinator=coordinator), environment)


FROM_PYTHON = """
import sys, attn_jax
words = sys.argv[2:]
run = words.pop(words.index("--run") + 1)
words.remove("--run")
sys.exit(attn_jax.train(*words, run=run).interrupted)
"""


@pytest.mark.slow
def test_two_hosts_train_from_python_too(two_hosts, finished_run, tmp_path):
    with two_hosts(before=FROM_PYTHON) as hosts:
        statuses, logs = zip(*map(ended, hosts), strict=True)
    assert statuses == (0, 0), logs
    assert read_metrics(tmp_path / "run", "loss") == pytest.approx(read_metrics(finished_run, "loss"), rel=2e-3)
