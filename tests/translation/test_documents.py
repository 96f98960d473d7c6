"""Whole files, through an engine whose answers are known. Other libraries judge what comes back."""

import csv
import io
import json
import random
import re
import shutil
import subprocess
import zipfile
from collections import Counter

import docx
import html5lib
import openpyxl
import polib
import pysubs2
import pytest
import yaml
from lxml import etree
from markdown_it import MarkdownIt

import attn_jax
from attn_jax.errors import UserError
from attn_jax.translation.documents.document import Document
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.review import Review
from attn_jax.translation.documents.translating import Work
from attn_jax.translation.sentences.pipeline import Translation
from tests.translation.scripted import Dictionary, handled, small_tokenizer
from tests.translation.test_sentences import Vandal


def reviewed(kind, content, model=None, *, target="de", column=None, encoding=None):
    def n_best(texts, on_doubt, **_):
        doubts = []
        found = handled(model or Dictionary(small_tokenizer()), texts, doubts=doubts) if model != "same" else texts
        for doubt in doubts:
            on_doubt(*doubt)
        return [[Translation(text, 0.0)] for text in found]

    raw, work = content.encode() if isinstance(content, str) else content, Work(n_best, Review(is_kept=True))
    result = work.document(Document(raw, kind, Job("F", "en", target, column), encoding), lambda _: None)
    return result.decode() if isinstance(content, str) else result, work.review


def through(*arguments, **options):
    return reviewed(*arguments, **options)[0]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("# A dog #\n\nA **red** *car*\nruns.\n", "# Ein Hund #\n\nEin *Auto* **rot** rennt.\n"),
        ("> - [ ] A dog\n>   sees `the cat`.\n\n    the car\n", "> - [ ] Ein Hund sieht `the cat`.\n\n    the car\n"),
        ('[A dog](/the/cat "A cat") ![a car](a.png)', '[Ein Hund](/the/cat "Ein Katze") ![Ein Auto](a.png)'),
        ("See [the dog].\n\n[the dog]: /a 'A cat'\n", 'Siehe [das Hund][the dog].\n\n[the dog]: /a "Ein Katze"\n'),
        (
            "| A dog | `a\\|b` \\| a cat |\n|-|-|\n| a car | a car |",
            "| Ein Hund | `a\\|b` \\| ein Katze |\n|-|-|\n| Ein Auto | Ein Auto |",
        ),
        (
            "---\ntitle: A dog\nlayout: car\n---\nA cat\n===\n",
            "---\ntitle: Ein Hund\nlayout: car\n---\nEin Katze\n===\n",
        ),
        ('!!! note "A cat"\n    A dog\n', '!!! note "Ein Katze"\n    Ein Hund\n'),
        ("A dog[^1] sees <kbd>the</kbd> $a+car$  \nA cat", "Ein Hund[^1] sieht <kbd>the</kbd> $a+car$  \nEin Katze"),
        ('<p align="car">A dog <img alt="a cat"></p>\n', '<p align="car">Ein Hund <img alt="Ein Katze"></p>\n'),
        ("[A dog][^1] runs\n\n[a dog]: /a", "[Ein Hund][A dog][^1] rennt\n\n[a dog]: /a"),
        ("A \\*dog\\* and <https://a.org/the>\r\n", "Ein \\*Hund\\* und <https://a.org/the>\r\n"),
        ("```\nthe dog\n```\n> [!NOTE]\n> A dog\n", "```\nthe dog\n```\n> [!NOTE]\n> Ein Hund\n"),
    ],
)
def test_markdown(source, expected):
    assert through("markdown", source) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "<title>A dog</title><style>a { }</style><p>\n  A cat\n  runs\n</p>",
            "<title>Ein Hund</title><style>a { }</style><p>\n  Ein Katze rennt\n</p>",
        ),
        ('<ul><li translate="no">a dog<li>a cat</ul>', '<ul><li translate="no">a dog<li>Ein Katze</ul>'),
        ("<p class=notranslate>a dog<p>a cat", "<p class=notranslate>a dog<p>Ein Katze"),
        ("<![x]><![CDATA[a]]><p>a dog<![if a]>", "<![x]><![CDATA[a]]><p>Ein Hund<![if a]>"),
        ("A <ruby>red<rt>car</rt></ruby> <label>car</label>.", "Ein <label>Auto</label> <ruby>rot<rt>car</rt></ruby>."),
        (
            "<a href=x>@<span>dog</span></a> sees <code>a <b>cat</b></code>",
            "<a href=x>@<span>dog</span></a> sieht <code>a <b>cat</b></code>",
        ),
        ("<span>T</span>he do&shy;g &lt;3", "<span>Das</span> Hund &lt;3"),
        ("<a href=a>dog</a><a href=b>cat</a>", "<a href=a>Hund</a><a href=b>Katze</a>"),
        (
            "<meta name=description content=dog><img title='a \"cat\"' src=dog>",
            '<meta name=description content="Hund"><img title=\'Ein "Katze"\' src=dog>',
        ),
        ("<pre>a dog</pre>a cat <b", "<pre>a dog</pre>Ein Katze <b"),
    ],
)
def test_html(source, expected):
    assert through("html", source) == expected


