import json
import os
import platform
import pty
import re
import signal
import subprocess
import sys

import jax
import pytest
import sacrebleu

import attn_jax
from attn_jax.evaluation.metrics import as_for_multi30k
from tests.helpers import ROOT, contents, read_lines, read_metrics, write_lines

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def test_train_logs_to_stderr_and_ends_with_results_on_stdout(cli, tiny_words, tmp_path):
    status, out, log = cli("train", "base", *tiny_words, "train.test_at_end=true", "train.profile=[3,4]")
    assert status == 0
    assert re.match(r"devices: \d+ x .+; precision: \w+; attention: \w+", log)
    assert re.search(r"^step 10/20  loss \d\.\d+  [\d,]+ tokens/s  \d+% of peak  0:\d\d:\d\d left$", log, re.MULTILINE)
    assert "\x1b" not in log
    assert re.search(
        r"^model .*\nBLEU .*\n  interval .*\n(  by length .*\n)+chrF2 .*\nperplexity .*\n\Z", out, re.MULTILINE
    )
    assert out.count("translation ") == 4
    assert (tmp_path / "runs/base/model/model.json").exists()

    [trace] = (tmp_path / "runs/base/tensorboard").rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert sum(bool(re.match(r"\$meter.py:\d+ add$", event.name)) for event in events) == 2


@pytest.mark.slow
def test_a_second_start_takes_its_program_from_the_cache_unless_that_is_damaged(finished_run, tmp_path):
    command = [sys.executable, "-m", "attn_jax", "translate", finished_run]
    environment = os.environ | {"ATTN_JAX_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    first, second = (
        subprocess.run(command, input=b"A dog.", capture_output=True, env=environment, cwd=ROOT, check=True)
        for _ in "12"
    )
    assert first.stdout == second.stdout
    assert (b"cache hit" in first.stderr, b"cache hit" in second.stderr) == (False, True)

    program = max((tmp_path / "compiled").iterdir(), key=lambda path: path.stat().st_size)
    program.write_bytes(torn := program.read_bytes()[:1000])
    third = subprocess.run(command, input=b"A dog.", capture_output=True, env=environment, cwd=ROOT, check=True)
    assert (third.stdout, b"Warning" in third.stderr, program.read_bytes() == torn) == (first.stdout, False, False)


