"""A run is the one that was asked for: by its settings, its code and its parent."""

import json
import shutil
import signal
import subprocess
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import optax
import pytest

import attn_jax
from attn_jax.errors import UserError
from attn_jax.training.plan.default_folder import default_folder
from attn_jax.training.plan.own_code import identity_of
from attn_jax.training.plan.own_parts import OwnParts
from tests.helpers import ROOT, contents, read_metrics, stop_after


def scaled_loss(model, params, batch, key, scale):
    sums = model.apply({"params": params}, *batch, method="loss")
    return scale * sums.nll / sums.tokens.astype("float32")


def defined(code, **names):
    exec(code, names := {"__name__": "cell"} | names)
    return names["loss"]


class Teacher:
    def __init__(self, params):
        self._params = params

    params = property(lambda self: self._params)


class Weighted:
    def __init__(self, weight):
        self.weight, self.calls = weight, 0

    def __call__(self, x):
        self.calls += 1
        return self.weight * x


WAYS_TO_HOLD_A_WEIGHT = [
    "class Options: weight = WEIGHT\nloss = lambda x: Options.weight * x",
    "class Tools:\n @staticmethod\n def scale(x): return WEIGHT * x\nloss = lambda x: Tools.scale(x)",
    "class Options:\n def __init__(self, x): self._x = x\noptions = Options(WEIGHT)\nloss = lambda: options._x",
    "import dataclasses as d\no = d.make_dataclass('O', ['x'], slots=True)(WEIGHT)\nloss = lambda: o.x",
    "options = {'w': WEIGHT}\ndef loss(x):\n terms = {}\n terms['a'] = options['w'] * x\n return x, terms",
    "import functools\ndef scaled(f, w): return functools.wraps(f)(lambda x: w * f(x))\nloss = scaled(abs, WEIGHT)",
]


def test_losses_are_told_apart_by_their_code_and_by_all_that_they_read():
    def closure(weight):
        return lambda x: weight * x

    def losses():
        yield from (lambda x: x + 1, lambda x: x + 2, lambda x: x - 1, lambda x, y=1: x + y, lambda x, y=2: x + y)
        for weight in (1, 2):
            yield from (closure(weight), closure(np.full(3, weight)), closure([weight]), Weighted(weight))
            yield from (partial(scaled_loss, scale=weight), partial(scaled_loss, weight), Weighted(weight).__call__)
            yield from (closure(optax.linear_schedule(0, weight, 10)), closure([np.abs, np.square][weight - 1]))
            yield from (closure(Teacher({"layer": np.full(3, weight)})), closure(list(signal.Signals)[weight]))
            yield defined("loss = lambda x: W * x", W=weight)
            yield from (defined(code.replace("WEIGHT", str(weight))) for code in WAYS_TO_HOLD_A_WEIGHT)
            sys.modules["my_settings"] = module = ModuleType("my_settings")
            module.__file__, module.weight = "my_settings.py", weight
            yield defined("import my_settings\nloss = lambda x: my_settings.weight * x")
            yield defined("loss = lambda x: options.w * x", options=SimpleNamespace(w=weight))
            yield defined(f"def helper(x): return {weight} * x\ndef loss(x): return [helper(y) for y in x]")

    first, again = ([identity_of(loss) for loss in losses()] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)


def test_a_loss_stays_the_same_as_it_runs_after_a_comment_and_in_another_process():
    code = (
        "calls, n = [], 0\ndef loss(x):\n    global n\n    n += 1\n    calls.append(x)\n    return x in {'a', 'b', 'c'}"
    )
    before = identity_of(loss := defined(code))
    counting = Weighted(1)
    loss(counting(1))
    assert identity_of(counting) == identity_of(Weighted(1))
    assert (
        identity_of(loss) == identity_of(defined("# a comment\n" + code.replace("(x):", '(x):\n    "Said."'))) == before
    )
    program = "from attn_jax.training.plan.own_code import identity_of\n"
    program += f"exec({code!r}, globals())\nprint(identity_of(loss))"
    found = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert found.stdout.strip() == before


def test_other_settings_or_another_loss_get_another_default_folder(changed_presets, tiny_words):
    def folder(*words, loss=None):
        return default_folder(
            "base", attn_jax.load_config("base", *tiny_words, *words), attn_jax.Transformer, OwnParts(loss)
        )

    first = attn_jax.train("base", *tiny_words, "train.steps=1").folder
    changed_presets("base", {"final_weights: average": "final_weights: last\n  weight_decay: 0.3"})
    assert folder("train.steps=1") == first
    others = [folder("train.steps=1", f"train.weight_decay={x}") for x in (0.1, 0.3)] + [folder()]
    others += [
        folder("train.steps=1", loss=loss) for loss in (lambda *x: scaled_loss(*x, 1), lambda *x: scaled_loss(*x, 2))
    ]
    assert len({first, *others}) == 6

    attn_jax.train("base", *tiny_words, "train.steps=2", run=first)  # so it is no longer the first call's run
    assert (folder("train.steps=2"), folder("train.steps=1") == first) == (first, False)


