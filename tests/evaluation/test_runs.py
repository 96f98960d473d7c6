"""`attn-jax runs`, `compare` of runs, and `save`."""

import json
import shutil

import jax
import numpy as np
import pytest

import attn_jax
from tests.helpers import ROOT, assert_trees_close, read_lines, read_metrics, write_lines


def altered_copy(run, folder, *, bleu, seed=0, dropout=0.1, steps=20):
    """As if it had been trained with these settings, to this score."""
    shutil.copytree(run, folder)
    manifest = json.loads((folder / "run.json").read_text())
    manifest["settings"]["seed"], manifest["settings"]["model"]["dropout"] = seed, dropout
    manifest["settings"]["train"]["steps"] = steps
    (folder / "run.json").write_text(json.dumps(manifest))
    records = [x | {"valid_bleu": bleu} if "valid_bleu" in x else x for x in attn_jax.History.read(folder).records]
    write_lines(folder / "metrics.jsonl", map(json.dumps, records))


def test_runs_are_listed_with_what_differs_and_the_spread_over_seeds(finished_run, cli, tmp_path):
    for seed, bleu in enumerate((10, 12, 17)):
        altered_copy(finished_run, tmp_path / f"runs/seed{seed}", seed=seed, bleu=bleu)
    altered_copy(finished_run, tmp_path / "runs/wet\x1b[2J", dropout=0.3, steps=40, bleu=30)
    (tmp_path / "runs/broken").mkdir()
    (tmp_path / "runs/broken/run.json").write_text("{")
    status, output, log = cli("runs", "runs", "runs/seed1", "--json", "runs.json")
    assert (status, "broken/run.json is damaged" in log, "\x1b" in output) == (0, True, False)

    rows, loss = [" ".join(line.split()) for line in output.splitlines()], read_metrics(finished_run, "valid_loss")[20]
    [wet] = [row for row in rows if "wet" in row]
    assert "20 of 40" in wet
    assert wet.endswith(f"30.00 {loss:.3f} seed=0 model.dropout=0.3 train.steps=40")
    assert rows[-1] == f"of 3 seeds 13.00 +- {13**0.5:.2f} {loss:.3f} +- 0.000 runs/seed0 runs/seed1 runs/seed2"
    first, *others = json.loads((tmp_path / "runs.json").read_text())["runs"]
    kinds = [(x["step"], x["kind"]) for x in first["checkpoints"]]
    assert (len(others), kinds) == (3, [(10, "snapshot"), (15, "checkpoint"), (20, "best and last")])
    tokens, speeds = (read_metrics(finished_run, name) for name in ("tokens", "tokens_per_second"))
    assert first["seconds"] == pytest.approx(sum(tokens[step] / speeds[step] for step in tokens))


def test_the_first_releases_runs_are_listed_and_other_folders_refused(cli):
    status, output, _ = cli("runs", ROOT / "tests/released")
    assert (status, "train.optimizer=muon" in output, "train.optimizer=adam" in output) == (0, True, True)
    for folder, message in (("absent", "does not exist"), (ROOT / "docs", "no run could be read")):
        status, _, log = cli("runs", folder)
        assert (status, message in log) == (2, True)


def test_any_checkpoint_or_average_becomes_a_model(finished_run, cli):
    at = {step: jax.device_get(attn_jax.load(finished_run, checkpoint=step).params) for step in (10, 15, 20)}
    for which, steps in (("15", [15]), ("20, 10", [10, 20]), ("average", [10, 15, 20])):
        assert cli("save", finished_run, "--checkpoint", which, "--output", which, "decode.beam_size=7")[0] == 0
        saved, mean = attn_jax.load(which), jax.tree.map(lambda *x: np.mean(x, 0), *map(at.get, steps))
        assert_trees_close(saved.params, mean, atol=1e-6)
        assert saved.config.decode.beam_size == 7
    assert "has no checkpoint 11" in cli("save", finished_run, "--checkpoint", "10,11", "--output", "other")[2]


def test_comparing_runs_is_comparing_their_translations(finished_run, corpus, cli, tmp_path):
    cli("save", finished_run, "--checkpoint", "10", "--output", "early")
    for name, model in (("late.de", finished_run), ("early.de", "early")):
        write_lines(tmp_path / name, attn_jax.load(model).translate(read_lines(corpus / "test.en")))

    def scores(*words):
        status, _, log = cli("compare", *words, "--json", "out.json")
        assert status == 0, log
        return [row | {"system": ""} for row in json.loads((tmp_path / "out.json").read_text())["systems"]]

    reference = "--reference", corpus / "test.de"
    expected = scores("late.de", "early.de", *reference, "--target-lang", "de")
    assert expected[0]["chrf"] != expected[1]["chrf"]
    assert scores(finished_run, "early") == expected
    assert scores("late.de", "early", "--source", corpus / "test.en", *reference) == expected
    write_lines(tmp_path / "short.de", ["Ein Hund."])
    assert "short.de has 1 lines, but" in cli("compare", finished_run, "short.de")[2]
    assert "name no test set" in cli("compare", "early", "late.de")[2]
