"""A table or an XLIFF file holds the same texts whether it is read as a corpus or translated as a document."""

import csv

import pytest

from attn_jax.errors import UserError
from attn_jax.text.languages import is_same_language
from attn_jax.translation.documents.document import Document
from attn_jax.translation.documents.job import Job
from tests.corpus.test_formats import as_csv, as_xlsx
from tests.corpus.test_real_files import read

AWKWARD = ["A dog, a cat; a car.", 'She said "no".', '"Stop," he said.', 'The screen is 12"']
STRAY_QUOTES = ['"Hello, he said.', "The dog is old.", 'The screen is 12"']


def translated(content, kind, column=None):
    """Returns the texts of a document, and the document with capitals for a translation."""
    document = Document(content, kind, Job("F", "en", "de", column))
    return list(document.places), document.bytes_with({text: text.upper() for text in document.places})


def table(texts):
    return [("id", "en"), *((str(number), text) for number, text in enumerate(texts))]


def unquoted_tsv(texts):
    return "".join("\t".join(row) + "\n" for row in table(texts)).encode()


@pytest.mark.parametrize(
    ("kind", "content", "texts"),
    [
        ("tsv", unquoted_tsv(STRAY_QUOTES), STRAY_QUOTES),
        ("tsv", unquoted_tsv(AWKWARD), AWKWARD),
        ("tsv", unquoted_tsv(['"A whole quotation."', "No."]), ['"A whole quotation."', "No."]),
        ("tsv", as_csv(table(AWKWARD), delimiter="\t"), AWKWARD),
        ("tsv", as_csv(table(AWKWARD), delimiter="\t", quoting=csv.QUOTE_ALL), AWKWARD),
        *(("csv", as_csv(table(AWKWARD), delimiter=delimiter), AWKWARD) for delimiter in ",;\t"),
        ("csv", b"sep=|\r\n" + as_csv(table(AWKWARD), delimiter="|"), AWKWARD),
        ("xlsx", as_xlsx(table(AWKWARD)), AWKWARD),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_translated_table_is_a_corpus_of_its_texts_and_their_translations(tmp_path, kind, content, texts):
    found, result = translated(content, kind)
    (path := tmp_path / f"a.{kind}").write_bytes(result)
    assert found == texts
    assert read(path) == [(text, text.upper()) for text in texts]


@pytest.mark.parametrize("texts", [STRAY_QUOTES, ["Yes, sir.", "No.", "Maybe."]])
def test_each_line_of_a_tsv_with_one_column_is_a_row(texts):
    found, result = translated("\n".join(texts).encode(), "tsv", column="1")
    assert (found, result.decode().split("\n")) == (texts, [f"{text}\t{text.upper()}" for text in texts])


def test_commas_inside_quoted_cells_do_not_make_a_tsv_a_csv():
    assert translated(b'"a, b"\n"c, d"\n"e, f"', "tsv", column="1")[1] == b'"a, b"\tA, B\n"c, d"\tC, D\n"e, f"\tE, F'


def test_a_carriage_return_ends_a_row_of_a_tsv_only_where_no_line_feed_does():
    assert translated(unquoted_tsv(["a\rb", "c"]), "tsv")[0] == ["a\rb", "c"]
    assert translated(b"id\ten\r1\ta\r", "tsv")[1] == b"id\ten\tde\r1\ta\tA\r"


@pytest.mark.parametrize("texts", [["a\nb", "c", "d"], ["a\nb\nc", "d\ne\nf"], ["a\tb", "c"]])
def test_a_document_keeps_the_tsv_cells_that_a_spreadsheet_quoted_for_a_line_break_or_a_tab(texts):
    assert translated(as_csv(table(texts), delimiter="\t"), "tsv")[0] == texts


def test_quote_marks_that_are_text_hide_no_formula():
    assert translated(unquoted_tsv(['"=a"']), "tsv")[1].endswith(b'\t\'"=A"\n')


def test_a_closing_quote_mark_shows_a_documents_delimiter():
    assert translated(b'"a";"b, c"\n', "csv", column="2")[0] == ["b, c"]


def test_an_open_quote_is_refused_in_the_same_words(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(content := b'en,de\na,b\n"c,d\n')
    with pytest.raises(UserError, match="line 3") as as_corpus:
        read(path)
    with pytest.raises(UserError) as as_document:
        translated(content, "csv")
    assert str(as_corpus.value).removeprefix(str(path)) == str(as_document.value).removeprefix("F")


XLIFF_1 = """<x:xliff version="1.2" xmlns:x="urn:oasis:names:tc:xliff:document:1.2">
<x:file source-language="en" target-language="de"><x:body>
<x:trans-unit><x:source>Done</x:source><x:target>Fertig</x:target></x:trans-unit>
<x:trans-unit><x:source>Copy</x:source><x:target state="new">Copy</x:target></x:trans-unit>
<x:trans-unit translate="no"><x:source>Brand</x:source></x:trans-unit>
<x:group translate="no"><x:trans-unit><x:source>Name</x:source></x:trans-unit>
<x:trans-unit translate="yes"><x:source>Exception</x:source></x:trans-unit></x:group>
<x:trans-unit><x:source>One. Two.</x:source>
<x:seg-source><x:mrk mtype="seg" mid="1">One.</x:mrk> <x:mrk mtype="seg" mid="2">Two.</x:mrk></x:seg-source>
<x:target><x:mrk mtype="seg" mid="1">Eins.</x:mrk> <x:mrk mtype="seg" mid="2"/></x:target></x:trans-unit>
</x:body></x:file></x:xliff>"""
XLIFF_2 = """<xliff version="2.0" srcLang="en" trgLang="de" xmlns="urn:oasis:names:tc:xliff:document:2.0"><file>
<unit><segment><source>Done</source><target>Fertig</target></segment><ignorable><source>Gap</source></ignorable>
<segment state="initial"><source>Copy</source><target>Copy</target></segment></unit>
<group translate="no"><unit><segment><source>Name</source></segment></unit>
<unit translate="yes"><segment><source>Exception</source></segment><segment><source>Two.</source></segment></unit>
</group></file></xliff>"""


@pytest.mark.parametrize("text", [XLIFF_1, XLIFF_2], ids=["1.2", "2.0"])
def test_a_document_translates_the_xliff_sources_that_a_corpus_finds_without_a_target(tmp_path, text):
    (path := tmp_path / "a.xlf").write_text(text)
    untranslated = [source for source, target in read(path) if not target]
    assert translated(text.encode(), "xliff")[0] == untranslated == ["Copy", "Exception", "Two."]


def test_a_language_is_the_same_in_any_spelling_or_region():
    assert all(is_same_language(*codes) for codes in [("de_AT", "deu"), ("no", "nb-NO"), ("tl", "fil")])
    assert not any(is_same_language(*codes) for codes in [("de", "fr"), ("", "de")])
