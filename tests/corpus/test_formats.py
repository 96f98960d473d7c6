"""Each format gives the same pairs, and each fault its own message."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import zipfile
from xml.sax.saxutils import escape

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from attn_jax.config.schema import CorpusConfig, DataConfig
from attn_jax.corpus.index import open_corpora, read_pairs
from attn_jax.errors import UserError
from tests.helpers import read_lines, write_lines

PAIRS = [("Hello, world.", "Hallo, Welt."), ('"Stop," she said; no', "„Halt“ & <los>"), ("NA", "null")]


def pairs_of(path=None, languages=("en", "de"), **settings):
    spec = CorpusConfig(
        path=path and str(path), **{key: str(x) if key in ("source", "target") else x for key, x in settings.items()}
    )
    config = DataConfig(source_lang=languages[0], target_lang=languages[1], train=spec)
    return list(open_corpora(config, "train")[0].pairs())


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue().encode()


def as_xlsx(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def as_parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


def as_tmx(units, head=""):
    variants = (
        "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items()) for unit in units
    )
    return f"{head}<tmx><body>{''.join(f'<tu><prop>no</prop>{x}</tu>' for x in variants)}</body></tmx>".encode()


def as_wmt_xml(pairs):
    source, target = (
        "".join(f'<seg id="{n}">{escape(x)}</seg>' for n, x in enumerate(side)) for side in zip(*pairs, strict=True)
    )
    references = (
        f'<ref lang="de" translator="A"><p>{target}</p></ref><ref lang="de" translator="B"><p>{source}</p></ref>'
    )
    suite = '<doc testsuite="x"><src lang="en"><p><seg id="1">No reference</seg></p></src></doc>'
    return f'<dataset><doc><src lang="en"><p>{source}</p></src>{references}</doc>{suite}</dataset>'.encode()


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


WRITERS = {
    "bare.tsv": lambda pairs: "".join(f"{s}\t{t}\n" for s, t in pairs).encode(),
    "swapped.TSV": lambda pairs: ("DE\tid\tEn\r\n" + "".join(f"{t}\t7\t{s}\r\n" for s, t in pairs)).encode("utf-8-sig"),
    "names.csv": lambda pairs: as_csv(
        [("My corpus",), (), ("German", "English"), *(pair[::-1] for pair in pairs), ("", "")]
    ),
    "semicolons.csv": lambda pairs: as_csv(
        [("Source", "Target", "Notes"), *((*pair, "a, b") for pair in pairs)], delimiter=";"
    ),
    "stated.csv": lambda pairs: b"sep=|\r\n" + as_csv(pairs, delimiter="|", quoting=csv.QUOTE_ALL),
    "book.xlsx": lambda pairs: as_xlsx(
        [["Notes"]], [["Title"], [None, "text_en", "text_de"], *([None, *x] for x in pairs)]
    ),
    "flat.jsonl": lambda pairs: "".join(
        json.dumps({"target": t, "id": 1, "source": s}) + "\n\n" for s, t in pairs
    ).encode(),
    "array.json": lambda pairs: json.dumps([{"translation": {"de": t, "en": s}} for s, t in pairs], indent=1).encode(
        "utf-8-sig"
    ),
    "lines.json": lambda pairs: "\n".join(
        json.dumps({"eng": s, "deu_Latn": t, "source": "web"}) for s, t in pairs
    ).encode(),
    "hub.parquet": lambda pairs: as_parquet([{"id": 1, "translation": {"de": t, "en": s}} for s, t in pairs]),
    "memory.tmx": lambda pairs: as_tmx({"de-DE": escape(t), "fr": "non", "EN-us": escape(s)} for s, t in pairs),
    "wmt.xml": as_wmt_xml,
}
PACKERS = {
    "": lambda name, content: content,
    ".gz": lambda name, content: gzip.compress(content),
    ".bz2": lambda name, content: bz2.compress(content),
    ".xz": lambda name, content: lzma.compress(content),
    ".zip": lambda name, content: zipped({f"in/{name}": content, "README.txt": "hi", f"__MACOSX/._{name}": "x"}),
}


def random_pairs(rng, alphabet):
    def sentence():
        return "A " + "".join(rng.choices(alphabet, k=rng.randrange(30))) + " z."

    return [(sentence(), sentence()) for _ in range(rng.randrange(1, 40))]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("packing", PACKERS)
def test_every_format_gives_back_its_pairs(tmp_path, name, packing):
    pairs = PAIRS + random_pairs(random.Random(name + packing), "ab ,;\"'\\&<>|=é你\u200c\u2028\x85🙂")
    (path := tmp_path / (name + packing)).write_bytes(PACKERS[packing](name, WRITERS[name](pairs)))
    assert pairs_of(path) == pairs


@pytest.mark.parametrize("seed", range(20))
def test_only_lf_ends_a_line_so_no_line_shifts(tmp_path, seed):
    rng = random.Random(seed)
    pairs = [(rng.choice([s, s, ""]), t) for s, t in random_pairs(rng, 'ab \t\r\x0b\x0c\x1c\x85\u2028\u2029"é')] + [
        ("a", "b")
    ]
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "gb18030"])
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        ending = rng.choice(["\n", "\r\n"])
        (tmp_path / f"a.{language}").write_bytes((ending.join(lines) + rng.choice(["", ending])).encode(encoding))
    assert pairs_of(tmp_path / "a", encoding=None if "8-" in encoding else encoding) == pairs


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.txt", "Hi.\t嗨。\tCC-BY #1 (x)\nRun!\t跑！\tCC-BY #2 (y)\n", {}, [("Hi.", "嗨。"), ("Run!", "跑！")]),
        ("a.tsv", "1\tHi.\t77\tHallo.\n2\tNo\t78\tNein\n", {}, [("Hi.", "Hallo."), ("No", "Nein")]),
        ("a.tsv", "a b\tc d\te f\n", {"source_column": "3", "target_column": "1"}, [("e f", "a b")]),
        ("a.tsv", "foo\tbar\na\tb\n", {"source_column": "BAR", "target_column": "foo"}, [("b", "a")]),
        ("a.tsv", "foo\tbar\na\tb\n", {"header": True, "source_column": "1", "target_column": "2"}, [("a", "b")]),
        ("a.tsv", "Text\tText\n", {"header": False}, [("Text", "Text")]),
        ("a.tsv", "en\tde\na\tb\nen\tde\nc\td\te\nf\n", {}, [("a", "b"), ("", ""), ("f", "")]),
        ("a.csv", 'en, de\n"two\r\nlines", "cafe\u0301"\n', {}, [("two lines", "caf\u00e9")]),
        ("a.tsv", 'en\tde\n"a\nb"\tc\nd\t"e\nf\ng"\n"h\ti\nj"\tk\n', {}, [*[("", "")] * 5, ('"h', "i"), ('j"', "k")]),
        ("a.csv", "en;de\ra;b\r", {}, [("a", "b")]),
        ("a.csv", "a, b;c\n", {"delimiter": ";"}, [("a, b", "c")]),
        (
            "a.jsonl",
            '{"en": 1.50, "de": null}\n{"en": [], "de": "b"}\n{"en": "\\ud800", "de": "b"}\n',
            {},
            [("1.50", ""), ("", ""), ("", "")],
        ),
        (
            "a.xlsx",
            as_xlsx([["en", "de"], ["a\nb", 3], ["c", "#N/A"], ["d_x000D_\ne", True]]),
            {},
            [("a b", "3"), ("", ""), ("d e", "TRUE")],
        ),
        ("a.xlsx", as_xlsx([["a", "b"]], [["c", "d"]]), {"sheet": "sheet2"}, [("c", "d")]),
        (
            "a.tmx",
            as_tmx([{"en": "a <bpt>&lt;b></bpt>b<ept>x</ept> <hi>c</hi><!-- x -->d<ph/>", "de": "e"}, {"en": "f"}]),
            {},
            [("a b cd", "e"), ("f", "")],
        ),
        (
            "a.tmx",
            as_tmx([{"en-GB": "colour", "en": "color", "de": "Farbe"}], '<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
            {},
            [("color", "Farbe")],
        ),
        ("a.tmx", as_tmx([{"en": "a", "de": "ü"}]).decode().encode("utf-16"), {}, [("a", "ü")]),
        ("a.xml", as_wmt_xml([("a", "b")]), {"target_column": "B"}, [("a", "a")]),
        ("a.zip", zipped({"X.de-en.de": "b\n", "X.de-en.en": "a\n", "X.de-en.xml": "<x/>"}), {}, [("a", "b")]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_awkward_files(tmp_path, name, content, settings, expected):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert pairs_of(tmp_path / name, **settings) == expected


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_a_spreadsheet_quoted_gives_its_cells(tmp_path, quoting):
    pairs = [('Say "hi"', "a, b"), ("Two\nlines", '"Zwei"'), ("c", "d")]
    (tmp_path / "a.tsv").write_bytes(as_csv(pairs, delimiter="\t", quoting=quoting))
    assert pairs_of(tmp_path / "a.tsv") == [(a.replace("\n", " "), b) for a, b in pairs]


def test_so_does_one_whose_first_quoted_cell_comes_late(tmp_path):
    pairs = [("one", "eins")] * 300 + [('Say "hi"', "b")]
    (tmp_path / "a.tsv").write_bytes(as_csv(pairs, delimiter="\t"))
    assert pairs_of(tmp_path / "a.tsv") == pairs


def test_a_prefix_may_lead_into_an_archive(tmp_path):
    (tmp_path / "a.zip").write_bytes(
        zipped({f"{split}.{x}": split + x for split in ("train", "dev") for x in ("en", "de")})
    )
    assert pairs_of(tmp_path / "a.zip/dev") == [("deven", "devde")]


BOMB = (
    '<!DOCTYPE tmx [<!ENTITY e0 "xxxxxxxxxx">'
    + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    + "]>"
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"a\tb\nc\t\xfc\n", "a.tsv, line 2: not UTF-8 text. Save it as UTF-8, or name its encoding"),
        ("a.csv", "a,b\n".encode("utf-16-le"), "a.csv, line 1: not UTF-8"),
        ("a.json", b'[\n{"en": "\xfc"}]', "a.json, line 2: not UTF-8"),
        ("a.tsv", b"a\tb\rc\td\r", "end in CR alone"),
        ("a.tsv", b"en\tfr\na\tb\n", "looked for en and de, but found en, fr"),
        ("a.csv", b"id,foo,bar\n1,a,b\n", "but found id, foo, bar"),
        ("a.csv", b"en-US,en-GB,de\na,b,c\n", "en-US and en-GB could each be the source"),
        ("a.csv", b"a, b;c\nd, e;f\n", "could each separate its columns"),
        ("a.csv", b'en,de\na,b\n"open,c\nd,e\n', "a.csv, line 3: unexpected end of data"),
        ("a.txt", b"one side\nonly\n", "has one column"),
        ("a.jsonl", b'{"en": "a", "de": "b"}\n{"en": \n', "a.jsonl, line 2: not one whole JSON record"),
        ("a.jsonl", b'{"text": "a", "label": "b"}\n', "but found text, label"),
        ("a.json", b'[{"en": "a", "de": "b"}, {"en"', "a.json, record 2"),
        ("a.json", b'["a", "b"]', "expected named texts"),
        ("a.json", b"[]", "a.json is empty"),
        ("a.json.gz", gzip.compress(b'[{"en": "' + b"a" * 2**23), "over 1,048,576 characters"),
        ("a.xlsx", b"en,de\n", "cannot read"),
        ("a.xlsx", zipped({"a": "b"}), "not a whole Excel workbook"),
        ("a.xlsx", as_xlsx([["a", "b"]], [["c", "d"]]), "has the sheets Sheet, Sheet1, Sheet2"),
        ("a.xls", b"x", "Save it as .xlsx"),
        ("a.parquet", b"PAR1 torn", "not a whole Parquet file"),
        ("a.tmx", as_tmx([{"en": "a", "fr": "b"}]), "but found en, fr"),
        ("a.tmx", as_tmx([{"en": "a & b", "de": "c"}]), "line 1"),
        ("a.tmx", as_tmx([{"en": "&e9;", "de": "b"}], BOMB), "a.tmx"),
        ("a.xml", b"<html/>", "starts with <html>"),
        ("a.sgm", b'<seg id="1">a</seg>', "holds one side"),
        ("a.zip", zipped({"one.tsv": "", "two.tsv": ""}), "holds several files: one.tsv, two.tsv"),
        ("a.zip", zipped({"a.tsv": b"\n" * (2**26 + 1)}), "200 times its packed size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        pairs_of(tmp_path / name)


def test_xml_loads_no_outside_entity(tmp_path):
    secret = write_lines(tmp_path / "secret", ["private"])
    head = f'<!DOCTYPE tmx [<!ENTITY outside SYSTEM "{secret.as_uri()}">]>'
    (tmp_path / "a.tmx").write_bytes(as_tmx([{"en": "&outside;", "de": "b"}], head))
    with pytest.raises(UserError, match="&outside; is not loaded"):
        pairs_of(tmp_path / "a.tmx")


def test_sgml_gives_its_segments_if_both_files_have_the_same(cli, tmp_path):
    def sgml(name, document, text):
        lines = ["<srcset>", f'<doc docid="{document}">', "<p>", f'<seg id="1">{text}</seg>', "</p></doc></srcset>"]
        return write_lines(tmp_path / name, lines)

    source = sgml("a.sgm", "news", "AT&T &amp; <b> &copy")
    assert pairs_of(source=source, target=sgml("b.sgm", "news", "b")) == [("AT&T & <b> &copy", "b")]
    with pytest.raises(UserError, match=r"has segment 1 of news where .* has segment 1 of sport"):
        pairs_of(source=source, target=sgml("c.sgm", "sport", "b"))
    for command in (["score", "--hypothesis", source], ["compare", source, tmp_path / "b.sgm"]):
        status, _, log = cli(*command, "--reference", tmp_path / "c.sgm")
        assert (status, "has segment 1 of sport" in log) == (2, True), log
    with pytest.raises(UserError, match="is markup, not plain text"):
        pairs_of(source=source, target=sgml("d.txt", "news", "b"))


def test_a_malformed_row_of_a_test_set_is_refused_not_dropped(tmp_path):
    path = write_lines(tmp_path / "a.tsv", ["en\tde", "a\tb", "c\td\te"])
    with pytest.raises(UserError, match=r"a\.tsv, line 3: has an error cell"):
        read_pairs(open_corpora(DataConfig(source_lang="en", target_lang="de", test=str(path)), "test"))


@pytest.mark.parametrize("name", WRITERS)
def test_score_takes_its_references_from_any_format(cli, tmp_path, name):
    pairs = [("One two three four five.", "Eins zwei drei vier fünf.")] * 2
    (tmp_path / name).write_bytes(WRITERS[name](pairs))
    write_lines(tmp_path / "found", [target for _, target in pairs])
    assert cli("score", "--hypothesis", "found", "--reference", name, "--target-lang", "de")[1].split()[1] == "100.00"


@pytest.mark.parametrize(
    ("files", "target_lang", "count", "first"),
    [
        ("formats/newstest2014-deen-src.en.sgm formats/newstest2014-deen-ref.de.sgm", "de", 3003, "Gutach: "),
        ("formats/tico19.en-fr.tmx.gz", "fr", 3071, "about how long"),
        ("formats/wmt21.de-en.json", "de", 1002, "Couple MACED"),
        ("formats/anki-cmn-eng.txt", "zh", 3000, "Hi."),
        ("traps/blank-lines.news-commentary-5k", "fr", 4987, ""),
        ("traps/u0085.newstest2009", "de", 2525, ""),
    ],
)
def test_real_files_give_their_known_pairs(cli, real_data, files, target_lang, count, first):
    paths = [real_data / name for name in files.split()]
    keep_all = ("data.drop_copies=false", "data.drop_wrong_language=false", "data.max_length=2048")
    status, out, _ = cli("corpus", *paths, *keep_all, "--source-lang", "en", "--target-lang", target_lang, "--pairs")
    pairs = [json.loads(line) for line in out.splitlines()]
    assert (status, len(pairs), pairs[0]["source"][: len(first)]) == (0, count, first)
    if "sgm" in files:
        assert [pair["target"] for pair in pairs] == read_lines(real_data / "wmt/newstest2014.en-de.de.gz")


def test_real_files_of_unequal_length_are_refused(real_data):
    with pytest.raises(UserError, match=r"1,997 lines .* 2,042"):
        pairs_of(real_data / "traps/unequal-lines.ntrex", ("en", "vi"))
