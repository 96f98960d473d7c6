"""`attn-jax translate` as one stage of a pipe."""

import itertools
import subprocess

import pytest

import attn_jax
from attn_jax.text.reading import chunks
from tests.helpers import finish, process, write_lines


def test_a_line_is_answered_at_once_and_a_closed_pipe_ends_it_quietly(finished_run):
    with process(
        "translate", finished_run, "decode.warn=false", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        for line in ("The child sees a dog.", ""):
            print(line, file=child.stdin, flush=True)
            assert child.stdout.readline() == attn_jax.load(finished_run).translate(line) + "\n"
        child.stdout.close()
        print("A cat.", file=child.stdin, flush=True)
        assert child.wait(120) == 1
        assert [line.split()[0] for line in child.stderr] == ["devices:", "using"]


def test_endless_input_is_read_only_a_little_ahead():
    numbers = itertools.count()
    first, second = itertools.islice(chunks(map(str, numbers)), 2)
    assert first + second == list(map(str, range(len(first + second))))
    assert next(numbers) < 10_000


def test_a_bad_line_comes_after_the_good_ones_and_leaves_the_output_file_as_it_was(cli, finished_run, tmp_path):
    output = write_lines(tmp_path / "out", ["old"])
    status, out, log = cli("translate", finished_run, stdin=b"A dog.\n\xfc\n")
    assert (status, out.count("\n"), "standard input, line 2: not UTF-8" in log) == (2, 1, True)
    assert cli("translate", finished_run, "--output", output, stdin=b"A dog.\n\xfc\n")[0] == 2
    assert (list(tmp_path.iterdir()), output.read_text()) == ([output], "old\n")
    assert cli("translate", finished_run, "--encoding", "cp1252", stdin=b"A dog.\n\xfc\n")[1].count("\n") == 2


def test_the_output_never_replaces_redirected_input(finished_run, tmp_path):
    with (path := write_lines(tmp_path / "in", ["A dog."])).open() as file:
        status, log = finish("translate", finished_run, "--output", path, stdin=file)
    assert (status, "already an input" in log, path.read_text()) == (2, True, "A dog.\n")


@pytest.mark.parametrize("most", [1, 3])
def test_line_numbers_run_on_across_chunks(cli, finished_run, monkeypatch, most):
    monkeypatch.setattr("attn_jax.text.reading._MOST_LINES", most)
    _, out, log = cli("translate", finished_run, "--n-best", 1, stdin=b"\n\n\n\n" + b"sees " * 20)
    assert ([line.split("\t")[0] for line in out.splitlines()], "line 5: a sentence has more" in log) == (
        list("12345"),
        True,
    )
