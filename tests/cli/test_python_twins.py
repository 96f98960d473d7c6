"""Whatever a command can do, Python can, with the same result."""

import json
import threading
import urllib.request

import pytest

import attn_jax
from tests.helpers import contents, free_port, read_lines, wait_until


@pytest.fixture(scope="module")
def translator(finished_run):
    return attn_jax.load(finished_run)


def test_translating_and_rescoring_files(cli, translator, finished_run, corpus, tmp_path):
    source, target = corpus / "test.en", corpus / "test.de"
    translator.translate_file(source, "out", n_best=2)
    assert (tmp_path / "out").read_text() == cli("translate", finished_run, "--input", source, "--n-best", 2)[1] != ""
    translator.score_file(source, target, "out")
    assert (tmp_path / "out").read_text() == cli("rescore", finished_run, "--source", source, "--target", target)[1]
    with pytest.raises(attn_jax.UserError, match="already an input"):
        translator.translate_file("out", "out")


def test_evaluating_scoring_and_comparing(cli, translator, finished_run, corpus, tmp_path):
    def written():
        return json.loads((tmp_path / "out.json").read_text())

    test = attn_jax.evaluation_set(translator, split="valid")
    scores = attn_jax.evaluate(translator, test.sources, test.references, metrics=["cer"])
    cli("eval", finished_run, "--split", "valid", "--metric", "cer", "--json", "out.json", "--output", "found")
    assert written() | {"model": ""} == scores.details | {"model": ""}

    reference = corpus / "valid.de"
    cli("score", "--hypothesis", "found", "--reference", reference, "--target-lang", "de", "--json", "out.json")
    assert written() == attn_jax.score(read_lines(tmp_path / "found"), test.references, "de")
    with pytest.raises(attn_jax.UserError, match="meteor is not a metric"):
        attn_jax.score(["a"], ["a"], metrics=["meteor"])

    cli("compare", finished_run, reference, "--split", "valid", "--json", "out.json")
    rows = attn_jax.compare([finished_run, reference], split="valid").rows
    assert (written()["systems"], [row["bleu"] for row in rows]) == (rows, pytest.approx([scores.bleu, 100]))


def test_looking_at_runs_and_corpora(cli, finished_run, tiny_words):
    [run], config = attn_jax.list_runs(finished_run), attn_jax.load_config("base", *tiny_words)
    assert (run.step, run.is_finished) == (20, True)
    assert f"{attn_jax.estimate(config).parameters:,}, with" in cli("info", "base", *tiny_words)[1]
    printed = cli("corpus", "--config", "base", "--pairs", *tiny_words)[1].splitlines()
    assert [tuple(json.loads(line).values()) for line in printed] == list(attn_jax.prepare_run(config).clean_pairs())


def test_saving_exporting_and_importing(cli, finished_run, tmp_path):
    attn_jax.save_checkpoint(finished_run, "python/saved", "decode.beam_size=2", checkpoint=10)
    attn_jax.export("python/saved", "python/exported", "huggingface")
    attn_jax.import_model("python/exported", "python/imported", target_lang="fr")
    cli("save", finished_run, "decode.beam_size=2", "--checkpoint", 10, "--output", "command/saved")
    cli("export", "command/saved", "--format", "huggingface", "--output", "command/exported")
    cli("import", "command/exported", "--target-lang", "fr", "--output", "command/imported")
    ours, theirs = (sorted(contents(tmp_path / name).values()) for name in ("python", "command"))
    assert (ours == theirs, len(ours) > 12) == (True, True)


def test_serving(finished_run):
    words, port, is_warm, stop = ["runtime.engine=ctranslate2"], free_port(), threading.Event(), threading.Event()
    options = {"port": port, "should_stop": lambda: is_warm.set() or stop.is_set()}
    server = threading.Thread(target=attn_jax.serve, args=[finished_run, *words], kwargs=options)
    server.start()
    try:
        wait_until(lambda: is_warm.is_set() or not server.is_alive())
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/translate", b"q=A+dog.&source=en&target=de") as reply:
            assert json.load(reply)["translatedText"] == attn_jax.load(finished_run, *words).translate("A dog.")
    finally:
        stop.set()
        server.join()