@pytest.mark.slow
def test_on_a_terminal_there_is_a_bar_and_ctrl_c_saves_a_checkpoint(tiny_words, tmp_path):
    ours, theirs = pty.openpty()
    words = [*tiny_words, "train.steps=100000", "train.checkpoint_every=100000", "data.valid=null"]
    command = [sys.executable, ROOT / "train.py", "base", *words, "--run", tmp_path / "run"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(theirs)
        try:
            screen = b""
            while not re.search("━.* step .* loss .* tokens/s .* left".encode(), screen):
                screen += os.read(ours, 4096)
            process.send_signal(signal.SIGINT)
            while b"run the same command to go on" not in screen:
                screen += os.read(ours, 4096)
            assert process.wait(60) == 130
        finally:
            process.kill()
            os.close(ours)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [
        str(max(read_metrics(tmp_path / "run", "loss")))
    ]


def test_translate_gives_one_line_for_each_from_a_pipe_or_a_file(cli, finished_run, tmp_path):
    lines = ["The child sees a dog.", "", "The queen buys two cats."]
    expected = "".join(f"{line}\n" for line in attn_jax.load(finished_run).translate(lines))
    assert cli("translate", finished_run, stdin="\r\n".join(lines).encode("utf-8-sig"))[:2] == (0, expected)
    assert cli("translate", finished_run, "--input", write_lines(tmp_path / "in", lines), "--output", "out")[:2] == (
        0,
        "",
    )
    assert (tmp_path / "out").read_text() == expected


def test_an_output_is_appended_to_if_the_shell_appends(cli, finished_run, tmp_path):
    with write_lines(tmp_path / "all.de", ["earlier"]).open("ab") as file:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{file.fileno()}")
        assert cli("translate", finished_run, "--output", "stdout", stdin=b"A dog.")[0] == 0
    assert read_lines(tmp_path / "all.de") == ["earlier", attn_jax.load(finished_run).translate("A dog.")]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_an_output_is_compressed_by_its_suffix(cli, finished_run, tmp_path, suffix):
    assert cli("translate", finished_run, "--output", f"out.de.{suffix}", stdin=b"A dog.")[0] == 0
    assert read_lines(tmp_path / f"out.de.{suffix}") == [attn_jax.load(finished_run).translate("A dog.")]


def test_n_best_lines_have_number_score_and_text(cli, finished_run):
    _, out, log = cli("translate", finished_run, "--n-best", 3, "--checkpoint", 15, stdin=b"A dog.\nA cat.\n")
    numbers, scores, texts = zip(*(line.split("\t") for line in out.splitlines()), strict=True)
    assert numbers == ("1", "1", "1", "2", "2", "2")
    assert 0 > float(scores[0]) >= float(scores[1]) >= float(scores[2])
    assert all(texts)
    assert "step 15" in log


def test_eval_scores_what_it_translated_against_all_references(cli, finished_run, corpus, tmp_path):
    source, reference = corpus / "test.en", corpus / "test.de"
    hypotheses = attn_jax.load(finished_run, "decode.beam_size=3").translate(list(read_lines(source)))
    second = write_lines(tmp_path / "second", [f"{line} ja" for line in hypotheses])
    files = "--source", source, "--reference", reference, second, "--output", "out", "--json", "scores"
    status, out, _ = cli("eval", finished_run / "model", *files, "decode.beam_size=3")

    scores, references = (
        json.loads((tmp_path / "scores").read_text()),
        [list(read_lines(f)) for f in (reference, second)],
    )
    assert status == 0
    assert list(read_lines(tmp_path / "out")) == hypotheses
    assert scores["bleu"] == sacrebleu.corpus_bleu(hypotheses, references).score > 0
    assert scores["chrf"] == sacrebleu.corpus_chrf(hypotheses, references).score
    assert scores["signature"].startswith("nrefs:2|case:mixed|eff:no|tok:13a|")
    assert scores["signature"] in out


def test_eval_of_a_checkpoint_repeats_its_validation(cli, finished_run, tmp_path):
    cli("eval", finished_run, "--split", "valid", "--checkpoint", "last", "--json", "scores", "decode.beam_size=1")
    scores = json.loads((tmp_path / "scores").read_text())
    assert "the last checkpoint (step 20" in scores["model"]
    assert scores["bleu"] == read_metrics(finished_run, "valid_bleu")[20]
    assert scores["perplexity"] == pytest.approx(read_metrics(finished_run, "valid_perplexity")[20])


def test_score_gives_bleu_as_worked_out_by_formula(cli, tmp_path):
    write_lines(tmp_path / "hyp", ["a b c d x"])
    write_lines(tmp_path / "ref", ["a b c d e f"])
    _, out, _ = cli("score", "--hypothesis", "hyp", "--reference", "ref", "--target-lang", "de")
    brevity, precisions = 2.718281828 ** (1 - 6 / 5), 4 / 5 * 3 / 4 * 2 / 3 * 1 / 2
    assert out.split()[:2] == ["BLEU", f"{100 * brevity * precisions**0.25:.2f}"]
    assert "tok:zh" in cli("score", "--hypothesis", "hyp", "--reference", "ref", "--target-lang", "zh-CN")[1]


@pytest.mark.parametrize(
    ("names", "bleu", "chrf"), [("A", 35.685104, 62.134863), ("B", 35.701541, 61.473262), ("AB", 48.399419, 66.682709)]
)
def test_score_gives_the_published_wmt22_figures(cli, real_data, tmp_path, names, bleu, chrf):
    prefix = real_data / "scoring/generaltest2022.en-de"
    references = [word for name in names for word in ("--reference", f"{prefix}.ref.{name}.de")]
    cli("score", "--hypothesis", f"{prefix}.hyp.OpenNMT.de", *references, "--target-lang", "de", "--json", "scores")
    scores = json.loads((tmp_path / "scores").read_text())
    assert (round(scores["bleu"], 6), round(scores["chrf"], 6)) == (bleu, chrf)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train demo model.num_head=2", "Did you mean model.num_heads?"),
        ("train nothing.yaml", "nothing.yaml is neither a YAML file nor a preset"),
        ("train base", "data.train is not set"),
        ("train demo data.train=absent", "there is no file absent.en"),
        ("train demo data.train=a", "a.en has 2 lines but a.de has 1"),
        ("train demo data.test=a train.test_at_end=false", "a.en has 2 lines but a.de has 1"),
        ("train demo tokenizer.model=absent", "tokenizer absent does not exist"),
        ("train demo data.target_lang=fi", "has the languages en, de, not en and fi"),
        ("train demo runtime.attention=cudnn runtime.precision=float32", "runtime.attention=cudnn cannot run"),
        ("train demo --run a.en", "a.en exists and is not a run folder"),
        ("train demo --run a.en/run", "a.en/run"),
        ("translate absent --output a.de", "absent does not exist"),
        ("translate .", "neither a saved model nor a run folder"),
        ("translate RUN --input absent --output a.de", "absent does not exist"),
        ("translate RUN --input a.en --output ./a.en", "a.en is already an input"),
        ("translate RUN --input a.en --output absent/out", "cannot write absent/out"),
        ("translate RUN --n-best 0", "n-best size should be from 1"),
        ("translate RUN --checkpoint 3", "Choose one of best, last, average, 10, 15, 20"),
        ("translate RUN/model --checkpoint best", "is a saved model"),
        ("translate RUN model.d_ff=8", "model.d_ff cannot be set for this command"),
        ("translate RUN --input a.en --encoding klingon", "klingon is not an encoding"),
        ("train finetune", "train.init_from is not set"),
        ("train demo train.init_from=RUN", "has model.d_model=16, not 64"),
        ("train demo --run ftp://host/run", "neither a local path nor a gs:// one"),
        ("corpus a.en a.de --source-lang en", "data.target_lang is not set"),
        ("corpus a.en --source-lang en --target-lang de", "a.en has one column"),
        ("import absent --output new", "absent is no folder with a config.json"),
        ("import . --output new", ". is no folder with a config.json"),
        ("export RUN --format huggingface --output .", "exists and is not empty"),
        ("eval RUN --source a.en", "--source and --reference go together"),
        ("eval RUN --source a.en --reference a.de --output a.de", "a.en has 2 lines but a.de has 1"),
        ("eval RUN --source a.en --reference a.en --json a.en", "a.en is already an input"),
        ("eval RUN/model", "this model has no data.test"),
        ("score --hypothesis a.en --reference a.en a.de --target-lang de", "a.en has 2 lines but a.de has 1"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_changes_nothing(cli, finished_run, tmp_path, command, message):
    write_lines(tmp_path / "a.en", ["one", "two"])
    write_lines(tmp_path / "a.de", ["eins"])
    before = contents(tmp_path)
    status, out, log = cli(*command.replace("RUN", str(finished_run)).split())
    assert (status, out) == (2, "")
    [line] = [line for line in log.splitlines() if not line.startswith(("devices: ", "using "))]
    assert line.startswith("error: ")
    assert message in line
    assert contents(tmp_path) == before
    assert not (tmp_path / "runs").exists()


def test_the_papers_bleu_splits_compounds_and_is_labelled(cli, tmp_path):
    write_lines(tmp_path / "hyp", ["Der Bord-Computer ist klein, rot und neu."])
    write_lines(tmp_path / "ref", ["Der Bord-Rechner ist klein, rot und neu."])
    metrics = "--metric", "paper", "--metric", "chrf++", "--json", "scores"
    _, out, _ = cli("score", "--hypothesis", "hyp", "--reference", "ref", "--target-lang", "de", *metrics)
    scores = json.loads((tmp_path / "scores").read_text())
    # Eleven tokens, of which the fourth is wrong.
    assert scores["paper_bleu"] == pytest.approx(100 * (10 / 11 * 8 / 10 * 6 / 9 * 4 / 8) ** 0.25)
    assert re.search(r"^paper BLEU .*compounds split; not comparable with sacreBLEU$", out, re.MULTILINE)
    lines = read_lines(tmp_path / "hyp"), [read_lines(tmp_path / "ref")]
    assert scores["chrf++"] == sacrebleu.corpus_chrf(*lines, word_order=2).score != scores["chrf"]


def test_lowercased_bleu_has_the_tokens_of_the_multi30k_literature(real_data):
    lines = read_lines(real_data / "multi30k/test_2016_flickr.de.gz")
    assert sum(len(line.split()) for line in map(as_for_multi30k("de"), lines)) == 12_103


@needs_glibc
def test_no_thread_of_training_maps_large_blocks_afresh():
    """On a CPU that would be done, and each page faulted in, at every update."""
    code = """if True:
        import ctypes, threading, time
        from attn_jax import cli

        class Usage(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_int * 10)]

        def allocate():
            libc = ctypes.CDLL(None)
            libc.mallinfo.restype = Usage
            before = libc.mallinfo().counts[3]  # of mapped blocks
            libc.malloc(2**27)
            print(libc.mallinfo().counts[3] - before)

        def probe():
            cli.commands.train._set_up_to_train("multi30k", [])
            for _ in range(4):
                threading.Thread(target=lambda: (allocate(), time.sleep(1))).start()
                time.sleep(0.1)

        cli._COMMANDS["train"] = probe, ""
        cli.main("train")
    """
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout.split()
        == [b"0"] * 4
    )


@needs_glibc
def test_a_freed_block_of_gigabytes_is_kept_for_the_next_update():
    code = """if True:
        import ctypes
        from attn_jax.cli.process import keep_freed_memory

        libc = ctypes.CDLL(None)
        libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
        keep_freed_memory()
        start = libc.sbrk(0)
        libc.free(ctypes.c_size_t(libc.malloc(ctypes.c_size_t(5 * 2**29))))  # never touched, so it takes no memory
        print(round((libc.sbrk(0) - start) / 2**29))
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout == b"5\n"
