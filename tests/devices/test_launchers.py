"""Real Slurm and Open MPI on loopback: two nodes with made-up GPUs, and the manual's own batch script."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from attn_jax.config.schema import ClusterConfig
from attn_jax.devices.cluster import how_to_join
from tests.helpers import ENDLESS, ROOT, free_port, has_trained, read_metrics, steps_in, wait_until

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=30
NodeName=DEFAULT Sockets=2 CoresPerSocket=8 RealMemory=1000 Gres=gpu:4
NodeName=n1 NodeAddr=127.0.0.1 NodeHostname={host} Port={ports[1]}
NodeName=n2 NodeAddr=127.0.0.1 NodeHostname={host} Port={ports[2]}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""
GPUS = "Name=gpu File={folder}/gpu[0-1] Cores=0-7\nName=gpu File={folder}/gpu[2-3] Cores=8-15\n"


def on_loopback():
    """Left alone, JAX would look for the first node by its name, and listen on every address."""
    address = f"127.0.0.1:{free_port()}"
    return {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_CPU_DEVICES": "2"}


@pytest.fixture(scope="module")
def slurm():
    """Runs a Slurm command, and returns its output."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs Slurm and munge, and to be root")
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("needs this host's name to stand for loopback")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        values = {"folder": folder, "host": socket.gethostname(), "ports": [free_port() for _ in range(3)]}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(**values))
        (folder / "gres.conf").write_text(GPUS.format(**values))
        (folder / "key").write_bytes(os.urandom(64))
        for index in range(4):
            (folder / f"gpu{index}").symlink_to("/dev/null")

        def environment():
            return os.environ | {"SLURM_CONF": str(folder / "slurm.conf")} | on_loopback()

        def serve(command):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), env=environment(), **quiet)).terminate)

        def run(command, *more, cwd=folder):
            words = [*command.split(), *map(str, more)]
            return subprocess.run(words, env=environment(), cwd=cwd, stdout=subprocess.PIPE, text=True).stdout.strip()

        files = " ".join(f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed"))
        serve(f"munged --foreground --force --socket={folder}/munge {files}")
        wait_until((folder / "munge").exists, seconds=30)
        for command in ("slurmctld -D", "slurmd -D -N n1", "slurmd -D -N n2"):
            serve(command)
        wait_until(lambda: run("sinfo -h -p low -o %t:%D") == "idle:2", seconds=30, pause=0.3)
        yield run
        run("scancel --user=root --signal=KILL --full")
        wait_until(lambda: not run("squeue -h"), seconds=100)


@pytest.mark.parametrize(
    "layout",
    [
        "--ntasks-per-node=1 --gpus-per-node=4",
        "--ntasks-per-node=2 --gres=gpu:4",
        "--ntasks-per-node=4 --gpus-per-node=4",
        "--ntasks-per-node=4 --gpus-per-task=1",
        "--ntasks-per-node=4 --gpus-per-task=1 --gpu-bind=none",
        "--ntasks-per-node=4 --gpus-per-task=1 --gpu-bind=closest",
        "--ntasks-per-node=2 --gpus-per-task=2",
        "--ntasks-per-node=2 --gpus-per-task=2 --gpu-bind=none",
        "--ntasks-per-node=4 --gpus-per-node=4 --gpu-bind=single:1",
    ],
)
def test_in_each_layout_every_gpu_has_one_task(slurm, layout, tmp_path):
    code = "import json, os; print(json.dumps({k: v for k, v in os.environ.items() if k[:4] in ('SLUR', 'CUDA')}))"
    slurm(f"srun --nodes=2 {layout} --output=task-%t", sys.executable, "-c", code, cwd=tmp_path)
    taken = []
    for task in (json.loads(path.read_text()) for path in tmp_path.iterdir()):
        visible = task.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
        chosen = how_to_join(ClusterConfig(coordinator="slurm"), task)["local_device_ids"]
        taken += [(task["SLURMD_NODENAME"], visible[index]) for index in chosen]
    assert sorted(taken) == [(node, gpu) for node in ("n1", "n2") for gpu in "0123"]


@pytest.fixture
def submit(slurm, tiny_words, tmp_path):
    """The manual's script, with a tiny model in place of its own."""
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)[1]
    (tmp_path / ".venv").symlink_to(sys.prefix)

    def submit(*words):
        ours = script.replace("wmt14_ende_base", f"base {shlex.join(tiny_words)}").replace("--run", '"$@" --run')
        (tmp_path / "job.sh").write_text(ours)
        return slurm("sbatch --parsable --output=log job.sh", *words, cwd=tmp_path)

    yield submit
    slurm("scancel --user=root")
    wait_until(lambda: not slurm("squeue -h"), seconds=100)


def wait_for_the_job(slurm, job, condition):
    def check():
        state = slurm("squeue -h -o %T --jobs", job)
        if state == "PENDING":  # Slurm would hold a requeued job back for a while
            slurm(f"scontrol update job={job} StartTime=now")
        return condition(state)

    wait_until(check, seconds=400, pause=0.3)


def test_the_script_outlasts_preemption_the_time_limit_and_its_own_limit(slurm, submit, tmp_path):
    run, log = tmp_path / "runs/base", tmp_path / "log"
    job = submit(*ENDLESS)

    def last_step():
        return max(read_metrics(run, "loss")) if has_trained(run) else 0

    for stop in ("sbatch -p high --nodes=2 --exclusive --wrap=true", f"scontrol update job={job} TimeLimit=0:1"):
        saved = max(steps_in(run / "checkpoints"), default=0)
        wait_for_the_job(slurm, job, lambda state, saved=saved: state == "RUNNING" and last_step() > saved + 10)
        slurm(stop)
        wait_for_the_job(slurm, job, lambda state: state in ("PENDING", ""))
        assert steps_in(run / "checkpoints")[-1] == last_step() > saved, log.read_text()
    assert "PREEMPTION" in log.read_text()
    assert "TIME LIMIT" in log.read_text()
    slurm("scancel", job)

    steps = last_step() + 5  # a start with no time stops after three
    job = submit(*ENDLESS, f"train.steps={steps}", "train.max_minutes=0.001")
    wait_for_the_job(slurm, job, lambda state: state == "")
    assert re.search("JobState=COMPLETED.*Restarts=1 ", slurm("scontrol -o show job", job)), log.read_text()
    assert (run / "model/model.json").exists()


def test_the_script_does_not_requeue_a_save_that_will_fail_again(slurm, submit, tmp_path):
    job = submit("train.learning_rate=1e300", "train.checkpoint_every=1", "data.valid=null")
    wait_for_the_job(slurm, job, lambda state: state == "")
    assert re.search("Restarts=0 .*ExitCode=2:0", slurm("scontrol -o show job", job)), (tmp_path / "log").read_text()


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("coordinator", ["mpi", "{JAX_COORDINATOR_ADDRESS}"])
def test_mpirun_starts_hosts_that_get_the_losses_of_one(tiny_words, finished_run, tmp_path, coordinator):
    launch = "mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo"
    environment = os.environ | on_loopback()
    words = *tiny_words, "train.steps=4", f"cluster.coordinator={coordinator.format(**environment)}"
    command = [*launch.split(), sys.executable, "train.py", "base", *words, "--run", tmp_path / "run"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=300)
    assert "2 hosts" in (tmp_path / "run/run.json").read_text()
    assert read_metrics(tmp_path / "run", "loss")[4] == pytest.approx(read_metrics(finished_run, "loss")[4], rel=2e-3)
