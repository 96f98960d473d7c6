"""What sites' builders, programs and Office add to a format stays as they need it, and all the text is translated."""

import io
import json
import re
import zipfile

import docx
import html5lib
import openpyxl
import polib
import pytest
import yaml
from babel import Locale

from attn_jax.errors import UserError
from attn_jax.text.archives import one_file
from attn_jax.translation.documents.document import Document
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.review import Review
from attn_jax.translation.documents.translating import Work, chosen_kind
from attn_jax.translation.sentences.pipeline import Translation
from tests.translation.scripted import Dictionary, Script, small_tokenizer
from tests.translation.test_documents import reviewed, through

# In a sample, the words in «» are prose. All else must keep its bytes.
GERMAN = {"A dog": "Ein Hund", "A cat": "Ein Katze", "runs": "rennt", "sees": "sieht", "dog": "Hund", "cat": "Katze"}
MARKDOWN = [
    '!!! warning "«A dog»"\n\n    «A cat»\n\n    ??? note\n        «A dog»\n«A cat»',
    '===  "«A dog»"\n\n    «A cat»\n\n        the car',
    "«A dog»[^the]\n\n[^the]: «A cat»\n\n    «A dog»",
    "«A dog»\n: «A cat»\n\n«A dog»\n«A cat»\n: «A dog»",
    ":::tip «A dog»\n«A cat»\n:::\n\n:::note[«A cat»]\n«A dog»\n:::\n\n::: the.dog\n    a: cat",
    "/// note | «A dog»\n    type: car\n\n«A cat»\n///",
    "> [!warning] «A dog»\n> «A cat»\n\n> [!note | the-cat]\n> «A dog»",
    "«A dog»\n{: .the-cat }\n\n## «A cat» { #the-dog }\n\n*[DOG]: «A dog»",
    '«A dog» «sees» ![«A cat»](a.png){ width="3" } :the-cat:{ .red } ++the+car++ ==«dog»==',
    "«A dog» $a*cat$ «sees» $the*dog$ \\(a + cat\\) «runs»\n\n$$\na\n\n+ dog\n$$\n\n\\[\nthe\n+ cat\n\\]",
    "[«A dog» \\[«cat»](a.md) «sees» \\(«dog»\\)",
    "import Dog from '@the/dog';\nimport {\n  A,\n  Cat\n} from 'a';\n\nexport const a = (\n  the dog\n);\n\n«A dog»",
    ":::{note} «A dog»\n:class: car\n«A cat» «sees» the_dog (!12)\n:::",
    "{{< highlight bash >}}\nthe dog\n\na cat\n{{< /highlight >}}\n\n{% highlight c %}\na dog\n{% endhighlight %}",
    "{{< notice tip >}}\n«A dog»\n{{< /notice >}}\n{{% tab %}}«A cat»{{% /tab %}}\n{{% tab %}}«A dog»{{% /tab %}}",
    '[«A dog»]({{< ref "the cat" >}}) «sees» {{ the | dog }}\n{% if a > b %}\n«A cat»\n{% endif %}',
    "```js\n{{ the\n```\n«A dog» `{{` «sees» `}}`",
    "[«A dog»][the.cat] «sees» #12 [«cat»]\n[ref]\n\n[ref]: /a",
    "<!-- the -->\n\n:   !!! note\n\n        «A dog»\n\n    «A cat»",
    '+++\ntitle = "«A dog»"\nlayout = "the cat"\n+++\n\n- «A cat»\n\n  <div class="the">\n  «A dog»\n  </div>',
    '+++\rtitle = "«A dog»"\r+++\r\r«A cat»',
    "<Note>\n«A dog»</Note>",
    "> <div>\n> «A dog»\n> </div>",
    "<figure markdown>\n  ![«A dog»](a.png){ width=3 }\n  <figcaption>«A cat»</figcaption>\n</figure>",
]
HTML = [
    "<p>«A dog» «sees» <?= $the->cat ?>.</p><p>{% if a > b %} «A cat» {% endif %}</p><p>«A dog» <%= the > cat %></p>",
    '<a href="{{ url("the") }}" title="«A dog» {{ a|cat("b") }}" {% if a > b %}id=dog{% endif %}>«A cat»</a>',
    '<?php if ($a > 1): ?><p>«A dog»</p><?php endif; ?>{{#the}}«A cat»{{/the}}<?php echo "a <b>dog";',
    '<script>a = "{%";</script><p>@if ($the > 1) «A dog» @endif %}</p>',
    '@forelse ($the as $dog)\n«A dog»\n@endforelse\n<input @checked($a->dog) data-confirm="«A cat»">',
    "@php\n// the dog\n@endphp «A dog»",
    "<p>@if (the) {\n  «A dog»\n} @else {\n  «A cat»\n}\n</p><p>{a, select, the {«A dog»} other {{{a}} «runs»}}</p>",
    "<span>«A dog»</span><span>«A cat»</span><p><span>«dog»</span><span>«cat»</span>",
    "«A dog» «sees» H<sub>2</sub>O, 20 m<sup>2</sup> «cat»<sup>1</sup>.",
    '«A dog» «sees» <span class="a material-icons">car</span> <mat-icon>cat</mat-icon>',
    '<textarea placeholder="«A dog»">a cat</textarea><svg><g><text>«A cat»</text></g></svg>',
]
SUBTITLES = [
    ("srt", "1\n00:00:01,000 --> 00:00:02,000\n- «A dog» <b>«runs»</b>.\n[Red] «A cat» «runs».\n\n«A dog»\n"),
    ("srt", "1\n00:00:01,000 --> 00:00:02,000\n«A dog» «sees»\n\n2\n"),
    ("vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n \n«A dog».\n"),
    ("ass", "[Script Info]\nDialogue: 0,0:00:01.00,0:00:02.00,A,,0,0,0,,«A dog» {\\c&HFF&}«sees»{\\c} {\\k3}«cat»\n"),
    ("ass", "[Script Info]\nFormat: Name, Fontname\n dialogue: 0,0:00:01.00,0:00:02.00,A,,0,0,0,,«A dog»\n"),
    ("ass", "[Script Info]\nFormat: Start, End, Text,,\nDialogue: 0:00:01.00,0:00:02.00,«A dog»\nDialogue: 1,2,\n"),
]
CATALOGUES = [
    (
        "json",
        '{"a": "«A dog» «sees» $1 && [the]", // the dog\n"target": "_dog", "className": "a-b car"}',
    ),
    ("json", '{"_comment": "A cat", "a": {"defaultMessage": "«A dog»", "description": "A cat"}}'),
    ("json", '{"a": {"message": "«A dog»", "remark": "A cat", "placeholders": {"b": {"content": "A cat"}}}}'),
    ("yaml", "align: CAT\ntext: «A dog»\n"),
    ("yaml", "- id: dog\n  translation: «A dog»\n  order: [:dog, :cat]\n"),
    ("json", '{"a": "«A dog» {link}«sees»{/link} «cat»", "b": "{% if a %}«A cat»{% endif %}"}'),
    ("json", '{"a": "«A dog» «sees» $t(the, {\\"a\\": \\"cat\\"})", "b": "{0} «A dog»|[1,9] «A cat»|[10,*] «A dog»"}'),
    ("json", '{"a": {"message": "«A dog» $CAT$", "description": "A cat", "placeholders": {"b": {"example": "dog"}}}}'),
    ("json", '{"a": {"message": "«A dog»", "title": "«A cat»", "description": "«A cat»"}}'),
    ("yaml", "order: [dog, cat]\nround_mode: dog\nb: d MMMM yyyy\nc: h:mm a\nd: «A dog»/«cat»\ne: ! '«A cat» %Y'\n"),
]


