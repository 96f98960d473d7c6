"""Files as translators, spreadsheets and benchmarks write them."""

import json
import re

import pytest
import sacrebleu

import attn_jax
from attn_jax.batches.training_data import prepare
from attn_jax.corpus.formats import read_rows, read_sentences, sides
from attn_jax.corpus.formats.sides import Request, Side
from attn_jax.errors import UserError
from attn_jax.text.archives import File, one_file
from tests.helpers import read_lines, write_lines

PAIRS = [
    ("The child sees a dog in the garden.", "Das Kind sieht einen Hund im Garten."),
    ("We are very tired this evening.", "Wir sind heute Abend sehr müde."),
    ("Where is the nearest station?", "Wo ist der nächste Bahnhof?"),
]
FRENCH = [
    "L'enfant voit un chien dans le jardin.",
    "Nous sommes très fatigués ce soir.",
    "Où est la gare la plus proche ?",
]
ENGLISH, GERMAN = map(list, zip(*PAIRS, strict=True))
LANGUAGES = "--source-lang", "en", "--target-lang", "de"


def read(path, *others, source="en", target="de"):
    request = Request((Side("source", source), Side("target", target)))
    return [texts for _, texts in read_rows([one_file(x) for x in (path, *others)], request)]


def rows(pattern):
    return [
        pattern.format(en=en, de=de, fr=fr, n=n) for n, ((en, de), fr) in enumerate(zip(PAIRS, FRENCH, strict=True))
    ]


def tmx(*units):
    def unit(texts):
        return "".join(f'<tuv xml:lang="{name}"><seg>{text}</seg></tuv>' for name, text in texts.items())

    return f"<tmx><body>{''.join(f'<tu>{unit(texts)}</tu>' for texts in units)}</body></tmx>"


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("Deutsch\tEnglisch", "{de}\t{en}"),
        ("Allemand\tAnglais", "{de}\t{en}"),
        ("German (Germany)\tEnglish (United States)", "{de}\t{en}"),
        ("Key\tGerman string\tEnglish notes\tEnglish string", "home.title\t{de}\tA note.\t{en}"),
        (None, "home.title_a\t{en}\t{de}"),
        (None, "eng\tdeu\t{en}\t{de}"),
        (None, "deu_Latn\teng\t{de}\t{en}"),
        (None, "{n}\tde\t{de}\t9{n}\ten\t{en}"),
        (None, "{en}\t{de}\t{fr}"),
    ],
)
def test_columns_are_found_by_what_names_them(tmp_path, header, pattern):
    assert read(write_lines(tmp_path / "a.tsv", [header] * bool(header) + rows(pattern))) == PAIRS


@pytest.mark.parametrize(
    ("header", "pattern", "message"),
    [
        ("Deutsch\tAngol", "{de}\t{en}", "looked for en and de, but found Deutsch, Angol"),
        ("English old\tEnglish new\tGerman", "{en}\t{en}\t{de}", "English old and English new could each be"),
        (None, "{en}\t{fr}\t{de}", "read 1 like en, 2 like fr, 3 like de"),
        (None, "eng\tfra\t{en}\t{fr}", "looked for en and de, but found eng, fra"),
    ],
)
def test_columns_in_doubt_are_refused(tmp_path, header, pattern, message):
    with pytest.raises(UserError, match=message):
        read(write_lines(tmp_path / "a.tsv", [header] * bool(header) + rows(pattern)))


def test_another_region_stands_in_only_where_the_file_lacks_ours_and_another_script_never(tmp_path):
    units = [{"en": "a", "pt-PT": "b", "zh-CN": "c"}, {"en": "d", "pt-BR": "e", "zh-Hant": "f"}]
    file = written(tmp_path / "a.tmx", tmx(*units))
    assert read(file, target="pt-BR") == [("a", ""), ("d", "e")]
    assert read(file, target="pt") == read(file, target="pt-AO") == [("a", "b"), ("d", "e")]
    assert read(file, target="zh-TW") == [("a", ""), ("d", "f")]
    with pytest.raises(UserError, match="looked for en and zh-TW, but found en, pt-PT, zh-CN"):
        read(written(file, tmx(units[0])), target="zh-TW")