def inline_markdown(dice, depth=0):
    wrappers = ["**{}**", "*{}*", "~~{}~~", "[{}](/a_b)", '[{}](/c "a dog")', "<b>{}</b>"]
    atoms = [
        "a dog",
        "the cat.",
        "red car,",
        "`x*y`",
        "![a cat](c.png)",
        "&amp;",
        "\\*",
        "<https://a.org>",
        "é",
        "[ref]",
    ]
    parts = [
        dice.choice(wrappers).format(inline_markdown(dice, depth + 1))
        if depth < 2 and dice.random() < 0.3
        else dice.choice(atoms)
        for _ in range(dice.randint(1, 4))
    ]
    return " ".join(parts)


def random_markdown(dice):
    blocks = [
        "# @",
        "@\n@",
        "> @\n> @",
        "- @\n  @\n\t- @",
        "1. @  \n   @",
        "| @ | @ |\n|-|-|\n| @ | @ |",
        "```\n@\n```",
        "@\n---",
    ]
    text = "\n\n".join(dice.choices(blocks, k=5)) + "\n\n[ref]: /r\n"
    return re.sub("@", lambda _: inline_markdown(dice), text)


def random_html(dice, depth=0):
    tags = ["p", "div", "b", "i", "code", "span title='a dog'", "span translate=no"]
    tags = tags[2:] if depth else tags
    atoms = ["a dog", " the cat. ", "\n", "&eacute;&#39;", "<br>", "<!-- a -->", "<img alt=cat>", " < ", "\U00100001"]

    def part():
        if depth < 3 and dice.random() < 0.4:
            return f"<{(tag := dice.choice(tags))}>{random_html(dice, depth + 1)}</{tag.split()[0]}>"
        return dice.choice(atoms)

    return "".join(part() for _ in range(dice.randint(1, 5)))


def random_said(dice):
    return dice.choice(["", "- ", "ANNA: ", "\u266a "]) + dice.choice(
        ["<i>{}</i>", "{}", "{} <b>a dog</b>", "[{}]"]
    ).format(" ".join(dice.choices(["a dog", "runs", "the cat.", "and,"], k=dice.randint(1, 4))))


def random_srt(dice):
    cues = ["\n".join(random_said(dice) for _ in range(dice.randint(1, 2))) for _ in range(6)]
    return "".join(f"{at}\n00:00:0{at},000 --> 00:00:0{at},900\n{cue}\n\n" for at, cue in enumerate(cues, 1))


def random_ass(dice):
    head = (
        "[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\n\n[Events]\n"
        "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
    )
    texts = [
        re.sub("<(/?)(.)>", lambda x: f"{{\\{x[2]}{int(not x[1])}}}", f"{random_said(dice)}\\N{random_said(dice)}")
        for _ in range(5)
    ]
    return head + "".join(
        f"Dialogue: 0,0:00:0{at}.00,0:00:0{at}.90,A,,0,0,0,,{text}\n" for at, text in enumerate(texts)
    )


def random_messages(dice, depth=0):
    texts = [
        "A dog: {name}",
        'it\'s "a cat"\n',
        "é # the car",
        "{n, plural, one {# dog} other {# cats}}",
        "a\n\nb dog\n",
        3,
        True,
        "no",
        None,
    ]
    values = [
        random_messages(dice, depth + 1) if depth < 2 and dice.random() < 0.3 else dice.choice(texts) for _ in range(4)
    ]
    return values if depth and dice.random() < 0.3 else {f"the dog {at}": value for at, value in enumerate(values)}


def markdown_shape(text):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)

    def inline(token):
        marks = (x for x in token.children or () if x.type not in ("text", "softbreak"))
        return Counter(
            (x.type, x.attrs.get("href"), x.attrs.get("src"), x.type == "code_inline" and x.content) for x in marks
        )

    return [(x.type, x.tag, x.type == "fence" and x.content, inline(x)) for x in tokens]