@pytest.mark.parametrize(
    ("kind", "sample"), [*(("markdown", x) for x in MARKDOWN), *(("html", x) for x in HTML), *SUBTITLES, *CATALOGUES]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_prose_is_translated_and_all_else_keeps_its_bytes(kind, sample, newline):
    sample = sample.replace("\n", newline)
    result, review = reviewed(kind, re.sub("[«»]", "", sample))
    assert result == re.sub("«(.*?)»", lambda prose: GERMAN[prose[1]], sample)
    assert review.counts["check"] == 0, review.entries


@pytest.mark.parametrize("reference", ["#12", "!12", "?12"])
def test_the_model_never_sees_a_reference_to_an_issue(reference):
    assert through("markdown", f"A dog sees {reference}.", model := Script({})) == f"Ein Hund sieht {reference}."
    assert model.seen == ["A dog sees Tom."]


def test_a_reference_to_an_issue_that_comes_first_makes_no_heading():
    assert through("markdown", "A dog #12", Script({"A dog Tom": "Tom Hund"})) == "&ZeroWidthSpace;#12 Hund"


@pytest.mark.parametrize(
    ("kind", "source", "sentences"),
    [
        ("html", "A dog sees<br>\na cat.", ["A dog sees a cat."]),
        ("html", "A dog<br>A cat", ["A dog", "A cat"]),
        ("markdown", "A dog sees  \na cat.", ["A dog sees a cat."]),
        ("text", "# A dog sees\n# a cat.", ["A dog sees a cat."]),
    ],
)
def test_a_sentence_goes_on_over_a_line_break_in_any_kind_of_file(kind, source, sentences):
    result = through(kind, source, model := Script({}))
    assert (model.seen, len(re.split("<br>|\n", result.replace(">\n", ">")))) == (sentences, 2)


def test_the_pattern_of_a_date_stays_in_any_catalogue():
    source = "".join(f'msgid "{text}"\nmsgstr ""\n\n' for text in ("d MMMM yyyy", "F j, Y", "A dog"))
    result = through("po", source, Dictionary(small_tokenizer(), copies=False))
    assert [entry.msgstr for entry in polib.pofile(result)] == ["d MMMM yyyy", "F j, Y", "Ein Hund"]


@pytest.mark.parametrize(
    ("kind", "source", "reason"),
    [
        ("json", '{"a": "{{count}} dog", "a_plural": "{{count}} dogs"}', "more plural forms"),
        ("json", '{"a": "A dog | {n} dogs"}', "needs more"),
        ("markdown", "<Tabs>\n```\nthe dog\n```\n</Tabs>", "Put blank lines"),
        ("markdown", "A dog {++the cat++}", "in braces"),
        ("ass", "[Script Info]\nDialogue: 0,0:00:01.00,0:00:02.00,A dog, a cat\n", "not translated"),
    ],
)
def test_what_cannot_be_translated_safely_is_to_be_checked(kind, source, reason):
    entries = reviewed(kind, source, target="ro")[1].entries
    assert [reason in entry["reason"] for entry in entries if entry["status"] == "check"] == [True]


def test_a_placeholder_with_a_bold_name_stays():
    body = f"<w:p>{run('A dog sees {{ ')}{run('cat', '<w:b/>')}{run(' }}')}</w:p>"
    assert docx.Document(io.BytesIO(through("docx", word_file(body)))).paragraphs[0].text == "Ein Hund sieht {{ cat }}"


def test_a_form_sends_what_it_sent():
    result = through("html", "<select><option selected> A dog <option value=a>A cat</select>")
    options = html5lib.parse(result, namespaceHTMLElements=False).iter("option")
    assert [(x.get("value"), x.text.strip()) for x in options] == [("A dog", "Ein Hund"), ("a", "Ein Katze")]


@pytest.mark.parametrize("language", ["de", "ro", "ru", "pl", "ar"])
def test_each_plural_form_of_the_language_is_there_and_was_shown_a_number_of_its_own(language):
    class Numbers(Dictionary):
        def words(self, ids):
            return f"{(number := self.tokenizer.decode(ids).split()[0])} {Locale(language).plural_form(int(number))}"

    needed, model = {Locale(language).plural_form(n) for n in range(100)}, Numbers(small_tokenizer())
    source = {"a": "{n, plural, one {# dog} other {# dogs}}", "b_one": "{{count}} dog", "b_other": "{{count}} dogs"}
    found = json.loads(through("json", json.dumps(source, indent=1), model, target=language))
    rails = "a:\n  one: '%{count} dog'\n  other: '%{count} dogs'\nb: {one: '%d dog', other: '%d dogs'}\n"
    nested = yaml.safe_load(through("yaml", rails, model, target=language))
    for form in needed - {"other"}:
        assert f"{form} {{# {form}}}" in found["a"]
        assert (found[f"b_{form}"], nested["a"][form]) == ("{{count}} " + form, "%{count} " + form)
    assert set(nested["a"]) == set(nested["b"]) == needed | {"other"}


def test_days_and_months_get_their_names_from_the_calendar():
    result, review = reviewed("yaml", "day_names: [Sunday]\nabbr_day_names: [Sun]\nmonth_names: [~, May, August]\n")
    assert list(yaml.safe_load(result).values()) == [["Sonntag"], ["So."], [None, "Mai", "August"]]
    assert str(review) == "4 translated, 0 kept on purpose, 0 to check"


def test_an_access_key_moves_to_a_letter_of_the_translation():
    labels = {
        "The dog &sees a cat (PDF)...": "Da&s Hund sieht ein Katze (PDF)...",
        "{cat} sees a &dog, and runs": "{cat} sieht ein Hun&d, und rennt",
        "A dog &quot; runs": "Ein Hund &quot; rennt",
        "A _car": "_Ein Auto",
        "A dog & a cat_dog": "Ein Hund & ein cat_dog",
    }
    result = through("po", "".join(f'msgid "{label}"\nmsgstr ""\n\n' for label in labels))
    assert {entry.msgid: entry.msgstr for entry in polib.pofile(result)} == labels


def test_an_xliff_target_that_needs_translation_is_replaced_only_if_it_holds_the_source():
    unit = '<trans-unit><source>A dog</source><target state="needs-translation">{}</target></trans-unit>'
    result, review = reviewed("xliff", f"<xliff><file>{unit.format('__A dog')}\n{unit.format('Wau')}</file></xliff>")
    assert re.findall(">([^<>]+)</target>", result) == ["Ein Hund", "Wau"]
    assert [(entry["status"], entry["place"]) for entry in review.entries] == [("check", "line 2")]


def test_a_sentence_of_subtitles_goes_on_after_an_abbreviation():
    through("srt", "1\n00:00:01,000 --> 00:00:02,000\nA dog sees Mr.\nRed.\nTHE CAR\nA cat\n", model := Script({}))
    assert model.seen == ["A dog sees Mr. Red.", "The car", "A cat"]


def word_file(body):
    document = docx.Document()
    for xml in re.findall("<w:p>.*?</w:p>", body):
        with_names = xml.replace("<w:p>", f"<w:p {docx.oxml.ns.nsdecls('w', 'wp')}>", 1)
        document.element.body.insert(-1, docx.oxml.parse_xml(with_names))
    document.save(content := io.BytesIO())
    return content.getvalue()


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def test_a_word_file_keeps_its_code_formulas_and_bold_and_gets_its_pictures_described():
    hint, font = '<w:rFonts w:hint="eastAsia"/>', '<w:rFonts w:ascii="Consolas"/>'
    body = (
        f"<w:p>{run('A dog ', hint)}{run('sees', hint + '<w:b/>')}{run(' the cat ', hint)}{run('the car', font)}</w:p>"
        f"""<w:p>{run("The dog has CO")}{run("2", '<w:vertAlign w:val="subscript"/>')}{run(" and runs")}</w:p>"""
        f'<w:p><w:pPr><w:pStyle w:val="SourceCode"/></w:pPr>{run("the dog")}</w:p>'
        '<w:p><w:r><w:drawing><wp:inline><wp:docPr name="dog" descr="A cat"/></wp:inline></w:drawing></w:r></w:p>'
    )
    result, review = reviewed("docx", word_file(body))
    paragraphs = (document := docx.Document(io.BytesIO(result))).paragraphs
    assert [[(x.text, x.bold or x.font.subscript) for x in paragraph.runs] for paragraph in paragraphs[:3]] == [
        [("Ein Hund ", None), ("sieht", True), (" das Katze ", None), ("the car", None)],
        [("Das Hund hat CO", None), ("2", True), (" und rennt", None)],
        [("the dog", None)],
    ]
    assert document.element.xpath("//wp:docPr/@name | //wp:docPr/@descr") == ["dog", "Ein Katze"]
    assert str(review) == "3 translated, 2 kept on purpose, 0 to check"


def test_a_script_that_is_all_in_a_typewriters_font_is_no_code():
    result = through("docx", word_file(f"""<w:p>{run("A dog", '<w:rFonts w:ascii="Courier New"/>')}</w:p>"""))
    assert docx.Document(io.BytesIO(result)).paragraphs[0].text == "Ein Hund"


def test_a_new_column_is_neither_merged_nor_hidden():
    sheet = (book := openpyxl.Workbook()).active
    for row in (["id", "en"], [1, "a dog"]):
        sheet.append(row)
    sheet.merge_cells("B2:C2")
    sheet.column_dimensions["D"].hidden = True
    book.save(content := io.BytesIO())
    after = openpyxl.load_workbook(io.BytesIO(through("xlsx", content.getvalue()))).active
    assert [cell.value for cell in after["E"]] == ["de", "Ein Hund"]


def test_a_tsv_of_one_column_is_no_csv_for_its_commas():
    assert through("tsv", "en\nA dog, a cat\nA cat, a dog\n").split("\n")[1] == "A dog, a cat\tEin Hund, ein Katze"


def with_part(content, name, change):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(copy := io.BytesIO(), "w", 8) as new:
        for part in dict.fromkeys([*old.namelist(), name]):
            xml = old.read(part) if part in old.namelist() else b""
            new.writestr(part, change(xml) if part == name else xml)
    return copy.getvalue()


def test_a_small_file_of_very_many_parts_is_refused():
    openpyxl.Workbook().save(book := io.BytesIO())
    far, sheet = b'<sheetData><row r="999999999"><c><v>1</v></c></row></sheetData>', "xl/worksheets/sheet1.xml"
    for kind, content, parts in [
        ("docx", with_part(word_file(""), "word/document.xml", lambda _: b"<w:p/>" * 2_000_000), "elements of XML"),
        ("xlsx", with_part(book.getvalue(), sheet, lambda xml: re.sub(b"<sheetData.*Data ?/?>", far, xml)), "cells"),
        ("markdown", "a\n\n" * 1_000_000, "lines and signs"),
        ("csv", "en\n" * 400_000, "lines"),
        ("html", "<p>" * 2_000_000, "lines and signs"),
    ]:
        with pytest.raises(UserError, match=f"F has over [\\d,]+ {parts}.* Split it"):
            through(kind, content)


def test_the_model_gets_little_text_at_once_however_long_the_paragraphs_are():
    with pytest.raises(UserError, match="F, line 3: a paragraph has over 250,000 characters"):
        through("text", "A cat.\n\n" + "A dog. " * 40_000)
    calls, source = [], "".join(f"{'A dog. ' * 10_000}{number}\n\n" for number in range(20)) + "A cat."

    def n_best(texts, **_):
        calls.append(sum(map(len, texts)))
        return [[Translation(text.replace("dog", "cat"), 0.0)] for text in texts]

    result = Work(n_best, Review(is_kept=True)).document(Document(source.encode(), "text", Job("F")), lambda _: None)
    assert result.decode() == source.replace("dog", "cat")
    assert max(calls) < 250_000


@pytest.mark.parametrize(("name", "remedy"), [("a.mdx", "markdown"), ("a.rst", "pandoc"), ("a.properties", ".xliff")])
def test_a_file_that_cannot_be_kept_whole_is_refused_unless_a_format_is_given(tmp_path, name, remedy):
    (tmp_path / name).write_text("A dog")
    with pytest.raises(UserError, match=f"{name} is a kind of file .*{remedy}"):
        chosen_kind(one_file(tmp_path / name), None, is_plain=False, is_numbered=False)
    assert chosen_kind(one_file(tmp_path / name), "lines", is_plain=False, is_numbered=False) == "lines"