def test_inline_codes_keep_words_apart_only_where_they_did(tmp_path):
    texts = {
        "one<ph>&lt;br/&gt;</ph>two.<ph/>three": "one two. three",
        "<bpt>&lt;b&gt;</bpt>O<ept>&lt;/b&gt;</ept>ne<ph>{0}</ph>, (<ph/>two)": "One, (two)",
        "one<ept>&lt;/li&gt;</ept><bpt>&lt;li&gt;</bpt>two": "one two",
        "一<ph/>二": "一二",
    }
    file = written(tmp_path / "a.tmx", tmx(*({"en": text, "de": "x"} for text in texts)))
    assert [source for source, _ in read(file)] == list(texts.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_control_character_costs_only_its_unit(tmp_path, encoding):
    bad, good = (
        ["&#x1E;", "&#30;", "&#x0B;", "&#xb;", "\x0b", "&#0;", "&#x1A;", "&#xFFFE;"],
        ["&#x9;", "&#10;", "&#x0A;", "&#x20;"],
    )
    units = [{"en": f"a{code}b", "de": "„c“"} for code in (bad + good) * 400]  # so some cross a chunk's end
    found = read(written(tmp_path / "a.tmx", tmx(*units), encoding))
    assert found == ([None] * len(bad) + [("a\tb", "„c“")] + [("a b", "„c“")] * 3) * 400


def test_xliff_1_and_2(tmp_path):
    first = """<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2">
        <file source-language="de-DE" target-language="en"><body>
        <group><trans-unit><source>Ein <g id="1">Hund</g></source><target>A<x id="2"/>dog</target>
        <alt-trans><target>A hound</target></alt-trans></trans-unit></group>
        <trans-unit><source>Neu</source><target state="needs-translation">Neu</target></trans-unit>
        <trans-unit translate="no"><source>ACME</source></trans-unit></body></file></xliff>"""
    second = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de"><file><unit>
        <segment><source>A <pc id="1">dog</pc></source><target>Ein Hund</target></segment>
        <ignorable><source> </source></ignorable><segment><source>New</source></segment></unit></file></xliff>"""
    assert read(written(tmp_path / "a.xlf", first)) == [("A dog", "Ein Hund"), ("", "Neu")]
    assert read(written(tmp_path / "a.xliff", second)) == [("A dog", "Ein Hund"), ("New", "")]


def test_po(tmp_path):
    lines = ['msgid ""', 'msgstr ""', r'"Language: de_DE\n"', r'"Content-Type: text/plain; charset=ISO-8859-1\n"', ""]
    lines += ['msgid ""', r'"A \"big\"\n"', '"door"', 'msgstr "Eine große Tür"', ""]
    lines += ["#, fuzzy", 'msgid "Cat"', 'msgstr "Hut"', "", '#~ msgid "Old"', '#~ msgstr "Alt"', ""]
    lines += ['msgctxt "pets"', 'msgid "dog"', 'msgid_plural "dogs"', 'msgstr[0] "Hund"', 'msgstr[1] "Hunde"']
    file = written(tmp_path / "a.po", "\r\n".join(lines), "latin-1")
    expected = [('A "big" door', "Eine große Tür"), ("Cat", ""), ("dog", "Hund"), ("dogs", "Hunde")]
    assert read(file) == expected
    assert read(file, source="de", target="en") == [pair[::-1] for pair in expected]
    with pytest.raises(UserError, match="looked for en and fr"):
        read(file, target="fr")


@pytest.mark.parametrize("line", ["nonsense", 'msgstr "Hund', "msgstr Hund"])
def test_a_po_string_that_is_not_in_one_pair_of_quotes_is_refused(tmp_path, line):
    with pytest.raises(UserError, match="line 2: not a PO entry"):
        read(write_lines(tmp_path / "a.po", ['msgid "dog"', line]))


@pytest.mark.parametrize(
    "table",
    [
        {"en": dict(enumerate(ENGLISH)), "de": dict(enumerate(GERMAN))},
        {"de": GERMAN, "en": ENGLISH},
        {str(n): {"en": en, "de": de} for n, (en, de) in enumerate(PAIRS)},
        {"columns": ["en", "de"], "index": [0, 1, 2], "data": PAIRS},
        {"schema": {}, "data": [{"index": 0, "en": en, "de": de} for en, de in PAIRS]},
    ],
)
def test_each_layout_of_pandas(tmp_path, table):
    assert read(written(tmp_path / "a.json", json.dumps(table))) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, encoding):
    assert read(written(tmp_path / "a.txt", "\ufeff" + "\r\n".join(rows("{en}\t{de}")), encoding)) == PAIRS


def test_iwslt_test_sets(tmp_path):
    def side(name, root, pattern):
        lines = [
            '<?xml version="1.0"?>',
            f"<mteval><{root}>",
            '<doc docid="7">',
            "<title>Q & A</title>",
            *rows(pattern),
        ]
        return write_lines(tmp_path / name, lines)

    files = (
        side("a.en.xml", "srcset", '<seg id="{n}"> {en} </seg>'),
        side("a.de.xml", "refset", '<seg id="{n}">{de}</seg>'),
    )
    assert read(*files) == PAIRS


def test_one_file_may_be_both_source_and_reference_and_its_source_side_can_be_translated(tmp_path):
    suite = """<dataset><doc><src lang="en"><seg id="1">One</seg></src><ref lang="de"><seg id="1">Eins</seg></ref></doc>
        <doc><src lang="en"><seg id="1">Two</seg></src></doc></dataset>"""
    assert read(file := written(tmp_path / "a.xml", suite), file) == [("One", "Eins")]
    request = Request((Side("source", "en"),))
    for file, expected in [
        (written(tmp_path / "a.tmx", tmx({"de": "Eins", "en": "One"})), ["One"]),
        (write_lines(tmp_path / "a.csv", ["de,en", *rows("{de},{en}")]), ENGLISH),
        (write_lines(tmp_path / "b.csv", ["Yes, sir.", "", "No."]), ["Yes, sir.", "", "No."]),
    ]:
        assert list(read_sentences(one_file(file), request)) == expected


def test_long_runs_of_one_character_are_read(tmp_path):
    """Each would take minutes in a pattern that backtracks."""
    for cell in ("a" + " " * 900_000 + "b", "1" * 900_000 + "?", "(" * 900_000):
        assert read(write_lines(tmp_path / "a.tsv", [f"{cell}\tx y\tz z", "a b\tc d\te f"]))[-1][0] in ("a b", "c d")
    with pytest.raises(UserError, match="is not closed"):
        read(file := write_lines(tmp_path / "a.sgm", ["<seg>" * 200_000]), file)


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: " + "[" * 1000 + "]" * 1000, "nested too deeply"), ("seed: &a [*a]", "seed should be")],
)
def test_yaml_that_holds_no_settings_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        attn_jax.load_config(str(written(tmp_path / "a.yaml", text)))


def test_corpus_refuses_swapped_sides_and_warns_of_tokenised_ones(cli, corpus, tmp_path):
    english, german = corpus / "train.en", corpus / "train.de"
    tokenised = write_lines(tmp_path / "tok.de", [line.replace(".", " .") for line in read_lines(german)])
    assert "look" not in cli("corpus", english, german, *LANGUAGES)[1]
    assert "its sides are swapped, since it reads as de to en" in cli("corpus", german, english, *LANGUAGES)[2]
    assert "its target looks tokenised" in cli("corpus", english, tokenised, *LANGUAGES)[1]


def test_a_corpus_of_paragraphs_is_told_from_one_of_sentences(tiny_words, corpus, tmp_path):
    for language in ("en", "de"):
        lines = read_lines(corpus / f"train.{language}")
        write_lines(tmp_path / f"two.{language}", [f"{a} {b}" for a, b in zip(lines[::2], lines[1::2], strict=True)])
    assert not prepare(attn_jax.load_config("base", *tiny_words)).has_paragraphs()
    words = f"data.train={tmp_path}/two", "data.max_length=64"
    assert prepare(attn_jax.load_config("base", *tiny_words, *words)).has_paragraphs()


@pytest.fixture
def score(cli, tmp_path):
    def run(hypotheses, references, *words):
        files = write_lines(tmp_path / "found", hypotheses), write_lines(tmp_path / "wanted", references)
        status, _, log = cli("score", "--hypothesis", files[0], "--reference", files[1], "--json", "s.json", *words)
        return json.loads((tmp_path / "s.json").read_text()) if status == 0 else None, log

    return run


@pytest.mark.parametrize(
    ("line", "code", "warning"),
    [
        ("ครูเห็นสุนัขที่ตลาด", "th", ""),
        ("孩子看见一只狗。", "cn", "Did you mean zh?"),
        ("子供が犬を見る。", "jp", "Did you mean ja?"),
    ],
)
def test_a_script_without_spaces_is_scored_by_characters(score, line, code, warning):
    found, log = score([line[:-1] + "x"], [line], "--target-lang", code)
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu([line[:-1] + "x"], [[line]], tokenize="char").score)
    assert warning in log and bool(warning) == bool(log)


def test_the_tokenizer_can_be_named(score):
    found, _ = score(ENGLISH, [line[:-1] for line in ENGLISH], "--target-lang", "en", "--tokenize", "none")
    assert found["bleu"] == sacrebleu.corpus_bleu(ENGLISH, [[line[:-1] for line in ENGLISH]], tokenize="none").score
    assert "should be one of none, zh, 13a" in score(ENGLISH, ENGLISH, "--target-lang", "en", "--tokenize", "moses")[1]


@pytest.mark.parametrize(("old", "new", "kind"), [("ie", "ie@@ ", "split into subwords"), (".", " .", "tokenised")])
def test_prepared_text_gets_a_warning(score, old, new, kind):
    lines = [line.replace(old, new) for line in GERMAN[:1] * 5]
    assert f"the translations look {kind}" in score(lines, GERMAN[:1] * 5, "--target-lang", "de")[1]
    assert f"the references look {kind}" in score(GERMAN[:1] * 5, lines, "--target-lang", "de")[1]


def test_a_score_that_needed_nfc_has_another_signature(score):
    apart = [line.replace("ü", "u\u0308") for line in GERMAN]
    (clean, _), (found, log) = (score(lines, GERMAN, "--target-lang", "de") for lines in (GERMAN, apart))
    assert found["bleu"] == clean["bleu"]
    assert found["signature"] == clean["signature"] + "|norm:nfc"
    assert f"gives BLEU {sacrebleu.corpus_bleu(apart, [GERMAN]).score:.2f}" in log


def test_targets_too_short_for_bleu_are_judged_by_the_loss(run_with, corpus, tmp_path, caplog):
    caplog.set_level("INFO", "attn_jax")
    write_lines(tmp_path / "short.tsv", ["a dog\teinen Hund", "the cat\tdie Katze", "a house\tein Haus"])
    words = "train.best_by=bleu", "train.final_weights=best", "train.steps=15", "train.patience=1"
    run_with(*words, f"data.valid={tmp_path}/short.tsv")
    assert "too few for BLEU, so the loss picks the best" in caplog.text
    assert "step 15" in attn_jax.load(tmp_path / "run").origin


@pytest.mark.parametrize(
    ("header", "forms"),
    [
        ("Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;", 2),
        ("PO-Revision-Date: 2020-01-01 10:00:00+0000", 2),
        ("Plural-Forms: nplurals=2; plural=n != 1;", 3),
    ],
)
def test_a_po_file_that_msgfmt_takes_is_read_in_its_own_charset(tmp_path, header, forms):
    lines = ['msgid ""', rf'msgstr "{header}\nContent-Type: text/plain; charset=UTF-8\n"', 'msgid "Open"']
    lines += ['msgid_plural "Opens"', *(f'msgstr[{at}] "Öff" "nen"' for at in range(forms))]
    request = Request((Side("source", "en"), Side("target", "de")), "cp1252")
    assert next(read_rows([File(write_lines(tmp_path / "a.po", lines))], request))[1] == ("Open", "Öffnen")


def test_xliff_is_paired_by_sentence_and_only_finished_text_counts(tmp_path):
    def marks(*texts):
        return " ".join(f'<mrk mtype="seg" mid="{at}">{text}</mrk>' for at, text in enumerate(texts))

    target = marks('Ein <mrk mtype="x-sdl-deleted">Auto</mrk><mrk mtype="x-sdl-added">Rad</mrk>.', "")
    unit = (
        f"<source>A bike. A dog.</source><seg-source>{marks('A bike.', 'A dog.')}</seg-source><target>{target}</target>"
    )
    first = f'<xliff><file source-language="en" target-language="de"><trans-unit>{unit}</trans-unit></file></xliff>'
    assert read(write_lines(tmp_path / "a.sdlxliff", [first])) == [("A bike.", "Ein Rad."), ("A dog.", "")]
    segment = '<segment state="initial"><source>A dog.</source><target>A dog.</target></segment>'
    second = f'<xliff srcLang="en" trgLang="de"><unit>{segment}</unit></xliff>'
    assert read(write_lines(tmp_path / "a.xlf", [second])) == [("A dog.", "")]


def test_columns_of_language_names_say_which_text_is_which(tmp_path):
    rows = ["English,German,A dog runs.,Ein Hund rennt.", "German,English,Es regnet sehr.,It rains hard."]
    assert read(write_lines(tmp_path / "a.csv", rows)) == [
        ("A dog runs.", "Ein Hund rennt."),
        ("It rains hard.", "Es regnet sehr."),
    ]


def test_the_command_line_handles_text_and_shows_it_as_text(cli, finished_run, tmp_path):
    subtitles = ["1", "00:00:00,000 --> 00:00:02,500", "<i>A dog.</i>\tA {cat}.", "", "\x1b[2"]
    write_lines(tmp_path / "a.srt", subtitles)
    write_lines(tmp_path / "terms.csv", ["en,de", "dog,Wauwau"])
    first, second, third, *rest = cli("translate", finished_run, "--input", "a.srt", "--glossary", "terms.csv")[
        1
    ].splitlines()
    assert [first, second, *rest] == subtitles[:2] + subtitles[3:]
    assert re.fullmatch(r"<i>.*Wauwau.*</i>\t.*\{cat\}.*", third)

    ranked = cli("translate", finished_run, "--input", "a.srt", "--n-best", "2")[1]
    assert [line.count("\t") for line in ranked.splitlines()] == [2] * 10
    examples = cli("eval", finished_run, "--source", "a.srt", "--reference", "a.srt", "--examples", "5")[1]
    assert "source       [2" in examples
    assert "\x1b" not in ranked + examples


def test_eval_scores_what_translate_gives_unless_it_is_to_be_plain(finished_run):
    translator, lines = attn_jax.load(finished_run), ["12:30", "A dog. A cat."]
    assert translator.config.decode.split_sentences is True
    assert attn_jax.evaluate(translator, lines, lines).translations == translator.translate(lines)
    assert attn_jax.evaluate(translator, lines, lines, plain_eval=True).translations[0] != "12:30"
    assert attn_jax.load_config("wmt14_enfr_big").decode.plain_eval


def test_tokenised_text_is_scored_on_its_tokens_where_the_settings_say_so(cli, corpus, tiny_words, tmp_path):
    for file in corpus.iterdir():
        (tmp_path / file.name).write_text(file.read_text().replace(".", " .").replace("?", " ?"))
    words = *tiny_words, *(f"data.{split}={split}" for split in ("train", "valid", "test"))
    assert "set data.tokenized=true" in cli("prepare", "base", *words)[2]
    status, _, log = cli("train", "base", *words, "data.tokenized=true", "--run", "run")
    assert (status, "tokenised" in log) == (0, False)
    for arguments in (["run"], ["run/model", "--source", "test.en", "--reference", "test.de"]):
        assert "tok:none" in cli("eval", *arguments)[1]
    assert "tok:13a" in cli("eval", "run", "--tokenize", "13a")[1]


def test_the_work_on_a_header_grows_only_in_step_with_its_width(tmp_path, monkeypatch):
    comparisons, fit, width = [], sides.fit, 500

    class Counted(int):
        def __gt__(self, other):
            comparisons.append(other)
            return int(self) > int(other)

    monkeypatch.setattr(sides, "fit", lambda name, side: Counted(fit(name, side)))
    header = ",".join([*(f"extra{n}" for n in range(width)), "en", "de"])
    assert read(write_lines(tmp_path / "a.csv", [header, *rows("," * width + "{en},{de}")])) == PAIRS
    assert width < len(comparisons) < 10 * width


@pytest.mark.parametrize(
    ("unit", "target", "is_kept"),
    [
        *(("", f'state="needs-{x}"', False) for x in ("adaptation", "l10n", "review-l10n", "review-translation")),
        *(("", f'state="{x}" state-qualifier="mt-suggestion"', True) for x in ("translated", "signed-off", "final")),
        ("", 'state-qualifier="mt-suggestion"', False),
        ("", 'state-qualifier="exact-match"', True),
        ('state="translated" subState="mt:needs-review"', "", False),
        ('state="reviewed" subState="mt:needs-review"', "", True),
        ('xmlns:mq="MQXliff" mq:status="MachineTranslated"', "", False),
        ('xmlns:mq="MQXliff" mq:status="ManuallyConfirmed"', "", True),
        ('xmlns:m="mxlf" m:confirmed="0"', "", False),
        ('xmlns:m="mxlf" m:confirmed="1"', "", True),
    ],
)
def test_an_xliff_target_counts_only_once_it_is_finished(tmp_path, unit, target, is_kept):
    pair = f"<source>Rain</source><target {target}>Regen</target>"
    body = (
        f"<unit><segment {unit}>{pair}</segment></unit>"
        if "state" in unit
        else f"<trans-unit {unit}>{pair}</trans-unit>"
    )
    file = written(tmp_path / "a.xlf", f'<xliff srcLang="en" trgLang="de"><file>{body}</file></xliff>')
    assert read(file) == [("Rain", "Regen" * is_kept)]


def test_trados_confirms_each_sentence_apart(tmp_path):
    marks = '<mrk mtype="seg" mid="1">{}</mrk><mrk mtype="seg" mid="2">{}</mrk>'.format
    states = '<seg-defs xmlns="sdl"><seg id="1" conf="Draft" origin="mt"/><seg id="2" conf="Translated"/></seg-defs>'
    unit = f"<seg-source>{marks('Rain.', 'Snow.')}</seg-source><target>{marks('Regen.', 'Schnee.')}</target>{states}"
    text = f'<xliff><file source-language="en" target-language="de"><trans-unit>{unit}</trans-unit></file></xliff>'
    assert read(written(tmp_path / "a.sdlxliff", text)) == [("Rain.", ""), ("Snow.", "Schnee.")]


@pytest.mark.parametrize(
    "template",
    [
        '<xliff version="1.2"><file source-language="en"><trans-unit><source>{}</source></trans-unit></file></xliff>',
        '<xliff version="2.0" srcLang="en"><file><unit><segment><source>{}</source></segment></unit></file></xliff>',
    ],
)
def test_our_own_translations_of_an_xliff_file_are_no_training_pairs(finished_run, tmp_path, template):
    source, output = written(tmp_path / "in.xlf", template.format(ENGLISH[0])), tmp_path / "out.xlf"
    attn_jax.load(finished_run).translate_file(source, output)
    assert re.search(r"<target[^>]*>[^<]+</target>", output.read_text())
    assert read(output) == [(ENGLISH[0], "")]


QUESTIONS = [("Who wrote it?", "Ann"), ("Name the longest river of Asia", "Yangtze"), ("Is it far?", "No")]


@pytest.mark.parametrize(
    ("first", "pairs", "languages", "is_header"),
    [
        (("question", "answer"), QUESTIONS, (None, None), True),
        (("Frage", "Antwort"), [*QUESTIONS, ("Capital of Peru", "Lima")], (None, None), True),
        (("raw_date", "iso"), [("3 May 1999", "1999-05-03"), ("01.02.2003", "2003-02-01")], (None, None), True),
        (("before", "after"), PAIRS, ("en", "de"), True),
        (("Why?", "Because"), QUESTIONS, (None, None), False),
        (("teh", "the"), [("recieve", "receive"), ("alot", "a lot")], (None, None), False),
        (("Introduction", "Einleitung"), PAIRS, ("en", "de"), False),
        (("hello", "hallo"), [(en.lower(), de.lower()) for en, de in PAIRS], ("en", "de"), False),
        (("save", "speichern"), [("Terms of use", "AGB"), ("Add to cart", "In den Korb")], ("en", "de"), False),
    ],
)
def test_a_header_of_any_words_is_told_from_a_pair_by_the_rows_below(tmp_path, first, pairs, languages, is_header):
    file = write_lines(tmp_path / "a.csv", map(",".join, [first, *pairs]))
    assert read(file, source=languages[0], target=languages[1]) == (pairs if is_header else [first, *pairs])


def test_such_a_header_over_three_columns_leaves_the_choice_to_the_user(tmp_path):
    file = write_lines(tmp_path / "a.csv", ["question,passage,answer", *rows("{en},{fr},{de}")])
    with pytest.raises(UserError, match=r"found question, passage, answer\. Choose with --source-column"):
        read(file, source=None, target=None)


def test_an_index_from_before_a_reader_changed_is_not_used(cli, tmp_path, monkeypatch):
    write_lines(tmp_path / "qa.csv", map(",".join, [("question", "answer"), *QUESTIONS]))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("attn_jax.corpus.origins._READERS_VERSION", 3)
        earlier_release.setattr("attn_jax.corpus.formats.columns._looks_like_header", lambda *_: False)
        assert cli("corpus", "qa.csv", "--pairs")[1].count("\n") == 4
    _, out, log = cli("corpus", "qa.csv", "--pairs")
    assert [tuple(json.loads(line).values()) for line in out.splitlines()] == QUESTIONS
    assert "3 pairs read" in log
