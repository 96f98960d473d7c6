"""`train.minutes`, on made-up clocks, and logs that show signs of life."""

import json
import logging
import random
import re
import shutil
import time
from types import SimpleNamespace

import pytest

import attn_jax
from attn_jax import progress
from attn_jax.cli import log as cli_log
from attn_jax.config.loading import load_config, with_values
from attn_jax.training.plan import sizing
from attn_jax.training.plan.budget import Planner, under_a_budget
from attn_jax.training.run import loop
from tests.helpers import assert_same_run, read_metrics, stop_after, wait_until


def simulated(config, start, update, validation):
    """The seconds that a run takes and its last settings, given what its start, updates and validations take."""
    config = under_a_budget(config, {}, None)
    planner, now, step = Planner(config, 0), start, 0
    while step < config.train.last_step:
        step, now = step + 1, now + update(now)
        if step % config.train.valid_every == 0 or step == config.train.steps:
            seconds = validation()
            planner.note_validation(seconds)
            now += seconds
        if planner.is_due(config.train, step) and (plan := planner.amendments(config.train, step, now)):
            config = with_values(config, plan)
    return now, config.train


@pytest.mark.parametrize("seed", range(40))
def test_a_run_ends_on_time_on_any_machine_even_if_its_speed_changes(seed):
    dice = random.Random(seed)
    seconds = 60 * dice.choice([3, 10, 30, 120])
    usual, change, changes_at = seconds / 10 ** dice.uniform(2, 4), 2 ** dice.uniform(-1, 1), dice.uniform(0, 0.7)
    validations = iter([seconds * 0.03] + [seconds * dice.uniform(0.003, 0.02)] * 1000)

    def update(now):
        return usual * dice.uniform(0.7, 1.3) * (change if now > changes_at * seconds else 1)

    config = load_config(dice.choice(["multi30k", "small", "base"]), f"train.minutes={seconds / 60}")
    taken, train = simulated(config, dice.uniform(0, 0.2) * seconds, update, validations.__next__)
    assert taken == pytest.approx(seconds, rel=0.06)
    assert train.warmup_steps < train.steps / 2
    assert train.valid_every < 0.7 * train.steps
    assert (train.schedule, train.patience, train.final_weights) == ("linear", None, "best")


def test_a_shorter_warm_up_keeps_the_papers_peak_and_what_the_user_gave_stays():
    _, train = simulated(load_config("base", "train.minutes=10", "train.valid_every=7"), 0, lambda _: 1, lambda: 0)
    assert (train.steps, train.warmup_steps, train.valid_every) == (600, 120, 7)
    assert train.learning_rate == pytest.approx((512 * 4000) ** -0.5)


def test_a_budget_that_the_start_has_used_up_still_ends_in_a_model():
    assert simulated(load_config("small", "train.minutes=1"), 90, lambda _: 1, lambda: 1)[1].steps == 4


@pytest.fixture
def budgeted(tiny_words, tmp_path, monkeypatch):
    """Trains for half a minute, by a clock on which only updates take time."""
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    words = [word for word in tiny_words if not word.startswith(("train.steps", "train.warmup_steps"))]

    def run(name, *more, seconds_an_update=1.5, **options):
        def tick():
            clock.now += seconds_an_update

        config = load_config("base", *words, "train.minutes=0.5", "train.log_every=1", *more)
        return loop.train(config, tmp_path / name, on_progress=tick, **options)

    return run


def test_the_rate_follows_the_plan_and_a_slower_resume_keeps_to_it(budgeted, tmp_path):
    assert budgeted("whole")
    expected = {step: 0.02 * min(step / 4, (21 - step) / 17) for step in range(4, 21)}
    rates = read_metrics(tmp_path / "whole", "learning_rate")
    assert {step: rate for step, rate in rates.items() if step > 3} == pytest.approx(expected, rel=1e-5)
    assert max(read_metrics(tmp_path / "whole", "valid_loss")) == 20
    assert attn_jax.load(tmp_path / "whole/model").translate("The child sees a dog.")

    assert not budgeted("broken", should_stop=stop_after(8))
    assert budgeted("broken", seconds_an_update=100)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")

    shutil.copytree(tmp_path / "whole", tmp_path / "longer")
    assert budgeted("whole")
    assert budgeted("longer", "train.minutes=0.25")
    assert [max(read_metrics(tmp_path / name, "loss")) for name in ("whole", "longer")] == [20, 30]


@pytest.mark.parametrize(("steps", "expected"), [(2, 2), (9, 9), (500, 21)])
def test_a_run_that_was_stopped_before_it_had_a_plan_keeps_to_its_minutes_and_its_steps(
    budgeted, tmp_path, steps, expected
):
    assert not budgeted("run", should_stop=stop_after(1))
    for _ in ("resume", "once more"):
        assert budgeted("run", f"train.steps={steps}")
        assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["train"]["steps"] == expected
        assert max(read_metrics(tmp_path / "run", "loss")) == expected


def test_only_the_first_plan_is_announced(budgeted, tmp_path, caplog, monkeypatch):
    plans = iter([{"train.steps": 9}, {"train.steps": 6}])
    monkeypatch.setattr(Planner, "amendments", lambda *_: next(plans, {}))
    with caplog.at_level("INFO", "attn_jax"):
        assert budgeted("run")
    assert (re.findall(r"planning (\d+)", caplog.text), max(read_metrics(tmp_path / "run", "loss"))) == (["9"], 6)


def test_info_estimates_the_time(cli, tiny_words, monkeypatch):
    ticks = iter(range(0, 1000, 2))
    monkeypatch.setattr(sizing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    monkeypatch.setattr(sizing, "matrix_rate", lambda _: 1e12)
    assert "about 0:00:40, plus start and validation (2 s an update, timed here)" in cli("info", "base", *tiny_words)[1]
    assert "room for about 300 updates" in cli("info", "base", *tiny_words, "train.minutes=10")[1]

    monkeypatch.setattr(sizing, "matrix_rate", lambda _: 1e6)
    out = cli("info", "base", *tiny_words)[1]
    flops, seconds = (float(re.search(rf"([\d.e-]+) {unit}", out)[1]) for unit in ("TFLOP", "s an update, guessed"))
    assert seconds == pytest.approx(flops * 1e12 / 0.5e6, rel=0.01)


def test_slow_updates_get_a_line_every_half_minute(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with caplog.at_level("INFO", "attn_jax"), progress.Progress("step", None) as bar:
        for step in range(1, 10):
            clock.now += 11
            bar.update(step, "going")
    assert caplog.messages == ["step 3  going", "step 6  going", "step 9  going"]


def test_long_work_that_says_nothing_gives_signs_of_life_until_it_ends(monkeypatch, capsys):
    logger, log = logging.getLogger("attn_jax"), []
    monkeypatch.setattr(logger, "handlers", [cli_log._StderrHandler()])
    monkeypatch.setattr(logging.getLogger(cli_log.__name__), "isEnabledFor", lambda _: True)
    monkeypatch.setattr(cli_log, "_MOST_SILENT_SECONDS", 0.05)
    with cli_log.never_silent():
        wait_until(lambda: log.append(capsys.readouterr().err) or "".join(log).count("still working") > 1, seconds=60)
    time.sleep(0.2)
    assert capsys.readouterr().err.count("still working") <= 1
