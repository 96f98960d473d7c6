import math
import re
import subprocess
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from attn_jax.batches.packing import Shape
from attn_jax.config.loading import load_config
from attn_jax.training.plan import sizing
from attn_jax.training.plan.sizing import Memory, fewest_micro_batches
from attn_jax.training.run.loop import train
from tests.helpers import QUICK_COMPILING, process


@pytest.mark.parametrize("seed", range(30))
def test_the_search_for_micro_batches_fits_with_few_to_spare_and_few_tries(seed):
    rng, tries = np.random.default_rng(seed), []
    state, fixed, whole = rng.uniform(0, 0.7), rng.uniform(0, 0.2), 10 ** rng.uniform(-1, 2)

    def needs(count):
        return Memory(state, fixed + whole / count)

    count, memory = fewest_micro_batches(lambda count: tries.append(count) or needs(count), 1.0, 400)
    fewest = next((count for count in range(1, 400) if needs(count).total <= 1), 400)
    assert memory == needs(count)
    assert fewest <= count <= math.ceil(1.25 * fewest)
    assert len(tries) <= 6


def test_it_goes_on_where_the_compiler_gives_up_and_ends_where_nothing_fits():
    assert fewest_micro_batches(lambda count: Memory(0, math.inf if count < 5 else 1), 1, 99)[0] == 8
    assert fewest_micro_batches(lambda count: Memory(2, 1 / count), 1, 99)[0] == 99


@pytest.mark.parametrize(("on_cpu", "room", "waits"), [(True, 1e5, True), (True, 1000, False), (False, 1e5, False)])
def test_a_rare_shape_is_compiled_later_only_on_a_cpu_with_room_to_spare(on_cpu, room, waits, monkeypatch):
    shapes, compiled = [Shape(8, 32, 8), Shape(4, 64, 64)], set()

    def needs(_update, _state, shapes, count):
        compiled.update(shapes)
        return Memory(0, max(8 * x.rows * x.target for x in shapes) / count)

    monkeypatch.setattr(sizing, "step_memory", needs)
    monkeypatch.setattr(sizing, "device_bytes", lambda runtime: room)
    update = SimpleNamespace(runtime=SimpleNamespace(on_cpu=on_cpu, device_count=1))
    count = sizing.micro_batches_to_start(update, None, shapes)
    assert (shapes[1] not in compiled) == waits
    assert needs(update, None, shapes, count).total <= room


@pytest.mark.slow
def test_a_run_and_info_choose_alike_and_the_run_compiles_nothing_twice(tiny_words, cli, tmp_path, monkeypatch, caplog):
    words = [*tiny_words, "train.batch_tokens=4096", "train.steps=2", "data.valid=null"]

    def info():
        out = cli("info", "base", *words, "--devices", 1)[1]
        return int(re.search(r"(\d+) micro-batch", out)[1])

    monkeypatch.setattr(sizing, "device_bytes", lambda runtime: 20e6)
    # Unlike `jax.log_compiles`, this also hears the threads that compile.
    with caplog.at_level("INFO", "attn_jax"), caplog.at_level("DEBUG", "jax._src.dispatch"):
        train(load_config("base", *words), tmp_path / "run", devices=jax.devices()[:1])
    [(place, count)] = [(i, int(m[1])) for i, x in enumerate(caplog.messages) if (m := re.search(r"in (\d+) micro", x))]
    assert any("XLA compilation of jit(_fun)" in x for x in caplog.messages[:place])
    assert not any("XLA compilation of jit(_fun)" in x for x in caplog.messages[place:])
    assert info() == count > 1


@pytest.mark.slow
def test_rematerialisation_saves_memory(monkeypatch):
    for name in QUICK_COMPILING:
        monkeypatch.delenv(name, raising=False)

    def gigabytes(*more):
        words = "data.train=null", "train.batch_tokens=8192", "train.optimizer=adam", "train.micro_batches=1", *more
        wide = "model.d_model=256"  # so that the layers are unrolled: a loop over them keeps little as it is
        with process("info", "multi30k", *words, wide, devices=1, stdout=subprocess.PIPE) as child:
            return float(re.search(r"([\d.]+) for an update alone", child.communicate()[0])[1])

    assert gigabytes("runtime.remat=true") < 0.6 * gigabytes()
