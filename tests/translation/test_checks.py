"""The two checks of every translated file. They judge random files here, and must catch faults that are planted."""

import json
import random
import re

import polib
import pytest

from attn_jax.errors import UserError
from attn_jax.translation.documents import html, kinds
from attn_jax.translation.documents.document import Document
from attn_jax.translation.documents.job import Job
from tests.translation.scripted import WORDS, small_tokenizer
from tests.translation.test_dialects import HTML, MARKDOWN, run, with_part, word_file
from tests.translation.test_documents import RANDOM, inline_markdown, random_html, random_said, reviewed
from tests.translation.test_sentences import Vandal


def random_dialects(dice, samples, inline):
    text = "\n\n".join(dice.sample([x for x in samples if not x.startswith(("+++", "<?php", "<script"))], 4))
    return re.sub(
        "«((?<!\\[«)A )?.*?»", lambda prose: inline(dice) if prose[1] and dice.random() < 0.3 else prose[0][1:-1], text
    )


def random_word_file(dice):
    looks = ["", "", "<w:b/>", "<w:i/>", '<w:rStyle w:val="VerbatimChar"/>']
    runs = ["".join(run(f"{dice.choice(list(WORDS))} ", dice.choice(looks)) for _ in range(5)) for _ in range(3)]
    return word_file("".join(f"<w:p>{x}</w:p>" for x in runs))


def said(dice):
    return [random_said(dice) for _ in range(5)]