def test_a_resume_needs_the_loss_that_the_run_was_trained_with(run_with, tmp_path):
    own = partial(scaled_loss, scale=1)
    assert not run_with(own=OwnParts(own), should_stop=stop_after(1))
    assert not run_with(name="plain", should_stop=stop_after(1))
    before = contents(tmp_path)
    for name, loss in (("run", None), ("run", partial(scaled_loss, scale=2)), ("plain", own)):
        with pytest.raises(UserError, match=r"was trained with the (loss scaled_loss#|paper's loss)"):
            run_with(name=name, own=OwnParts(loss))
    assert contents(tmp_path) == before
    assert not run_with(own=OwnParts(own), should_stop=stop_after(1))


@pytest.mark.parametrize(
    "word", ["train.weight_decay=0.1", "train.learning_rate=0.001", "train.steps=10", "train.label_smoothing=0"]
)
def test_a_finished_run_is_not_handed_to_other_settings(run_with, copied_run, word):
    before = contents(copied_run)
    with pytest.raises(UserError, match=f"has been trained to step 20 with {word.partition('=')[0]}="):
        run_with(word)
    assert contents(copied_run) == before


def test_it_takes_what_needs_no_training_and_records_what_changed_on_going_on(run_with, copied_run):
    assert run_with("train.final_weights=last", "decode.beam_size=2")
    assert "last checkpoint" in attn_jax.load(copied_run).origin
    assert run_with("train.final_weights=last", "train.steps=21", "train.max_skipped=5")
    changes = json.loads((copied_run / "run.json").read_text())["starts"][-1]["changed_from"]
    assert changes == {"train.steps": 20, "train.max_skipped": 10}


def test_a_fine_tune_keeps_to_its_parent(cli, run_with, finished_run, tmp_path):
    parent = shutil.copytree(finished_run, tmp_path / "parent")
    assert cli("save", parent, "--checkpoint", "10", "--output", "other")[0] == 0

    def tune(name, **options):
        return run_with(f"train.init_from={name}", "train.steps=3", **options)

    assert not tune(parent, should_stop=stop_after(1))
    recorded = json.loads((tmp_path / "run/run.json").read_text())["parent"]
    assert (recorded["path"], recorded["step"], "steps 10 to 20" in recorded["origin"]) == (str(parent), 20, True)
    for name in ("other", "absent", "null"):
        with pytest.raises(UserError, match=r"started from .*parent: the average of 3 snapshots"):
            tune(name)
    assert not tune(finished_run / "model", should_stop=stop_after(1))  # the same weights, elsewhere

    assert run_with("train.steps=21", name="parent")
    assert tune(parent)
    with pytest.raises(UserError, match="not from the weights that are there now"):
        tune(parent)
    shutil.rmtree(parent)
    assert tune(parent)
    with pytest.raises(UserError, match="started from random weights"):
        run_with("train.init_from=other", name=shutil.copytree(finished_run, tmp_path / "scratch"))


@pytest.mark.parametrize("more", [[], ["train.steps=4"], ["train.checkpoint_every=1", "train.valid_every=1"]])
def test_a_run_that_diverges_at_once_starts_anew(cli, tiny_words, finished_run, tmp_path, more):
    command = "train", "base", *tiny_words, "--run", "run"
    status, _, log = cli(*command, "train.learning_rate=100", *more)
    assert (status, log.endswith("and it starts anew.\n"), max(map(len, log.split())) < 120) == (2, True, True), log
    assert cli(*command)[0] == 0
    assert read_metrics(tmp_path / "run", "loss") == read_metrics(finished_run, "loss")


def test_one_that_diverges_later_goes_back_to_a_sound_checkpoint(run_with, finished_run, tmp_path):
    assert not run_with(should_stop=stop_after(10))
    assert not run_with("train.learning_rate=100", should_stop=stop_after(1))  # which saves ruined weights
    assert not run_with("train.learning_rate=100", should_stop=stop_after(3))
    with pytest.raises(UserError, match="goes on from step 10, which was sound"):
        run_with("train.learning_rate=100")
    assert (tmp_path / "run/checkpoints/11.diverged").exists()
    assert run_with()
    assert read_metrics(tmp_path / "run", "loss") == read_metrics(finished_run, "loss")


def test_a_start_without_a_checkpoint_keeps_all_weights(run_with, copied_run):
    shutil.rmtree(copied_run / "model")
    for step in list((copied_run / "checkpoints").iterdir()):
        step.rename(f"{step}.damaged")
    damaged, snapshots = contents(copied_run / "checkpoints"), sorted(contents(copied_run / "snapshots").values())
    tokenizer = (copied_run / "tokenizer.model").read_bytes()
    assert run_with("train.steps=1", "tokenizer.vocab_size=600")
    assert damaged.items() <= contents(copied_run / "checkpoints").items()
    assert sorted(contents(copied_run / "earlier-1/snapshots").values()) == snapshots
    assert attn_jax.load(copied_run / "earlier-1", checkpoint="average").tokenizer.files["tokenizer.model"] == tokenizer
    assert "(step 1," in attn_jax.load(copied_run).origin


def test_a_corpus_too_small_to_validate_on_says_so(cli, tiny_words, corpus):
    words = f"data.train={corpus / 'valid'}", "data.valid=null", "data.test=null"
    assert "warning: there is no validation, as too few" in cli("prepare", "base", *tiny_words, *words)[2]