def html_shape(text):
    def shape(element):
        return (
            str(element.tag),
            sorted(element.attrib),
            element.tag == "code" and element.text,
            sorted(map(str, map(shape, element))),
        )

    return shape(html5lib.parse(text, namespaceHTMLElements=False))


def cues_shape(text):
    cues = pysubs2.SSAFile.from_string(text)
    return [(x.start, x.end, x.style, sorted(re.findall(r"\{\\\w+\}|ANNA:|\u266a", x.text))) for x in cues]


def messages_shape(value):
    if isinstance(value, dict | list):
        return [(key, messages_shape(x)) for key, x in (value.items() if isinstance(value, dict) else enumerate(value))]
    return re.findall(r"\{name\}|\{n, plural, one \{|\} other \{", value) if isinstance(value, str) else value


RANDOM = {
    "markdown": (random_markdown, markdown_shape),
    "html": (random_html, html_shape),
    "srt": (random_srt, cues_shape),
    "vtt": (lambda dice: "WEBVTT\n\n" + random_srt(dice).replace(",000", ".000").replace(",900", ".900"), cues_shape),
    "ass": (random_ass, cues_shape),
    "json": (
        lambda dice: json.dumps(random_messages(dice), indent=dice.choice([None, 2]), ensure_ascii=dice.random() < 0.5),
        lambda text: messages_shape(json.loads(text)),
    ),
    "yaml": (
        lambda dice: yaml.safe_dump(
            random_messages(dice),
            default_style=dice.choice([None, None, "'", '"', "|", ">"]),
            default_flow_style=dice.choice([False, None]),
            width=20,
        ),
        lambda text: messages_shape(yaml.safe_load(text)),
    ),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_translator_that_changes_nothing_gives_the_same_bytes(kind):
    dice = random.Random(0)
    for _ in range(150):
        text = RANDOM[kind][0](dice).replace("\n", dice.choice(["\n", "\r\n"]))
        content = text.encode(dice.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert through(kind, content, "same") == content


@pytest.mark.parametrize("kind", RANDOM)
def test_only_the_text_changes_whatever_a_model_writes(kind):
    (make, shape), dice, changed = RANDOM[kind], random.Random(1), 0
    for seed in range(30):
        model = Vandal(small_tokenizer(), seed) if seed % 2 and kind in ("json", "yaml") else None
        after = through(kind, before := make(dice), model)
        assert shape(after) == shape(before), (before, after)
        changed += after != before
    assert changed >= 15


def test_a_model_can_neither_add_a_tag_nor_lose_one():
    dice = random.Random(2)
    for seed in range(60):
        texts = (before := random_html(dice)), through("html", before, Vandal(small_tokenizer(), seed))
        trees = (html5lib.parse(text, namespaceHTMLElements=False) for text in texts)
        old, new = (Counter((str(x.tag), *sorted(x.attrib)) for x in tree.iter()) for tree in trees)
        assert new == old, texts


@pytest.mark.parametrize("kind", ["srt", "ass", "markdown", "yaml"])
def test_lines_may_end_in_any_way(kind):
    text = RANDOM[kind][0](random.Random(3))
    for ending in ("\r\n", "\r"):
        assert through(kind, text.replace("\n", ending)) == through(kind, text).replace("\n", ending)


def test_a_sentence_runs_through_lines_and_cues():
    source = (
        "WEBVTT\n\nNOTE the dog\n\nthe-cat\n00:01.000 --> 00:02.000 align:left\n<v Anna>The child sees a red\n\n"
        "00:02.000 --> 00:03.000\n<i>car &amp; a cat</i>\nand the dog.\n"
        "\n00:09.000 --> 00:10.000\n- A dog\n- ANNA: a cat\n"
    )
    model = Dictionary(small_tokenizer())
    assert through("vtt", source, model) == (
        "WEBVTT\n\nNOTE the dog\n\nthe-cat\n00:01.000 --> 00:02.000 align:left\n"
        "<v Anna>Das Kind sieht ein Auto\n\n"
        "00:02.000 --> 00:03.000\n<i>rot &amp; ein Katze</i>\nund das Hund.\n"
        "\n00:09.000 --> 00:10.000\n- Ein Hund\n- ANNA: Ein Katze\n"
    )
    assert model.seen[0] == "The child sees a red car & a cat and the dog."


TEMPLATE = r"""#, fuzzy
msgid ""
msgstr ""
"Language: en\n"
"PO-Revision-Date: 2020-01-01 10:00:00+0000\n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#: a.c:2
#| msgid "old"
msgctxt "the dog"
msgid ""
"A \"dog\".\n"
"  A cat.\n"
msgstr ""

#~ msgid "a car"
#~ msgstr ""

#, c-format
msgid "A dog runs."
msgid_plural "%d cat runs."
msgstr[0] ""
msgstr[1] ""
"""


@pytest.mark.parametrize(
    ("language", "forms"),
    [("de", ["Ein Hund rennt.", "%d Katze rennt."]), ("ru", ["%d Katze rennt."] * 3), ("ja", ["%d Katze rennt."])],
)
def test_a_template_is_filled_with_the_target_languages_plural_forms(tmp_path, language, forms):
    (path := tmp_path / "a.po").write_text(through("po", TEMPLATE, target=language))
    first, _, last = catalogue = polib.pofile(path)
    assert (first.msgstr, first.msgctxt, first.flags) == ('Ein "Hund".\n  Ein Katze.\n', "the dog", ["fuzzy"])
    assert (list(last.msgstr_plural.values()), last.flags) == (forms, ["fuzzy", "c-format"])
    assert catalogue.metadata["Language"] == language
    if shutil.which("msgfmt"):
        subprocess.run(["msgfmt", "--check", "--use-fuzzy", "-o", tmp_path / "a.mo", path], check=True)


def test_peoples_translations_stay_and_another_languages_are_refused():
    source = (
        'msgid ""\nmsgstr "Language: de\\nContent-Type: text/plain; charset=ISO-8859-1\\n'
        '"\n\nmsgid "a cat"\nmsgstr "Öl"\n\nmsgid "a dog"\nmsgstr ""\n'
    )
    result = through("po", source.encode("latin-1"), encoding="utf-8").decode()
    assert result.endswith('msgid "a cat"\nmsgstr "Öl"\n\n#, fuzzy\nmsgid "a dog"\nmsgstr "Ein Hund"\n')
    assert through("po", result) == result
    assert through("po", TEMPLATE, "same") == TEMPLATE
    with pytest.raises(UserError, match="holds translations into de, not fr"):
        through("po", result, target="fr")


def test_xliff_1():
    source = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="en"><body>
      <trans-unit id="1">
        <source><x id="PH"/> sees a <g id="1">red</g> car &amp; <ph id="2">the dog</ph></source>
        <note>the cat</note>
      </trans-unit>
      <trans-unit id="2"><source>a dog</source><target state="new">Wau</target></trans-unit>
      <trans-unit id="3" translate="no"><source>a dog</source></trans-unit>
      <trans-unit id="4"><source>{N, plural, =1 {a dog} other {<x id="I"/> cat}}</source><target/></trans-unit>
    </body></file></xliff>"""
    review = '<target state="needs-review-translation" state-qualifier="mt-suggestion">'
    expected = source.replace('"en"', '"en" target-language="de"').replace(
        "<note>",
        f'{review}<x id="PH"/> sieht ein Auto <g id="1">rot</g> &amp; <ph id="2">the dog</ph></target>\n        <note>',
    )
    assert through("xliff", source) == expected.replace(
        "<target/>", review + '{N, plural, =1 {Ein Hund} other {<x id="I"/> Katze}}</target>'
    )
    assert through("xliff", source, "same") == source


def test_xliff_2():
    source = """<xliff version="2.0" srcLang="en"><file id="f"><unit id="u">
    <segment state="initial"><source>A <pc id="1">dog</pc></source><target>A <pc id="1">dog</pc></target></segment>
    <segment><source>a cat</source><target>Mieze</target></segment></unit></file></xliff>"""
    root = etree.fromstring(through("xliff", source))
    assert root.get("trgLang") == "de"
    assert [(x.get("state"), "".join(x.find("target").itertext())) for x in root.iter("segment")] == [
        ("translated", "Ein Hund"),
        (None, "Mieze"),
    ]


def test_a_singular_is_shown_as_one_and_a_label_without_its_access_key():
    messages = {
        "a_one": "{{count}} dog",
        "b": "{n, plural, one {# cat} other {# cats}}",
        "c": "Red &Car",
        "d": "R&D runs",
    }
    result = json.loads(through("json", json.dumps(messages), model := Dictionary(small_tokenizer())))
    assert {"1 dog", "1 cat", "25 cats", "Red Car"} <= set(model.seen)
    assert list(result.values()) == [
        "{{count}} Hund",
        "{n, plural, one {# Katze} other {# cats}}",
        "&Rot Auto",
        "R&D rennt",
    ]


def test_catalogues_keep_their_keys_comments_and_styles():
    source = (
        "# the dog\nen:\n  a dog: &x a cat  # a car\n  b: *x\n  c: |\n"
        "    a dog\n    a cat\n  d: ['a dog', btn_car, '%B %d']\n"
    )
    expected = (
        "# the dog\nen:\n  a dog: &x Ein Katze  # a car\n  b: *x\n  c: |\n"
        "    Ein Hund\n    Ein Katze\n  d: ['Ein Hund', btn_car, '%B %d']\n"
    )
    assert through("yaml", source) == expected
    source = (
        '{"dog": "The cat has {n, plural, one {# dog} other {{g, '
        'select, a {a car} other {# ball}}}}.", "@dog": {"a": "a dog"}}'
    )
    expected = (
        '{"dog": "Das Katze hat {n, plural, one {# Hund} other {{g, '
        'select, a {Ein Auto} other {# Ball}}}}.", "@dog": {"a": "a dog"}}'
    )
    assert through("json", source) == expected


@pytest.mark.parametrize(
    ("kind", "source", "column", "expected"),
    [
        ("csv", "sep=;\nid;en\n1;a dog, a cat\n", None, "sep=;\nid;en;de\n1;a dog, a cat;Ein Hund, ein Katze\n"),
        (
            "csv",
            'The car,\r\n,\r\n\r\nid,Text\r\n007,"a\r\ndog"',
            "text",
            'The car,,\r\n,,\r\n\r\nid,Text,de\r\n007,"a\r\ndog","Ein\r\nHund"',
        ),
        ("csv", "English,de\n=a dog,x\n-5\n", None, "English,de,de (machine)\n=a dog,x,'=ein Hund\n-5,,-5\n"),
        ("tsv", "id,en\n1,a dog\n", None, "id,en,de\n1,a dog,Ein Hund\n"),
        ("tsv", '1\t"A dog" runs\n2\ta cat\n', "2", '1\t"A dog" runs\t"ein Hund" rennt\n2\ta cat\tEin Katze\n'),
    ],
)
def test_a_column_is_translated_into_a_new_one(kind, source, column, expected):
    assert through(kind, source, column=column) == expected


def test_every_other_cell_of_a_random_table_stays():
    dice = random.Random(0)
    for _ in range(100):
        rows = [["id", "en", "x"], *(dice.choices(["", "a dog", 'a "cat", b;', "a\nb", " 1"], k=3) for _ in range(5))]
        csv.writer(text := io.StringIO(), delimiter=(delimiter := dice.choice(",;\t"))).writerows(rows)
        after = list(csv.reader(io.StringIO(through("csv", text.getvalue(), "same")), delimiter=delimiter))
        assert [row[:3] for row in after] == rows
        assert [row[3].strip() for row in after[1:]] == [row[1].strip() for row in rows[1:]]


def test_a_workbook_gains_a_column_of_strings_and_keeps_its_other_parts():
    book = openpyxl.Workbook()
    for row in (["id", "en", "sum"], [1, "a dog", "=A2+1"], [], [2, "+a cat & <b>"]):
        book.active.append(row)
    book.active["D2"].font = book.active["F2"].font = openpyxl.styles.Font(bold=True)
    book.create_sheet("notes").append(["a car"])
    book.save(content := io.BytesIO())
    after = io.BytesIO(through("xlsx", content.getvalue()))
    sheet = openpyxl.load_workbook(after).active
    assert [row[:4] for row in sheet.values] == [
        ("id", "en", "sum", "de"),
        (1, "a dog", "=A2+1", "Ein Hund"),
        (None,) * 4,
        (2, "+a cat & <b>", None, "+ein Katze & <b>"),
    ]
    assert sheet["D4"].data_type == "s"
    old, new = zipfile.ZipFile(content), zipfile.ZipFile(after)
    assert [name for name in old.namelist() if old.read(name) != new.read(name)] == ["xl/worksheets/sheet1.xml"]


def test_a_word_file_keeps_its_structure_with_styles_and_links_on_their_words():
    document = docx.Document()
    document.add_heading("The dog", 1)
    paragraph = document.add_paragraph("The ch")
    paragraph.add_run("ild sees a ")
    paragraph.add_run("red").bold = True
    paragraph.add_run(" ")
    run = "<w:r><w:rPr><w:i/></w:rPr><w:t>car</w:t></w:r>"
    link = f'<w:hyperlink {docx.oxml.ns.nsdecls("w")} w:anchor="a">{run}</w:hyperlink>'
    paragraph._p.append(docx.oxml.parse_xml(link))
    paragraph.add_run(".\tA cat")
    document.add_table(1, 1).cell(0, 0).text = "a cat"
    header = document.sections[0].header.paragraphs[0]
    header.add_run("The dog has ")
    for part in ('fldChar w:fldCharType="begin"/', "instrText>PAGE</w:instrText", 'fldChar w:fldCharType="end"/'):
        header._p.append(docx.oxml.parse_xml(f"<w:r {docx.oxml.ns.nsdecls('w')}><w:{part}></w:r>"))
    document.save(content := io.BytesIO())

    after = docx.Document(io.BytesIO(through("docx", content.getvalue())))
    heading, body = after.paragraphs
    assert (heading.text, heading.style.name, body.text) == (
        "Das Hund",
        "Heading 1",
        "Das Kind sieht ein Auto rot.\tEin Katze",
    )
    assert [run.text for run in body.runs if run.bold] == ["rot"]
    assert [(run.text, run.italic) for run in body.hyperlinks[0].runs] == [("Auto", True)]
    assert after.tables[0].cell(0, 0).text == "Ein Katze"
    assert re.search("(?s)Das Hund hat .*begin.*PAGE.*end", after.sections[0].header.paragraphs[0]._p.xml)
    assert through("docx", content.getvalue(), "same") == content.getvalue()


def bomb():
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", bytes(2**26 + 1))
    return content.getvalue()


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("json", '{\n"a": "b",}', "F, line 2: not JSON"),
        ("json", "[" * 100_000, "nested more than"),
        ("yaml", "a: b\n c: d", "F, line 2: not YAML"),
        ("yaml", "[" * 100_000, "nested more than"),
        ("html", "<div>" * 100_000, "nested more than"),
        ("markdown", ">" * 100_000, "nested more than"),
        ("xliff", "<a" + " b=''" * 20_000 + ">", "a tag with over 10,000 attributes"),
        ("xliff", "<a>" * 100_000, "nested more than"),
        ("xliff", '<!DOCTYPE a [<!ENTITY b "c">]><xliff/>', "the entity b is not loaded"),
        ("xliff", "<xliff>\n<file>", "F, line 2: not XML"),
        ("po", 'msgid "a"\nmsgstr ""\n\nmsgid "b\n', "F, line 4: not a PO entry"),
        ("csv", 'en,id\na,1\n"b,2\n', "F, line 3: .* A cell that starts with a quote"),
        ("csv", "a,b\n1,2\n", "looked for the column en, but found a, b"),
        ("srt", "a dog", "has no cues"),
        ("srt", b"1\n\xe9", "F, line 2: not UTF-8"),
        ("docx", b"PK", "not a whole Word file"),
        ("docx", bomb, "bytes of XML"),
        ("xlsx", b"a,b", "not a whole Excel file"),
    ],
    ids=lambda value: str(value)[:20] if not callable(value) else "bomb",
)
def test_a_damaged_file_is_refused_by_its_place(kind, content, message):
    with pytest.raises(UserError, match=message):
        through(kind, content() if callable(content) else content)


def test_a_file_goes_through_a_real_model_with_a_report(finished_run, tmp_path):
    translator, source, output = attn_jax.load(finished_run), tmp_path / "a.MD", tmp_path / "b.md"
    source.write_text("# The dog\n\n`code`\n\nThe child sees **987654** dogs.\n")
    translator.translate_file(source, output, report=tmp_path / "r.jsonl")
    assert markdown_shape(output.read_text()) == markdown_shape(source.read_text())
    assert "987654" in output.read_text()
    entry = json.loads((tmp_path / "r.jsonl").read_text().splitlines()[-1])
    assert (entry["place"], entry["source"]) == ("line 5", "The child sees 987654 dogs.")
    assert "987654" in entry["reason"]

    translator.translate_file(source, output, format="lines")
    assert len(output.read_text().splitlines()) == 5
    before = output.read_bytes()
    for options, message in [
        ({"format": "json"}, "not JSON"),
        ({"n_best": 2, "format": "markdown"}, "--format lines"),
        ({"report": source}, "already an input"),
        ({"format": "x"}, "not known"),
    ]:
        with pytest.raises(UserError, match=message):
            translator.translate_file(source, output, **options)
    assert output.read_bytes() == before