MAKERS = {
    **{kind: (kind, make) for kind, (make, _) in RANDOM.items()},
    "sites": ("markdown", lambda dice: random_dialects(dice, MARKDOWN, lambda x: inline_markdown(x, depth=2))),
    "templates": ("html", lambda dice: random_dialects(dice, HTML, lambda _: "the red car")),
    "text": ("text", lambda dice: "\n".join(said(dice))),
    "po": ("po", lambda dice: "".join(f'msgid "{text} %s"\nmsgstr ""\n\n' for text in said(dice))),
    "csv": ("csv", lambda dice: "id,en\n" + "".join(f'1,"{text}"\n' for text in said(dice))),
    "xliff": (
        "xliff",
        lambda dice: "<xliff><file>{}</file></xliff>".format(
            "".join(re.sub("[bi]>", "g>", f"<trans-unit><source>{x}</source></trans-unit>") for x in said(dice))
        ),
    ),
    "docx": ("docx", random_word_file),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_sound_model_leaves_the_checks_nothing_to_report(name):
    (kind, make), dice = MAKERS[name], random.Random(4)
    for _ in range(8 if kind == "docx" else 40):
        result, review = reviewed(kind, source := make(dice))
        assert [entry for entry in review.entries if "is not translated" in entry["reason"]] == [], source
        assert review.counts["translated"] > 0 or result == source


@pytest.mark.parametrize("name", ["markdown", "html", "srt", "json", "yaml"])
def test_whatever_replaces_a_text_the_file_keeps_its_shape(name):
    """The translations skip the rules for sentences, so only the first check stands between them and the file."""
    (make, shape), dice, left = RANDOM[name], random.Random(5), 0
    signs = [
        "\n",
        "\n\n",
        "\n# ",
        "\n- ",
        " | ",
        "{",
        "}",
        "<b>",
        "%s",
        "`",
        "\n1\n00:00:01,000 --> 00:00:02,000\n",
        "ö",
    ]
    for _ in range(25):
        document = Document((source := make(dice)).encode(), name, Job("F", "en", "de"))
        result = document.bytes_with({text: text + dice.choice(signs) + "Hund" for text in document.places}).decode()
        assert shape(result) == shape(source), (source, result)
        left += len(document.doubts)
    assert left > 10


@pytest.mark.parametrize("name", MAKERS)
def test_every_text_is_counted_once_whatever_a_model_writes(name):
    (kind, make), dice = MAKERS[name], random.Random(6)
    for seed in range(6):
        _, review = reviewed(kind, make(dice), Vandal(small_tokenizer(), seed))
        assert not [entry for entry in review.entries if "needs a person" in entry["reason"]]
        assert len(review.entries) == review.counts["kept"] + review.counts["check"]


@pytest.mark.parametrize(
    ("kind", "source", "harmful", "expected"),
    [
        ("markdown", "A dog\n\nA cat\n", ": Katze", "Hund\n\nA cat\n"),
        ("markdown", ":::tip A cat\nA dog\n:::", "Katze\nKatze", ":::tip A cat\nHund\n:::"),
        ("json", '["A dog", "A cat"]', "{name}", '["Hund", "A cat"]'),
        ("json", '["A dog", "A cat %s %d"]', "Katze %d %s", '["Hund", "A cat %s %d"]'),
        ("text", "A cat\nA dog", "Katze\nKatze", "A cat\nHund"),
    ],
)
def test_only_the_unit_that_would_harm_the_file_stays_and_it_is_reported(kind, source, harmful, expected):
    document = Document(source, kind, Job("F", "en", "de"))
    assert document.text_with({x: "Hund" if x == "A dog" else harmful for x in document.places}) == expected
    assert [(text[:5], "not translated" in reason) for _, text, reason in document.doubts] == [("A cat", True)]


def test_the_translations_of_another_file_are_ignored():
    document = Document("A dog", "html", Job("F"))
    assert (document.text_with({"A dog": "Hund", "A cat": "{"}), document.doubts) == ("Hund", [])


def test_a_po_entry_whose_format_would_break_stays_empty():
    document = Document('msgid "%d dogs"\nmsgstr ""\n\nmsgid "A cat"\nmsgstr ""\n', "po", Job("F", "en", "de"))
    result = document.text_with({"%d dogs": "%d Hunde, 100%", "A cat": "Katze"})
    assert [entry.msgstr for entry in polib.pofile(result)] == ["", "Katze"]


@pytest.mark.parametrize("name", ["markdown", "html", "srt", "ass", "json", "yaml", "text", "docx", "po", "xliff"])
def test_text_that_a_reader_of_the_format_overlooks_is_reported(name, monkeypatch):
    real, dice = Job.translate, random.Random(7)
    kind, make = MAKERS[name]

    def overlooking(job, text, place):
        job.lacking += (is_overlooked := "cat" in text)
        return text if is_overlooked else real(job, text, place)

    monkeypatch.setattr(Job, "translate", overlooking)
    entries = [entry for _ in range(6) for entry in reviewed(kind, make(dice))[1].entries]
    assert any("needs a person" in entry["reason"] and "cat" in entry["source"] for entry in entries)


def test_the_text_of_a_chart_and_of_a_shortcode_is_reported():
    chart = b'<c:chart xmlns:c="c" xmlns:a="a"><a:p><a:r><a:t>The red car</a:t></a:r></a:p></c:chart>'
    content = with_part(word_file(f"<w:p>{run('A dog')}</w:p>"), "word/charts/chart1.xml", lambda _: chart)
    assert [(x["status"], x["source"]) for x in reviewed("docx", content)[1].entries] == [("check", "The red car")]
    [entry] = reviewed("markdown", 'A dog\n\n{{< card title="The red car" >}}')[1].entries
    assert (entry["status"], entry["place"]) == ("check", "line 3")


def test_a_file_that_its_writer_would_harm_is_refused(monkeypatch):
    careless = kinds.KINDS["html"]._replace(rewritten=lambda source, job: html.rewritten(source, job) + "<hr>")
    monkeypatch.setitem(kinds.KINDS, "html", careless)
    with pytest.raises(UserError, match="F cannot be written again"):
        reviewed("html", random_html(random.Random(0)))


def test_the_command_ends_with_the_counts_of_its_report(finished_run, tmp_path, caplog):
    import attn_jax

    (source := tmp_path / "a.md").write_text('The child sees a dog.\n\n    the code\n\n{{< a b="The cat" >}}\n')
    with caplog.at_level("INFO"):
        attn_jax.load(finished_run).translate_file(source, tmp_path / "b.md", report=(report := tmp_path / "r"))
    statuses = [json.loads(line)["status"] for line in report.read_text().splitlines()]
    assert (statuses.count("kept"), statuses.count("check") in (1, 2)) == (1, True)
    assert (
        caplog.messages[-1]
        == f"{3 - len(statuses)} translated, 1 kept on purpose, {len(statuses) - 1} to check, in {report}"
    )
