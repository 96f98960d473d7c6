import random

import pytest

import attn_jax
from attn_jax.config.templates import parse_prompt, parse_template
from attn_jax.errors import UserError


@pytest.mark.parametrize("seed", range(3))
def test_a_template_fills_as_format_does_and_braces_in_values_stay_text(seed):
    dice = random.Random(seed)
    for _ in range(300):
        text = "".join(dice.choices(["{a}", "{b}", "{{", "}}", " ", "x:", "%s", "\n"], k=dice.randrange(8)))
        record = {name: "".join(dice.choices(["{a}", "{", "}}", "\\n", "é", " "], k=3)) for name in "ab"}
        filled = parse_template(text).fill(record)
        assert filled == text.format_map(record)
        assert [filled[start:end] for start, end in filled.spans()] == [record[x] for x in filled.template.fields]


def test_a_column_may_have_any_name_and_a_typed_line_break_is_one():
    record = {"Q.1: why?": "a", "0": "b"}
    assert parse_template(r"{ Q.1: why? }\n{0} \\n").fill(record) == "a\nb \\n"


@pytest.mark.parametrize(
    ("text", "fault"),
    [("a {b", "a { without"), ("a} {b}", "a } without"), ("{a{b}}", "a { without"), ("{}", "without a column's name")],
)
def test_a_malformed_template_is_named(text, fault):
    with pytest.raises(UserError, match=f"^data.prompt has .*{fault}"):
        attn_jax.load_config("base", f"data.prompt={text}")
    with pytest.raises(UserError, match=f"^a corpus's answer has .*{fault}"):
        attn_jax.load_config("base", f"data.train=[a.tsv, {{path: b.tsv, answer: '{text}'}}]")


def test_a_prompt_needs_a_column():
    with pytest.raises(UserError, match="names no column"):
        parse_prompt("summarize: ")


def test_a_template_that_starts_with_a_brace_is_no_yaml(tmp_path):
    data = attn_jax.load_config("base", "data.prompt={a}, {b}: c", "data.train={path: x, answer: {tldr}}").data
    assert (data.prompt, data.train.answer) == ("{a}, {b}: c", "{tldr}")
    (tmp_path / "own.yaml").write_text("data:\n  prompt: Summarise {text}\n  answer: {summary}\n")
    data = attn_jax.load_config(tmp_path / "own.yaml").data
    assert (data.prompt, data.answer) == ("Summarise {text}", "{summary}")
